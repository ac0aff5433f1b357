"""What the breakers of a fleet tell each other, and how they take turns with no coordinator.

Each proxy feeds the others' reports to its own breaker, so all come to the same view. When reports
stop, what is left is a breaker that works alone.
"""

import math
from enum import IntEnum
from typing import NamedTuple

from proxy.policy.breaker.marks import Marks
from proxy.policy.durations import FOREVER

# For a whole fleet. Past this, failures go untold, which can only make a breaker slower to open.
REPORTS_A_SECOND, REPORTS_AT_ONCE = 50, 100
# After this long with no report, a breaker drops all that it has only heard of. A fault that still
# held callers anywhere would have brought reports of probes.
HEARSAY_LASTS = 5.0
# Rivals for a probe wait at random, so that their number grows e-fold in each such step. The first
# one's report then stops the rest, however many they are, if it takes much less than a step.
STEP = 0.05


class News(IntEnum):
    """The numbers are sent."""

    FAILED = 1
    TIMED_OUT = 2
    ABANDONED = 3
    PROBED = 4
    ANSWERED = 5
    OUTLASTED = 6  # it is still unanswered, long after a failure would have come
    STRAINED = 7  # a caller from a backlog has failed or was slow


class Report(NamedTuple):
    """Times are ages, as the proxies' clocks may differ."""

    news: News
    marks: Marks
    sent: float = 0
    waited: float = 0
    last_failed: float = FOREVER  # the same request's attempt before


class Peers:
    def __init__(self, member: int = 0) -> None:
        self.member = member  # its value of the mark MEMBER
        self.size = 0  # of the fleet, with this proxy; 0 while there is none
        self.reports: list[Report] = []  # to be sent
        self.forgets_at = FOREVER
        self._allowance, self._counted_at = float(REPORTS_AT_ONCE), 0.0

    def tell(self, report: Report, now: float, urgent: bool = False) -> bool:
        if not self.size or not (urgent or self._left(now) >= 1):
            return False
        self._spend(now)
        self.reports.append(report)
        return True

    def heard(self, now: float) -> None:
        self._spend(now)
        self.forgets_at = now + HEARSAY_LASTS

    def draw(self, occasion: float) -> float:
        """From 0 to 1, and another for each member."""
        return hash((occasion, self.member, occasion)) % 1_000_003 / 1_000_003

    def stagger(self, rivals: int, occasion: float) -> float:
        return STEP * math.log1p(self.draw(occasion) * max(0, min(rivals, self.size) - 1))

    @property
    def longest_stagger(self) -> float:
        return STEP * math.log(max(1, self.size))

    def _left(self, now: float) -> float:
        return min(REPORTS_AT_ONCE, self._allowance + (now - self._counted_at) * REPORTS_A_SECOND)

    def _spend(self, now: float) -> None:
        self._allowance, self._counted_at = max(-REPORTS_AT_ONCE, self._left(now) - 1), now
