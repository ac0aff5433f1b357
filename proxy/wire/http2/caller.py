"""A caller's HTTP/2 connection: its start, its limits in time, and its end."""

import asyncio

from proxy.engine.record import Unrouted
from proxy.policy.durations import FOREVER
from proxy.wire.http2.frames import MOST, Code, Violation
from proxy.wire.http2.serving import Served, ServingConnection
from proxy.wire.http2.streams import Stream
from proxy.wire.net.channel import FLUSH_LIMIT, close_when_flushed, reset, shut_sending
from proxy.wire.port import KEEP_ALIVE, LAST_CALL, LINGER, Port

# Answers to its PINGs and the like wait in our memory if it reads nothing.
MOST_UNSENT = 4 * 1024 * 1024


class CallerConnection(ServingConnection):
    def __init__(self, port: Port, scheme: str, peer: str | None) -> None:
        super().__init__(port.quotas, self._accept)
        self.port, self.scheme, self.peer = port, scheme, peer
        self.serving = set()
        self._busy_at = self._whole_at = self._unblocked_at = self.heard_at  # as sweeps have seen
        self._last_stream = 0
        self._warned_at = self._closes_at = FOREVER

    def take_over(self, transport: asyncio.Transport, data: bytes) -> None:
        self.transport = transport
        transport.set_protocol(self)
        self.port.connections.add(self)
        self.resume_reading()
        self.data_received(data)

    def eof_received(self) -> None:
        """A caller that cannot send could grant no more window, so it counts as gone."""
        self._abandon()

    def connection_lost(self, exc: Exception | None) -> None:
        self.ignores_input = True
        super().connection_lost(exc)
        self._abandon()
        self._leave_port()

    def violated(self, violation: Violation) -> None:
        """The GOAWAY names every stream that was opened, since any of them may have run."""
        detail = f"The caller broke HTTP/2: {violation}."
        self.port.on_refusal(Unrouted(400, detail, self.peer))
        self.session.go_away(self.session.last_stream, violation.code, str(violation))
        self._close()

    def sweep(self) -> None:
        """Called every so often."""
        session, now = self.session, self.loop.time()
        if self.serving or session.last_stream != self._last_stream:
            self._busy_at, self._last_stream = now, session.last_stream
        if not session.unfinished_head and session.most_streams is not None:
            self._whole_at = now
        if not self.blocked:
            self._unblocked_at = now
        unsent = 0 if self.transport.is_closing() else self.transport.get_write_buffer_size()
        if now - self._unblocked_at > FLUSH_LIMIT or unsent > MOST_UNSENT:
            reset(self.transport)
        elif self.ignores_input:
            if now >= self._closes_at:
                close_when_flushed(self.transport, LINGER)
        elif now - self._whole_at > self.port.routes.head_timeout:
            self.violated(Violation("a head did not arrive in time", Code.ENHANCE_YOUR_CALM))
        elif self.port.draining or now - self._busy_at > KEEP_ALIVE or self._warned_at < FOREVER:
            self._drain(now)

    def _accept(self, number: int) -> Stream:
        return Served(self, number).stream

    def _drain(self, now: float) -> None:
        """The first GOAWAY stops new streams. A round trip later, the second names the last."""
        session = self.session
        if self._warned_at == FOREVER:
            self._warned_at, session.pings_answered = now, 0
            session.go_away(MOST)
            session.ping()
        elif session.takes_up_to == MOST:
            if session.pings_answered or now - self._warned_at >= LAST_CALL:
                session.go_away(session.last_stream)
        elif not self.serving:
            self._close(LAST_CALL if self.port.draining and not self.blocked else LINGER)
        self.flush()

    def _close(self, linger: float = LINGER) -> None:
        """Closing with input unread sends a reset, which can destroy the frames on their way."""
        self.flush()
        self._closes_at, self.sending_shut = self.loop.time() + linger, True
        if not self.transport.is_closing():
            shut_sending(self.transport)
        self._abandon()

    def _abandon(self) -> None:
        self.ignores_input = True
        for served in list(self.serving):
            served.abandon()
        self.session.pending.clear()  # the end of the connection says it all

    def _leave_port(self) -> None:
        """Only once its tasks have unwound, since a shutdown waits for that."""
        if self.serving:
            self.loop.call_soon(self._leave_port)
        else:
            self.port.connections.discard(self)
