"""Reading an upstream's responses with httptools, which has no limits, HEAD mode or EOF call."""

import re
from collections.abc import Callable

import httptools

from proxy.engine.message import Broken, Request, Response
from proxy.policy.outcome import Fault
from proxy.policy.settings import Field
from proxy.wire import fields as rules

_NOTABLE = rules.HOP_BY_HOP | rules.FRAMING
_KEEP_ALIVE_TIMEOUT = re.compile(rb"timeout *= *([0-9]{1,9})", re.IGNORECASE)
_BODILESS = (204, 304)


class ResponseReader:
    """Call `expect` for each request, then `feed` until `complete`."""

    def __init__(self) -> None:
        self.response: Response | None = None  # once the final head is in
        self.complete = False
        self.reusable = False
        self.idle_hint: int | None = None  # from Keep-Alive
        self.upgrade_tail: bytes | None = None  # what came after a 101
        self.trailers: list[Field] = []
        self._pieces: list[bytes] = []
        self.on_body: Callable[[bytes], None] = self._pieces.append
        self._parser: httptools.HttpResponseParser | None = None
        self._request: Request | None = None
        self._skipped_body = False
        self._bodiless_bytes = 0  # received since the body last grew: heads, trailers, extensions
        self._head_limit = 0

    def expect(self, request: Request, head_limit: int) -> None:
        if self._parser is None or self._skipped_body:
            self._parser = httptools.HttpResponseParser(self)
        self._request, self._head_limit = request, head_limit
        self.complete = self._skipped_body = False
        self._bodiless_bytes = 0

    def feed(self, data: bytes) -> bytes:
        """Gives the part of the body that was in `data`. Raises `Broken`."""
        assert self._parser is not None
        self._bodiless_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self.upgrade_tail = data[upgrade.args[0] :]
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, Broken):
                raise error.__context__ from None
            if not self.complete:
                raise Broken(Fault.MALFORMED) from None
            self.reusable = False  # the response is sound, but something follows it
        pieces = self._pieces
        if self._skipped_body:
            self.reusable &= not pieces and data.endswith(b"\r\n\r\n")
            pieces.clear()
        if pieces:
            self._bodiless_bytes = 0
            body = b"".join(pieces)
            pieces.clear()
            return body
        if self._bodiless_bytes > self._head_limit and not self.complete:
            # A head may just have ended, and is then measured already.
            if self.response is None or self._bodiless_bytes > len(data):
                raise Broken(Fault.HEAD_TOO_LARGE)
            self._bodiless_bytes = 0
        return b""

    @property
    def ends_with_connection(self) -> bool:
        response = self.response
        return response is not None and response.length is None and not response.chunked

    def forget(self) -> None:
        self.response = self._request = None

    def close(self) -> None:
        self._parser = None  # it refers back to us

    def on_message_begin(self) -> None:
        if self.complete:
            raise ValueError("a response that nobody asked for")
        self._reason = self._nominated = self._coding = b""
        self._fields: list[Field] = []
        self._length: int | None = None

    def on_status(self, reason: bytes) -> None:
        self._reason += reason

    def on_header(self, name: bytes, value: bytes) -> None:
        lower = name.lower()
        if lower not in _NOTABLE:
            self._fields.append((name, value))
        elif self.response is not None:
            pass  # no trailer may change the framing
        elif lower == b"content-length":
            self._length = int(value)
            self._fields.append((name, value))
        elif lower == b"connection" and value == b"keep-alive":
            pass
        else:
            self._on_rare_header(lower, name, value)

    def on_headers_complete(self) -> None:
        parser, request, fields = self._parser, self._request, self._fields
        assert parser is not None and request is not None
        status = parser.get_status_code()
        if self._bodiless_bytes > self._head_limit and self._head_size() > self._head_limit:
            raise Broken(Fault.HEAD_TOO_LARGE)
        if self._nominated:
            fields = rules.without_nominated(fields, self._nominated)
        response = Response(status, self._reason, fields)
        if status < 200:
            agreed = request.upgrade and parser.should_upgrade()
            if status < 100 or self._length or self._coding or (status == 101 and not agreed):
                raise Broken(Fault.MALFORMED)
            if status != 101:
                if request.caller is not None:
                    request.caller.send_interim(response)
                return
        self.response, self.reusable = response, parser.should_keep_alive()
        if status in _BODILESS or request.method == "HEAD":
            response.length = 0
            self.complete = self._skipped_body = True
        elif self._coding:
            response.chunked = rules.tokens(self._coding.lower())[-1] == b"chunked"
            self._fields = self.trailers = []
        else:
            response.length = self._length

    def on_message_complete(self) -> None:
        self.complete = self.response is not None

    def _on_rare_header(self, lower: bytes, name: bytes, value: bytes) -> None:
        assert self._parser is not None
        switching = self._parser.get_status_code() == 101
        if lower == b"transfer-encoding":
            if not value.strip():  # the parser would pass over it, and the caller might not
                raise Broken(Fault.MALFORMED)
            self._coding = value
            self._fields.append((name, value))
        elif switching and lower in (b"connection", b"upgrade"):
            self._fields.append((name, value))
        elif lower == b"connection":
            self._nominated += b"," + value
        elif lower == b"keep-alive" and (hint := _KEEP_ALIVE_TIMEOUT.search(value)):
            self.idle_hint = int(hint[1])

    def _head_size(self) -> int:
        return len(self._reason) + len(self._nominated) + rules.size(self._fields)
