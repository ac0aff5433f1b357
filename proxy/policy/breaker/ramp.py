"""The pace at which a whole fleet lets its backlogs through. Each proxy takes an equal part.

It doubles in each round until some proxy reports strain. That halves it, and it then grows slowly.
"""

import math

from proxy.policy.breaker.latency import slow_after
from proxy.policy.durations import FOREVER

# A round is the time of one answer, but long enough for a report of strain to reach every proxy.
SHORTEST_ROUND = 0.1
CUT = 0.5  # back to the pace of the round before, which the upstream took
SLOWER = 16  # times as long to double after a cut: 4% a round, as the limit is now near
LN_2 = math.log(2)


class Ramp:
    def __init__(self, first: int, size: int, draw: float, usual: float | None, now: float) -> None:
        """`first` callers of the fleet go at once. `draw` places this proxy among the others."""
        self._size, self._needed = size, draw * size
        self._slow = slow_after(usual) if usual is not None else FOREVER
        self._round = self._doubles_in = max(SHORTEST_ROUND, usual or 0)
        self._since, self._allowed, self._per_second = now, float(first), first / self._round

    @property
    def next_at(self) -> float:
        lacking = max(0, self._needed - self._allowed)
        doublings = math.log2(1 + lacking * LN_2 / (self._per_second * self._doubles_in))
        return self._since + doublings * self._doubles_in

    def take(self) -> None:
        self._needed += self._size

    def is_slow(self, latency: float) -> bool:
        return latency > self._slow

    def cut(self, sent: float, now: float) -> bool:
        """False if that attempt went before the last cut, and so is no news."""
        if sent < self._since:
            return False
        self._allowed += self._per_second * self._doubles_in * (self._growth(now) - 1) / LN_2
        self._per_second = max(1, CUT * self._per_second * self._growth(sent))
        self._since, self._doubles_in = now, SLOWER * self._round
        return True

    def _growth(self, at: float) -> float:
        return math.exp2(min(64, (at - self._since) / self._doubles_in))
