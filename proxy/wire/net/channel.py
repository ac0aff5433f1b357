"""What every connection of the data path shares: reads and writes that count against memory."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Sequence
from typing import cast

from proxy.message.quota import Memory

FLUSH_LIMIT = 900.0


class Channel(asyncio.BufferedProtocol):
    """A plain `Protocol` must take whatever one read brings, which can be 256 KiB on each of
    thousands of connections. This one reads only as much as there is room for.
    """

    # An instance's dictionary would cost each connection 400 bytes, and each request 2 us.
    __slots__ = ("_drained", "_unsent", "blocked", "expected", "memory", "transport")

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.expected = 0  # bytes that are known to come next, and need no parsing
        self._unsent = 0
        self._drained: asyncio.Future[None] | None = None
        self.blocked = False  # the kernel has not taken all that was written

    def data_received(self, data: bytes) -> None:
        raise NotImplementedError

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(0)

    def connection_lost(self, exc: Exception | None) -> None:
        if self.blocked:
            Channel.resume_writing(self)

    def get_buffer(self, sizehint: int) -> memoryview:
        memory = self.memory
        if memory.used <= memory.ample and not self.expected:
            return memory.scratch
        return memory.room_for(self.expected)

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(self.memory.buffer[:nbytes])

    def write(self, data: bytes) -> None:
        """It never waits. A writer with more to send should `drain` first."""
        if not self.transport.is_closing():  # or uvloop would raise
            self.transport.write(data)
            if self.blocked:
                self._unsent += len(data)
                self.memory.add(len(data))

    def write_pieces(self, pieces: Sequence[bytes | memoryview]) -> None:
        """As `write`, for data so large that joining it would cost more than it saves."""
        send_pieces(self.transport, pieces)
        if self.blocked:
            self._unsent += (size := sum(map(len, pieces)))
            self.memory.add(size)

    async def drain(self) -> None:
        """Until it is no longer `blocked`, which is also so once it is lost."""
        if self.blocked:
            self._drained = asyncio.get_running_loop().create_future()
            await self._drained

    def pause_writing(self) -> None:
        self.blocked = True

    def resume_writing(self) -> None:
        self.memory.give_back(self._unsent)
        drained, self._drained, self._unsent, self.blocked = self._drained, None, 0, False
        if drained is not None and not drained.done():
            drained.set_result(None)

    def pause_reading(self) -> None:
        if not self.transport.is_closing():
            self.transport.pause_reading()

    def resume_reading(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()


def send_pieces(transport: asyncio.Transport, pieces: Sequence[bytes | memoryview]) -> None:
    """Some releases of asyncio 3.12 and 3.13 spin on an empty piece, and do not pause a protocol
    in `writelines`. Setting the limit again makes them pause it.
    """
    if not transport.is_closing():
        transport.writelines(list(filter(None, pieces)))
        if transport.get_write_buffer_size():
            transport.set_write_buffer_limits(0)


def close_when_flushed(transport: asyncio.Transport, patience: float | None) -> None:
    """`close` alone waits for ever on a peer that has stopped reading."""
    if transport.is_closing():
        return
    transport.close()
    if transport.get_write_buffer_size():
        _abort_if_stuck(transport, patience or FLUSH_LIMIT, 0)


def shut_sending(transport: asyncio.Transport) -> None:
    with contextlib.suppress(OSError):  # the peer has reset it, which the next read will show
        transport.write_eof()


def reset_on_close(transport: asyncio.Transport) -> None:
    """The peer will see an error, and not the end of the stream."""
    if (sock := transport.get_extra_info("socket")) is not None:
        with contextlib.suppress(OSError, ValueError):  # it has closed already
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def reset(transport: asyncio.Transport) -> None:
    if not transport.is_closing() or transport.get_write_buffer_size():
        reset_on_close(transport)
        transport.abort()


def _abort_if_stuck(transport: asyncio.Transport, patience: float, waited: float) -> None:
    if not transport.get_write_buffer_size():
        return
    if waited >= patience:
        reset(transport)
    else:
        asyncio.get_running_loop().call_later(1, _abort_if_stuck, transport, patience, waited + 1)


def peer_of(transport: asyncio.BaseTransport) -> str | None:
    name = transport.get_extra_info("peername")
    return name[0].removeprefix("::ffff:") if isinstance(name, tuple) else None
