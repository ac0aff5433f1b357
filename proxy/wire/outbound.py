"""The head that an upstream gets: the caller's own, with the changes that the policy asks for."""

from proxy.engine.attempt import Attempt
from proxy.engine.message import Request, encode, lines, overridden
from proxy.policy.settings import Field, Upstream, Url
from proxy.policy.targets import target_at
from proxy.wire.fields import is_forwarding


class HeadWriter:
    def __init__(self, upstream: Upstream, url: Url) -> None:
        self._url = url if url.path or url.query else None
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
        self._edits = bool(self._host or self._set or self._removed)
        # A sidecar mostly has one caller, so the last one's lines are kept.
        self._peer: str | None = None
        self._named: str | None = None
        self._forwarding = b""

    def head(self, attempt: Attempt) -> bytes:
        request = attempt.request
        target, fields, added = request.target, request.fields, b""
        if self._url is not None:
            target = target_at(self._url, target, request.path)
        if self._edits or request.forwarded or request.host is None:
            fields = self._edited(request)
        elif self._forwards:
            if request.peer != self._peer or request.host != self._named:
                self._peer, self._named = request.peer, request.host
                self._forwarding = lines(_forwarding_fields(request))
            added = self._forwarding
        if attempt.fields:
            fields = overridden(fields, attempt.fields)
        first_line = encode(f"{request.method} {target} HTTP/1.1\r\n")
        return b"".join((first_line, lines(fields), added, b"\r\n"))

    def _edited(self, request: Request) -> list[Field]:
        fields = request.fields
        if request.host is None:
            fields = [(b"Host", self._host or self._own_host), *fields]
        elif self._host:
            fields = [(name, self._host if name.lower() == b"host" else v) for name, v in fields]
        if self._forwards:
            fields = _with_forwarding(fields, request)
        elif self._hides_caller and request.forwarded:
            fields = [field for field in fields if not is_forwarding(field[0].lower())]
        if self._removed:
            fields = [field for field in fields if field[0].lower() not in self._removed]
        return overridden(fields, self._set) if self._set else fields


def _forwarding_fields(request: Request) -> list[Field]:
    values = {b"For": request.peer, b"Proto": "http", b"Host": request.host}
    return [(b"X-Forwarded-" + part, encode(value)) for part, value in values.items() if value]


def _with_forwarding(fields: list[Field], request: Request) -> list[Field]:
    """A trusted proxy's list of callers is extended, and its word on the rest stands."""
    fields = list(fields)
    present = {name.lower(): index for index, (name, _) in enumerate(fields)}
    for name, value in _forwarding_fields(request):
        index = present.get(name.lower())
        if index is None:
            fields.append((name, value))
        elif name == b"X-Forwarded-For":
            name, earlier = fields[index]
            fields[index] = name, earlier + b", " + value if earlier else value
    return fields
