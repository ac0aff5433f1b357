"""A request as it is stored, and the request that is made from it again."""

import secrets
import zlib
from dataclasses import dataclass
from string import punctuation
from urllib.parse import quote

from proxy.engine.body import Body
from proxy.engine.message import Request, decode, encode, lookup_table, overridden, without
from proxy.engine.quota import Quotas
from proxy.policy.retry import has_key
from proxy.policy.settings import KIB

PIECE = 64 * KIB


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
        fields = without(request.fields, [b"expect"])
        if not has_key(lookup_table(fields)):
            fields = overridden(fields, [(b"Idempotency-Key", id.encode())])
        head = b"\r\n".join([encode(request.target), *map(b": ".join, fields)])
        path = quote(encode(request.path), safe=punctuation)
        caller = request.peer, request.forwarded, request.chunked
        return cls(id, request.method, path, *caller, _checksum(head, body), head, body)

    @property
    def intact(self) -> bool:
        """SQLite notices damage to its own structures, but not to what they hold."""
        return self.checksum == _checksum(self.head, self.body)

    def unpack(self, quotas: Quotas) -> Request:
        target, *lines = self.head.split(b"\r\n")
        fields = [line.partition(b": ")[::2] for line in lines]
        request = Request(self.method, decode(target), self.path, fields, lookup_table(fields))
        request.host, request.peer = request.headers.get("Host"), self.peer
        request.forwarded, request.chunked = bool(self.forwarded), bool(self.chunked)
        if len(self.body) > PIECE:
            request.body = Body(Pieces(self.body), len(self.body), quotas)
        elif self.body or self.chunked:
            request.body = Body.of(bytes(self.body), quotas)
        return request


class Pieces:
    """A large body as a stream, so that it goes at the pace at which the upstream reads."""

    def __init__(self, body: bytes | bytearray) -> None:
        self._rest = memoryview(body)

    async def read(self) -> bytes:
        piece, self._rest = self._rest[:PIECE], self._rest[PIECE:]
        return bytes(piece)


def _checksum(head: bytes, body: bytes | bytearray) -> int:
    return zlib.crc32(body, zlib.crc32(head))
