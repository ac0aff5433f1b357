"""What the breaker remembers of how long things take."""

from proxy.policy.breaker.visit import Sent, Visit
from proxy.policy.durations import FOREVER

# Evidence this old, in seconds, says nothing about now: a deploy or a restart is over by then.
MEMORY = 30.0
# Seconds for one more probe and its answer, for a caller whose time is up. It is the longest
# gap between probes and 0.1 s.
GRACE = 0.45
# Something is slow if it takes this many times as long as usual, plus a margin for noise.
SLOW_FACTOR = 2
SLOW_MARGIN = 0.05
# Answers are averaged in batches of this many, so that one quick answer sets no standard.
BATCH = 16


def slow_after(usual: float) -> float:
    return SLOW_FACTOR * usual + SLOW_MARGIN


class UsualLatency:
    """How long answers take when nothing is wrong. It falls at once, and rises slowly."""

    def __init__(self) -> None:
        self.value: float | None = None
        self._count, self._sum, self._known_at = 0, 0.0, 0.0

    def add(self, sent: float, now: float) -> None:
        self._sum += now - sent
        self._count += 1
        if self._count == BATCH:
            risen = self.value and self.value * (1 + (now - self._known_at) / MEMORY)
            self.value = min(self._sum / BATCH, risen or FOREVER)
            self._count, self._sum, self._known_at = 0, 0.0, now

    def overdue(self, visit: Visit, attempt: Sent, now: float) -> bool:
        """Whether an answer should long since have come, to a caller that was not kept waiting."""
        late = now - (attempt.written_at or now) > slow_after(self.value or FOREVER)
        return late and attempt.started_at - visit.arrived <= SLOW_MARGIN
