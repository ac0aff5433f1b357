"""A body on its way from a connection to its reader. The sender waits while the reader does."""

import asyncio
from typing import Protocol

from proxy.message.quota import Memory
from proxy.message.stream import Broken
from proxy.policy.outcome import Fault


class Sender(Protocol):
    def pause_reading(self) -> None: ...

    def resume_reading(self) -> None: ...


class Pipe:
    """What it has handed out counts as memory until the next read, as the reader still holds it."""

    __slots__ = (
        "_arrived",
        "_fault",
        "_handed_out",
        "_memory",
        "_paused",
        "_pieces",
        "_resumed_at",
        "_sender",
        "_waiter",
    )

    def __init__(self, sender: Sender, memory: Memory, handed_out: int = 0) -> None:
        self._sender: Sender | None = sender  # until the end
        self._memory = memory
        self._pieces: list[bytes] = []
        self._arrived = 0
        self._handed_out = handed_out
        self._paused = False
        self._resumed_at = 0.0
        self._fault: Fault | None = None
        self._waiter: asyncio.Future[None] | None = None
        memory.add(handed_out)

    def wanted_since(self, now: float) -> float:
        """The sender is not silent while it is we who have stopped reading."""
        return now if self._paused else self._resumed_at

    async def read(self) -> bytes:
        self._memory.give_back(self._handed_out)
        self._handed_out = 0
        while not self._pieces:
            if self._fault is not None:
                raise Broken(self._fault)
            if self._sender is None:
                return b""
            self._resume()
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        data = b"".join(self._pieces)
        self._pieces.clear()
        self._handed_out, self._arrived = self._arrived, 0
        return data

    def feed(self, data: bytes, cost: int) -> None:
        """`cost` is at least its size, and includes any framing, since that took time to read."""
        if not data or self._sender is None:
            return
        self._pieces.append(data)
        self._arrived += cost
        self._memory.add(cost)
        if not self._paused and self._arrived >= self._memory.read_size():
            self._paused = True
            self._sender.pause_reading()
        self._wake()

    def end(self, fault: Fault | None = None) -> None:
        """After this the sender may serve another message, and is no longer touched."""
        if self._sender is not None:
            self._resume()
            self._sender, self._fault = None, fault
            self._wake()

    def free(self) -> None:
        """Drops what is unread."""
        self.end(Fault.CUT_SHORT)
        if self._pieces:
            self._pieces.clear()
            self._fault = Fault.CUT_SHORT
        self._memory.give_back(self._arrived + self._handed_out)
        self._arrived = self._handed_out = 0

    def _resume(self) -> None:
        if self._paused and self._sender is not None:
            self._paused, self._resumed_at = False, asyncio.get_running_loop().time()
            self._sender.resume_reading()

    def _wake(self) -> None:
        waiter, self._waiter = self._waiter, None
        if waiter is not None and not waiter.done():
            waiter.set_result(None)
