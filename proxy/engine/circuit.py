"""The callers held for one failing thing (a path prefix, or the upstream's addresses)."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING

from proxy.policy.release import Release

if TYPE_CHECKING:
    from proxy.engine.attempt import Attempt
    from proxy.engine.exchange import Exchange

Line = OrderedDict["Exchange", None]

PROBE_CANDIDATES = 64
CALM = 5.0  # with nobody waiting for this long, a release is over


class Ticket:
    """Lets one attempt past a circuit: as a probe, or as part of a release."""

    attempt: "Attempt | None" = None

    def __init__(self, circuit: "Circuit", release: Release | None) -> None:
        self.circuit = circuit
        self.release = release
        self.level = release.in_flight if release else 0
        self._counted = True
        if release:
            release.in_flight += 1
        else:
            circuit.probes[self] = None

    def settle(self) -> None:
        if self._counted:
            self._counted = False
            self.attempt = None
            if self.release:
                self.release.in_flight -= 1
            self.circuit.probes.pop(self, None)

    def free(self) -> None:
        self.settle()
        self.circuit.let_through()


class Circuit:
    """It is open, then releasing, and then it is dropped. It may open again while releasing."""

    def __init__(self, clock: Callable[[], float], opened_at: float) -> None:
        self._clock = clock
        self.open = True
        self.opened_at = opened_at
        self.proven = False  # a success has come since it opened, not only a lack of failure
        self.release: Release | None = None
        self.probes: dict[Ticket, None] = {}
        self.probed_at = clock()
        self.slowest_failure = 0.0
        self.timed_out = False
        self.repeatable: Line = OrderedDict()
        self.unrepeatable: Line = OrderedDict()
        self.newcomers: Line = OrderedDict()  # arrived during the release
        self._busy_at = clock()

    @property
    def waiting(self) -> int:
        return len(self.repeatable) + len(self.unrepeatable) + len(self.newcomers)

    def backlog_for(self, exchange: "Exchange") -> Line:
        return self.repeatable if exchange.ledger.traits.repeatable else self.unrepeatable

    def reopen(self, opened_at: float) -> None:
        if self.proven:
            self.opened_at = opened_at
        self.open, self.proven, self.probed_at = True, False, self._clock()
        while self.newcomers:
            exchange, _ = self.newcomers.popitem(last=False)
            exchange.move_to(self.backlog_for(exchange))

    def close(self, attempt_timeout: float | None) -> None:
        self.open = False
        self._busy_at = self._clock()
        # With attempts still under way the upstream was busy, not down: keep what was learnt.
        if self.release is None or not self.release.in_flight:
            self.release = Release(self._clock(), attempt_timeout)
        self.release.after_timeouts = self.timed_out

    def finished(self, now: float) -> bool:
        if self.open or self.repeatable or self.unrepeatable:
            return False
        if self.proven and not self.timed_out:
            return True
        return not self.newcomers and now - self._busy_at >= CALM

    def admit(self, exchange: "Exchange") -> None:
        ticket = exchange.ticket = Ticket(self, None if self.open else self.release)
        exchange.permits += (ticket,)
        if self.open:
            self.probed_at = self._clock()

    def try_admit_newcomer(self, exchange: "Exchange") -> bool:
        assert self.release is not None
        if self.newcomers or (not self.release.has_room and self.release.patience(self._clock())):
            return False
        self.admit(exchange)
        return True

    def send_probe(self, line: Line, resemblance: Callable[["Exchange"], int]) -> None:
        """Of the newest waiters, the one least like the failures and least often tried."""
        candidates = islice(reversed(line), PROBE_CANDIDATES)
        self._let_go(min(candidates, key=lambda each: (each.ledger.retries, resemblance(each))))

    def tick(self, now: float) -> None:
        if self.release is not None and not self.open and self.waiting:
            self._busy_at = now
            if self.repeatable or self.unrepeatable:
                self.release.unstall(now)
            self.let_through()

    def let_through(self) -> None:
        release = self.release
        if self.open or release is None or not self.waiting:
            return
        now = self._clock()
        patience = release.patience(now)
        while self.newcomers and now - (oldest := next(iter(self.newcomers))).since >= patience:
            self._let_go(oldest)
        while release.has_room and self.waiting:
            if not self.newcomers:
                release.backlog_moved(now)
            self._let_go(self._next(release))

    def let_all_go(self) -> None:
        for line in (self.repeatable, self.unrepeatable, self.newcomers):
            while line:
                line.popitem(last=False)[0].wake()

    def _next(self, release: Release) -> "Exchange":
        lines = [self.newcomers] if self.newcomers else [self.repeatable, self.unrepeatable]
        if release.after_timeouts:
            # Those who have waited longest are the likeliest to give up before their answer.
            return max((next(reversed(line)) for line in lines if line), key=lambda x: x.since)
        oldest = [next(iter(line)) for line in lines if line]
        # While the upstream's capacity is unknown, it is tested by requests that can be retried.
        return oldest[0] if release.exploring else min(oldest, key=lambda each: each.since)

    def _let_go(self, exchange: "Exchange") -> None:
        exchange.move_to(None)
        if exchange.wake():
            self.admit(exchange)
