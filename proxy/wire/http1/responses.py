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
_USUAL = frozenset({b"content-length", b"connection", b"keep-alive"})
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
            data = self._read_head(data)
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
    def ends_with_connection(self) -> bool:
        return type(self._framer) is Framer

    def forget(self) -> None:
        self.response = self._request = None

    def _read_head(self, data: bytes) -> bytes:
        """Gives what follows the head."""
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
        status, request = int(code), self._request
        assert request is not None
        response = Response(status, reason, Headers(packed))
        self.reusable = version == b"1.1"
        if b"keep-alive" in notable and (x := _KEEP_ALIVE_TIMEOUT.search(notable[b"keep-alive"])):
            self.idle_hint = int(x[1])
        length, option = notable.get(b"content-length", b""), notable.get(b"connection")
        if (
            length.isdigit()
            and (option is None or option == b"keep-alive")
            and _USUAL.issuperset(notable)
            and status >= 200
            and status not in _BODILESS
            and request.method != "HEAD"
        ):
            self.reusable |= option is not None
            self.response, response.length = response, heads.length_of(length)
        else:
            self._heed_all(request, response, Headers(sent), notable, end)
        return data[end:]

    def _heed_all(
        self, request: Request, response: Response, sent: Headers, notable: Notable, size: int
    ) -> None:
        status, modern, options = response.status, self.reusable, heads.connection_options(notable)
        self.reusable = b"close" not in options and (modern or b"keep-alive" in options)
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
            self._spend(size)
            if request.caller is not None:
                request.caller.send_interim(response)
            return
        self.response = response
        if status in _BODILESS or (request.method == "HEAD" and status != 101):
            response.length = 0
            self.reusable &= not (status == 204 and framed)  # a body may yet follow
            codings += [b"chunked"] * (chunked and status != 204)  # it tells what a GET would get
        elif chunked:
            self._framer = Chunked(self._heads, is_request=False)
            self.reusable &= modern
        elif status != 101:
            response.length = length
            self._framer = Framer() if length is None else None
        if codings:
            response.add((b"Transfer-Encoding", b", ".join(codings)))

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
