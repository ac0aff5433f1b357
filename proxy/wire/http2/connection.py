"""A session on a socket, and streams that can wait: what the two ends of HTTP/2 have in common."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Protocol

from proxy.message.body import PIECE_OVERHEAD
from proxy.message.pipe import Pipe
from proxy.message.quota import LEAST_READ, Charge, Quotas
from proxy.wire.batching import batcher_of
from proxy.wire.http2.frames import FRAME_SIZE, Code, Violation
from proxy.wire.http2.session import Session
from proxy.wire.http2.streams import Stream
from proxy.wire.http2.turns import turn_of
from proxy.wire.net.channel import Channel


class Connection(Channel):
    """It never stops reading for one stream's sake: their windows hold the peer back."""

    def __init__(self, quotas: Quotas, accept: Callable[[int], Stream] | None) -> None:
        super().__init__(quotas.memory)
        self.loop = asyncio.get_running_loop()
        self.batcher = batcher_of(self.loop)
        self.heard_at = self.loop.time()
        self.session = Session(quotas, accept, self.heard_at)
        self.ignores_input = False
        self.sending_shut = False  # the transport would then raise on a write
        self.waiting: OrderedDict[Stream, None] = OrderedDict()  # for its window or its socket
        self._flush_due = self._behind = False
        self._gathered = 0  # bytes that have been read since the streams were last advanced
        self._turn = turn_of(self.loop)
        self._charge = Charge(quotas.memory)

    def violated(self, violation: Violation) -> None:
        raise NotImplementedError

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(self.memory.scratch[:nbytes])  # the session copies it

    def data_received(self, data: bytes | memoryview) -> None:
        if self.ignores_input:
            return
        session, self.heard_at = self.session, self.loop.time()
        before = len(session.streams)
        try:
            behind = session.receive(data, self.heard_at, self._turn.share())
            if (opened := len(session.streams) - before) > 0:
                self._turn.count(opened)
            if behind or len(data) < len(self.memory.scratch):
                self._advance_streams()
            else:
                # After a full read more will follow. A stream that gets all of it in one piece
                # need not copy it a second time.
                self._gathered += len(data)
                self.batcher.step(self._advance_gathered)
        except Violation as violation:
            self.ignores_input, behind, session.unread = True, False, b""
            self.violated(violation)
        self._charge.resize(len(session.unread) + session.unfinished_head + self._gathered)
        if behind:
            self._turn.behind += 1
            self.pause_reading()
            self.batcher.step(self._catch_up)
        elif self._behind:
            self.resume_reading()
        self._behind = behind
        if self.waiting:
            self._wake_waiting()
        if session.pending:
            self.flush_soon()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._wake_waiting()

    def connection_lost(self, exc: Exception | None) -> None:
        """What was left for a later turn is read first: it may be answers, or a GOAWAY."""
        while (self._behind or self._gathered) and not self.ignores_input:
            self.data_received(b"")
        self.ignores_input = True
        self._charge.free()
        super().connection_lost(exc)

    def flush_soon(self) -> None:
        if not self._flush_due:
            self._flush_due = True
            self.batcher.post(self.flush, b"")

    def flush(self, _: bytes = b"") -> None:
        self._flush_due, pending = False, self.session.pending
        if pending:
            data = b"".join(pending)
            pending.clear()
            if not self.sending_shut:
                self.write(data)

    def flush_large(self) -> None:
        pieces = self.session.pending.copy()
        self.session.pending.clear()
        if not self.sending_shut:
            self.write_pieces(pieces)

    def _catch_up(self) -> None:
        self._turn.behind -= 1
        if self._behind:
            self.data_received(b"")

    def _advance_gathered(self) -> None:
        if self._gathered:
            self.data_received(b"")

    def _advance_streams(self) -> None:
        touched, self.session.touched, self._gathered = self.session.touched, {}, 0
        for stream in touched:
            stream.advance()

    def _wake_waiting(self) -> None:
        """The first may take all the room, so next time another is first."""
        if self.waiting and not (self.blocked or self.ignores_input) and self.session.window > 0:
            waiting, self.waiting = self.waiting, OrderedDict()
            waiting.move_to_end(next(iter(waiting)))
            for stream in waiting:
                stream.advance()


class Owner(Protocol):
    """What a stream is for: a caller's request, or an attempt."""

    def read_head(self, packed: bytes) -> None: ...

    def advance(self) -> None: ...

    def while_blocked(self) -> AbstractAsyncContextManager[object]: ...


class Transfer(Stream):
    """Both ends use this one class, since Python is slower in code that meets two."""

    __slots__ = ("_owner", "_room_waiter", "connection", "inflow")

    def __init__(self, connection: Connection, number: int, now: float, owner: Owner) -> None:
        Stream.__init__(self, connection.session, number, now)
        self._owner: Owner | None = owner
        self.connection = connection
        self.inflow: Inflow | None = None
        self._room_waiter: asyncio.Future[None] | None = None

    def read_head(self, packed: bytes) -> None:
        if self._owner is not None:
            self._owner.read_head(packed)

    def advance(self) -> None:
        if self._owner is not None:
            self._owner.advance()

    def close(self, code: Code) -> None:
        self._owner = None  # which refers back to this
        Stream.close(self, code)

    def pause_reading(self) -> None:
        """Its window does that."""

    def resume_reading(self) -> None: ...

    def fits(self, data: bytes) -> bool:
        return not data or (len(data) <= self.room and not self.connection.blocked)

    def send_last(self, data: bytes, trailers: bytes) -> None:
        """`data` must fit."""
        if data or not trailers:
            self.send_data(data, not trailers)
        if trailers:
            self.send_fields(trailers, True)
        self._send_on(len(data))

    async def write(self, data: bytes) -> None:
        """At the peer's pace. Whoever closes the stream must cancel this."""
        at = 0
        while at < len(data):
            if (room := self.room) > 0 and not self.connection.blocked:
                # A part is copied. A view that waited for the socket would keep all of `data`.
                size = min(room, len(data) - at)
                self.send_data(data[at : at + size], False)
                self._send_on(size)
                at += size
            else:
                await self.wait_for_room()

    async def wait_for_room(self) -> None:
        connection = self.connection
        assert self._owner is not None
        self._room_waiter = connection.loop.create_future()
        if self.send_window > 0:
            connection.waiting[self] = None
        try:
            async with self._owner.while_blocked():
                await self._room_waiter
        finally:
            connection.waiting.pop(self, None)

    def feed(self) -> None:
        """For its owner's `advance`: wakes its writer, and gives its reader what has come."""
        if (waiter := self._room_waiter) is not None and self.send_window > 0:
            self._room_waiter = None
            if not waiter.done():
                waiter.set_result(None)
        if (inflow := self.inflow) is not None:
            if self.arrived:
                inflow.feed(data := self.take(), len(data) + PIECE_OVERHEAD)
            if self.ended:
                inflow.end()

    def _send_on(self, size: int) -> None:
        """Only a little may wait for the end of the turn, since what is pending is not counted."""
        if size < LEAST_READ:
            self.connection.flush_soon()
        elif size <= FRAME_SIZE:
            self.connection.flush()
        else:
            self.connection.flush_large()


class Inflow(Pipe):
    """A stream's body. The peer may send more as it is read."""

    __slots__ = ("_transfer",)

    def __init__(self, transfer: Transfer) -> None:
        super().__init__(transfer, transfer.connection.memory)
        self._transfer: Transfer | None = transfer

    async def read(self) -> bytes:
        data, transfer = await super().read(), self._transfer
        if transfer is not None and transfer.passed_on(len(data), transfer.connection.loop.time()):
            transfer.connection.flush_soon()
        return data

    def free(self) -> None:
        self._transfer = None  # which refers back to this
        super().free()
