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

    __slots__ = ("_counts", "_slots", "_upstream", "breaker", "bulkhead", "pacer")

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
        self._slots = (*([bulkhead] if bulkhead else []), *([upstream.connections] * counts))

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
            stop = await breaker.wait(exchange) if breaker else None
            # Connections come last: they are shared, and a route must not hoard them as it waits.
            for stage in (self.bulkhead, self.pacer, self._counts and self._upstream.connections):
                if stage and not stop:
                    stop = await stage.take(exchange)
            if not stop and not (breaker and breaker.bars(exchange)):
                return None
            exchange.free_permits()
            if stop:
                return stop

    def report(self, exchange: "Exchange", attempt: Attempt) -> None:
        failure, breaker = attempt.failure, self.breaker
        if failure is not None and failure.fault and failure.unreachable and self._counts:
            self._upstream.unreachable(attempt.server, failure.fault)
        if breaker is not None and (failure is not None or breaker.wary):
            breaker.report(exchange, attempt)
        if self.pacer is not None and attempt.response is not None and attempt.ended_at is not None:
            refused = attempt.response.status == 429 or bool(failure and failure.too_many)
            self.pacer.rate.answered(refused, attempt.started_at, attempt.ended_at)
