"""The line in which callers wait their turn under a route's rate limit."""

import asyncio
from collections import OrderedDict
from typing import TYPE_CHECKING

from proxy.policy.outcome import Stop
from proxy.policy.rate import AdaptiveRate, Rate
from proxy.policy.settings import RateLimit

if TYPE_CHECKING:
    from proxy.engine.exchange import Exchange


class Pacer:
    def __init__(self, limit: RateLimit) -> None:
        self.rate = Rate(limit.per_second) if limit.per_second else AdaptiveRate()
        self.line: OrderedDict[Exchange, None] = OrderedDict()
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.TimerHandle | None = None

    def try_take(self) -> bool:
        return not self.line and self.rate.take(self._loop.time())

    async def take(self, exchange: "Exchange") -> Stop | None:
        if self.try_take():
            return None
        ledger, began = exchange.ledger, self._loop.time()
        first = ledger.retries > 0  # a retry has waited once already
        patience = exchange.route.policy.retry.max_retry_after - ledger.told_to_wait
        wait = self.rate.least_wait(0 if first else len(self.line), began)
        if wait > min(patience, exchange.time_left()):
            return Stop.RATE_LIMIT
        self._schedule()
        stop = await exchange.wait_in(self.line, patience, Stop.RATE_LIMIT, first=first)
        ledger.told_to_wait += self._loop.time() - began
        return stop

    def retry_after(self) -> float:
        return self.rate.least_wait(len(self.line), self._loop.time())

    def _schedule(self) -> None:
        if self._timer is None:
            wait = max(0.001, self.rate.next_turn - self._loop.time())
            self._timer = self._loop.call_later(wait, self._serve)

    def _serve(self) -> None:
        self._timer = None
        while self.line and self.rate.take(self._loop.time()):
            while self.line and not self.line.popitem(last=False)[0].wake():
                pass
        if self.line:
            self._schedule()
