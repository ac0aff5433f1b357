"""The part of a response's body that comes after its head, as a stream with backpressure."""

import asyncio
from collections import deque

from proxy.engine.stream import Broken
from proxy.policy.outcome import Fault
from proxy.policy.settings import KIB

HIGH_WATER = 256 * KIB
JOIN_BELOW = 32 * KIB


class Download:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._pieces: deque[bytes] = deque()
        self._size = 0
        self._paused = False
        self._resumed_at = 0.0
        self._ended = False
        self._fault: Fault | None = None
        self._waiter: asyncio.Future[None] | None = None

    def wanted_since(self, now: float) -> float:
        """The upstream is not silent while it is we who have stopped reading."""
        return now if self._paused else self._resumed_at

    async def read(self) -> bytes:
        while not self._pieces:
            if self._fault is not None:
                raise Broken(self._fault)
            if self._ended:
                return b""
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._size < JOIN_BELOW:
            data = b"".join(self._pieces)
            self._pieces.clear()
        else:
            data = self._pieces.popleft()
        self._size -= len(data)
        if self._paused and not self._pieces:
            self._resume()
        return data

    def feed(self, data: bytes) -> None:
        self._pieces.append(data)
        self._size += len(data)
        if self._size > HIGH_WATER and not self._paused:
            self._paused = True
            self._transport.pause_reading()
        self._wake()

    def end(self, fault: Fault | None = None) -> None:
        """After this the connection may serve another request, and is no longer touched."""
        self._ended, self._fault = True, fault
        if self._paused:
            self._resume()
        self._wake()

    def _resume(self) -> None:
        self._paused, self._resumed_at = False, asyncio.get_running_loop().time()
        if not self._transport.is_closing():
            self._transport.resume_reading()

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
