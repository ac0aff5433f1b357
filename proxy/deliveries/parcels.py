"""A request as it is stored, and the request that is made from it again."""

import time
import zlib
from random import Random
from string import punctuation
from urllib.parse import quote

from proxy.message.body import Body
from proxy.message.headers import Headers, decode, encode
from proxy.message.heads import Request
from proxy.message.quota import Quotas
from proxy.message.stream import Broken
from proxy.policy.outcome import Fault
from proxy.policy.retry import has_key
from proxy.policy.settings import KIB
from proxy.store.database import StoreError
from proxy.store.records import Claimed, Parcel
from proxy.store.store import Store

LARGEST_INLINE = 64 * KIB
LEAST_PIECE = 32 * KIB  # each piece is a query

_random = Random()  # an id must be unique but is no secret, and this spares a system call


def new_id() -> str:
    """The time comes first, which keeps the index compact. Standard Webhooks allows no dot."""
    return f"msg_{int(time.time() * 1000):012x}{_random.getrandbits(80):020x}"


def parcel_of(request: Request, body: bytes | bytearray) -> Parcel:
    id, headers, forwarded = new_id(), request.headers, request.forwarded
    if has_key(headers):
        headers = headers.without([b"expect"])
    else:
        headers = headers.without([b"expect", b"idempotency-key"])
        headers = headers.plus([(b"Idempotency-Key", id.encode())])
    if request.scheme != "http" and not forwarded:  # the store has no other place for it
        headers, forwarded = headers.plus([(b"X-Forwarded-Proto", b"https")]), True
    head = encode(request.target) + headers.packed
    path = quote(encode(request.path), safe=punctuation)
    caller = request.peer, forwarded, request.body is not None and request.body.length is None
    checksum = zlib.crc32(body, zlib.crc32(head))
    return Parcel(id, request.method, path, *caller, checksum, head, len(body), body)


def is_damaged(parcel: Parcel) -> bool:
    """A database notices damage to its own structures, but not to what they hold."""
    if parcel.checksum is None or parcel.body is None:
        return parcel.checksum is None
    return parcel.checksum != zlib.crc32(parcel.body, zlib.crc32(parcel.head))


class StoredBody:
    """A large body, read from the store at its receiver's pace. So a hung one holds no memory."""

    damaged = False  # then its last piece is held back
    unreadable = False

    def __init__(self, store: Store, claimed: Claimed, quotas: Quotas) -> None:
        self._store, self._seq, self._parcel = store, claimed.seq, claimed.parcel
        self._memory = quotas.memory
        self._offset, self._checksum = 0, zlib.crc32(claimed.parcel.head)

    async def read(self) -> bytes:
        return await self.read_piece(max(LEAST_PIECE, self._memory.read_size()))

    async def read_piece(self, most: int) -> bytes:
        if (left := self._parcel.size - self._offset) <= 0:
            return b""
        size = min(left, most)
        try:
            piece = await self._store.piece_of_body(self._seq, self._offset, size)
        except StoreError:
            self.unreadable = True
            raise Broken(Fault.EXHAUSTED) from None
        self._offset += size
        self._checksum = zlib.crc32(piece, self._checksum)
        if len(piece) < size or (size == left and self._checksum != self._parcel.checksum):
            self.damaged = True
            raise Broken(Fault.EXHAUSTED)
        return piece


def request_of(parcel: Parcel, pieces: StoredBody | None, quotas: Quotas) -> Request:
    target = parcel.head.partition(b"\r\n")[0]
    headers = Headers(parcel.head[len(target) :])
    request = Request(parcel.method, decode(target), headers, headers.get("host"))
    request.path, request.peer, request.forwarded = parcel.path, parcel.peer, bool(parcel.forwarded)
    length = None if parcel.chunked else parcel.size
    if parcel.body is None:
        request.body = Body(pieces, length, quotas)
        request.body.stop_keeping()  # nor is it read ahead while it waits
    elif length != 0:
        request.body = Body.of(bytes(parcel.body), length, quotas)
    return request
