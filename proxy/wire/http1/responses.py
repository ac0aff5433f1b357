"""Reading an upstream's responses, with no I/O."""

import re

from proxy.message.headers import HOP_BY_HOP, TOKEN, Headers
from proxy.message.heads import Request, Response
from proxy.wire.http1 import heads
from proxy.wire.http1.bodies import Chunked, Framer, Sized, codings_within_chunks
from proxy.wire.http1.heads import HeadReader, Malformed, Notable, TooLarge

_FIRST_LINE = re.compile(
    rb"(?i:HTTP)/(1\.[0-9]|2|2\.0)[ \t]++([1-9][0-9]{2})(?![0-9])[ \t]?([^\0\r\n]*+)(?=\r?\n)"
)
_START = b"HTTP/"
_KEEP_ALIVE_TIMEOUT = re.compile(rb"timeout *= *([0-9]{1,9})", re.IGNORECASE)
_CODING = re.compile(rb"%b*" % TOKEN.encode())
_match_usual = heads.usual_head(
    rb"HTTP/1\.1 ((?!204|304)[2-9][0-9][0-9]) (%b)" % heads.PLAIN_TEXT,
    heads.USUAL_LENGTH,
    heads.USUAL_CHUNKS,
    rb"(\r\n[Cc]onnection: [Kk]eep-[Aa]live)",
    rb"(\r\n[Kk]eep-[Aa]live: %b)" % heads.PLAIN_TEXT,
)
_BODILESS = (204, 304)


class ResponseReader:
    """Call `expect` for each request, then `feed` until `complete`, then `forget`."""

    def __init__(self, reader: HeadReader) -> None:
        self._heads = reader
        self.response: Response | None = None  # once the final head is in
        self.complete = False
        self.reusable = False
        self.idle_hint: int | None = None  # from Keep-Alive
        self.upgrade_tail: bytes | None = None  # what came after a 101
        self._request: Request | None = None
        self._partial = b""
        self._spent = 0  # on interim heads and blank lines, which could otherwise be endless
        self._framer: Framer | None = None

    def expect(self, request: Request) -> None:
        self._request = request
        self._spent = 0
        self.complete = False

    def feed(self, data: bytes) -> bytes:
        """Gives the part of the body that was in `data`. Raises `Malformed` or `TooLarge`."""
        while (response := self.response) is None:
            if not data:
                return b""
            data = self._read_usual_head(data)
        framer = self._framer
        if framer is None:
            if len(data) == response.length:
                self.complete = True
                return data
            if response.length is None:
                self.upgrade_tail, self.complete = data, True
                return b""
            framer = self._framer = Sized(response.length)
        data = framer.feed(data)
        if framer.complete:
            self.complete, self._framer, response.trailers = True, None, framer.trailers
            self.reusable &= not framer.rest  # it is sound, but something follows it
        return data

    @property
    def expected(self) -> int:
        return self._framer.left if self._framer else 0

    @property
    def ends_with_connection(self) -> bool:
        return type(self._framer) is Framer

    def forget(self) -> None:
        self.response = self._request = None

    def _read_usual_head(self, data: bytes) -> bytes:
        """This and `_read_any_head` give what follows the head."""
        usual, request = (
            _match_usual(data, 0, self._heads.quotas.surely_fitting_head),
            self._request,
        )
        if usual is None or self._partial or request is None or request.method == "HEAD":
            return self._read_any_head(data)
        status, reason, packed, length, chunks, option, hint = usual.groups()
        if (length is None) == (chunks is None):
            return self._read_any_head(data)
        if option is not None:
            packed = packed.replace(option, b"")
        if hint is not None:
            packed = packed.replace(hint, b"")
            self._take_hint(hint)
        if chunks is not None:
            packed, self._framer = (
                packed.replace(chunks, b""),
                Chunked(self._heads, is_request=False),
            )
        self.response = response = Response(int(status), reason, Headers(packed))
        response.length, self.reusable = None if length is None else int(length), True
        return data[usual.end() :]

    def _read_any_head(self, data: bytes) -> bytes:
        reader, searched = self._heads, len(self._partial)
        if searched:
            data, self._partial = self._partial + data, b""
        elif data[0] in b"\r\n":
            rest = data.lstrip(b"\r\n")
            self._spend(len(data) - len(rest))
            return rest
        end = reader.end_of_head(data, searched)
        if not end and _START.startswith(data[: len(_START)].upper()):
            self._partial = data
            return b""
        first = _FIRST_LINE.match(data)
        if first is None:
            raise Malformed("it does not start with a status line")
        sent, packed, notable = reader.read_fields(data[first.end() : end], is_request=False)
        version, code, reason = first.groups()
        self._take_hint(notable.get(b"keep-alive", b""))
        response = Response(int(code), reason, Headers(packed))
        self._frame(response, version == b"1.1", Headers(sent), notable)
        if self.response is None:
            self._spend(end)
            if self._request is not None and self._request.caller is not None:
                self._request.caller.send_interim(response)
        return data[end:]

    def _frame(self, response: Response, is_1_1: bool, sent: Headers, notable: Notable) -> None:
        """Makes it the response, unless it is an interim one."""
        request, status, options = self._request, response.status, heads.connection_options(notable)
        assert request is not None
        self.reusable = b"close" not in options and (is_1_1 or b"keep-alive" in options)
        if status == 101:
            if not (request.upgrade and b"upgrade" in options and notable.get(b"upgrade")):
                raise Malformed("it switches to no protocol that was offered")
            response.headers = sent.without(HOP_BY_HOP - {b"connection", b"upgrade"})
        response.headers = heads.without_named(response.headers, options)
        length, (codings, chunked) = _length(response, notable), _codings(notable)
        framed = bool(length or codings or chunked)
        if (length is not None and codings) or (status < 200 and framed):
            raise Malformed("its framing is in doubt")
        if length is not None and chunked:  # RFC 9112, section 6.3: the chunks count
            response.headers, self.reusable = response.headers.without([b"content-length"]), False
        if status < 200 and status != 101:
            return
        self.response = response
        if status in _BODILESS or (request.method == "HEAD" and status != 101):
            response.length = 0
            self.reusable &= not (status == 204 and framed)  # a body may yet follow
            codings += [b"chunked"] * (chunked and status != 204)  # it tells what a GET would get
        elif chunked:
            self._framer = Chunked(self._heads, False, options)
            self.reusable &= is_1_1
        elif status != 101:
            response.length = length
            self._framer = Framer() if length is None else None
        if codings:
            response.add((b"Transfer-Encoding", b", ".join(codings)))

    def _take_hint(self, keep_alive: bytes) -> None:
        if found := _KEEP_ALIVE_TIMEOUT.search(keep_alive):
            self.idle_hint = int(found[1])

    def _spend(self, size: int) -> None:
        self._spent += size
        if self._spent > self._heads.quotas.limits.header_size:
            raise TooLarge("limits.header_size")


def _length(response: Response, notable: Notable) -> int | None:
    """The same one twice goes on once."""
    if b"content-length" not in notable:
        return None
    first, *others = map(heads.length_of, heads.members(notable[b"content-length"]))
    if any(each != first for each in others):
        raise Malformed("it has two lengths")
    if others:
        response.headers = response.headers.overridden([(b"Content-Length", b"%d" % first)])
    return first


def _codings(notable: Notable) -> tuple[list[bytes], bool]:
    """Those that stay on the body, and whether chunks frame it."""
    if b"transfer-encoding" not in notable:
        return [], False
    value = notable[b"transfer-encoding"]
    named, inner = heads.members(value), codings_within_chunks(value)
    # Parsers differ on what anything after `chunked` means, even an empty word.
    chunked = len(inner) < len(named)
    if named[: len(inner)] != inner or not all(map(_CODING.fullmatch, inner)):
        raise Malformed("its Transfer-Encoding is in doubt")
    return [each for each in inner if each not in (b"", b"identity")], chunked
