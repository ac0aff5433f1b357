"""One route's way through the gate."""

from proxy.engine.gate.breaker import Breaker
from proxy.engine.gate.claim import Claim, Permit
from proxy.engine.gate.pacer import Pacer, Pacers
from proxy.engine.gate.slots import Slots
from proxy.policy.breaker.visit import Visit
from proxy.policy.outcome import Stop


class Gate:
    __slots__ = ("_slots", "_stages", "breaker", "bulkhead", "pacers")

    def __init__(
        self,
        breaker: Breaker | None,
        bulkhead: Slots | None,
        pacers: Pacers | None,
        connections: Slots | None,
    ) -> None:
        self.breaker = breaker
        self.bulkhead = bulkhead
        self.pacers = pacers
        pacer = pacers.common if pacers else None
        # Connections come last: they are shared, and a route must not hoard them as it waits.
        self._stages = tuple(each for each in (bulkhead, pacer, connections) if each is not None)
        self._slots = tuple(each for each in self._stages if isinstance(each, Slots))

    def try_enter(self, own: Pacer | None, visit: Visit | None = None) -> tuple[Permit, ...] | None:
        """The way in that never waits. While the breaker is `holding`, only a hedge can use it."""
        breaker = self.breaker
        if (
            breaker is not None
            and (breaker.machine.holding or breaker.down_since is not None)
            and (visit is None or breaker.bars(visit))
        ):
            return None
        for slots in self._slots:
            if slots.used >= slots.limit:
                return None
        if self.pacers is not None and not self.pacers.try_take(own):
            return None
        for slots in self._slots:
            slots.used += 1
        return self._slots

    def retry_after(self, own: Pacer | None) -> float:
        pacers = own, self.pacers.common if self.pacers else None
        return max((each.retry_after() for each in pacers if each is not None), default=0)

    async def enter(self, claim: Claim, own: Pacer | None) -> Stop | None:
        """Whatever happens, the caller of this owns `claim.permits`."""
        breaker, visit = self.breaker, claim.visit
        if breaker is None or visit is None:
            return await self._pass_stages(claim, own)
        while True:
            if stop := await breaker.take(claim, visit):
                return stop
            breaker.further_on[visit] = claim
            try:
                stop = await self._pass_stages(claim, own)
            finally:
                del breaker.further_on[visit]
            if stop and stop is not Stop.BREAKER:
                return stop
            if not stop and not (claim.waited and breaker.bars(visit)):
                return None
            claim.free()  # the breaker has opened meanwhile

    async def _pass_stages(self, claim: Claim, own: Pacer | None) -> Stop | None:
        # Its owner's turn comes first, so that it holds nothing that is shared while it waits.
        for stage in self._stages if own is None else (own, *self._stages):
            if stop := await stage.take(claim):
                return stop
        return None
