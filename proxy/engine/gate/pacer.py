"""The queues in which callers wait their turn under a route's rate limit."""

import asyncio
from collections import OrderedDict

from proxy.engine.gate.claim import Claim, Queue
from proxy.message.heads import Request
from proxy.policy.credentials import credential_of
from proxy.policy.outcome import Stop
from proxy.policy.rate import TICK, AdaptiveRate, Rate
from proxy.policy.settings import RateLimit

# Of one route. Past it, the one that has been quiet for longest starts afresh.
MOST_OWNERS = 4096


class Pacer:
    def __init__(self, per_second: float | None) -> None:
        self.rate = Rate(per_second) if per_second else AdaptiveRate()
        self.queue = Queue()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    @property
    def has_turn(self) -> bool:
        return not self.queue and self.rate.has_turn(self._loop.time())

    def try_take(self) -> bool:
        return not self.queue and self.rate.take(self._loop.time())

    async def take(self, claim: Claim) -> Stop | None:
        if self.try_take():
            return None
        wait = self.rate.least_wait(0 if claim.retry else len(self.queue), self._loop.time())
        if wait > min(claim.rate_patience - claim.paced, claim.time_left()):
            return Stop.RATE_LIMIT
        self._schedule()
        return await claim.wait_for_turn(self.queue)

    def succeeded(self, sent: float, now: float) -> None:
        self.rate.succeeded(sent, now)

    def refused(self, wait: float, now: float) -> None:
        self.rate.refused(wait, now)

    def retry_after(self) -> float:
        return self.rate.least_wait(len(self.queue), self._loop.time())

    def _schedule(self) -> None:
        if self._timer is None:
            wait = max(TICK, self.rate.next_turn - self._loop.time())
            self._timer = self._loop.call_later(wait, self._serve)

    def _serve(self) -> None:
        self._timer = None
        while self.queue and self.rate.take(self._loop.time()):
            while self.queue and not self.queue.popitem(last=False)[0].wake():
                pass
        if self.queue:
            self._schedule()


class Pacers:
    """One for each owner of requests, one that is common to all, or both."""

    def __init__(self, limit: RateLimit) -> None:
        self._per_second, self._scope = limit.per_second, limit.scope
        self._by_owner: OrderedDict[int, Pacer] = OrderedDict()
        # A limit that is common to many owners may refuse each too seldom for it to learn.
        has_common = self._scope == "route" or limit.per_second is None
        self.common = self._make() if has_common else None

    @property
    def all(self) -> list[Pacer]:
        return [*self._by_owner.values(), *filter(None, [self.common])]

    def own(self, request: Request) -> Pacer | None:
        if self._scope == "route":
            return None
        if self._scope == "credential":
            return self._of(self._digest(credential_of(request.headers.packed, request.target)))
        return self._of(self._digest(request.headers.joined(self._scope)))

    def try_take(self, own: Pacer | None) -> bool:
        """A turn under both rates, or under neither."""
        if own is None or self.common is None:
            pacer = own or self.common
            return pacer is None or pacer.try_take()
        return own.has_turn and self.common.try_take() and own.try_take()

    def succeeded(self, own: Pacer | None, sent: float, now: float) -> None:
        if own is not None:
            own.succeeded(sent, now)
        if self.common is not None:
            self.common.succeeded(sent, now)

    def refused(self, own: Pacer | None, wait: float, now: float) -> None:
        """Only an owner's first refusal says anything about the others."""
        if self.common is not None and not (own and own.rate.in_question):
            self.common.refused(0 if own else wait, now)
        if own is not None:
            own.refused(wait, now)

    def _of(self, owner: int) -> Pacer:
        if (pacer := self._by_owner.get(owner)) is None:
            pacer = self._by_owner[owner] = self._make(owner)
            if len(self._by_owner) > MOST_OWNERS:
                self._by_owner.popitem(last=False)
        self._by_owner.move_to_end(owner)
        return pacer

    def _digest(self, owner: object) -> int:
        return hash(owner)  # so that no secret is kept

    def _make(self, owner: int = 0) -> Pacer:
        return Pacer(self._per_second)
