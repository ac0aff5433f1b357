"""A fixed ceiling on attempts in flight, with a bounded queue: the bulkhead and max_connections."""

from collections import OrderedDict
from typing import TYPE_CHECKING

from proxy.engine.waiter import FOREVER
from proxy.policy.outcome import Stop

if TYPE_CHECKING:
    from proxy.engine.exchange import Exchange


class Slots:
    """A freed slot goes straight to a waiter, so there is room only while nobody waits."""

    __slots__ = ("limit", "line", "max_waiting", "used")

    def __init__(self, limit: int, max_waiting: float = FOREVER) -> None:
        self.limit = limit
        self.max_waiting = max_waiting
        self.used = 0
        self.line: OrderedDict[Exchange, None] = OrderedDict()

    async def take(self, exchange: "Exchange") -> Stop | None:
        if self.used < self.limit:
            self._grant(exchange)
            return None
        if len(self.line) >= self.max_waiting:
            return Stop.OVERLOADED
        patience = exchange.route.policy.timeout.idle or FOREVER
        return await exchange.wait_in(self.line, patience, Stop.OVERLOADED)

    def free(self) -> None:
        self.used -= 1
        if self.line:
            self._admit()

    def resize(self, limit: int, max_waiting: float) -> None:
        self.limit, self.max_waiting = limit, max_waiting
        self._admit()

    def _admit(self) -> None:
        while self.line and self.used < self.limit:
            exchange, _ = self.line.popitem(last=False)
            if exchange.wake():
                self._grant(exchange)

    def _grant(self, exchange: "Exchange") -> None:
        self.used += 1
        exchange.permits += (self,)
