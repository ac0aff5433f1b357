"""One connection to an upstream, which carries one attempt at a time.

It goes back to the pool only when a request and its response have both ended cleanly with nothing
left over. In any other case it is closed, so no response can reach the wrong request.
"""

import asyncio
import contextlib
import os
from dataclasses import dataclass
from typing import cast

from proxy.engine.attempt import Attempt
from proxy.engine.body import Body
from proxy.engine.message import Response
from proxy.engine.quota import Quotas
from proxy.engine.stream import Broken
from proxy.engine.upstream.connections import Connections, Link
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Fault
from proxy.wire.download import Download
from proxy.wire.fields import LAST_CHUNK, chunk
from proxy.wire.links import LinkRewriter
from proxy.wire.net.tls import is_certificate_error
from proxy.wire.outbound import HeadWriter
from proxy.wire.outbox import Outbox
from proxy.wire.responses import ResponseReader
from proxy.wire.tunnel import Upgraded


@dataclass(frozen=True, slots=True)
class Shared:
    """What the connections to one address share."""

    quotas: Quotas
    writer: HeadWriter
    links: LinkRewriter | None
    outbox: Outbox


class Connection(Link, asyncio.Protocol):
    transport: asyncio.Transport
    _lost = False

    def __init__(self, pool: Connections, shared: Shared) -> None:
        super().__init__(pool)
        self._loop = pool.loop
        self._shared = shared
        self._reader = ResponseReader()
        self._attempt: Attempt | None = None
        self._download: Download | None = None
        self._upload: asyncio.Task[None] | None = None
        self._writable: asyncio.Future[None] | None = None  # set while writing is paused
        self.active_at = self._loop.time()
        # One timer serves all requests: it looks at the time when it fires, and is set again.
        self._silence_limit = FOREVER
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = FOREVER

    def send(self, attempt: Attempt) -> None:
        request, head = attempt.request, self._shared.writer.head(attempt)
        self.uses += 1
        self._attempt = attempt
        attempt.abort, attempt.link = self.abort, self
        attempt.sent = True
        self._reader.expect(request, self._shared.quotas.limits.header_size)
        self.active_at = attempt.started_at
        self._silence_limit = attempt.timeout.idle or FOREVER
        if self.active_at + self._silence_limit < self._timer_at:
            self._set_timer(self.active_at + self._silence_limit)
        body = request.body
        if body is None:
            self._shared.outbox.post(self.transport, head)
        elif body.inline is None:
            self.transport.write(head)
            self._upload = asyncio.create_task(self._send_body(attempt, body))
            return
        else:
            framed = chunk(body.inline) + LAST_CHUNK if request.chunked else body.inline
            self._shared.outbox.post(self.transport, head + framed)
        attempt.written()

    def abort(self) -> None:
        self._fail(Fault.RESET)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.is_closing = transport.is_closing
        self.pool.open.add(self)

    def data_received(self, data: bytes) -> None:
        attempt, reader = self._attempt, self._reader
        if attempt is None or reader.complete:
            self.abort()
            return
        self.active_at = self._loop.time()
        try:
            body = reader.feed(data)
        except Broken as broken:
            self._fail(broken.fault)
            return
        response = reader.response
        if response is None:
            return
        if self._download is None:
            response.body = body
            if self._shared.links is not None:
                self._shared.links.rewrite(attempt.request, response)
            if reader.upgrade_tail is not None:
                self.transport.pause_reading()
                response.stream = Upgraded(self.transport, reader.upgrade_tail, self._hand_over)
                response.upload = self._upload
                attempt.answer(response)
                return
            if not reader.complete:
                response.stream = self._download = Download(self.transport)
            attempt.answer(response)
        elif body:
            self._download.feed(body)
        if reader.complete:
            self._response_ended(response)

    def eof_received(self) -> None:
        """Left to itself, the transport would first wait to write the rest of an upload."""
        if self in self.pool.idle:
            self.pool.did_not_outlast(self._loop.time() - self.idle_since)
        if self._download is not None and self._reader.ends_with_connection:
            self._download.end()
            self._download = None
        self.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        self.pool.open.discard(self)
        if exc is not None and self._attempt is not None and self._attempt.request.body:
            self._salvage()
        if exc is None:
            self.eof_received()
        self._fail(Fault.CERTIFICATE if is_certificate_error(exc) else Fault.RESET)
        self._set_timer(FOREVER)

    def pause_writing(self) -> None:
        self._writable = self._loop.create_future()

    def resume_writing(self) -> None:
        writable, self._writable = self._writable, None
        if writable is not None and not writable.done():
            writable.set_result(None)

    async def _send_body(self, attempt: Attempt, body: Body) -> None:
        transport, chunked = self.transport, attempt.request.chunked
        try:
            async with contextlib.aclosing(body.chunks()) as chunks:
                async for data in chunks:
                    if transport.is_closing():
                        return
                    transport.write(chunk(data) if chunked else data)
                    del data  # or it would stay in memory beside the next one
                    if self._writable is not None:
                        attempt.blocked()
                        await self._writable
                        attempt.unblocked()
                    self.active_at = self._loop.time()
        except Broken as broken:
            self._upload = None
            self._fail(broken.fault)
            return
        if transport.is_closing():
            return
        if chunked:
            transport.write(LAST_CHUNK)
        attempt.written()
        self._upload = None
        if self._reader.complete and self._reader.upgrade_tail is None:
            self._release()

    def _response_ended(self, response: Response) -> None:
        if self._download is not None:
            self._download.end()
            self._download = None
        if self._upload is None:
            self._release()
        elif response.status < 300:
            response.upload = self._upload  # it has accepted the request, so it gets all of it
        else:
            self.abort()

    def _release(self) -> None:
        attempt, reader, now = self._attempt, self._reader, self.active_at
        assert attempt is not None
        self._attempt = attempt.abort = None
        reader.forget()
        unsent = attempt.request.body is not None and self.transport.get_write_buffer_size()
        idle = self.pool.idle_limit
        if reader.idle_hint is not None:
            idle = min(idle, max(reader.idle_hint / 2, reader.idle_hint - 1))
        if unsent or not reader.reusable or not self.rest(now, idle):
            self.transport.close()
            return
        self._silence_limit = idle
        if now + idle < self._timer_at:
            self._set_timer(now + idle)

    def _hand_over(self) -> None:
        """A tunnel owns the transport from here on."""
        if self._attempt is not None:
            self._attempt.abort = None
            self._attempt = None
        self._set_timer(FOREVER)

    def _fail(self, fault: Fault) -> None:
        attempt, self._attempt = self._attempt, None
        self.pool.idle.pop(self, None)
        if not self._lost:  # asyncio could report the loss a second time
            self.transport.abort()
        if self._upload is not None:
            self._upload.cancel()
            self._upload = None
        if self._download is not None:
            self._download.end(Fault.CUT_SHORT if fault is Fault.RESET else fault)
            self._download = None
        if attempt is not None:
            attempt.abort = None
            attempt.fail(fault)

    def _salvage(self) -> None:
        """A failed write closes the transport, but the refusal that explains it may be unread."""
        sock = self.transport.get_extra_info("socket")
        if sock is not None and self.transport.get_extra_info("sslcontext") is None:
            self._reader.reusable = False
            self.retire()
            with contextlib.suppress(OSError):
                if data := os.read(sock.fileno(), 64 * 1024):
                    self.data_received(data)

    def _set_timer(self, at: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer_at = at
        self._timer = self._loop.call_at(at, self._check_silence) if at < FOREVER else None

    def _check_silence(self) -> None:
        now = self._loop.time()
        if self._download is not None:
            self.active_at = max(self.active_at, self._download.wanted_since(now))
        due = self.active_at + self._silence_limit
        if now < due - 0.001:
            self._set_timer(due)
            return
        body = self._attempt.request.body if self._attempt else None
        self._fail(Fault.CALLER_STALLED if body and body.starved else Fault.IDLE)
