"""A route's counts, as plain numbers. Metrics and the status page read them when asked."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence

from proxy.engine.exchange import Exchange
from proxy.telemetry.story import Outcome, Story

DURATIONS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
DELAYS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
STATUS_CLASSES = range(1, 6)


class Histogram:
    __slots__ = ("bounds", "counts", "sum")

    def __init__(self, bounds: Sequence[float]) -> None:
        self.bounds = bounds
        self.counts = [0] * (len(bounds) + 1)  # not cumulative; the last is for what is beyond
        self.sum = 0.0

    def add(self, value: float) -> None:
        self.counts[bisect_left(self.bounds, value)] += 1
        self.sum += value


def quantile(share: float, bounds: Sequence[float], counts: Sequence[int]) -> float | None:
    """Estimated within its bucket, as Prometheus does it."""
    rank, lower = share * sum(counts), 0.0
    if not rank:
        return None
    for upper, count in zip(bounds, counts, strict=False):
        if rank <= count:
            return lower + (upper - lower) * rank / count
        rank, lower = rank - count, upper
    return lower


class Tally:
    def __init__(self) -> None:
        self.plain = 0  # requests with one attempt and nothing to tell
        self.by_status_class = [0] * STATUS_CLASSES.stop
        self.durations = Histogram(DURATIONS)
        self.delays = Histogram(DELAYS)
        self.retries: Counter[str] = Counter()  # by cause
        self.failures: Counter[str] = Counter()  # of attempts, by cause
        self.stops: Counter[str] = Counter()
        self.retried = {"success": 0, "failure": 0}
        self.hedges = {"won": 0, "lost": 0}
        self.held = 0
        self.held_seconds = 0.0
        self.unknown_outcomes = 0
        self.bodies_not_kept = 0
        self._outcomes = dict.fromkeys(Outcome, 0)
        self._sent = 0

    @property
    def outcomes(self) -> dict[Outcome, int]:
        return self._outcomes | {Outcome.OK: self._outcomes[Outcome.OK] + self.plain}

    @property
    def requests(self) -> int:
        return sum(self.durations.counts)

    @property
    def sent(self) -> int:
        """Attempts of which the upstream got at least a byte."""
        return self._sent + self.plain

    def add(self, exchange: Exchange, story: Story) -> None:
        for attempt in exchange.attempts:
            self._sent += attempt.sent
            if attempt.failure is not None:
                self.failures[attempt.failure.cause] += 1
        if story.background:
            return
        self._outcomes[story.outcome] += 1
        self.by_status_class[min(exchange.status // 100, 5)] += 1
        self.durations.add(story.seconds)
        if exchange.stop is not None:
            self.stops[exchange.stop] += 1
        if exchange.held:
            self.held += 1
            self.held_seconds += exchange.held
        self.unknown_outcomes += exchange.outcome_unknown
        body = exchange.request.body
        self.bodies_not_kept += bool(body and body.not_kept)
        for attempt, cause in story.causes.items():
            self.retries[cause] += 1
            if attempt.hedge:
                answer = attempt.response
                won = answer and not attempt.failure and answer.status == exchange.status < 500
                self.hedges["won" if won else "lost"] += 1
            else:
                self.delays.add(attempt.delay)
        if any(not attempt.hedge for attempt in story.causes):
            self.retried["success" if story.outcome is Outcome.SAVED else "failure"] += 1
