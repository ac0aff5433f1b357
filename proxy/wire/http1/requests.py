"""Reading a caller's request, with no I/O. No refusal quotes it, since it may hold secrets."""

import re

from proxy.message.headers import BLANKS, HOP_BY_HOP, TOKEN, Headers
from proxy.message.heads import Request
from proxy.policy.admission import Refused
from proxy.wire.http1 import heads
from proxy.wire.http1.bodies import codings_within_chunks
from proxy.wire.http1.heads import REPEAT, HeadReader, Malformed, Notable, TooLarge

CHUNKS = -1  # as a length

_METHOD = rb"%b{1,64}+" % TOKEN.encode()
_FIRST_LINE = re.compile(rb"(%b) ++([^\0- \x7f]++) ++HTTP/1\.([0-9]) *+(?=\r?\n)" % _METHOD)
_COULD_START = re.compile(rb"%b(?: |\Z)" % _METHOD)
_ENDS_IN_VERSION = re.compile(rb" HTTP/1\.[0-9] *+\r?\Z")
_CODING = re.compile(rb"%b+" % TOKEN.encode())
_USUAL = frozenset({b"host", b"content-length", b"connection"})


class RequestHead:
    """A request, and what HTTP/1 says about it beyond that."""

    expects_100 = False

    def __init__(self, request: Request, size: int, sent: bytes, modern: bool) -> None:
        self.request = request
        self.size = size
        self.sent = sent  # all its packed fields, for routes to match
        self.modern = modern  # HTTP/1.1
        self.keep_alive = modern
        self.length = 0  # of its body, or `CHUNKS`


def read_request(reader: HeadReader, data: bytes, searched: int) -> RequestHead | None:
    """None if `data` does not hold the whole head yet. Raises `Refused`."""
    try:
        end = reader.end_of_head(data, searched)
        if not end and _COULD_START.match(data):
            return None
        if (first := _FIRST_LINE.match(data)) is None:
            raise Refused(400, _fault_in_first_line(data))
        sent, packed, notable = reader.read_fields(data[first.end() : end], is_request=True)
        method, target, minor = first.groups()
        host, modern = notable.get(b"host"), minor != b"0"
        if host is None and modern:
            raise Malformed("it has no Host header")
        name = None if host is None else host.decode("utf-8", "surrogateescape")
        if name is not None and "\0" in name:
            raise Malformed("it has more than one Host header")
        request = Request(
            method.decode(), target.decode("utf-8", "surrogateescape"), Headers(packed), name
        )
        head = RequestHead(request, end, sent, modern)
        if b"content-length" in notable:
            head.length = heads.length_of(notable[b"content-length"])
        if not _USUAL.issuperset(notable):
            _heed_all(head, notable)
        elif (option := notable.get(b"connection")) is not None:
            if (option := option.lower()) in (b"keep-alive", b"close"):
                head.keep_alive = option != b"close"
            else:
                _heed_all(head, notable)
    except Malformed as fault:
        raise Refused(400, f"The request is malformed: {fault}.") from None
    except TooLarge as limit:
        if data.find(b"\n", 0, reader.quotas.limits.header_size) < 0:
            raise Refused(414, f"The request's target is larger than {limit}.") from None
        raise Refused(431, f"The request's head is larger than {limit}.") from None
    return head


def _heed_all(head: RequestHead, notable: Notable) -> None:
    request, options = head.request, heads.connection_options(notable)
    head.keep_alive = b"close" not in options and (head.modern or b"keep-alive" in options)
    head.expects_100 = head.modern and notable.get(b"expect", b"").lower() == b"100-continue"
    if head.modern and b"upgrade" in options:
        _keep_offer(head, notable.get(b"upgrade", b""))
    request.headers = heads.without_named(request.headers, options)
    # A key that is not passed on protects nothing, so no route may count on it.
    head.sent = heads.without_named(Headers(head.sent), options).packed
    if b"transfer-encoding" in notable:
        head.length = CHUNKS
        if codings := _inner_codings(head, notable):
            request.headers = request.headers.plus([(b"Transfer-Encoding", b", ".join(codings))])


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
    if not head.modern:
        raise Malformed("HTTP/1.0 has no chunks")
    if b"content-length" in notable:
        raise Malformed("it has both Content-Length and Transfer-Encoding")
    plain = REPEAT not in value and all(map(_CODING.fullmatch, codings))
    if not plain or heads.members(value) != [*codings, b"chunked"]:
        raise Malformed("its Transfer-Encoding is not one list that ends in chunked")
    return codings


def _fault_in_first_line(data: bytes) -> str:
    if data.startswith(b"PRI * HTTP/2"):
        return "HTTP/2 is not supported: use HTTP/1.1."
    if data.startswith(b"\x16\x03"):
        return "This port speaks plain HTTP, not TLS: use an http:// URL."
    if not _COULD_START.match(data):
        return "The request does not start with a method of up to 64 characters."
    if _ENDS_IN_VERSION.search(data.partition(b"\n")[0]):
        return "The request's target is missing, or has a space or a control character."
    return "Only HTTP/1.1 and HTTP/1.0 are supported."
