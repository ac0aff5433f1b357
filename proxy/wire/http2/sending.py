"""One attempt, on one stream of a connection to an upstream."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from proxy.engine.attempt import Attempt
from proxy.message.body import Body
from proxy.message.heads import Response
from proxy.message.quota import LEAST_READ, Charge
from proxy.message.stream import Broken
from proxy.policy.outcome import Fault, blames_replica
from proxy.wire.http2.connection import Connection, Inflow, Transfer
from proxy.wire.http2.frames import Code, Malformed, TooLarge
from proxy.wire.http2.heads import read_response, request_lines
from proxy.wire.outbound import Outbound
from proxy.wire.url_rewriting import UrlRewriter

MOST_INTERIM = 16
UNHEARD_FOR = 1.0  # seconds. After so long a wait, a new handshake adds little.


class SendingConnection(Connection):
    """What a stream needs of its `UpstreamConnection`."""

    outbound: Outbound
    rewriter: UrlRewriter | None
    sending: set["Sending"]

    def retire(self) -> None:
        raise NotImplementedError

    def stream_ended(self, failed: bool | None) -> None:
        """`failed` is None if the end says nothing about the upstream's health."""
        raise NotImplementedError


class Sending:
    __slots__ = (
        *("_answered", "_heads", "_response", "_upload", "_upstream"),
        *("attempt", "opened_at", "stream"),
    )

    def __init__(self, upstream: SendingConnection, attempt: Attempt, now: float) -> None:
        session = upstream.session
        session.last_stream = number = (session.last_stream + 1) | 1
        self.stream = Transfer(upstream, number, now, self)
        self.attempt, self.opened_at, self._upstream = attempt, now, upstream
        self._answered = False
        self._response: Response | None = None
        self._heads = 0
        self._upload: asyncio.Task[None] | None = None
        upstream.sending.add(self)

    def send(self) -> None:
        attempt, outbound = self.attempt, self._upstream.outbound
        request, body = attempt.request, attempt.request.body
        target, headers, added = outbound.head(attempt)
        if request.call is not None:
            added += b"\r\nte: trailers"  # by which a server knows that they will get through
        attempt.sent, attempt.abort = True, self.cancel
        lines = request_lines(request.method, outbound.scheme, target, headers.packed + added)
        self.stream.send_fields(lines, body is None)
        if body is not None and body.inline is not None and self.stream.fits(body.inline):
            self.stream.send_last(body.inline, outbound.trailers(attempt).packed)
        else:
            self._upstream.flush_soon()
        if body is None or self.stream.sent_end:
            attempt.written()
        else:
            self._upload = self._upstream.loop.create_task(self._send_body(body))

    def cancel(self) -> None:
        """If nothing at all has come since the stream opened, the connection may have died
        unnoticed, so it gets no more streams.
        """
        upstream, fault = self._upstream, self.attempt.fault
        if upstream.heard_at <= self.opened_at < upstream.loop.time() - UNHEARD_FOR:
            upstream.retire()
        self.fail(Fault.RESET, True if fault and fault.kind == "timeout" else None)

    def fail(self, fault: Fault, failed: bool | None = True, code: Code = Code.CANCEL) -> None:
        if self.stream.inflow is not None:
            self.stream.inflow.end(Fault.CUT_SHORT if fault is Fault.RESET else fault)
        if self._finish(failed, code):
            self.attempt.fail(fault)

    def read_head(self, packed: bytes) -> None:
        response, length, notable = read_response(packed)
        request, status = self.attempt.request, response.status
        self._heads += 1
        if status < 200:
            if self._heads > MOST_INTERIM or length is not None:
                raise Malformed("its interim responses do not end, or have a length")
            if request.caller is not None:
                request.caller.send_interim(response)
            return
        self._response, self.stream.has_head = response, True
        if status in (204, 304) or request.method == "HEAD":
            self.stream.left = response.length = 0
        else:
            self.stream.left = length
            # In HTTP/1, trailers need chunks.
            response.length = None if request.call or b"trailer" in notable else length

    def advance(self) -> None:
        error, response = self.stream.error, self._response
        if isinstance(error, Malformed):
            fault = Fault.HEAD_TOO_LARGE if isinstance(error, TooLarge) else Fault.MALFORMED
            self.fail(fault, code=error.code)
            return
        if response is not None:
            response.trailers = self.stream.trailers
            if self.attempt.ended_at is None and not self._answered:
                self._answer(response)
        self.stream.feed()
        if response is not None and self.stream.ended:
            self._response_ended(response)
        elif error == Code.REFUSED_STREAM and not self._heads:  # any head shows that it was read
            self.fail(Fault.UNPROCESSED, None)
        elif error is not None:
            self.fail(Fault.RESET)

    @contextlib.asynccontextmanager
    async def while_blocked(self) -> AsyncIterator[None]:
        self.attempt.blocked()
        yield
        self.attempt.unblocked()

    async def _send_body(self, body: Body) -> None:
        try:
            async with contextlib.aclosing(body.chunks()) as chunks:
                async for data in chunks:
                    await self.stream.write(data)
                    del data  # or it would stay in memory beside the next one
        except Broken as broken:
            self._upload = None
            self.fail(broken.fault, None)
            return
        self._upload = None
        self.stream.send_last(b"", self._upstream.outbound.trailers(self.attempt).packed)
        self.attempt.written()
        if self.stream.ended:
            self._finish(False)

    def _answer(self, response: Response) -> None:
        attempt, rewriter, self._answered = self.attempt, self._upstream.rewriter, True
        if rewriter is not None:
            rewriter.rewrite(attempt.request, response)
        if not self.stream.ended:
            response.stream = self.stream.inflow = Inflow(self.stream)
            attempt.hold(self.stream.inflow)
        else:
            response.body = self.stream.take()
            if self.stream.trailers.packed and response.length:
                response.length = None
        if (kept := len(response.headers.packed) + len(response.body)) >= LEAST_READ:
            attempt.hold(Charge(self._upstream.memory, kept))
        attempt.answer(response)

    def _response_ended(self, response: Response) -> None:
        """Its status ends a gRPC call. Any other upstream that has said 2xx may want the rest."""
        is_call = self.attempt.request.call is not None
        if self._upload and self.stream.error is None and response.status < 300 and not is_call:
            response.upload = self._upload
            return
        if is_call and self.stream.inflow is not None:
            response.note_grpc_status()
        failed = response.grpc_status == "UNAVAILABLE" or blames_replica(None, response.status)
        self._finish(failed, Code.NO_ERROR if is_call else Code.CANCEL)

    def _finish(self, failed: bool | None, code: Code = Code.CANCEL) -> bool:
        """False if it had finished already."""
        upstream = self._upstream
        if self not in upstream.sending:
            return False
        upstream.sending.remove(self)
        self.attempt.abort = None
        if self._upload is not None:
            self._upload.cancel()
        self.stream.close(code)
        if upstream.session.pending:
            upstream.flush_soon()
        upstream.stream_ended(failed)
        return True
