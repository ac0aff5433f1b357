"""The reading half of a caller's connection: aiohttp's parser, with our limits and repairs.

The parser is never given bytes past the end of a head or body. Left to find the ends itself, it
loses sound requests that share a packet with a fault, drops what follows most upgrades, and does
not say how long a head was.

This and `caller` are all that rely on the inside of aiohttp's `RequestHandler`.
"""

import asyncio
import re
from collections import deque

from aiohttp import web
from aiohttp.http import HttpProcessingError, HttpRequestParser, RawRequestMessage
from aiohttp.http_exceptions import BadHttpMessage, BadHttpMethod, InvalidURLError
from aiohttp.streams import EMPTY_PAYLOAD, StreamReader

from proxy.engine.stream import Broken
from proxy.policy.admission import Refused
from proxy.policy.outcome import Fault
from proxy.policy.settings import KIB
from proxy.wire.fields import past_blank_line
from proxy.wire.port import Port

READ_BUFFER = 16 * KIB  # aiohttp pauses reading at twice this
MOST_PIPELINED = 16
NO_LIMIT = 2**30

_NOT_A_LINE_END = re.compile(rb"[^\r\n]")


class Inbound(web.RequestHandler):
    """Fills `queue` with requests, and lastly perhaps with the reason to refuse the next one."""

    half_closed = False
    closed_at = 0.0
    answered = False  # the caller has its response, and only its upload is still going
    _body_left = 0  # of a Content-Length
    _body_end = b""  # a chunked body's latest bytes
    _framing_bytes = 0  # received since a chunked body last grew

    def __init__(self, port: Port, loop: asyncio.AbstractEventLoop) -> None:
        super().__init__(port, loop=loop, access_log=None)  # type: ignore[arg-type]
        self.port = port
        self.queue: deque[tuple[RawRequestMessage | Refused, StreamReader]] = self._messages  # type: ignore[assignment]
        self.partial_head = bytearray()
        self._renew_parser()
        self.deaf = False  # nothing more that the caller sends is wanted
        self.holding = False  # input is set aside, behind a full queue or an offer to upgrade
        self.last_message: RawRequestMessage | None = None
        self._open_payload: StreamReader | None = None

    def data_received(self, data: bytes) -> None:
        start, size = 0, len(data)
        while start < size and not self.deaf:
            if self.holding:
                self._message_tail += data[start:]
                self._pause_reading_for_buffer()
                return
            try:
                if self._open_payload is None:
                    start = self._read_head(data, start)
                else:
                    start = self._read_body(self._open_payload, data, start)
            except HttpProcessingError as error:
                self.refuse(_explain(error, bytes(self.partial_head) + data[start:]))

    def pause_reading(self) -> None:
        """aiohttp would pause its parser too, which would then keep bytes that we count as read."""
        self._reading_paused = True
        self._pause_transport_reading()

    def eof_received(self) -> bool:  # type: ignore[override]
        """A half-close looks like a close, so it is believed only after `Connection: close`."""
        last = self.last_message
        busy = self._waiter is None or self._waiter.done()
        wanted = self.answered or (busy and last is not None and last.should_close)
        self.half_closed, self.deaf = wanted and self._open_payload is None, True
        self.closed_at = self._loop.time()
        return self.half_closed

    def connection_lost(self, exc: BaseException | None) -> None:
        self.deaf = True
        self._break_body()
        del self._feed  # the parser refers back to us
        super().connection_lost(exc)

    def refuse(self, refusal: Refused) -> None:
        """Nothing after a fault can be trusted, so this ends the connection."""
        self.deaf = True
        self.partial_head.clear()
        if not self._break_body():
            self.queue.append((refusal, EMPTY_PAYLOAD))
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)

    def take_held_bytes(self) -> bytes:
        tail, self._message_tail = self._message_tail, b""
        return tail

    def carry_on(self) -> None:
        """The queue has run dry: parse what was set aside."""
        self.holding = False
        self._resume_reading_for_buffer()
        self.data_received(self.take_held_bytes())

    def _read_head(self, data: bytes, start: int) -> int:
        """This and `_read_body` give the position up to which they have read."""
        partial = self.partial_head
        if not partial and data[start] in b"\r\n":
            found = _NOT_A_LINE_END.search(data, start)
            return found.start() if found else len(data)
        end = past_blank_line(partial, data, start)
        piece, limit = data[start:end], self.port.head_limit
        if len(partial) + end - start > limit:
            self.refuse(_too_large(line_ended=b"\n" in (partial + piece)[:limit]))
            return end
        messages = self._feed(piece)[0]
        if not messages:
            partial += piece
            return end
        if partial:
            partial.clear()
        message, payload = messages[0]
        self.last_message = message
        self.queue.append(messages[0])
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)
        if payload is not EMPTY_PAYLOAD and not payload.is_eof():
            self._open_payload = payload
            self._body_left = 0 if message.chunked else declared_length(message)
        elif message.upgrade or len(self.queue) >= MOST_PIPELINED:
            self._request_ended(message)
        return end

    def _read_body(self, payload: StreamReader, data: bytes, start: int) -> int:
        if self._body_left:
            piece = data[start : start + self._body_left]
            self._body_left -= len(piece)
            self._feed(piece)
        else:
            piece = data[start : past_blank_line(self._body_end, data, start)]
            self._body_end = (self._body_end + piece[-3:])[-3:]
            size = payload.total_bytes
            self._feed(piece)
            grew = payload.total_bytes > size or payload.is_eof()
            self._framing_bytes = 0 if grew else self._framing_bytes + len(piece)
            if self._framing_bytes > self.port.head_limit:
                self._break_body()
                self.deaf = True
        if payload.is_eof():
            assert self.last_message is not None
            self._open_payload = None
            self._request_ended(self.last_message)
        return start + len(piece)

    def _request_ended(self, message: RawRequestMessage) -> None:
        if message.chunked or message.upgrade:
            # The old one would make the last trailer a header of the next request, or stay
            # upgraded though the upstream has declined.
            self._renew_parser()
        self.holding = message.upgrade or len(self.queue) >= MOST_PIPELINED

    def _renew_parser(self) -> None:
        # aiohttp's limits are for single fields, so they are lifted and the whole head is counted.
        self._parser = HttpRequestParser(
            self,
            self._loop,
            READ_BUFFER,
            max_line_size=NO_LIMIT,
            max_field_size=NO_LIMIT,
            max_headers=NO_LIMIT,
            auto_decompress=False,
        )
        self._feed = self._parser.feed_data

    def _break_body(self) -> bool:
        """aiohttp never tells a body's reader that the rest will not come."""
        payload, self._open_payload = self._open_payload, None
        if payload is None or payload.is_eof():
            return False
        payload.set_exception(Broken(Fault.BAD_BODY))
        return True


def declared_length(message: RawRequestMessage) -> int:
    """For a request with a body. `int` refuses thousands of digits, even if they are zeros."""
    return int(message.headers["Content-Length"].lstrip("0"))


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
