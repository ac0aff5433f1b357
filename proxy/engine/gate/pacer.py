"""The queue in which callers wait their turn under a route's rate limit."""

import asyncio

from proxy.engine.gate.claim import Claim, Queue
from proxy.policy.outcome import Stop
from proxy.policy.rate import AdaptiveRate, Rate
from proxy.policy.settings import RateLimit


class Pacer:
    def __init__(self, limit: RateLimit) -> None:
        self.rate = Rate(limit.per_second) if limit.per_second else AdaptiveRate()
        self.queue = Queue()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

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

    def retry_after(self) -> float:
        return self.rate.least_wait(len(self.queue), self._loop.time())

    def _schedule(self) -> None:
        if self._timer is None:
            wait = max(0.001, self.rate.next_turn - self._loop.time())
            self._timer = self._loop.call_later(wait, self._serve)

    def _serve(self) -> None:
        self._timer = None
        while self.queue and self.rate.take(self._loop.time()):
            while self.queue and not self.queue.popitem(last=False)[0].wake():
                pass
        if self.queue:
            self._schedule()
