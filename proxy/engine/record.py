"""What a finished request leaves behind. Logs, metrics and traces are made from this alone."""

import re
from collections.abc import Sequence
from enum import StrEnum, auto
from typing import NamedTuple

from proxy.engine.attempt import Attempt
from proxy.message.heads import Request
from proxy.policy.outcome import Line, Stop
from proxy.policy.settings import Address, Field, Url
from proxy.policy.targets import match_path

HEDGE = "hedge"

_PATH = re.compile(r"(?:https?://[^/?#]*)?(/[^?#]*)", re.IGNORECASE)


class Outcome(StrEnum):
    OK = auto()  # nothing failed
    SAVED = auto()  # something failed or the breaker held it, and the caller got a real answer
    FALLBACK = auto()
    FAILED = auto()
    CALLER_LEFT = auto()
    REFUSED = auto()


class Repeat(StrEnum):
    """What a request found under its Idempotency-Key."""

    REPLAYED = auto()
    RUNNING = auto()
    DIFFERENT = auto()  # another request
    DONE = auto()  # with an answer that was not kept
    UNKNOWN = auto()


class AttemptRecord(NamedTuple):
    url: Url
    address: Address  # where it went
    chosen: bool  # the upstream has a name or several URLs
    started_at: float
    ended_at: float
    sent: bool
    status: int  # 0 if no response came
    result: str  # a status, the name of a fault, or `cancelled`
    failed: bool
    retry_after: float
    retry: int
    cause: str | None  # what led to it, if it is a further retry
    hedge: bool
    delay: float
    injected: bool  # `inject` has made its result or delayed it
    fields: Sequence[Field]  # that the proxy added to it. Never show them: one may be a signature.


class Record(NamedTuple):
    """Times are the event loop's."""

    route: str
    request: Request
    status: int  # as given to the caller; 0 if it got nothing
    outcome: Outcome
    started_at: float
    answered_at: float  # the response's head, since a long download is not a slow answer
    ended_at: float
    body_not_kept: str | None = None
    background: bool = False  # an attempt at a stored delivery, for which no caller waits
    stop: Stop | None = None
    error: str | None = None  # the RFC 9209 type, where the proxy answered
    detail: str | None = None  # of a refusal
    outcome_unknown: bool = False
    grpc_status: str | None = None  # `status` is then what that means
    held: float = 0
    fallback: str | None = None
    attempts: tuple[AttemptRecord, ...] = ()
    fallback_attempts: tuple[AttemptRecord, ...] = ()
    repeat: Repeat | None = None
    held_by: Line | None = None
    response_bytes: int = 0
    presumed_gone: bool = False  # its caller's half-close ended the retries

    @property
    def seconds(self) -> float:
        return self.answered_at - self.started_at

    @property
    def gave_up(self) -> bool:
        """Its caller left with no answer, or with only the failure that would have been retried."""
        return self.outcome is Outcome.CALLER_LEFT and (not self.status or self.presumed_gone)

    @property
    def retries(self) -> list[AttemptRecord]:
        return [each for each in self.attempts if each.cause]

    @property
    def all_attempts(self) -> tuple[AttemptRecord, ...]:
        return self.attempts + self.fallback_attempts

    @property
    def injected(self) -> bool:
        return any(each.injected for each in self.all_attempts)

    @property
    def notable(self) -> bool:
        plain = self.outcome is Outcome.OK and len(self.attempts) <= 1
        return bool(not plain or self.injected or self.held or self.body_not_kept or self.repeat)


class Unanswered(NamedTuple):
    """A request in flight."""

    route: str
    request: Request
    started_at: float
    attempts: Sequence[Attempt] = ()
    held_by: Line | None = None

    @property
    def since(self) -> float:
        return self.request.waits_since(self.started_at)

    @property
    def given_up(self) -> bool:
        return self.request.was_given_up(self.started_at)


class Unrouted(NamedTuple):
    """A request or connection that was refused before it had a route."""

    status: int
    detail: str
    peer: str | None
    request: Request | None = None  # as far as it could be read

    @property
    def path(self) -> str | None:
        if self.request is None:
            return None
        found = _PATH.match(self.request.target)
        return self.request.path or (match_path(found[1]) if found else None)


class Observer:
    """Sees each of a route's requests. This one does nothing."""

    traces = False  # it must be told of a request's start, and wants a record of every one

    def follow(self, request: Request) -> "Observer":
        """Gives the observer for the rest of this one request."""
        return self

    def plain(self, attempt: Attempt, status: int, seconds: float) -> None:
        """A request that just worked. A record would cost a tenth of it."""

    def finished(self, record: Record) -> None: ...


def outcome_of(status: int, stop: Stop | None, fallback: str | None, troubled: bool) -> Outcome:
    if stop is Stop.REFUSED:
        return Outcome.REFUSED
    if stop is Stop.CALLER_LEFT:
        return Outcome.CALLER_LEFT
    if fallback and stop is not Stop.BROKEN_OFF:
        return Outcome.FALLBACK
    if stop is not None or status >= 500:
        return Outcome.FAILED
    return Outcome.SAVED if troubled else Outcome.OK


def attempt_records(attempts: Sequence[Attempt], chosen: bool) -> tuple[AttemptRecord, ...]:
    """An attempt that follows a held connect keeps its number, and so is no further retry."""
    records, retries, last_failure = [], 0, HEDGE
    for each in attempts:
        cause = None
        if each.retry > retries:
            cause, retries = HEDGE if each.hedge else last_failure, each.retry
        records.append(
            AttemptRecord(
                each.url,
                each.target.address,
                chosen,
                each.started_at,
                each.ended_at or each.started_at,
                each.sent,
                each.response.meaning if each.response else 0,
                each.result,
                each.failure is not None,
                each.failure.floor if each.failure else 0,
                each.retry,
                cause,
                each.hedge,
                each.delay,
                each.injected,
                each.fields,
            )
        )
        if each.failure is not None:
            last_failure = each.failure.cause
    return tuple(records)
