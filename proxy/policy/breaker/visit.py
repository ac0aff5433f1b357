"""What the breaker and the engine tell each other about a request and its attempts."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from proxy.policy.breaker.marks import Marks
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Ending


@dataclass(slots=True, eq=False)
class Visit:
    """One request."""

    marks: Marks
    path: str  # empty for another proxy's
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
    queued: bool = False  # it has been in the backlog
    failures: int = 0
    troubled_since: float = FOREVER  # when it first failed, or was held
    last_failed: float = -FOREVER  # when its last failure that counted was sent


class Sent(Protocol):
    """One attempt."""

    started_at: float
    written_at: float | None
    ended_at: float | None


class Failed(NamedTuple):
    marks: Marks
    path: str
    ending: Ending
    waited: float
    left: bool  # its caller did
    unanswered: bool  # for that reason, or for a timeout

    @classmethod
    def of(cls, visit: Visit, ending: Ending, waited: float) -> "Failed":
        left = ending is Ending.ABANDONED
        return cls(
            visit.marks, visit.path, ending, waited, left, left or ending is Ending.TIMED_OUT
        )
