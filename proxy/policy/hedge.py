"""When to send a second copy of a slow read, and whether hedging is paying off."""

from collections import deque

from proxy.policy import settings

BUCKET = 20.0
WIN = 10.0
TRICKLE = 0.01
SAMPLES = 1000
LEAST_SAMPLES = 20


class Hedging:
    """Hedges that win earn more hedges, so hedging fades where slow requests are just big."""

    def __init__(self, hedge: settings.Hedge) -> None:
        self.settings = hedge
        self.after = hedge.after  # None until there are enough samples
        self._tokens = BUCKET
        self._latencies: deque[float] = deque(maxlen=SAMPLES)
        self._sort_in = LEAST_SAMPLES

    @property
    def affordable(self) -> bool:
        return self._tokens >= 1

    def sent(self) -> None:
        self._tokens -= 1

    def finished(self, latency: float, hedge_won: bool) -> None:
        self._tokens = min(BUCKET, self._tokens + (WIN if hedge_won else TRICKLE))
        if self.settings.after is not None:
            return
        self._latencies.append(latency)
        self._sort_in -= 1
        if not self._sort_in:
            ordered = sorted(self._latencies)
            rank = min(len(ordered) - 1, int(len(ordered) * self.settings.percentile / 100))
            # The clock moves in milliseconds, and a request on the percentile is not late.
            self.after = ordered[rank] + 0.001
            self._sort_in = max(LEAST_SAMPLES, len(ordered) // 5)
