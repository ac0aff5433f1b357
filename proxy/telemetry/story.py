"""What became of a finished request, worked out once for its counters, log line and spans."""

from dataclasses import dataclass
from enum import StrEnum, auto

from proxy.engine.attempt import Attempt
from proxy.engine.exchange import Exchange
from proxy.policy.outcome import Stop

HEDGE = "hedge"
LONGEST_PATH = 256


class Outcome(StrEnum):
    OK = auto()  # nothing failed
    SAVED = auto()  # something failed or the breaker held it, and the caller got a real answer
    FALLBACK = auto()
    FAILED = auto()
    CALLER_LEFT = auto()
    REFUSED = auto()


@dataclass(slots=True)
class Story:
    outcome: Outcome
    seconds: float  # to the response's head, since a long download is not a slow answer
    causes: dict[Attempt, str]  # each retry, and what led to it
    background: bool  # an attempt at a stored delivery, for which no caller waits

    @classmethod
    def of(cls, exchange: Exchange) -> "Story":
        seconds = _answered_at(exchange) - exchange.started_at
        background = exchange.route.policy.deliver is not None and exchange.request.caller is None
        return cls(_outcome(exchange), seconds, _causes(exchange.attempts), background)


def result_of(attempt: Attempt) -> str:
    """A status, the name of a fault, or `cancelled`."""
    if attempt.failure is not None:
        return attempt.failure.cause
    if attempt.fault is not None:
        return attempt.fault.name.lower()
    return str(attempt.response.status) if attempt.response else "cancelled"


def _outcome(exchange: Exchange) -> Outcome:
    if exchange.stop is Stop.REFUSED:
        return Outcome.REFUSED
    if exchange.stop is Stop.CALLER_LEFT:
        return Outcome.CALLER_LEFT
    if exchange.fell_back and exchange.stop is not Stop.BROKEN_OFF:
        return Outcome.FALLBACK
    if exchange.stop is not None or exchange.status >= 500:
        return Outcome.FAILED
    troubled = exchange.first_held is not None or any(each.failure for each in exchange.attempts)
    return Outcome.SAVED if troubled else Outcome.OK


def _causes(attempts: list[Attempt]) -> dict[Attempt, str]:
    """An attempt that follows a held connect keeps its number, and so is no further retry."""
    causes, retries, cause = {}, 0, HEDGE
    for attempt in attempts:
        if attempt.retry > retries:
            causes[attempt], retries = HEDGE if attempt.hedge else cause, attempt.retry
        if attempt.failure is not None:
            cause = attempt.failure.cause
    return causes


def _answered_at(exchange: Exchange) -> float:
    if exchange.understudy is not None:
        return _answered_at(exchange.understudy)
    ends = [each.ended_at for each in exchange.attempts if each.ended_at and not _resumes(each)]
    if ends and exchange.status and (exchange.resuming or not exchange.turned_away):
        return max(ends)
    return exchange.route.loop.time()


def _resumes(attempt: Attempt) -> bool:
    return any(name == b"If-Range" for name, _ in attempt.fields)
