"""Requests and responses as the engine sees them: end-to-end header fields, as raw bytes.

Here and in the attempt loop, what every request reads is set in `__init__`, since Python
reads a class's defaults three times slower. The rest are class defaults, which cost nothing to set.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from multidict import CIMultiDict, MultiMapping

from proxy.engine.body import Body
from proxy.engine.login import Login
from proxy.engine.stream import Stream
from proxy.policy.settings import Field

_join_field = b": ".join


class Caller(Protocol):
    half_closed: bool  # it has shut its sending side, and may be gone
    closed_at: float  # when it did

    def send_interim(self, response: "Response") -> None: ...


def decode(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def lines(fields: Iterable[Field]) -> bytes:
    block = b"\r\n".join(map(_join_field, fields))
    return block + b"\r\n" if block else b""


def lookup_table(fields: Iterable[Field]) -> CIMultiDict[str]:
    return CIMultiDict((decode(name), decode(value)) for name, value in fields)


def without(fields: Iterable[Field], names: Iterable[bytes]) -> list[Field]:
    unwanted = {name.lower() for name in names}
    return [field for field in fields if field[0].lower() not in unwanted]


def overridden(fields: Iterable[Field], new: Sequence[Field]) -> list[Field]:
    return [*without(fields, (name for name, _ in new)), *new]


class Request:
    chunked = False
    upgrade = False
    mount = ""  # what strip_prefix has taken off the target

    def __init__(
        self, method: str, target: str, path: str, fields: list[Field], headers: MultiMapping[str]
    ) -> None:
        self.method = method
        self.target = target  # for the upstream, before any base path
        self.path = path  # as routes see it
        self.fields = fields  # for the upstream
        self.headers = headers  # as the caller sent them, to look things up in
        self.body: Body | None = None
        self.caller: Caller | None = None
        self.logins: dict[str, Login] | None = None  # its caller's connection's, by upstream
        self.host: str | None = None  # the name by which the caller knows us
        self.peer: str | None = None  # the caller's IP address
        self.forwarded = False  # `fields` hold a trusted proxy's X-Forwarded-* or Forwarded
        self.max_retries: int | None = None  # these two come from the caller, and can only tighten
        self.timeout: float | None = None
        # Gives fields that differ for each attempt, such as a signature, as the attempt starts.
        self.stamp: Callable[[], Sequence[Field]] | None = None


class Response:
    """`body` is what has arrived. Unless `stream` is None, more is to come from there.

    Most responses pass with nobody looking at their fields, so those are parsed on first use.
    """

    chunked = False  # `fields` say so
    trailers: Sequence[Field] = ()

    def __init__(self, status: int, head: bytes, body: bytes = b"") -> None:
        """`head` runs from the status code to the end of the last field's line."""
        self.status = status
        self.body = body
        self.stream: Stream | None = None
        self.length: int | None = None  # of the body, where a Content-Length frames it
        self.upload: asyncio.Task[None] | None = None  # the upstream still wants the request
        self._head = head
        self._fields: list[Field] | None = None

    @classmethod
    def of(cls, status: int, reason: bytes, fields: list[Field], body: bytes = b"") -> "Response":
        response = cls(status, b"%d %b\r\n" % (status, reason), body)
        response.fields = fields
        return response

    @property
    def fields(self) -> list[Field]:
        if self._fields is None:
            parts = (line.partition(b":") for line in self._head.split(b"\r\n")[1:-1])
            self._fields = [(name, value.strip(b" \t")) for name, _, value in parts]
        return self._fields

    @fields.setter
    def fields(self, fields: list[Field]) -> None:
        self._fields = fields

    @property
    def transfer_coded(self) -> bool:
        """Beyond chunks, so that the bytes of `body` are not those of the resource."""
        return self.value("transfer-encoding").lower() not in ("", "chunked")

    def serialize(self, more_lines: bytes, body: bytes) -> bytes:
        head = self._head
        if self._fields is not None:
            head = head[: head.index(b"\r\n") + 2] + lines(self._fields)
        return b"".join((b"HTTP/1.1 ", head, more_lines, b"\r\n", body))

    def values(self, name: str) -> list[str]:
        wanted = name.encode()
        if self._fields is None and wanted not in self._head.lower():
            return []
        return [decode(value) for key, value in self.fields if key.lower() == wanted]

    def value(self, name: str) -> str:
        return ", ".join(self.values(name))
