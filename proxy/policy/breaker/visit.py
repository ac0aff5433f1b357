"""What the breaker and the engine tell each other about a request and its attempts."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple, Protocol

from proxy.policy.breaker.marks import Marks
from proxy.policy.durations import FOREVER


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

    # The breaker's own notes.
    retry: int = 0  # which one it has asked to send
    draw: float = 0  # for jitter
    asked_at: float = 0
    probe: bool = False
    troubled_since: float = FOREVER  # when it first failed, or was held
    last_failed: float = -FOREVER  # when that attempt was sent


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


class Failed(NamedTuple):
    marks: Marks
    path: str
    ending: Ending
    waited: float
    left: bool  # its caller did
    unanswered: bool  # for that reason, or for a timeout


class Outlook(NamedTuple):
    """What a request that has just failed can expect of the breaker. Times are in seconds."""

    patience: float  # for how much longer it may be held
    time_left: float  # until the fault that it met has lasted for max_wait
    is_open: bool
