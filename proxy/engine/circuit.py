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

    def __init__(self, key: str, clock: Callable[[], float], opened_at: float) -> None:
        self.key = key
        self._clock = clock
        self.open = True
        self.opened_at = opened_at
        self.proven = False  # a success has come since it opened, not only a lack of failure
        self.release: Release | None = None
        self.probed_at = clock()
        self.timed_out = False
        self.untried: Line = OrderedDict()  # these two hold the repeatable requests
        self.retried: Line = OrderedDict()
        self.unrepeatable: Line = OrderedDict()
        self.newcomers: Line = OrderedDict()  # arrived during the release
        self._backlog = (self.untried, self.retried, self.unrepeatable)
        self._busy_at = self._opened_last = clock()
        self._retry_probes_next = True
        self._last_retry_from = 0.0

    @property
    def backlog(self) -> int:
        return self.repeatable + len(self.unrepeatable)

    @property
    def repeatable(self) -> int:
        return len(self.untried) + len(self.retried)

    @property
    def hopeful(self) -> bool:
        return not self.open and not self.proven

    @property
    def waiting(self) -> int:
        return self.backlog + len(self.newcomers)

    def backlog_for(self, exchange: "Exchange") -> Line:
        if not exchange.ledger.traits.repeatable:
            return self.unrepeatable
        return self.retried if exchange.ledger.retries else self.untried

    def reopen(self, opened_at: float) -> None:
        if self.proven:
            self.opened_at = opened_at
        self.open, self.proven = True, False
        self.probed_at = self._opened_last = self._clock()
        self._retry_probes_next, self._last_retry_from = True, 0.0
        self._newcomers_join_backlog()

    def close(self, release: Release) -> None:
        now = self._busy_at = self._clock()
        self.open, self.release, release.after_timeouts = False, release, self.timed_out
        oldest = (next(iter(line)) for line in self._backlog if line)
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

    def send_probe(
        self, resemblance: Callable[["Exchange"], tuple[int, int]], desperate: bool
    ) -> None:
        """Two kinds take turns, since either may be the one that would get through.

        One is the request least like the failures. The other is the one most often retried, as
        some upstreams fail each request at first.
        """
        retried = self._retried_candidates(desperate)
        line = self.untried if self.repeatable else self.unrepeatable
        if retried and self._retry_probes_next:
            probe = max(retried, key=lambda each: each.ledger.retries)
        elif newest := list(islice(reversed(line), PROBE_CANDIDATES)) or retried:
            probe = min(newest, key=lambda each: (each.ledger.retries, resemblance(each)))
        else:
            return
        self._retry_probes_next = not (retried and self._retry_probes_next)
        if probe.ledger.retries and probe.ledger.retries == probe.ledger.max_retries:
            self._last_retry_from = 2 * self._clock() - self._opened_last
        self._let_go(probe)

    def _retried_candidates(self, desperate: bool) -> list["Exchange"]:
        """A failed last retry is a failed caller, so each doubles the time to the next."""
        retried = list(islice(reversed(self.retried), PROBE_CANDIDATES))
        spare = [each for each in retried if each.ledger.retries < each.ledger.max_retries]
        alone = not self.untried or (desperate and not spare)
        return retried if alone and self._clock() >= self._last_retry_from else spare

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
            self._let_go(self._next_of_backlog(release))
        while release.has_room and self.newcomers:
            self._let_go(_next(release, self.newcomers))
        while release.has_room and self.backlog:
            release.backlog_moved(now)
            self._let_go(self._next_of_backlog(release))

    def let_all_go(self) -> None:
        for line in (*self._backlog, self.newcomers):
            while line:
                line.popitem(last=False)[0].wake()

    def _newcomers_join_backlog(self) -> None:
        while self.newcomers:
            exchange = next(iter(self.newcomers))
            exchange.move_to(self.backlog_for(exchange))

    def _next_of_backlog(self, release: Release) -> "Exchange":
        # While the upstream's capacity is unknown, it is tested by requests that can be retried.
        if release.exploring and self.repeatable and not release.after_timeouts:
            return _next(release, self.untried, self.retried)
        return _next(release, *self._backlog)

    def _let_go(self, exchange: "Exchange") -> None:
        exchange.move_to(None)
        if exchange.wake():
            self.admit(exchange)


def _next(release: Release, *lines: Line) -> "Exchange":
    if release.after_timeouts:
        # Those who have waited longest are the likeliest to give up before their answer.
        return max((next(reversed(line)) for line in lines if line), key=lambda each: each.since)
    return min((next(iter(line)) for line in lines if line), key=lambda each: each.since)
