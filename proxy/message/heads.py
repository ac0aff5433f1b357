"""Requests and responses as the engine sees them.

These and the engine's objects for a request have slots. Once some instances of a class without
slots gain an attribute late, Python reads the attributes of all of them more slowly.
"""

import asyncio
from collections.abc import Callable, Sequence
from functools import lru_cache
from http import HTTPStatus
from typing import Protocol

from proxy.message.body import Body
from proxy.message.grpc import Call, status_in
from proxy.message.headers import NO_HEADERS, Headers
from proxy.message.login import Login
from proxy.message.stream import Stream
from proxy.policy.grpc import MEANINGS
from proxy.policy.settings import Field

HALF_CLOSE_WITHIN = 0.25


class Caller(Protocol):
    half_closed: bool  # it has shut its sending side, and may be gone
    closed_at: float  # when it did
    logins: dict[str, Login]  # by upstream

    def send_interim(self, response: "Response") -> None: ...


class Request:
    __slots__ = (
        *("method", "target", "path", "mount", "headers", "trailers", "host", "body", "call"),
        *("upgrade", "caller", "peer", "scheme", "runs_once", "may_log_in", "forwarded"),
        *("max_retries", "timeout", "stamp"),
    )

    def __init__(self, method: str, target: str, headers: Headers, host: str | None) -> None:
        self.method = method
        self.target = target  # for the upstream, before any base path
        self.path = ""  # as routes see it
        self.mount: str | None = None  # the path at which the caller finds the upstream's URL
        self.headers = headers
        self.trailers = NO_HEADERS  # once the body has ended
        self.host = host  # the name by which the caller knows us
        self.body: Body | None = None
        self.call: Call | None = None  # if it is gRPC
        self.upgrade = False  # `headers` offer other protocols
        self.caller: Caller | None = None
        self.peer: str | None = None  # the caller's IP address
        self.scheme = "http"  # of the caller's connection
        self.runs_once = False  # `deduplicate` has promised that, whatever its method
        self.may_log_in = True  # unless its fields have been searched for a login
        self.forwarded = False  # `headers` hold a trusted proxy's X-Forwarded-* or Forwarded
        self.max_retries: int | None = None  # these two come from the caller, and can only tighten
        self.timeout: float | None = None
        # Gives fields that differ for each attempt, such as a signature, as the attempt starts.
        self.stamp: Callable[[], Sequence[Field]] | None = None

    def waits_since(self, started_at: float) -> float:
        """An upload is not time spent waiting for an answer."""
        return max(started_at, self.body.progressed_at) if self.body else started_at

    def was_given_up(self, started_at: float) -> bool:
        """A caller that only shuts its sending side does so at once. A later close is for good."""
        caller, sent_at = self.caller, self.waits_since(started_at)
        if caller is None or not caller.half_closed:
            return False
        return caller.closed_at - sent_at > HALF_CLOSE_WITHIN


class Response:
    """`body` is what has arrived. Unless `stream` is None, more is to come from there."""

    __slots__ = (
        *("status", "meaning", "grpc_status", "reason", "headers", "trailers"),
        *("body", "stream", "length", "relayed", "upload"),
    )

    def __init__(self, status: int, reason: bytes, headers: Headers, body: bytes = b"") -> None:
        self.status = status
        self.meaning = status  # or the HTTP equivalent of `grpc_status`, which comes in a 200
        self.grpc_status: str | None = None
        self.reason = reason
        self.headers = headers
        self.trailers = NO_HEADERS  # once the body has ended
        self.body = body
        self.relayed = 0  # bytes that have been taken from `body` and `stream`, and passed on
        self.stream: Stream | None = None
        self.length: int | None = None  # of the body, if that was known from the head
        self.upload: asyncio.Task[None] | None = None  # the upstream still wants the request

    @property
    def size(self) -> int:
        """Of the body, as far as it has got."""
        return self.relayed + len(self.body)

    @property
    def transfer_coded(self) -> bool:
        """Whether the body is still in a coding such as gzip that only its hop had chosen."""
        return "transfer-encoding" in self.headers

    def note_grpc_status(self) -> None:
        """For the answer to a call. A call that fails at once has its status in the head."""
        status = status_in(self.trailers) or status_in(self.headers)
        if status is not None and self.status == 200:
            self.grpc_status, self.meaning = status, MEANINGS[status]

    def metadata(self, name: str) -> list[str]:
        return self.headers.all(name) + self.trailers.all(name)

    def add(self, *fields: Field) -> None:
        self.headers = self.headers.plus(fields)


@lru_cache(64)
def reason_for(status: int) -> bytes:
    try:
        return HTTPStatus(status).phrase.encode()
    except ValueError:
        return b""


def go_on() -> Response:
    return Response(100, b"Continue", NO_HEADERS)
