"""Either end of a relayed connection, until the tunnel takes over."""

import asyncio

from proxy.message.quota import Charge, Memory
from proxy.policy.settings import KIB
from proxy.wire.net.channel import Channel
from proxy.wire.tunnel import Arrived

# A client's close is seen at once only while we read, and it seldom sends more before an answer.
MOST_EARLY = 64 * KIB


class Side(Channel):
    __slots__ = ("_charge", "_news", "broken", "closed", "early", "ended")

    def __init__(self, memory: Memory, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(memory)
        self.early = b""
        self.broken = False
        self.ended: asyncio.Future[None] = loop.create_future()  # it will send no more
        self.closed: asyncio.Future[None] = loop.create_future()
        self._charge = Charge(memory)
        self._news: asyncio.Event | None = None  # for `first_bytes`

    def data_received(self, data: bytes) -> None:
        self.early += data
        self._charge.resize(len(self.early))
        if self._news is not None:
            self._news.set()
        if len(self.early) >= min(MOST_EARLY, self.memory.read_size()):
            self.pause_reading()

    def eof_received(self) -> bool:
        if not self.ended.done():
            self.ended.set_result(None)
        if self._news is not None:
            self._news.set()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        self.broken = exc is not None
        super().connection_lost(exc)
        self._charge.free()
        self.eof_received()
        if not self.closed.cancelled():  # along with a task that awaited it
            self.closed.set_result(None)

    async def first_bytes(self, count: int) -> bytes:
        """Fewer if no more can come. They are still passed on."""
        while len(self.early) < count and not self.ended.done() and self.transport.is_reading():
            self._news = asyncio.Event()
            await self._news.wait()
        return self.early[:count]

    def hand_over(self) -> Arrived:
        early, self.early = self.early, b""
        self._charge.free()
        return Arrived(self, early, self.ended.done())
