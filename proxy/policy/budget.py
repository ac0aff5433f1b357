"""The retry budget: retries that work pay for themselves."""

import math

from proxy.policy import settings

# A busy route has more retries waiting at once than `burst`, however well they work. So it may
# overdraw by what has been paid back in about the last second, less this much.
CREDIT_FROM = 25


class Budget:
    """A token bucket. An upstream that often recovers keeps its retries; a dead one earns none."""

    __slots__ = ("_counted_at", "_paid_back", "_tokens", "settings")

    def __init__(self, budget: settings.Budget, now: float) -> None:
        self.settings = budget
        self._tokens = float(budget.burst)
        self._paid_back = 0.0
        self._counted_at = now

    def left(self, now: float) -> float:
        self._catch_up(now)
        return max(0, self._tokens)

    def take(self, now: float) -> bool:
        credit = self._catch_up(now)
        if self._tokens + credit < 1 - 1e-9:  # five ratios of 0.2 must make a whole token
            return False
        self._tokens -= 1
        return True

    def earn(self) -> None:
        """A first attempt has succeeded."""
        self._tokens += self.settings.ratio

    def pay_back(self, taken: int, now: float) -> None:
        self._catch_up(now)
        self._tokens += taken
        self._paid_back += taken

    def _catch_up(self, now: float) -> float:
        """Gives the credit. A debt lapses with the credit, so an outage leaves none behind."""
        elapsed, self._counted_at = now - self._counted_at, now
        self._paid_back *= math.exp(-elapsed)
        credit = max(0, self._paid_back - CREDIT_FROM)
        tokens = max(-credit, self._tokens) + elapsed * self.settings.min_per_second
        self._tokens = min(self.settings.burst, tokens)
        return credit
