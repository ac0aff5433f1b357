"""The answering half of a caller's connection: one request after another, on one task.

It replaces the loop of aiohttp's `RequestHandler`, whose response classes add headers and lose
bytes that are not UTF-8, and which costs a task and three objects for each request.
"""

import asyncio
import logging
import socket
import struct
from typing import cast

from aiohttp.http import HttpVersion10, HttpVersion11, RawRequestMessage
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader

from proxy.engine.body import Body
from proxy.engine.local import refusal_response
from proxy.engine.login import Login
from proxy.engine.message import Request, Response, lines, without
from proxy.engine.stream import Broken
from proxy.policy.admission import Refused
from proxy.policy.outcome import Fault, Stop
from proxy.wire.fields import LAST_CHUNK, chunk
from proxy.wire.inbound import Inbound, declared_length
from proxy.wire.net import keepalive
from proxy.wire.port import Port
from proxy.wire.tunnel import FLUSH_LIMIT, Upgraded, close_when_flushed, shut_sending

log = logging.getLogger(__name__)

CONTINUE_AFTER = 1.0
LINGER = 10.0
CLOSE = b"Connection: close\r\n"
KEEP_ALIVE = b"Connection: keep-alive\r\n"


class Payload:
    """aiohttp's body reader, as the engine's `Stream`."""

    def __init__(self, reader: StreamReader) -> None:
        self._reader = reader

    async def read(self) -> bytes:
        return await self._reader.readany()


class CallerConnection(Inbound):
    _relaying = False  # a head has gone out, and its body is still going

    def __init__(self, port: Port, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(port, loop)
        self.quiet_for = 0.0  # since its last request, as the server's sweep counts it
        self.head_pending_for = 0.0
        self._modern = True  # the present request is HTTP/1.1
        self._continue: asyncio.TimerHandle | None = None  # set while the caller waits for its 100
        self._idle: float | None = FLUSH_LIMIT
        self._logins: dict[str, Login] = {}

    @property
    def between_requests(self) -> bool:
        return self._waiter is not None and not self._waiter.done()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        """aiohttp's would also set TCP_NODELAY, slowly, which both event loops have done."""
        self.transport = cast(asyncio.Transport, transport)
        keepalive.keep_alive(transport)
        name = transport.get_extra_info("peername")
        self.peer = name[0].removeprefix("::ffff:") if isinstance(name, tuple) else None
        self.port.connection_made(self, self.transport)
        self._task_handler = self._loop.create_task(self.start())

    async def start(self) -> None:
        queue, keep_alive = self.queue, True
        try:
            while keep_alive:
                if not queue:
                    if self.deaf:
                        break
                    if self.holding:
                        self.carry_on()
                        continue
                    self._waiter = self._loop.create_future()
                    await self._waiter
                    self._waiter = None
                    continue
                message, payload = queue.popleft()
                self.quiet_for = self.head_pending_for = 0
                try:
                    keep_alive = await self._serve(message, payload)
                except Refused as refusal:
                    keep_alive = self._turn_away(refusal, message, payload)
                if self._paused and keep_alive:
                    await self._drain()
            await self._linger()
        except (ConnectionError, TimeoutError):
            self.reset()
        except Exception:
            log.exception("internal error")
            self.reset()
        finally:
            for login in self._logins.values():
                login.close()
            if self.transport is not None:
                close_when_flushed(self.transport, self._idle)

    def send_interim(self, response: Response) -> None:
        if response.status == 100:
            if self._continue is None:
                return
            self._stop_expecting()
        if self._modern and not self._relaying:  # an attempt that resumes may bring one too
            self._write(response.serialize(b"", b""))

    def reset(self) -> None:
        """Where the end of the connection would pass for the end of a body, only this is clear."""
        if self.transport is not None:
            sock = self.transport.get_extra_info("socket")
            if sock is not None and sock.fileno() >= 0:
                sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            self.transport.abort()

    async def _serve(self, message: RawRequestMessage | Refused, payload: StreamReader) -> bool:
        """Gives whether the connection can take another request."""
        if isinstance(message, Refused):
            raise message
        self._modern = message.version is HttpVersion11
        if not self._modern and (message.version != HttpVersion10 or message.chunked):
            raise Refused(400, "Only HTTP/1.1 and HTTP/1.0, without chunks, are supported.")
        intake = self.port.intake
        request, destination = intake.read(message, self.peer)
        request.caller, request.logins = self, self._logins
        if payload is not EMPTY_PAYLOAD:
            self._attach_body(request, message, payload)
        exchange = intake.open(request, destination)
        stop: Stop | None = Stop.CALLER_LEFT
        try:
            response = await exchange.run()
            self._idle = destination.route.policy.timeout.idle
            keep_alive = self._may_keep_alive(message, payload)
            unasked = False
            if self._continue is not None:
                unasked = not payload.total_bytes  # so the caller will send no body
                self._stop_expecting()
            if self._logins and response.upload is not None and not unasked:
                keep_alive = self._may_keep_alive(message, EMPTY_PAYLOAD)  # a login needs it
            if response.stream is None and response.length is not None:
                self._write_whole(response, message.method, keep_alive)
            else:
                self._relaying = True
                keep_alive = await self._relay(response, keep_alive)
                self._relaying = False
            if response.upload is not None and not unasked:
                self.answered = True
                await asyncio.wait([response.upload])
                self.answered = False
                keep_alive = keep_alive and payload.is_eof()
            stop = None
            return keep_alive
        except Broken:
            stop = Stop.BROKEN_OFF
            return False
        finally:
            if self._continue is not None:
                self._stop_expecting()
            exchange.close(stop)

    def _attach_body(
        self, request: Request, message: RawRequestMessage, payload: StreamReader
    ) -> None:
        quotas, size = self.port.quotas, payload.total_bytes
        request.chunked = bool(message.chunked)
        room = min(quotas.memory.limit - quotas.memory.used, quotas.limits.replay_body)
        if payload.is_eof() and size <= room:
            request.body = Body.of(payload.read_nowait(), quotas)
        elif payload.exception():
            raise Refused(Fault.BAD_BODY.status, Fault.BAD_BODY.detail)
        else:
            length = None if message.chunked else declared_length(message)
            request.body = Body(Payload(payload), length, quotas)
        if self._modern and message.headers.get("Expect", "").lower() == "100-continue":
            go_on = Response.of(100, b"Continue", [])
            self._continue = self._loop.call_later(CONTINUE_AFTER, self.send_interim, go_on)

    def _may_keep_alive(self, message: RawRequestMessage, payload: StreamReader) -> bool:
        if message.should_close or self.port.draining or (self.deaf and not self.queue):
            return False
        return payload is EMPTY_PAYLOAD or payload.is_eof()

    def _connection_line(self, keep_alive: bool) -> bytes:
        return CLOSE if not keep_alive else b"" if self._modern else KEEP_ALIVE

    def _write_whole(self, response: Response, method: str, keep_alive: bool) -> None:
        body = b"" if method == "HEAD" else response.body
        if keep_alive and self._modern and not (self.queue or self.holding) and self.transport:
            self.port.outbox.post(self.transport, response.serialize(b"", body))
        else:
            self._write(response.serialize(self._connection_line(keep_alive), body))

    async def _relay(self, response: Response, keep_alive: bool) -> bool:
        stream = response.stream
        if isinstance(stream, Upgraded):
            self._write(response.serialize(b"", b""))
            await self._drain()
            if response.upload is not None:
                await asyncio.wait([response.upload])
            if self.transport is not None:
                self.holding = False
                await stream.splice(self.transport, self.take_held_bytes(), self._idle)
            return False
        # A body that the upstream ends by closing is chunked, so that a break cannot pass for it.
        chunked, framing = response.length is None and self._modern, b""
        if chunked and not response.chunked:
            framing = b"Transfer-Encoding: chunked\r\n"
        elif response.length is None and not chunked:
            keep_alive = False
            response.fields = _unchunked(response)
        data = chunk(response.body) if chunked else response.body
        data = response.serialize(framing + self._connection_line(keep_alive), data)
        response.body = b""
        try:
            while stream is not None:
                self._write(data)
                if self._paused:
                    await self._drain()
                data = await stream.read()
                if not data:
                    break
                data = chunk(data) if chunked else data
        except (Broken, asyncio.CancelledError):
            if response.length is None and not chunked:
                self.reset()
            raise
        if chunked:
            data += b"0\r\n%b\r\n" % lines(response.trailers) if response.trailers else LAST_CHUNK
        self._write(data)
        return keep_alive

    def _turn_away(
        self, refusal: Refused, message: RawRequestMessage | Refused, payload: StreamReader
    ) -> bool:
        self.port.on_refusal(refusal.status, refusal.detail)
        response = refusal_response(refusal, self.port.intake.names_itself)
        if isinstance(message, Refused):
            self._write_whole(response, "", keep_alive=False)
            return False
        keep_alive = refusal.status == 404 and self._may_keep_alive(message, payload)
        self._write_whole(response, message.method, keep_alive)
        return keep_alive

    def _write(self, data: bytes) -> None:
        transport = self.transport
        if transport is not None and not transport.is_closing():  # or uvloop would raise
            transport.write(data)

    async def _drain(self) -> None:
        async with asyncio.timeout(self._idle):
            await self._drain_helper()

    async def _linger(self) -> None:
        """Closing with input unread sends a reset, which can destroy the response on its way."""
        transport = self.transport
        unread = self.deaf or self.holding or self._open_payload or self.queue or self.partial_head
        if unread and transport is not None and not transport.is_closing() and not self.half_closed:
            self.deaf, self.last_message = True, None
            shut_sending(transport)
            transport.resume_reading()
            await asyncio.sleep(LINGER)  # the caller's own close cancels this

    def _stop_expecting(self) -> None:
        if self._continue is not None:
            self._continue.cancel()
            self._continue = None


def _unchunked(response: Response) -> list[tuple[bytes, bytes]]:
    """For HTTP/1.0, which has neither chunks nor trailers."""
    fields = without(response.fields, [b"transfer-encoding", b"trailer"])
    codings = response.value("transfer-encoding").lower().removesuffix("chunked").rstrip(", ")
    return [*fields, (b"Transfer-Encoding", codings.encode())] if codings else fields
