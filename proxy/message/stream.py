"""A body as it arrives."""

import asyncio
from typing import Protocol

from proxy.message.quota import Memory
from proxy.policy.outcome import Fault


class Broken(Exception):
    """A body ended before it was whole."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.detail)
        self.fault = fault


class Stream(Protocol):
    async def read(self) -> bytes:
        """What has arrived, or nothing at the end. Raises `Broken`. Safe to cancel."""


class Pieces:
    """A large body that is all here, as a stream, so that it goes at its reader's pace."""

    def __init__(self, body: bytes | bytearray, memory: Memory) -> None:
        self._rest = memoryview(body)
        self._memory = memory

    async def read(self) -> bytes:
        await asyncio.sleep(0)  # or a quick reader would have the event loop to itself
        size = self._memory.read_size()
        piece, self._rest = self._rest[:size], self._rest[size:]
        return piece.tobytes()
