"""After a 101, bytes pass both ways as they are, straight from one transport to the other."""

import asyncio
import contextlib
from collections.abc import Callable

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


def _abort_if_stuck(transport: asyncio.Transport, patience: float, waited: float) -> None:
    if not transport.get_write_buffer_size():
        return
    if waited >= patience:
        transport.abort()
    else:
        asyncio.get_running_loop().call_later(1, _abort_if_stuck, transport, patience, waited + 1)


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
        if upstream.is_closing() or caller.is_closing():
            if not caller.is_closing():
                caller.write(self._early)
            return
        self._take_over()
        loop = asyncio.get_running_loop()
        ended: asyncio.Future[None] = loop.create_future()
        near, far = End(caller, upstream, ended), End(upstream, caller, ended)
        near.twin, far.twin = far, near
        try:
            caller.resume_reading()
            upstream.resume_reading()
            near.data_received(early)
            far.data_received(self._early)
            while not ended.done():
                left = idle and max(near.active_at, far.active_at) + idle - loop.time()
                if left is not None and left <= 0:
                    break
                await asyncio.wait([ended], timeout=left)
        finally:
            close_when_flushed(upstream, idle)


class End(asyncio.Protocol):
    twin: "End"

    def __init__(
        self, transport: asyncio.Transport, other: asyncio.Transport, ended: "asyncio.Future[None]"
    ) -> None:
        self._other = other
        self._half_closes = transport.can_write_eof()
        self._ended = ended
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
        self._end()
        self._former.connection_lost(exc)

    def _end(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)
