"""Reading an upstream's responses.

httptools checks each head, but has no limits, no HEAD mode and no call for the end of a stream, and
a callback for each header is slow. So the head is kept as it came, and the few fields that matter
here are found in it with one search.
"""

import re
from functools import lru_cache

import httptools

from proxy.engine.message import Request, Response
from proxy.engine.stream import Broken
from proxy.policy.outcome import Fault
from proxy.wire import fields as rules
from proxy.wire.chunks import ChunkReader
from proxy.wire.fields import BLANK_LINE, past_blank_line

_NOTABLE = sorted(rules.HOP_BY_HOP | rules.FRAMING)
# Looking at the first letter spares most lines a comparison with each name.
_NOTABLE_LINE = re.compile(
    rb"\r\n(?=[%b])(?:%b):[^\r]*" % (bytes(name[0] for name in _NOTABLE), b"|".join(_NOTABLE)),
    re.IGNORECASE,
)
_KEEP_ALIVE_TIMEOUT = re.compile(rb"timeout *= *([0-9]{1,9})", re.IGNORECASE)
_OPTIONS = {b"connection", b"proxy-connection"}  # the parser heeds both
_BODILESS = (204, 304)
_UNTIL_CLOSE = -1


class ResponseReader:
    """Call `expect` for each request, then `feed` until `complete`."""

    def __init__(self) -> None:
        self.response: Response | None = None  # once the final head is in
        self.complete = False
        self.reusable = False
        self.idle_hint: int | None = None  # from Keep-Alive
        self.upgrade_tail: bytes | None = None  # what came after a 101
        self._parser = httptools.HttpResponseParser(None)
        self._partial_head = bytearray()
        self._request: Request | None = None
        self._head_room = 0  # interim heads count too, or they could be endless
        self._head_limit = 0
        self._body_left = 0
        self._chunks: ChunkReader | None = None

    def expect(self, request: Request, head_limit: int) -> None:
        self._request = request
        self._head_room = self._head_limit = head_limit
        self.complete = False

    def feed(self, data: bytes) -> bytes:
        """Gives the part of the body that was in `data`. Raises `Broken`."""
        while self.response is None:
            if not data:
                return b""
            data = self._read_head(data)
        left = self._body_left
        if left == _UNTIL_CLOSE:
            return data
        if self._chunks is not None:
            return self._read_chunks(self._chunks, self.response, data)
        if self.response.status == 101:
            self.upgrade_tail, data = data, b""
        elif len(data) > left:
            self.reusable, data = False, data[:left]  # sound, but something follows it
        self._parser.feed_data(data)
        self._body_left = left = left - len(data)
        self.complete = not left
        return data

    @property
    def ends_with_connection(self) -> bool:
        return self._body_left == _UNTIL_CLOSE

    def forget(self) -> None:
        self.response = self._request = None

    def _read_head(self, data: bytes) -> bytes:
        """Gives what follows the head."""
        partial = self._partial_head
        if not partial and data[0] in b"\r\n":
            rest = data.lstrip(b"\r\n")
            self._head_room -= len(data) - len(rest)
            data = rest
        end = past_blank_line(partial, data, 0)
        head = data[:end]
        self._head_room -= end
        if self._head_room < 0:
            raise Broken(Fault.HEAD_TOO_LARGE)
        try:
            self._parser.feed_data(head)
        except httptools.HttpParserUpgrade:
            pass
        except httptools.HttpParserError:
            raise Broken(Fault.MALFORMED) from None
        if partial or not head.endswith(BLANK_LINE):
            partial += head
            if not partial.endswith(BLANK_LINE):
                return b""
            head = bytes(partial)
            partial.clear()
        self._on_head(head)
        return data[end:]

    def _on_head(self, head: bytes) -> None:
        status, version = self._parser.get_status_code(), head[:9]
        length, coding, options = None, b"", b""
        self.reusable = version == b"HTTP/1.1 "
        if not self.reusable and version != b"HTTP/1.0 ":
            raise Broken(Fault.MALFORMED)
        for line in _NOTABLE_LINE.findall(head):
            name, value = _split(line)
            if name == b"content-length":
                length = _length(value)
            elif name == b"transfer-encoding":
                coding = value
                if not rules.tokens(coding)[-1]:  # parsers differ on what an empty one means
                    raise Broken(Fault.MALFORMED)
            elif status != 101 or name not in (b"connection", b"upgrade"):
                head = head.replace(line, b"", 1)
                if name in _OPTIONS:
                    options = options + b"," + value if options else value
                elif name == b"keep-alive" and (hint := _KEEP_ALIVE_TIMEOUT.search(value)):
                    self.idle_hint = int(hint[1])
        response = Response(status, head[9:-2])
        if options == b"keep-alive":
            self.reusable = True
        elif options:
            self._apply_options(response, options)
        request = self._request
        assert request is not None
        if length is None or status < 200 or status in _BODILESS or request.method == "HEAD":
            self._frame_otherwise(request, response, length, coding)
        else:
            self.response = response
            self._body_left = response.length = length

    def _apply_options(self, response: Response, options: bytes) -> None:
        tokens = set(rules.tokens(options))
        self.reusable = b"close" not in tokens and (self.reusable or b"keep-alive" in tokens)
        if tokens - {b"", b"close", b"keep-alive"}:
            response.fields = rules.without_nominated(response.fields, options)

    def _frame_otherwise(
        self, request: Request, response: Response, length: int | None, coding: bytes
    ) -> None:
        status, agreed = response.status, request.upgrade and self._parser.should_upgrade()
        self._parser = httptools.HttpResponseParser(None)  # the old one may be awaiting a body
        if status < 200 and (status < 100 or length or coding or (status == 101 and not agreed)):
            raise Broken(Fault.MALFORMED)
        if status < 200 and status != 101:
            if request.caller is not None:
                request.caller.send_interim(response)
            return
        self.response = response
        if status in _BODILESS or (request.method == "HEAD" and status != 101):
            response.length = 0
            self.reusable &= not (status == 204 and (length or coding))  # a body may yet follow
        elif rules.tokens(coding)[-1] == b"chunked":
            response.chunked, self._chunks = True, ChunkReader(self._head_limit)
        elif status != 101:
            self._body_left = _UNTIL_CLOSE

    def _read_chunks(self, chunks: ChunkReader, response: Response, data: bytes) -> bytes:
        body = chunks.feed(data)
        if chunks.complete:
            self.complete, self._chunks = True, None
            self.reusable &= not chunks.overrun
            response.trailers = chunks.trailers
        return body


@lru_cache(64)  # an upstream sends the same few again and again
def _split(line: bytes) -> tuple[bytes, bytes]:
    name, _, value = line.lower().partition(b":")
    return name.strip(), value.strip()


def _length(value: bytes) -> int:
    try:
        return int(value)
    except ValueError:  # thousands of leading zeros
        raise Broken(Fault.MALFORMED) from None
