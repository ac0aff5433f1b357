"""One connection to an upstream, which carries one attempt at a time.

It is kept, by the pool or by a login, only when a request and its response have both ended cleanly
with nothing left over. In any other case it is closed, so no response can reach the wrong request.
"""

import asyncio
import contextlib
from dataclasses import dataclass

from proxy.engine.attempt import Attempt
from proxy.engine.lag import Lag
from proxy.engine.upstream.connections import Connections, Link
from proxy.message.body import Body
from proxy.message.heads import Response
from proxy.message.pipe import Pipe
from proxy.message.quota import LEAST_READ, Charge, Quotas
from proxy.message.stream import Broken
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Fault
from proxy.wire.batching import Batcher
from proxy.wire.http1.bodies import announcing_chunks, chunk, last_chunk
from proxy.wire.http1.heads import HeadReader, Malformed, TooLarge
from proxy.wire.http1.responses import ResponseReader
from proxy.wire.net.channel import Channel
from proxy.wire.net.tls import is_certificate_error
from proxy.wire.net.unread import SURELY_OPEN, has_news, last_words
from proxy.wire.outbound import Outbound
from proxy.wire.shortage import Shortage
from proxy.wire.silence import Silence
from proxy.wire.tunnel import Upgraded
from proxy.wire.url_rewriting import UrlRewriter


@dataclass(frozen=True, slots=True)
class Shared:
    """What the connections to one address share."""

    quotas: Quotas
    heads: HeadReader
    outbound: Outbound
    rewriter: UrlRewriter | None
    batcher: Batcher
    lag: Lag
    shortage: Shortage


class Connection(Link, Channel):
    def __init__(self, pool: Connections, shared: Shared) -> None:
        Link.__init__(self, pool)
        Channel.__init__(self, shared.quotas.memory)
        self._lost = False
        self._loop = pool.loop
        self._shared = shared
        self._reader = ResponseReader(shared.heads)
        self._attempt: Attempt | None = None
        self._download: Pipe | None = None
        self._upload: asyncio.Task[None] | None = None
        self._silence = Silence(self._loop, self._heard_at, self._fall_silent)
        self._sent_at = self.active_at = self._loop.time()
        self._read_late_by = 0.0  # at most, for the last response

    def send(self, attempt: Attempt) -> None:
        request, shared = attempt.request, self._shared
        self.uses += 1
        self._attempt = attempt
        attempt.abort, attempt.link = self.abort, self
        attempt.track_lag(shared.lag)
        self._reader.expect(request)
        target, headers, added = shared.outbound.head(attempt)
        body, packed, inline = request.body, headers.packed, b""
        if body is not None:
            inline = body.inline or b""
            if body.length is None:
                packed = announcing_chunks(headers)
                inline = b"" if body.inline is None else chunk(inline) + self._last_chunk(attempt)
        if request.upgrade:
            added += b"\r\nConnection: Upgrade"
        elif request.call is not None:
            added += b"\r\nTE: trailers\r\nConnection: TE"
        first_line = f"{request.method} {target} HTTP/1.1".encode("utf-8", "surrogateescape")
        data = b"".join((first_line, packed, added, b"\r\n\r\n", inline))
        # Under lag a turn takes long, in which a quiet connection could reach the upstream's limit.
        is_busy = self.uses > 1 and attempt.started_at - self._sent_at <= SURELY_OPEN
        if is_busy and (body is None or body.inline is not None):
            shared.batcher.post(self._begin, data)
        else:
            self._begin(data)

    def abort(self) -> None:
        self._fail(Fault.RESET)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.is_closing = transport.is_closing
        self.pool.open.add(self)

    def data_received(self, data: bytes) -> None:
        attempt, reader = self._attempt, self._reader
        if attempt is None or reader.complete or not attempt.sent:
            self.abort()
            return
        self.active_at = self._loop.time()
        try:
            body = reader.feed(data)
        except (Malformed, TooLarge) as error:
            attempt.broken = reader.response
            self._fail(Fault.MALFORMED if isinstance(error, Malformed) else Fault.HEAD_TOO_LARGE)
            return
        response = reader.response
        if response is None:
            return
        if self._download is not None:
            self._download.feed(body, len(data))
            self.expected = reader.expected
        else:
            response.body = body
            if self._shared.rewriter is not None:
                self._shared.rewriter.rewrite(attempt.request, response)
            if reader.upgrade_tail is not None:
                self.pause_reading()
                response.stream = upgraded = Upgraded(self, reader.upgrade_tail, self._hand_over)
                response.upload, reader.upgrade_tail = self._upload, b""
                attempt.hold(upgraded.charge)
                attempt.answer(response)
                return
            if not reader.complete:
                response.stream = self._download = Pipe(self, self.memory, len(body))
                attempt.hold(self._download)
            if (kept := len(response.headers.packed) + reader.complete * len(body)) >= LEAST_READ:
                attempt.hold(Charge(self.memory, kept))
            attempt.answer(response)
        if reader.complete:
            self._response_ended(response)

    def eof_received(self) -> None:
        """Left to itself, the transport would first wait to write the rest of an upload."""
        self._learn_from_close()
        if self._download is not None and self._reader.ends_with_connection:
            self._download.end()
            self._download = None
        self.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        self.pool.open.discard(self)
        sent_body = self._attempt is not None and self._attempt.request.body is not None
        if sent_body and exc is not None and (data := last_words(self.transport)):
            self.data_received(data)
        if exc is None:
            self.eof_received()
        self._learn_from_close()
        self._fail(Fault.CERTIFICATE if is_certificate_error(exc) else Fault.RESET)
        self._silence.stop()
        super().connection_lost(exc)
        if self._shared.shortage.waiting:
            self._shared.shortage.serve_next()

    def _begin(self, data: bytes) -> None:
        """The first bytes of the request that `send` has prepared."""
        attempt, transport, now = self._attempt, self.transport, self._loop.time()
        if attempt is None or self.is_closing():
            return
        # On a new connection, TLS may have tickets to read.
        if now - self._sent_at > SURELY_OPEN and has_news(transport, only_a_close=self.uses == 1):
            self.abort()
            return
        self._sent_at = self.active_at = now
        self._silence.allow(attempt.timeout.idle or FOREVER, now)
        attempt.sent = True
        self.write(data)
        body = attempt.request.body
        if body is None or body.inline is not None:
            attempt.written()
        else:
            self._upload = asyncio.create_task(self._send_body(attempt, body))

    async def _send_body(self, attempt: Attempt, body: Body) -> None:
        chunked = body.length is None
        try:
            async with contextlib.aclosing(body.chunks()) as chunks:
                async for data in chunks:
                    if self.is_closing():
                        return
                    self.write(chunk(data) if chunked else data)
                    del data  # or it would stay in memory beside the next one
                    if self.blocked:
                        attempt.blocked()
                        await self.drain()
                        attempt.unblocked()
                    self.active_at = self._loop.time()
        except Broken as broken:
            self._upload = None
            self._fail(broken.fault)
            return
        if self.is_closing():
            return
        if chunked:
            self.write(self._last_chunk(attempt))
        attempt.written()
        self._upload = None
        if self._reader.complete and self._reader.upgrade_tail is None:
            self._release()

    def _last_chunk(self, attempt: Attempt) -> bytes:
        return last_chunk(self._shared.outbound.trailers(attempt))

    def _response_ended(self, response: Response) -> None:
        if self._download is not None:
            self._download.end()
            self._download = None
        if self._upload is None:
            self._release()
        elif response.status < 300 or (response.status == 401 and self._awaits_login()):
            response.upload = self._upload  # the upstream wants all of it
        else:
            self.abort()

    def _awaits_login(self) -> bool:
        """A challenge can be answered only on this connection, so it must outlast the upload."""
        return bool(self._attempt and self._attempt.login and self._reader.reusable)

    def _release(self) -> None:
        attempt, reader, now = self._attempt, self._reader, self.active_at
        assert attempt is not None
        self._attempt = attempt.abort = None
        reader.forget()
        self._read_late_by = attempt.lag
        login = attempt.login
        idle = self.pool.idle_limit if login is None else FOREVER
        if reader.idle_hint is not None:
            idle = min(idle, max(reader.idle_hint / 2, reader.idle_hint - 1))
        reusable = reader.reusable and not (self.blocked or self._lost)
        if not (reusable and (login or self.rest(now, idle, attempt.lag))):
            self.transport.close()
            return
        self._silence.allow(idle, now)
        if login is not None:
            login.keep(self, attempt.target)
        elif self._shared.shortage.waiting:
            self._shared.shortage.serve_next()

    def _hand_over(self) -> None:
        """A tunnel owns the transport from here on."""
        if self._attempt is not None:
            self._attempt.abort = None
            self._attempt = None
        self._silence.stop()

    def _fail(self, fault: Fault) -> None:
        attempt, self._attempt = self._attempt, None
        self.pool.idle.pop(self, None)
        self._reader.forget()
        if not self._lost:  # asyncio could report the loss a second time
            self.transport.abort()
        if self._upload is not None:
            self._upload.cancel()
            self._upload = None
        if self._download is not None:
            self._download.end(Fault.CUT_SHORT if fault is Fault.RESET else fault)
            self._download = None
        if attempt is None:
            return
        attempt.abort = None
        if attempt.sent or attempt.ended_at is not None:
            attempt.fail(fault)
        elif self.uses > 1 or attempt.take_second_chance():
            # Not a byte has gone out, so this is no failure. Nor is it sent at once, since a whole
            # pool may have closed, and one turn of the loop will find that out.
            attempt.link = None
            attempt.abort = self._loop.call_soon(self.pool.send, attempt).cancel
        else:
            attempt.fail(fault)

    def _learn_from_close(self) -> None:
        """The upstream counts from when it answered, which may be long before we read that."""
        if self in self.pool.idle:
            self.pool.did_not_outlast(self._loop.time() - self.idle_since + self._read_late_by)

    def _heard_at(self) -> float:
        if self._download is None:
            return self.active_at
        return max(self.active_at, self._download.wanted_since(self._loop.time()))

    def _fall_silent(self) -> None:
        body = self._attempt.request.body if self._attempt else None
        self._fail(Fault.CALLER_STALLED if body and body.starved else Fault.IDLE)
