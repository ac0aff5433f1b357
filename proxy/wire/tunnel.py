"""Bytes pass both ways as they are, from one transport to another: after a 101, and for `tcp`."""

import asyncio
from collections.abc import Callable
from typing import NamedTuple

from proxy.message.quota import Charge
from proxy.wire.net.channel import Channel, close_when_flushed, shut_sending


class Arrived(NamedTuple):
    """A connection, and what has been read from it so far."""

    channel: Channel
    early: bytes
    at_eof: bool = False


async def splice(
    near: Arrived, far: Arrived, idle: float | None, on_far_end: Callable[[], object] | None = None
) -> None:
    """Until both have ended, one is lost, or they are idle. It leaves the closing to its caller.

    `on_far_end` is called if the far side is the first to end.
    """
    if near.channel.transport.is_closing() or far.channel.transport.is_closing():
        near.channel.write(far.early)
        return
    loop = asyncio.get_running_loop()
    ended: asyncio.Future[None] = loop.create_future()
    one, other = End(near.channel, ended, None), End(far.channel, ended, on_far_end)
    one.twin, other.twin = other, one
    for end, side in ((one, near), (other, far)):
        if not side.at_eof:
            end.resume_reading()
    for end, side in ((one, near), (other, far)):
        if side.early:
            end.data_received(side.early)
        if side.at_eof:
            end.eof_received()
    del near, far, side  # a tunnel can last for days, and their early bytes need not
    if idle is None:
        await ended
        return
    while not ended.done():
        if (left := max(one.active_at, other.active_at) + idle - loop.time()) <= 0:
            break
        await asyncio.wait([ended], timeout=left)


class Upgraded:
    """The `stream` of a 101: the upstream's connection, paused, and what came after the head."""

    def __init__(self, upstream: Channel, early: bytes, take_over: Callable[[], None]) -> None:
        self._upstream = upstream
        self._early = early
        self._take_over = take_over
        self.charge = Charge(upstream.memory, len(early))

    async def read(self) -> bytes:
        return b""

    async def splice(self, caller: Channel, early: bytes, at_eof: bool, idle: float | None) -> None:
        upstream = self._upstream
        if not (upstream.transport.is_closing() or caller.transport.is_closing()):
            self._take_over()
        splicing = splice(Arrived(caller, early, at_eof), Arrived(upstream, self._early), idle)
        self._early = early = b""
        self.charge.free()
        try:
            await splicing
        finally:
            close_when_flushed(upstream.transport, idle)


class End(Channel):
    """It takes the place of a connection's protocol, which still hears of its loss."""

    __slots__ = ("_clock", "_ended", "_former", "_on_first_end", "active_at", "at_eof", "twin")
    twin: "End"

    def __init__(
        self,
        former: Channel,
        ended: "asyncio.Future[None]",
        on_first_end: Callable[[], object] | None,
    ) -> None:
        super().__init__(former.memory)
        self.transport = former.transport
        self._former = former
        self._ended = ended
        self._on_first_end = on_first_end
        self._clock = ended.get_loop().time
        self.active_at = self._clock()
        self.at_eof = False
        self.blocked = former.blocked
        self.transport.set_protocol(self)

    def data_received(self, data: bytes) -> None:
        self.active_at, twin = self._clock(), self.twin
        twin.write(data)
        if twin.blocked:
            self.pause_reading()

    def eof_received(self) -> bool:
        self.at_eof, other = True, self.twin.transport
        self._tell_if_first()
        if self.twin.at_eof or other.is_closing() or not other.can_write_eof():
            self._end()
        else:
            shut_sending(other)
        return self.transport.can_write_eof()

    def resume_writing(self) -> None:
        super().resume_writing()
        if not self.twin.at_eof:
            self.twin.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._tell_if_first()
        self._end()
        del self.twin  # which refers back to this
        self._former.connection_lost(exc)

    def _tell_if_first(self) -> None:
        if self._on_first_end is not None and not (self.twin.at_eof or self._ended.done()):
            self._on_first_end()

    def _end(self) -> None:
        if not self._ended.done():
            self._ended.set_result(None)
