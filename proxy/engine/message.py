"""Requests and responses as the engine sees them: end-to-end header fields, as raw bytes.

Attributes that most messages leave alone are class defaults, which cost nothing to create.
"""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Protocol

from multidict import CIMultiDict, MultiMapping

from proxy.policy.outcome import Fault
from proxy.policy.settings import Field

if TYPE_CHECKING:
    from proxy.engine.attempt import Attempt
    from proxy.engine.body import Body


class Broken(Exception):
    """A body ended before it was whole."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.detail)
        self.fault = fault


class Stream(Protocol):
    async def read(self) -> bytes:
        """What has arrived, or nothing at the end. Raises `Broken`. Safe to cancel."""


class Caller(Protocol):
    half_closed: bool  # it has shut its sending side, and may be gone

    def send_interim(self, response: "Response") -> None: ...


def decode(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def lookup_table(fields: Iterable[Field]) -> CIMultiDict[str]:
    return CIMultiDict((decode(name), decode(value)) for name, value in fields)


def without(fields: Iterable[Field], names: Iterable[bytes]) -> list[Field]:
    unwanted = {name.lower() for name in names}
    return [field for field in fields if field[0].lower() not in unwanted]


def overridden(fields: Iterable[Field], new: Sequence[Field]) -> list[Field]:
    return [*without(fields, (name for name, _ in new)), *new]


class Request:
    body: "Body | None" = None
    chunked = False
    upgrade = False
    caller: Caller | None = None
    host: str | None = None  # the name by which the caller knows us
    mount = ""  # what strip_prefix has taken off the target
    peer: str | None = None  # the caller's IP address
    forwarded = False  # `fields` hold a trusted proxy's X-Forwarded-* or Forwarded
    max_retries: int | None = None  # these two come from the caller, and can only tighten
    timeout: float | None = None
    # Gives fields that differ for each attempt, such as a signature, as the attempt starts.
    stamp: "Callable[[Attempt], Sequence[Field]] | None" = None

    def __init__(
        self, method: str, target: str, path: str, fields: list[Field], headers: MultiMapping[str]
    ) -> None:
        self.method = method
        self.target = target  # for the upstream, before any base path
        self.path = path  # as routes see it
        self.fields = fields  # for the upstream
        self.headers = headers  # as the caller sent them, to look things up in


class Response:
    """`body` is what has arrived. Unless `stream` is None, more is to come from there."""

    stream: Stream | None = None
    length: int | None = None  # of the body, where a Content-Length frames it
    chunked = False  # `fields` say so
    trailers: Sequence[Field] = ()
    upload: "asyncio.Task[None] | None" = None  # the upstream still wants the request's body

    def __init__(self, status: int, reason: bytes, fields: list[Field], body: bytes = b"") -> None:
        self.status = status
        self.reason = reason
        self.fields = fields
        self.body = body

    def values(self, name: str) -> list[str]:
        wanted = name.encode()
        return [decode(value).strip() for key, value in self.fields if key.lower() == wanted]

    def value(self, name: str) -> str:
        return ", ".join(self.values(name))
