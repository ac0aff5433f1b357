"""Everything that an attempt must get past: breaker, bulkhead, connection limit and rate limit."""

from typing import TYPE_CHECKING

from proxy.engine.attempt import Attempt
from proxy.engine.breaker import Breaker
from proxy.engine.pacer import Pacer
from proxy.engine.slots import Slots
from proxy.engine.upstream import Upstream
from proxy.policy.outcome import Stop

if TYPE_CHECKING:
    from proxy.engine.exchange import Exchange


class Gate:
    """What it grants goes into `exchange.permits`, and from there to the attempt."""

    __slots__ = ("_counts", "_slots", "_stages", "_upstream", "breaker", "bulkhead", "pacer")

    def __init__(
        self,
        upstream: Upstream,
        breaker: Breaker | None,
        bulkhead: Slots | None,
        pacer: Pacer | None,
        counts: bool,
    ) -> None:
        self.breaker = breaker
        self.bulkhead = bulkhead
        self.pacer = pacer
        self._upstream = upstream
        self._counts = counts
        # Connections come last: they are shared, and a route must not hoard them as it waits.
        stages = (bulkhead, pacer, upstream.connections if counts else None)
        self._stages = tuple(each for each in stages if each is not None)
        self._slots = tuple(each for each in self._stages if isinstance(each, Slots))
        if breaker is not None:
            breaker.on_opening = self._send_back

    def try_enter(self, exchange: "Exchange") -> bool:
        breaker = self.breaker
        if (
            breaker is not None
            and (breaker.wary or self._upstream.down_since is not None)
            and breaker.circuit_for(exchange) is not None
        ):
            return False
        for slots in self._slots:
            if slots.used >= slots.limit:
                return False
        if self.pacer is not None and not self.pacer.try_take():
            return False
        for slots in self._slots:
            slots.used += 1
        exchange.permits = self._slots
        return True

    async def wait(self, exchange: "Exchange") -> Stop | None:
        breaker = self.breaker
        while True:
            if breaker and (stop := await breaker.wait(exchange)):
                exchange.free_permits()
                return stop
            stop = None
            for stage in self._stages:
                if stop := await stage.take(exchange):
                    break
            if not stop and not (breaker and breaker.bars(exchange)):
                return None
            exchange.free_permits()
            if stop and stop is not Stop.BREAKER:
                return stop

    def _send_back(self) -> None:
        """Those who are queueing further on return to the breaker, which has just opened."""
        for exchange in [each for stage in self._stages for each in stage.line]:
            breaker = exchange.route.gate.breaker
            if breaker and breaker is self.breaker and breaker.bars(exchange):
                exchange.wake(Stop.BREAKER)

    def report(self, exchange: "Exchange", attempt: Attempt) -> None:
        failure, breaker = attempt.failure, self.breaker
        if failure is not None and failure.fault and failure.unreachable and self._counts:
            self._upstream.unreachable(attempt.server, failure.fault)
        if self._upstream.sole is None:
            attempt.server.note(failure is not None and failure.blames_upstream, attempt.started_at)
        if breaker is not None and (failure is not None or breaker.wary):
            breaker.report(exchange, attempt)
        if self.pacer is not None and attempt.response is not None and attempt.ended_at is not None:
            refused = attempt.response.status == 429 or bool(failure and failure.too_many)
            self.pacer.rate.answered(refused, attempt.started_at, attempt.ended_at)
