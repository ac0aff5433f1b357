"""What the breaker and the engine tell each other about a request and its attempts."""

from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple, Protocol

from proxy.policy.breaker.marks import Marks
from proxy.policy.durations import FOREVER


@dataclass(slots=True, eq=False)
class Ticket:
    """Lets one attempt past the breaker."""

    probe: bool
    level: int = 0  # attempts in flight under the limit, with this one; 0 once it is not counted


@dataclass(slots=True, eq=False)
class Visit:
    """One request."""

    marks: Marks
    path: str
    arrived: float
    deadline: float
    max_retries: int
    repeatable: bool
    stretch: bool
    waits_for_address: bool

    # The breaker's own notes.
    retry: int = field(default=0, init=False)  # which one it has asked to send
    draw: float = field(default=0, init=False)
    asked_at: float = field(default=0, init=False)
    ticket: Ticket | None = field(default=None, init=False)
    troubled_since: float = field(default=FOREVER, init=False)  # it first failed or was held
    last_failed: float = field(default=-FOREVER, init=False)  # when that attempt was sent

    @property
    def was_troubled(self) -> bool:
        return self.troubled_since < FOREVER


class Sent(Protocol):
    """One attempt."""

    started_at: float
    written_at: float | None
    ended_at: float | None


class Ending(Enum):
    ANSWERED = auto()
    DECLINED = auto()  # a 4xx that is retried, and names no wait
    FAILED = auto()
    TIMED_OUT = auto()
    ABANDONED = auto()  # its caller stopped waiting
    NO_NEWS = auto()  # it says nothing about the upstream's answers, as when it could not connect


class Outlook(NamedTuple):
    """What a request that has just failed can expect of the breaker. Times are in seconds."""

    patience: float  # for how much longer it may be held
    time_left: float  # until the fault that it met has lasted for max_wait
    is_open: bool
