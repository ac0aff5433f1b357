"""A route's breaker: it holds callers while something is failing, and probes for the recovery.

`policy.streaks` says which path prefixes are open, and `Upstream` whether any address is up. Each
has a `Circuit` with its own callers. One timer drives them all, and no step waits for a probe to
end, so the breaker cannot stick.
"""

import asyncio
import logging
from collections.abc import Callable
from random import Random
from typing import TYPE_CHECKING

from proxy.engine.attempt import Attempt
from proxy.engine.circuit import AT_ONCE, Circuit
from proxy.engine.upstream import Upstream
from proxy.engine.waiter import FOREVER
from proxy.policy import settings
from proxy.policy.likeness import RecentFailures, marks
from proxy.policy.outcome import Stop
from proxy.policy.release import Release
from proxy.policy.streaks import Streaks, path_of

if TYPE_CHECKING:
    from proxy.engine.exchange import Exchange

log = logging.getLogger(__name__)

ADDRESS = "address"  # the key of that circuit; no path prefix is spelt so
TICK = 0.025
IDLE_TICK = 1.0
GRACE = 0.45  # past max_wait, long enough for one more probe
PROBE_SOONEST, PROBE_LATEST = 0.1, 0.25
TOGETHER = 1.0


class Breaker:
    def __init__(
        self,
        route_name: str,
        breaker: settings.Breaker,
        upstream: Upstream,
        random: Random,
    ) -> None:
        self.settings = breaker
        self.attempt_timeout: float | None = None
        self.circuits: dict[str, Circuit] = {}
        self.streaks = Streaks(breaker.failures)
        self.wary = False  # there are streaks or circuits; while not, requests skip the breaker
        self.on_opening: Callable[[], None] = lambda: None
        self.openings = 0
        self._recent = RecentFailures()
        self._route_name = route_name
        self._upstream = upstream
        self._random = random
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None
        self._ticks_at = 0.0
        self._next_probe = 0.0
        self._release: Release | None = None

    @property
    def state(self) -> str:
        if self._upstream.down_since is not None or self.streaks.open:
            return "open"
        return "releasing" if self.circuits else "closed"

    def circuit_for(self, exchange: "Exchange") -> Circuit | None:
        """The one that holds this request, or else the one that is releasing its kind."""
        if self._upstream.down_since is not None and exchange.route.waits_for_address:
            self._upstream.on_recovery[self._address_up] = None
            return self._open(ADDRESS, self._upstream.down_since)
        if not self.circuits:
            return None
        keys = (*exchange.prefixes, ADDRESS)
        found = [self.circuits[key] for key in keys if key in self.circuits]
        return next((each for each in found if each.open), found[0] if found else None)

    def time_left(self, exchange: "Exchange") -> float:
        """Until what holds this request has been open for max_wait."""
        circuit = self.circuit_for(exchange)
        if circuit is None or not circuit.open:
            return FOREVER
        return circuit.opened_at + self.settings.max_wait - self._loop.time()

    def patience_left(self, exchange: "Exchange") -> float:
        """One request is held for no more than max_wait, however often the breaker opens."""
        if exchange.first_held is None:
            exchange.first_held = self._loop.time()
        return exchange.first_held + self.settings.max_wait - self._loop.time()

    async def wait(self, exchange: "Exchange") -> Stop | None:
        grace_ends = self._loop.time() + min(GRACE, self.settings.max_wait)
        while (circuit := self.circuit_for(exchange)) is not None:
            if exchange.ticket is not None and exchange.ticket.circuit is circuit:
                break
            if exchange.ticket is not None and not circuit.open:
                break
            exchange.free_permits()
            if self._try_admit(circuit, exchange):
                break
            stop = await self._hold(circuit, exchange, grace_ends)
            if stop is Stop.BREAKER and not circuit.open and circuit.release:
                # Its time ran out in the release, and the upstream may as well have the say.
                return Stop.OVERLOADED if circuit.release.congested(self._loop.time()) else None
            if stop:
                return stop
        return None

    def bars(self, exchange: "Exchange") -> bool:
        """Whether it has opened against a request that has already passed `wait`."""
        circuit = self.circuit_for(exchange)
        if circuit is None or not circuit.open:
            return False
        ticket = exchange.ticket
        return ticket is None or ticket.circuit is not circuit or ticket.release is not None

    def report(self, exchange: "Exchange", attempt: Attempt) -> None:
        failure, ticket, now = attempt.failure, attempt.ticket, self._loop.time()
        sent, path = attempt.started_at, exchange.prefixes
        failed = failure is not None and failure.blames_upstream
        succeeded = attempt.response is not None and not failed
        if ticket is not None:
            ticket.settle()
        if failure is not None and failed:
            self._recent.add(marks(exchange.request.fields, exchange.request.target))
            first, exchange.counted = not exchange.counted, True
            self.streaks.failed(path, sent, now, first=first, timed_out=failure.timed_out)
            if ticket and not ticket.release and ticket.circuit.hopeful:
                self.streaks.reopen(ticket.circuit.key, now)
        elif succeeded:
            self.streaks.succeeded(path, sent, now)
        self.wary = bool(self.streaks.table or self.circuits)
        if not self.circuits and not self.streaks.open:
            return
        self._follow_streaks(path)
        for circuit in filter(None, map(self.circuits.get, path if succeeded else ())):
            circuit.proven = not circuit.open
            if circuit.repeatable:
                circuit.probe_soon()  # an upstream that is only full has just made room
        if ticket is not None:
            if ticket.release and succeeded:
                ticket.release.succeeded(now - sent, now)
            elif ticket.release and failed:
                ticket.release.failed(sent, ticket.level, now)
            ticket.circuit.let_through()

    def _try_admit(self, circuit: Circuit, exchange: "Exchange") -> bool:
        if not circuit.open:
            return circuit.try_admit_newcomer(exchange)
        # Where callers are hardly held, there is no line to draw probes from.
        if self.settings.max_wait >= PROBE_LATEST or circuit.key == ADDRESS or circuit.repeatable:
            return False
        if self._loop.time() - circuit.probed_at < PROBE_LATEST:
            return False
        circuit.admit(exchange)
        self._tick_within(TICK)
        return True

    async def _hold(self, circuit: Circuit, exchange: "Exchange", grace_ends: float) -> Stop | None:
        patience, line = self.patience_left(exchange), circuit.newcomers
        if circuit.open:
            patience, line = min(patience, self.time_left(exchange)), circuit.backlog_for(exchange)
        self._tick_within(TICK)
        patience = max(patience, grace_ends - self._loop.time())
        return await exchange.wait_in(line, patience, Stop.BREAKER)

    def _follow_streaks(self, path: list[str]) -> None:
        """Brings the circuits of these prefixes into line with their streaks."""
        now = self._loop.time()
        for index, prefix in enumerate(path):
            circuit = self.circuits.get(prefix)
            if prefix in self.streaks.open:
                # A prefix that takes over from a shorter one has been failing for as long.
                around = (self.circuits.get(shorter) for shorter in path[index + 1 :])
                since = min((each.opened_at for each in around if each and each.open), default=now)
                self._open(prefix, since).timed_out = self.streaks.open[prefix].timed_out
            elif circuit is not None and circuit.open:
                self._close(circuit)

    def _open(self, key: str, since: float) -> Circuit:
        circuit = self.circuits.get(key)
        if circuit is None:
            circuit = self.circuits[key] = Circuit(key, self._loop.time, since)
        elif circuit.open:
            return circuit
        else:
            circuit.reopen(since)
        self.openings += 1
        self.wary = True
        self._next_probe = self._loop.time() + PROBE_SOONEST
        self._tick_within(TICK)
        log.warning("breaker opened", extra=self._about(circuit))
        self._loop.call_soon(self.on_opening)
        return circuit

    def _close(self, circuit: Circuit) -> None:
        log.info("breaker closed", extra=self._about(circuit))
        # With attempts still under way the upstream was busy, not down: keep what was learnt.
        if self._release is None or not self._release.in_flight:
            self._release = Release(self._loop.time(), self.attempt_timeout)
        circuit.close(self._release)
        circuit.let_through()
        for other in self.circuits.values():
            other.probe_soon()  # what has cured one may have cured them all
        self._tick_within(TICK)

    def _address_up(self) -> None:
        circuit = self.circuits.get(ADDRESS)
        if circuit is not None and circuit.open:
            circuit.proven = True
            self._close(circuit)

    def _tick_within(self, seconds: float) -> None:
        at = self._loop.time() + seconds
        if self._timer is None or at < self._ticks_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer, self._ticks_at = self._loop.call_later(seconds, self._tick), at

    def _tick(self) -> None:
        self._timer, now = None, self._loop.time()
        self.streaks.expire(now)
        for key in list(self.streaks.open):
            self.streaks.end_if_outlasted(key, now)
        for key, circuit in list(self.circuits.items()):
            if circuit.open and key != ADDRESS:
                self._follow_streaks([key])
            elif circuit.open and not circuit.waiting and self._upstream.retired:
                self._upstream.on_recovery.pop(self._address_up, None)
                del self.circuits[key]
            circuit.tick(now)
            if circuit.finished(now):
                del self.circuits[key]
                circuit.let_all_go()
        self._probe(now)
        if self.circuits:
            busy = any(
                each.waiting or now - each.probed_at < IDLE_TICK for each in self.circuits.values()
            )
            self._tick_within(TICK if busy else IDLE_TICK)

    def _probe(self, now: float) -> None:
        """All circuits share one pace, and the young ones, often false alarms, go more often."""

        def pause(circuit: Circuit) -> float:
            return max(PROBE_SOONEST, (now - circuit.opened_at) / 8)

        def desperate(circuit: Circuit) -> bool:
            return now - circuit.opened_at >= self.settings.max_wait / 2

        held = [x for key, x in self.circuits.items() if x.open and x.backlog and key != ADDRESS]
        # A failed probe that cannot be repeated is a failed caller. Circuits that opened together
        # are likely one outage, so those with repeatable requests probe for the others.
        safe = [each.opened_at for each in held if each.repeatable]

        def may_probe(circuit: Circuit) -> bool:
            apart = (abs(at - circuit.opened_at) > TOGETHER for at in safe)
            return bool(circuit.repeatable) or desperate(circuit) or all(apart)

        held = list(filter(may_probe, held))
        due = [each for each in held if each.probed_at == AT_ONCE]
        if held and not due and now >= self._next_probe:
            due = [min(held, key=lambda each: each.probed_at + min(1, pause(each)))]
        for circuit in due:
            interval = min(map(pause, held)) if circuit.repeatable else PROBE_LATEST
            self._next_probe = now + min(PROBE_LATEST, interval) * self._random.uniform(0.8, 1.1)
            circuit.send_probe(self._resemblance, desperate(circuit))

    def _resemblance(self, exchange: "Exchange") -> tuple[int, int]:
        novelty = self._recent.novelty(marks(exchange.request.fields, exchange.request.target))
        return self.streaks.resemblance(exchange.prefixes), -novelty

    def _about(self, circuit: Circuit) -> dict[str, object]:
        key = circuit.key
        scope = {"cause": "unreachable"} if key == ADDRESS else {"prefix": path_of(key)}
        return {"fields": {"route": self._route_name, **scope, "held": circuit.waiting}}
