"""Reading a caller's request, with no I/O. No refusal quotes it, since it may hold secrets."""

import re

from proxy.message.headers import BLANKS, HOP_BY_HOP, TOKEN, Headers, decode
from proxy.message.heads import Request
from proxy.policy.admission import Refused
from proxy.wire.http1 import heads
from proxy.wire.http1.bodies import NONE, codings_within_chunks
from proxy.wire.http1.heads import REPEAT, HeadReader, Malformed, Notable, TooLarge

CHUNKS = -1  # as a length

_METHOD = rb"%b{1,64}+" % TOKEN.encode()
_FIRST_LINE = re.compile(rb"(%b) ++([^\0- \x7f]++) ++HTTP/1\.([0-9]) *+(?=\r?\n)" % _METHOD)
_COULD_START = re.compile(rb"%b(?: |\Z)" % _METHOD)
_ENDS_IN_VERSION = re.compile(rb" HTTP/1\.[0-9] *+\r?\Z")
_CODING = re.compile(rb"%b+" % TOKEN.encode())
_match_usual = heads.usual_head(
    rb"(%b) ([!-~]++) HTTP/1\.1" % _METHOD,
    rb"\r\n[Hh]ost: ([!-~]++)",
    heads.USUAL_LENGTH,
    rb"(\r\n[Cc]onnection: (?:keep-alive|Keep-Alive|close))",
)


class RequestHead:
    """A request, and what HTTP/1 says about it beyond that."""

    __slots__ = (
        "expects_100",
        "is_1_1",
        "keep_alive",
        "length",
        "options",
        "request",
        "sent",
        "size",
    )

    def __init__(self, request: Request, size: int, sent: bytes, length: int) -> None:
        self.request = request
        self.size = size
        self.sent = sent  # all its packed fields, for routes to match
        self.length = length  # of its body, or `CHUNKS`
        self.is_1_1 = self.keep_alive = True
        self.expects_100 = False
        self.options = NONE  # of `Connection`


def read_request(reader: HeadReader, data: bytes, searched: int) -> RequestHead | None:
    """None if `data` does not hold the whole head yet. Raises `Refused`."""
    if not searched and (usual := _match_usual(data, 0, reader.quotas.surely_fitting_head)):
        method, target, sent, host, length, option = usual.groups()
        if host is not None:
            headers = Headers(sent if option is None else sent.replace(option, b""))
            request = Request(method.decode(), target.decode(), headers, host.decode())
            head = RequestHead(request, usual.end(), sent, int(length) if length else 0)
            head.keep_alive = option is None or not option.endswith(b"close")
            return head
    try:
        return _read_any(reader, data, searched)
    except Malformed as fault:
        raise Refused(400, f"The request is malformed: {fault}.") from None
    except TooLarge as limit:
        if data.find(b"\n", 0, reader.quotas.limits.header_size) < 0:
            raise Refused(414, f"The request's target is larger than {limit}.") from None
        raise Refused(431, f"The request's head is larger than {limit}.") from None


def _read_any(reader: HeadReader, data: bytes, searched: int) -> RequestHead | None:
    end = reader.end_of_head(data, searched)
    if not end and _COULD_START.match(data):
        return None
    if (first := _FIRST_LINE.match(data)) is None:
        raise Refused(400, _fault_in_first_line(data))
    sent, packed, notable = reader.read_fields(data[first.end() : end], is_request=True)
    method, target, minor = first.groups()
    host, is_1_1, options = notable.get(b"host"), minor != b"0", heads.connection_options(notable)
    if (host is None and is_1_1) or REPEAT in (host or b""):
        raise Malformed("it must have one Host header")
    headers, length = Headers(packed), heads.length_of(notable.get(b"content-length", b"0"))
    request = Request(
        decode(method), decode(target), headers, None if host is None else decode(host)
    )
    # A key that is not passed on protects nothing, so no route may count on it.
    head = RequestHead(request, end, heads.without_named(Headers(sent), options).packed, length)
    head.is_1_1, head.options = is_1_1, options
    head.keep_alive = b"close" not in options and (is_1_1 or b"keep-alive" in options)
    head.expects_100 = is_1_1 and notable.get(b"expect", b"").lower() == b"100-continue"
    if is_1_1 and b"upgrade" in options:
        _keep_offer(head, notable.get(b"upgrade", b""))
    request.headers = heads.without_named(request.headers, options)
    if b"transfer-encoding" in notable:
        head.length = CHUNKS
        if codings := _inner_codings(head, notable):
            request.headers = request.headers.plus([(b"Transfer-Encoding", b", ".join(codings))])
    return head


def _keep_offer(head: RequestHead, value: bytes) -> None:
    """After h2c the upstream would take requests that no route has seen."""
    offers = [each.strip(BLANKS) for each in value.replace(REPEAT, b",").split(b",")]
    kept = [each for each in offers if each and each.lower() != b"h2c"]
    if kept:
        headers = Headers(head.sent).without(HOP_BY_HOP - {b"upgrade"})
        if kept != offers:
            headers = headers.overridden([(b"Upgrade", b", ".join(kept))])
        head.request.headers, head.request.upgrade = headers, True


def _inner_codings(head: RequestHead, notable: Notable) -> list[bytes]:
    value = notable[b"transfer-encoding"]
    codings = codings_within_chunks(value)
    if not head.is_1_1:
        raise Malformed("HTTP/1.0 has no chunks")
    if b"content-length" in notable:
        raise Malformed("it has both Content-Length and Transfer-Encoding")
    plain = REPEAT not in value and all(map(_CODING.fullmatch, codings))
    if not plain or heads.members(value) != [*codings, b"chunked"]:
        raise Malformed("its Transfer-Encoding is not one list that ends in chunked")
    return codings


def _fault_in_first_line(data: bytes) -> str:
    if data.startswith(b"PRI * HTTP/2"):
        return "HTTP/2 must start with a connection's first bytes."
    if data.startswith(b"\x16\x03"):
        return "This port speaks plain HTTP, not TLS: use an http:// URL."
    if not _COULD_START.match(data):
        return "The request does not start with a method of up to 64 characters."
    if _ENDS_IN_VERSION.search(data.partition(b"\n")[0]):
        return "The request's target is missing, or has a space or a control character."
    return "Only HTTP/1.1 and HTTP/1.0 are supported."
