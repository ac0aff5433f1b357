"""A request as it is stored, and the request that is made from it again."""

import secrets
import zlib
from dataclasses import dataclass
from string import punctuation
from urllib.parse import quote

from proxy.message.body import Body
from proxy.message.headers import Headers, decode, encode, pack
from proxy.message.heads import Request
from proxy.message.quota import Quotas
from proxy.message.stream import Pieces
from proxy.policy.retry import has_key
from proxy.policy.settings import KIB

LARGEST_INLINE = 64 * KIB


def new_id(now: float) -> str:
    """The time comes first, which keeps the index compact. Standard Webhooks allows no dot."""
    return f"msg_{int(now * 1000):012x}{secrets.token_hex(10)}"


@dataclass(slots=True, repr=False)
class Parcel:
    id: str
    method: str
    path: str  # as routes saw it, in printable ASCII
    peer: str | None
    forwarded: bool
    chunked: bool
    checksum: int
    head: bytes  # the target, then each header field, on lines of their own
    body: bytes | bytearray

    @classmethod
    def pack(cls, id: str, request: Request, body: bytes | bytearray) -> "Parcel":
        headers, forwarded = request.headers.without([b"expect"]), request.forwarded
        if not has_key(headers):
            headers = headers.overridden([(b"Idempotency-Key", id.encode())])
        if request.scheme != "http" and not forwarded:  # the store has no other place for it
            headers, forwarded = headers.plus([(b"X-Forwarded-Proto", b"https")]), True
        head = encode(request.target) + pack(headers.fields())
        path = quote(encode(request.path), safe=punctuation)
        caller = request.peer, forwarded, request.body is not None and request.body.length is None
        return cls(id, request.method, path, *caller, _checksum(head, body), head, body)

    @property
    def intact(self) -> bool:
        """SQLite notices damage to its own structures, but not to what they hold."""
        return self.checksum == _checksum(self.head, self.body)

    def unpack(self, quotas: Quotas) -> Request:
        target = self.head.partition(b"\r\n")[0]
        headers = Headers(self.head[len(target) :])
        request = Request(self.method, decode(target), headers, headers.get("host"))
        request.path, request.peer, request.forwarded = self.path, self.peer, bool(self.forwarded)
        length = None if self.chunked else len(self.body)
        if len(self.body) > LARGEST_INLINE:
            request.body = Body(Pieces(self.body, quotas.memory), length, quotas)
        elif length != 0:
            request.body = Body.of(bytes(self.body), length, quotas)
        return request


def _checksum(head: bytes, body: bytes | bytearray) -> int:
    return zlib.crc32(body, zlib.crc32(head))
