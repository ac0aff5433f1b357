"""What an upstream gets: the caller's own head, with the changes that the policy asks for."""

import asyncio
import re

from proxy.engine.attempt import Attempt
from proxy.message import forwarded
from proxy.message.headers import BLANKS, Headers, encode, pack
from proxy.message.heads import Request
from proxy.policy.credentials import without_credentials
from proxy.policy.settings import Upstream, Url
from proxy.policy.targets import target_at

# These are acted on before a body is read, so a trailer could only smuggle one past us.
_ONLY_IN_A_HEAD = (
    b"authorization",
    b"idempotency-key",
    b"retry-attempt",
    b"retry-proxy-retries",
    b"retry-proxy-timeout",
)
_HOST = re.compile(rb"\r\nhost:", re.IGNORECASE).search
_FORWARDING = re.compile(rb"\r\n(?:%b):[^\r]*+" % forwarded.NAME, re.IGNORECASE)
_FOR = b"\r\nx-forwarded-for:"


class Outbound:
    def __init__(self, upstream: Upstream, url: Url) -> None:
        self._url = url if url.path or url.query else None
        self._clock = asyncio.get_running_loop().time
        self.scheme = b"https" if url.secure else b"http"
        self._own_host = encode(url.authority)
        mode = upstream.host_header
        if mode == "auto":
            mode = "preserve" if url.nearby else "rewrite"
        self.preserves_host = mode == "preserve"
        self._host = {"preserve": None, "rewrite": self._own_host}.get(mode, encode(mode))
        choice = upstream.forwarded_headers
        self._forwards = url.nearby if choice is None else choice
        self._hides_caller = choice is None and not url.nearby
        self._set = upstream.set_headers
        self._removed = {encode(name) for name in upstream.remove_headers}
        unwanted = b"|".join(map(re.escape, [*self._removed, *(name for name, _ in self._set)]))
        self._unwanted = re.compile(rb"\r\n(?:%b):[^\r]*+" % unwanted, re.I) if unwanted else None
        self._packed_set = pack(self._set)
        self._edits = bool(self._host or unwanted)
        # A sidecar mostly has one caller, so the last one's fields are kept.
        self._last: tuple[str | None, ...] = ()
        self._forwarding = b""

    def head(self, attempt: Attempt) -> tuple[str, Headers, bytes]:
        """The target, the fields, and some more of those, packed."""
        request = attempt.request
        target, headers, added = request.target, request.headers, b""
        if self._url is not None:
            target = target_at(self._url, target, request.path)
        if attempt.hides_credentials:
            headers = Headers(without_credentials(headers.packed))
        if self._edits or request.forwarded or request.host is None:
            headers = Headers(self._edited(headers.packed, request))
        elif self._forwards:
            if (caller := (request.peer, request.scheme, request.host)) != self._last:
                self._last, self._forwarding = caller, _with_forwarding(b"", request)
            added = self._forwarding
        if attempt.fields:
            headers = headers.overridden(attempt.fields)
        if request.call is not None:
            headers = request.call.for_attempt(headers, attempt.retry, self._clock())
        return target, headers, added

    def trailers(self, attempt: Attempt) -> Headers:
        """Some servers take trailers for headers, so they may not undo what is done to those."""
        trailers = attempt.request.trailers
        if not trailers.packed:
            return trailers
        ours = (name for name, _ in (*self._set, *attempt.fields))
        claims = (x for x, _ in trailers.fields() if forwarded.is_forwarding(x.lower()))
        return trailers.without([*_ONLY_IN_A_HEAD, *self._removed, *ours, *claims])

    def _edited(self, packed: bytes, request: Request) -> bytes:
        """On the packed fields, since taking them apart would double the cost of a request."""
        if request.host is None:
            packed = b"\r\nHost: %b%b" % (self._host or self._own_host, packed)
        elif self._host and (name := _HOST(packed)):
            rest = packed[_end_of_line(packed, name.end()) :]
            packed = b"%b %b%b" % (packed[: name.end()], self._host, rest)
        if self._forwards:
            packed = _with_forwarding(packed, request)
        elif self._hides_caller and request.forwarded:
            packed = _FORWARDING.sub(b"", packed)
        if self._unwanted is not None:
            packed = self._unwanted.sub(b"", packed) + self._packed_set
        return packed


def _with_forwarding(packed: bytes, request: Request) -> bytes:
    """A trusted proxy's list of callers is extended, and its word on the rest stands."""
    lower = packed.lower() if request.forwarded else b""
    if (at := lower.rfind(_FOR)) < 0:
        if clients := ", ".join(filter(None, [*forwarded.earlier_clients(request), request.peer])):
            packed += b"\r\nX-Forwarded-For: " + encode(clients)
    elif request.peer:
        start = at + len(_FOR)
        end = _end_of_line(packed, start)
        earlier = packed[start:end].rstrip(BLANKS)
        before = packed[:start] + (earlier and earlier + b",")
        packed = b"%b %b%b" % (before, encode(request.peer), packed[end:])
    if lower.find(b"\r\nx-forwarded-proto:") < 0:
        packed += b"\r\nX-Forwarded-Proto: " + encode(forwarded.scheme_of(request))
    if lower.find(b"\r\nx-forwarded-host:") < 0 and (host := forwarded.host_of(request)):
        packed += b"\r\nX-Forwarded-Host: " + encode(host)
    return packed


def _end_of_line(packed: bytes, start: int) -> int:
    end = packed.find(b"\r", start)
    return end if end >= 0 else len(packed)
