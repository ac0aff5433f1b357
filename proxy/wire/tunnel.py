"""Bytes pass both ways as they are, from one transport to another: after a 101, and for `tcp`."""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Callable
from typing import NamedTuple

FLUSH_LIMIT = 900.0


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
        transport.abort()
    else:
        asyncio.get_running_loop().call_later(1, _abort_if_stuck, transport, patience, waited + 1)


class Arrived(NamedTuple):
    """A transport, and what has been read from it so far."""

    transport: asyncio.Transport
    early: bytes
    at_eof: bool = False


async def splice(
    near: Arrived, far: Arrived, idle: float | None, on_far_end: Callable[[], object] | None = None
) -> None:
    """Until both have ended, one is lost, or they are idle. It leaves the closing to its caller.

    `on_far_end` is called if the far side is the first to end.
    """
    if near.transport.is_closing() or far.transport.is_closing():
        if not near.transport.is_closing():
            near.transport.write(far.early)
        return
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[None] = loop.create_future()
    one = End(near.transport, far.transport, ended, None)
    other = End(far.transport, near.transport, ended, on_far_end)
    one.twin, other.twin = other, one
    for side in (near, far):
        if not side.at_eof:
            side.transport.resume_reading()
    for end, side in ((one, near), (other, far)):
        end.data_received(side.early)
        if side.at_eof:
            end.eof_received()
    del near, far, side  # a tunnel can last for days, and their early bytes need not
    while not ended.done():
        left = idle and max(one.active_at, other.active_at) + idle - loop.time()
        if left is not None and left <= 0:
            break
        await asyncio.wait([ended], timeout=left)


class Upgraded:
    """The `stream` of a 101: the upstream's transport, paused, and what came after the head."""

    def __init__(
        self, transport: asyncio.Transport, early: bytes, take_over: Callable[[], None]
    ) -> None:
        self._transport = transport
        self._early = early
        self._take_over = take_over

    async def read(self) -> bytes:
        return b""

    async def splice(self, caller: asyncio.Transport, early: bytes, idle: float | None) -> None:
        upstream = self._transport
        if not (upstream.is_closing() or caller.is_closing()):
            self._take_over()
        try:
            await splice(Arrived(caller, early), Arrived(upstream, self._early), idle)
        finally:
            close_when_flushed(upstream, idle)


class End(asyncio.Protocol):
    twin: "End"

    def __init__(
        self,
        transport: asyncio.Transport,
        other: asyncio.Transport,
        ended: "asyncio.Future[None]",
        on_first_end: Callable[[], object] | None,
    ) -> None:
        self._other = other
        self._half_closes = transport.can_write_eof()
        self._ended = ended
        self._on_first_end = on_first_end
        self._clock = asyncio.get_running_loop().time
        self._former = transport.get_protocol()
        self.active_at = self._clock()
        self.at_eof = False
        transport.set_protocol(self)

    def data_received(self, data: bytes) -> None:
        self.active_at = self._clock()
        if not self._other.is_closing():
            self._other.write(data)

    def eof_received(self) -> bool:
        self.at_eof = True
        self._tell_if_first()
        if self.twin.at_eof or self._other.is_closing():
            self._end()
        elif self._other.can_write_eof():
            shut_sending(self._other)
        else:
            self._end()  # TLS has no half-close
        return self._half_closes

    def pause_writing(self) -> None:
        if not self._other.is_closing():
            self._other.pause_reading()

    def resume_writing(self) -> None:
        if not self._other.is_closing() and not self.twin.at_eof:
            self._other.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._tell_if_first()
        self._end()
        self._former.connection_lost(exc)

    def _tell_if_first(self) -> None:
        if self._on_first_end is not None and not (self.twin.at_eof or self._ended.done()):
            self._on_first_end()

    def _end(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)
