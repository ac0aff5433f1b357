"""The callers held for one failing thing (a path prefix, or the upstream's addresses)."""

from collections import OrderedDict
from collections.abc import Callable
from itertools import islice
from typing import TYPE_CHECKING

from proxy.policy.release import Release, Schedule

if TYPE_CHECKING:
    from proxy.engine.exchange import Exchange

Line = OrderedDict["Exchange", None]

PROBE_CANDIDATES = 64
AT_ONCE = float("-inf")
CALM = 5.0  # with nobody waiting for this long, a release is over


class Ticket:
    """Lets one attempt past a circuit: as a probe, or as part of a release."""

    def __init__(self, circuit: "Circuit", release: Release | None) -> None:
        self.circuit = circuit
        self.release = release
        self.level = release.in_flight if release else 0
        self._counted = True
        if release:
            release.in_flight += 1

    def settle(self) -> None:
        if self._counted and self.release:
            self._counted = False
            self.release.in_flight -= 1

    def free(self) -> None:
        self.settle()
        self.circuit.let_through()


class Circuit:
    """It is open, then releasing, and then it is dropped. It may open again while releasing."""

    _schedule: Schedule

    def __init__(self, clock: Callable[[], float], opened_at: float) -> None:
        self._clock = clock
        self.open = True
        self.opened_at = opened_at
        self.proven = False  # a success has come since it opened, not only a lack of failure
        self.release: Release | None = None
        self.probed_at = clock()
        self.timed_out = False
        self.repeatable: Line = OrderedDict()
        self.unrepeatable: Line = OrderedDict()
        self.newcomers: Line = OrderedDict()  # arrived during the release
        self._busy_at = self._opened_last = clock()

    @property
    def backlog(self) -> int:
        return len(self.repeatable) + len(self.unrepeatable)

    @property
    def waiting(self) -> int:
        return self.backlog + len(self.newcomers)

    def backlog_for(self, exchange: "Exchange") -> Line:
        return self.repeatable if exchange.ledger.traits.repeatable else self.unrepeatable

    def reopen(self, opened_at: float) -> None:
        if self.proven:
            self.opened_at = opened_at
        self.open, self.proven = True, False
        self.probed_at = self._opened_last = self._clock()
        self._newcomers_join_backlog()

    def close(self, release: Release) -> None:
        now = self._busy_at = self._clock()
        self.open, self.release, release.after_timeouts = False, release, self.timed_out
        oldest = (next(iter(line)) for line in (self.repeatable, self.unrepeatable) if line)
        held_since = max(self._opened_last, min((each.since for each in oldest), default=now))
        self._schedule = release.schedule(self.backlog, now - held_since, now)

    def finished(self, now: float) -> bool:
        if self.open or self.backlog:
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

    def probe_soon(self) -> None:
        self.probed_at = AT_ONCE

    def send_probe(self, line: Line, resemblance: Callable[["Exchange"], int]) -> None:
        """Of the newest waiters, the one least like the failures and least often tried."""
        candidates = islice(reversed(line), PROBE_CANDIDATES)
        self._let_go(min(candidates, key=lambda each: (each.ledger.retries, resemblance(each))))

    def tick(self, now: float) -> None:
        if self.release is not None and not self.open and self.waiting:
            self._busy_at = now
            if self.backlog:
                self.release.unstall(now)
            self.let_through()

    def let_through(self) -> None:
        release = self.release
        if self.open or release is None or not self.waiting:
            return
        now = self._clock()
        if release.congested(now):
            self._newcomers_join_backlog()
        patience = release.patience(now)
        while self.newcomers and now - (oldest := next(iter(self.newcomers))).since >= patience:
            self._let_go(oldest)
        may_overrun = not release.after_timeouts and not release.congested(now)
        while may_overrun and self.backlog and self._schedule.behind(self.backlog, now):
            self._let_go(self._next(release, self.repeatable, self.unrepeatable))
        while release.has_room and self.newcomers:
            self._let_go(self._next(release, self.newcomers))
        while release.has_room and self.backlog:
            release.backlog_moved(now)
            self._let_go(self._next(release, self.repeatable, self.unrepeatable))

    def let_all_go(self) -> None:
        for line in (self.repeatable, self.unrepeatable, self.newcomers):
            while line:
                line.popitem(last=False)[0].wake()

    def _newcomers_join_backlog(self) -> None:
        while self.newcomers:
            exchange = next(iter(self.newcomers))
            exchange.move_to(self.backlog_for(exchange))

    def _next(self, release: Release, *lines: Line) -> "Exchange":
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
