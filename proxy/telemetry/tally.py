"""A route's counts, as plain numbers. Metrics and the status page read them when asked."""

from collections import Counter

from proxy.engine.record import Outcome, Record
from proxy.policy.durations import FOREVER
from proxy.telemetry.durations import Durations, Histogram

DELAYS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60)
STATUS_CLASSES = range(1, 6)
RECOVERED_AFTER = 60.0  # with no caller failing; the next failure then resets `failing_since`


class Tally:
    def __init__(self) -> None:
        self.by_status_class = [0] * STATUS_CLASSES.stop
        self.durations = Durations()
        self.delays = Histogram(DELAYS)
        self.retries: Counter[str] = Counter()  # by cause
        self.failures: Counter[str] = Counter()  # of attempts, by cause
        self.stops: Counter[str] = Counter()
        self.repeats: Counter[str] = Counter()
        self.retried = {"success": 0, "failure": 0}
        self.hedges = {"won": 0, "lost": 0}
        self.held = 0
        self.held_seconds = 0.0
        self.unknown_outcomes = 0
        self.bodies_not_kept = 0
        self.gave_up = 0  # they are among `caller_left`
        self.injected = 0  # attempts
        self.failing_since = self.failed_at = -FOREVER  # of callers who failed or gave up
        self._outcomes = dict.fromkeys(Outcome, 0)
        self._sent = 0

    @property
    def requests(self) -> int:
        return self.durations.count

    @property
    def plain(self) -> int:
        """Requests with one attempt and nothing to tell."""
        return self.requests - sum(self._outcomes.values())

    @property
    def outcomes(self) -> dict[Outcome, int]:
        outcomes = self._outcomes.copy()
        outcomes[Outcome.OK] += self.plain
        return outcomes

    @property
    def sent(self) -> int:
        """Attempts of which the upstream got at least a byte."""
        return self._sent + self.plain

    def add(self, record: Record) -> None:
        for attempt in record.attempts:
            self._sent += attempt.sent
            self.injected += attempt.injected
            if attempt.failed:
                self.failures[attempt.result] += 1
        if record.background:
            return
        self._outcomes[record.outcome] += 1
        self.by_status_class[min(record.status // 100, 5)] += 1
        self.durations.add(record.seconds)
        if record.outcome is Outcome.FAILED or record.gave_up:
            self.gave_up += record.gave_up
            if record.ended_at - self.failed_at > RECOVERED_AFTER:
                self.failing_since = record.started_at
            self.failed_at = record.ended_at
        if record.stop is not None:
            self.stops[record.stop] += 1
        if record.repeat is not None:
            self.repeats[record.repeat] += 1
        if record.held:
            self.held += 1
            self.held_seconds += record.held
        self.unknown_outcomes += record.outcome_unknown
        self.bodies_not_kept += bool(record.body_not_kept)
        retries = record.retries
        for attempt in retries:
            self.retries[str(attempt.cause)] += 1
            if attempt.hedge:
                won = not attempt.failed and 0 < attempt.status == record.status < 500
                self.hedges["won" if won else "lost"] += 1
            else:
                self.delays.add(attempt.delay)
        if any(not attempt.hedge for attempt in retries):
            self.retried["success" if record.outcome is Outcome.SAVED else "failure"] += 1
