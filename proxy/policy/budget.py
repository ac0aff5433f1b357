"""The retry budget: retries that work pay for themselves."""

from proxy.policy import settings


class Budget:
    """A token bucket. An upstream that often recovers keeps its retries; a dead one earns none."""

    __slots__ = ("_counted_at", "_tokens", "settings")

    def __init__(self, budget: settings.Budget, now: float) -> None:
        self.settings = budget
        self._tokens = float(budget.burst)
        self._counted_at = now

    def left(self, now: float) -> float:
        earned = (now - self._counted_at) * self.settings.min_per_second
        return min(self.settings.burst, self._tokens + earned)

    def take(self, now: float) -> bool:
        self._tokens, self._counted_at = self.left(now), now
        if self._tokens < 1 - 1e-9:  # five ratios of 0.2 must make a whole token
            return False
        self._tokens -= 1
        return True

    def succeeded(self, taken: int) -> None:
        """A request ended well after taking this many tokens. `left` applies the cap."""
        self._tokens += taken or self.settings.ratio
