"""The last good responses, for `fallback.stale`. No caller may ever get another's data."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from proxy.engine.problems import own_response
from proxy.message.headers import Headers, encode
from proxy.message.heads import Request, Response
from proxy.message.quota import Quota
from proxy.message.stream import Stream

MEMORY_SHARE = 0.5  # the rest of buffer_memory is for request bodies
LARGEST_SHARE = 1 / 16
ENTRY_OVERHEAD = 1024

# Request headers that say nothing about who is asking. They count only if `Vary` names them; all
# others are part of the key.
ANONYMOUS = frozenset(
    b"accept accept-charset accept-encoding accept-language b3 cache-control content-length date "
    b"pragma priority request-id retry-attempt sentry-trace traceparent tracestate uber-trace-id "
    b"user-agent x-amzn-trace-id x-b3-parentspanid x-b3-sampled x-b3-spanid x-b3-traceid "
    b"x-cloud-trace-context x-correlation-id x-datadog-parent-id x-datadog-sampling-priority "
    b"x-datadog-trace-id x-request-id".split()
)


def key_for(scope: str, request: Request) -> bytes | None:
    """None if responses to this request are neither kept nor served."""
    headers, caller = request.headers, request.caller
    if request.method != "GET" or request.body or request.upgrade:
        return None
    if "authorization" in headers or "cookie" in headers or (caller and caller.logins):
        return None
    if _forbids(headers.all("cache-control")):
        return None
    fields = [(name.lower(), value) for name, value in headers.fields()]
    telling = sorted((each for each in fields if each[0] not in ANONYMOUS), key=lambda f: f[0])
    parts = scope, request.peer, request.path, request.target, telling
    return hashlib.sha256(repr(parts).encode()).digest()


def _forbids(cache_control: Iterable[str]) -> bool:
    directives = ",".join(cache_control).lower()
    return "no-store" in directives or "private" in directives


def _varies_by(response: Response) -> tuple[str, ...] | None:
    """None if the response may not be kept."""
    names = {name.strip() for name in response.headers.joined("vary").lower().split(",")} - {""}
    if response.status != 200 or "*" in names or response.headers.all("set-cookie"):
        return None
    if _forbids(response.headers.all("cache-control")):
        return None
    if response.transfer_coded:
        return None
    if response.headers.all("content-encoding"):
        names.add("accept-encoding")
    return tuple(sorted(names))


def _variant(request: Request, names: tuple[str, ...]) -> bytes:
    wanted, fields = set(map(encode, names)), request.headers.fields()
    values = [(name.lower(), value) for name, value in fields if name.lower() in wanted]
    values.sort(key=lambda field: field[0])
    return hashlib.sha256(repr(values).encode()).digest()


@dataclass(slots=True)
class Entry:
    """All variants under one key. They leave the store together."""

    varies_by: tuple[str, ...]
    variants: dict[bytes, tuple[float, Response]]
    cost: int = 0


class StaleStore:
    def __init__(self, memory: Quota, clock: Callable[[], float]) -> None:
        self._memory = memory
        self._clock = clock
        self._entries: OrderedDict[bytes, Entry] = OrderedDict()
        self.size = 0

    def get(self, key: bytes, request: Request, max_age: float) -> Response | None:
        entry = self._entries.get(key)
        found = entry and entry.variants.get(_variant(request, entry.varies_by))
        if not found or (age := self._clock() - found[0]) > max_age:
            return None
        kept = found[1]
        earlier = kept.headers.joined("age")
        age += int(earlier) if earlier.isdecimal() and len(earlier) < 10 else 0
        fields = kept.headers.without([b"age", b"content-length", b"trailer"]).fields()
        return own_response(200, [*fields, (b"Age", b"%d" % age)], kept.body)

    def offer(self, key: bytes, request: Request, response: Response) -> None:
        """Keeps the response once it is whole, or forgets what it supersedes."""
        varies_by = _varies_by(response)
        largest = int(self._memory.limit * LARGEST_SHARE)
        if varies_by is None or (response.length or 0) > largest:
            if response.status < 500 and response.status not in (304, 408, 429):
                self._drop(key)
            return
        headers = response.headers

        def keep(body: bytes) -> None:
            kept = Response(200, b"OK", headers, body)
            self._put(key, varies_by, _variant(request, varies_by), kept)

        if response.stream is None:
            keep(response.body)
        else:
            response.stream = Copying(response.stream, response.body, largest, self._memory, keep)

    def _put(self, key: bytes, varies_by: tuple[str, ...], variant: bytes, kept: Response) -> None:
        entry = self._drop(key)
        if entry is None or entry.varies_by != varies_by or len(entry.variants) >= 16:
            entry = Entry(varies_by, {})
        entry.variants[variant] = self._clock(), kept
        entry.cost = sum(_cost(each.headers, each.body) for _, each in entry.variants.values())
        while self._entries and self.size + entry.cost > self._memory.limit * MEMORY_SHARE:
            self._drop(next(iter(self._entries)))
        if entry.cost <= self._memory.limit * MEMORY_SHARE and self._memory.take(entry.cost):
            self._entries[key] = entry
            self.size += entry.cost

    def _drop(self, key: bytes) -> Entry | None:
        entry = self._entries.pop(key, None)
        if entry is not None:
            self._memory.give_back(entry.cost)
            self.size -= entry.cost
        return entry


def _cost(headers: Headers, body: bytes) -> int:
    return ENTRY_OVERHEAD + len(body) + len(headers.packed)


class Copying:
    """Passes a stream on, and hands over a copy if it ends within `largest` and the memory."""

    def __init__(
        self,
        stream: Stream,
        start: bytes,
        largest: int,
        memory: Quota,
        keep: Callable[[bytes], None],
    ) -> None:
        self._stream = stream
        self._largest = largest
        self._memory = memory
        self._keep = keep
        self._copy: bytearray | None = bytearray()
        self._add(start)

    async def read(self) -> bytes:
        chunk = await self._stream.read()
        if chunk:
            self._add(chunk)
        elif self._copy is not None:
            body = bytes(self._copy)
            self.free()
            self._keep(body)
        return chunk

    def free(self) -> None:
        if self._copy is not None:
            self._memory.give_back(len(self._copy))
            self._copy = None

    def _add(self, chunk: bytes) -> None:
        if self._copy is None:
            return
        if len(self._copy) + len(chunk) <= self._largest and self._memory.take(len(chunk)):
            self._copy += chunk
        else:
            self.free()
