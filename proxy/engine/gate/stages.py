"""One route's way through the gate."""

from proxy.engine.gate.breaker import Breaker
from proxy.engine.gate.claim import Claim, Permit
from proxy.engine.gate.pacer import Pacer
from proxy.engine.gate.slots import Slots
from proxy.policy.breaker.visit import Visit
from proxy.policy.outcome import Stop


class Gate:
    __slots__ = ("_slots", "_stages", "breaker", "bulkhead", "pacer")

    def __init__(
        self,
        breaker: Breaker | None,
        bulkhead: Slots | None,
        pacer: Pacer | None,
        connections: Slots | None,
    ) -> None:
        self.breaker = breaker
        self.bulkhead = bulkhead
        self.pacer = pacer
        # Connections come last: they are shared, and a route must not hoard them as it waits.
        self._stages = tuple(each for each in (bulkhead, pacer, connections) if each is not None)
        self._slots = tuple(each for each in self._stages if isinstance(each, Slots))

    def try_enter(self, visit: Visit | None = None) -> tuple[Permit, ...] | None:
        """The way in that never waits. Without `visit` it is open only while all is well."""
        breaker = self.breaker
        if (
            breaker is not None
            and (breaker.machine.watching or breaker.down_since is not None)
            and (visit is None or breaker.bars(visit))
        ):
            return None
        for slots in self._slots:
            if slots.used >= slots.limit:
                return None
        if self.pacer is not None and not self.pacer.try_take():
            return None
        for slots in self._slots:
            slots.occupy()
        return self._slots

    async def enter(self, claim: Claim) -> Stop | None:
        """Whatever happens, the caller of this owns `claim.permits`."""
        breaker, visit = self.breaker, claim.visit
        if breaker is None or visit is None:
            return await self._pass_stages(claim)
        while True:
            if stop := await breaker.take(claim, visit):
                return stop
            breaker.further_on[visit] = claim
            try:
                stop = await self._pass_stages(claim)
            finally:
                del breaker.further_on[visit]
            if stop and stop is not Stop.BREAKER:
                return stop
            if not stop and not (claim.waited and breaker.bars(visit)):
                return None
            claim.free()  # the breaker has opened meanwhile

    async def _pass_stages(self, claim: Claim) -> Stop | None:
        for stage in self._stages:
            if stop := await stage.take(claim):
                return stop
        return None
