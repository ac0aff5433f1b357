"""The reading half of a caller's connection: aiohttp's parser, with our limits and repairs.

This and `caller` are all that rely on the inside of aiohttp's `RequestHandler`.
"""

import asyncio
from collections import deque
from typing import TYPE_CHECKING, Any

from aiohttp import web
from aiohttp.http import HttpProcessingError, HttpRequestParser, RawRequestMessage
from aiohttp.http_exceptions import BadHttpMessage, BadHttpMethod, InvalidURLError
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader

from proxy.engine.message import Broken
from proxy.policy.outcome import Fault
from proxy.policy.settings import KIB
from proxy.wire import fields as rules
from proxy.wire.intake import Refused

if TYPE_CHECKING:
    from proxy.wire.server import Server

READ_BUFFER = 64 * KIB  # aiohttp pauses reading at twice this
MOST_PIPELINED = 16
END_OF_HEAD = b"\r\n\r\n"

# aiohttp's limits are for single fields, so they are lifted and the whole head is counted here.
PARSER_OPTIONS: dict[str, Any] = {
    "auto_decompress": False,
    "max_line_size": 2**30,
    "max_field_size": 2**30,
    "max_headers": 2**30,
}


class Inbound(web.RequestHandler):
    """Fills `queue` with requests, and lastly perhaps with the reason to refuse the next one."""

    half_closed = False
    deaf = False  # nothing more that the caller sends is wanted
    last_message: RawRequestMessage | None = None
    _open_payload: StreamReader | None = None
    _framing_bytes = 0  # received since the open payload last grew
    _ends_on_blank_line = False
    _measures_heads = False

    def __init__(self, server: "Server", loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(
            server,
            loop=loop,
            keepalive_timeout=0,  # the server's sweep does this without a timer for each caller
            tcp_keepalive=False,
            access_log=None,  # type: ignore[arg-type]
            read_bufsize=READ_BUFFER,
            **PARSER_OPTIONS,
        )
        self.server = server
        self.queue: deque[tuple[RawRequestMessage | Refused, StreamReader]] = self._messages  # type: ignore[assignment]
        self.partial_head = bytearray()

    def data_received(self, data: bytes) -> None:
        if self.deaf or self._parser is None:
            return
        if self._upgraded:
            self._message_tail += data
            if len(self._message_tail) > READ_BUFFER:
                self._pause_reading_for_buffer()
            return
        limit, payload = self.server.head_limit, self._open_payload
        size_before = payload.total_bytes if payload else 0
        try:
            messages, upgraded, tail = self._parser.feed_data(data)
        except HttpProcessingError as error:
            self.refuse(_explain(error, bytes(self.partial_head) + data))
            return
        if payload is not None:
            self._follow_body(payload, data, size_before, followed=bool(messages))
        if len(data) + len(self.partial_head) > limit >> 1:
            self._measures_heads = True
        for message, payload in messages:
            if self._measures_heads and (refusal := _oversized(message, limit)):
                self.refuse(refusal)
            if self.deaf:
                break
            self.queue.append((message, payload))
            self.last_message = message
            if payload is not EMPTY_PAYLOAD:
                self._follow_body(payload, data, -1, followed=message is not messages[-1][0])
            elif message.upgrade and not upgraded:
                # For any protocol but WebSocket, aiohttp drops the bytes after the head.
                received = (bytes(self.partial_head) + data).lstrip()
                upgraded, tail = True, received.split(END_OF_HEAD, len(messages))[-1]
        if upgraded:
            self._upgraded, self._message_tail = True, tail
        if messages:
            if self.partial_head:
                self.partial_head.clear()
            if len(self.queue) >= MOST_PIPELINED:
                self._pause_reading_for_buffer()
            if self._waiter is not None and not self._waiter.done():
                self._waiter.set_result(None)
        elif payload is None and data:
            self.partial_head += data if self.partial_head else data.lstrip(b"\r\n")
            if len(self.partial_head) > limit:
                self.refuse(_too_large(line_ended=b"\n" in self.partial_head[:limit]))

    def eof_received(self) -> bool:  # type: ignore[override]
        """A half-close looks like a close, so it is believed only after `Connection: close`."""
        last = self.last_message
        busy = self._waiter is None or self._waiter.done()
        self.half_closed = bool(
            busy and last and last.should_close and not self._open_payload and not self.deaf
        )
        return self.half_closed

    def connection_lost(self, exc: BaseException | None) -> None:
        self._break_body()
        super().connection_lost(exc)

    def refuse(self, refusal: Refused) -> None:
        """Nothing after a fault can be trusted, so this ends the connection."""
        self.deaf = True
        self.partial_head.clear()
        if not self._break_body():
            self.queue.append((refusal, EMPTY_PAYLOAD))
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def take_early_bytes(self) -> bytes:
        tail, self._message_tail = self._message_tail, b""
        return tail

    def carry_on(self) -> None:
        """The queue has run dry: parse what was set aside behind a full queue or an upgrade."""
        if self._parser is None:
            return
        if self._upgraded:
            self._upgraded = False
            self._parser.set_upgraded(False)
        self._resume_reading_for_buffer()
        self.data_received(self.take_early_bytes())

    def _follow_body(
        self, payload: StreamReader, data: bytes, size_before: int, followed: bool
    ) -> None:
        if data:
            self._ends_on_blank_line = data.endswith(END_OF_HEAD)
        if not payload.is_eof():
            self._open_payload = payload
            grew = payload.total_bytes > size_before
            self._framing_bytes = 0 if grew else self._framing_bytes + len(data)
            if self._framing_bytes > self.server.head_limit:
                self.refuse(_too_large(line_ended=True))
            return
        self._open_payload = None
        if self.last_message is None or not self.last_message.chunked:
            return
        # aiohttp's parser would make this body's last trailer a header of the next request.
        if followed or not self._ends_on_blank_line:
            self.deaf = True
        else:
            self._parser = HttpRequestParser(
                self, self._loop, READ_BUFFER, max_msg_queue_size=MOST_PIPELINED, **PARSER_OPTIONS
            )

    def _break_body(self) -> bool:
        """aiohttp never tells a body's reader that the rest will not come."""
        payload, self._open_payload = self._open_payload, None
        if payload is None or payload.is_eof():
            return False
        payload.set_exception(Broken(Fault.BAD_BODY))
        return True


def _oversized(message: RawRequestMessage, limit: int) -> Refused | None:
    line = len(message.method) + len(message.path) + len("  HTTP/1.1\r\n")
    if line + rules.size(message.raw_headers) + 2 <= limit:
        return None
    return _too_large(line_ended=line <= limit)


def _too_large(line_ended: bool) -> Refused:
    if line_ended:
        return Refused(431, "The request's head is larger than limits.header_size.")
    return Refused(414, "The request's target is larger than limits.header_size.")


def _explain(error: HttpProcessingError, received: bytes) -> Refused:
    """aiohttp's own messages quote the input, which may hold secrets."""
    if received.startswith(b"PRI * HTTP/2"):
        return Refused(400, "HTTP/2 is not supported: use HTTP/1.1.")
    if received.startswith(b"\x16\x03"):
        return Refused(400, "This port speaks plain HTTP, not TLS: use an http:// URL.")
    if isinstance(error, BadHttpMethod):
        return Refused(400, "The request's method is not one that the parser knows.")
    if isinstance(error, InvalidURLError):
        return Refused(400, "The request's target is malformed.")
    if type(error) is BadHttpMessage:
        reason = error.message.partition(":\n")[0].rstrip(".")
        return Refused(400, f"The request is malformed: {reason}.")
    return Refused(400, "The request's first line or one of its headers is malformed.")
