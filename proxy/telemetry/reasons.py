"""Why a request ended as it did, in plain words, and what to do about it.

The page and the `status` command only show these words, and a test holds the manual to them.
"""

from collections.abc import Sequence
from typing import NamedTuple

from proxy.engine.record import AttemptRecord, Outcome, Record, Repeat
from proxy.policy.outcome import Fault, Line, Stop


class Why(NamedTuple):
    """It has no figure of one request, so that like requests have equal ones."""

    reason: str
    advice: str = ""


STOPS = {
    Stop.RETRIES: Why(
        "Every attempt failed, and max_retries is used up.",
        "Look at the upstream. If the route has a written schedule that its faults outlast, "
        "add backoff.stretch: on.",
    ),
    Stop.DISABLED: Why(
        "The route has retries off, or the caller sent Retry-Proxy-Retries: 0.",
        "Look at the upstream, or switch retries on.",
    ),
    Stop.BUDGET: Why(
        "Too many recent retries failed, so the route's budget allows no more.",
        "The upstream is failing too often for retries to help. Raise budget.burst only if short "
        "bursts cause this.",
    ),
    Stop.BREAKER: Why(
        "The upstream has been failing for breaker.max_wait, so callers are no longer held.",
        "Mend the upstream. Raise breaker.max_wait if ordinary restarts take longer.",
    ),
    Stop.DEADLINE: Why(
        "The time in timeout.total or the caller's Retry-Proxy-Timeout left no room for more.",
        "Set timeout.attempt well under the total, so that a hung attempt leaves time for another.",
    ),
    Stop.RETRY_AFTER: Why(
        "The upstream asked for more waiting than retry.max_retry_after.",
        "Raise that if callers can wait. For repeated 429s, try rate_limit: adaptive.",
    ),
    Stop.NOT_REPEATABLE: Why(
        "It is a write that may have run, and a second copy could do harm.",
        "If the upstream deduplicates, set retry.idempotency_key. If a status means that nothing "
        "ran, list it in retry.unprocessed_statuses.",
    ),
    Stop.NOT_TRANSIENT: Why(
        "That failure is never retried, is missing from retry.errors, or matched retry.unless.",
        "Fix that cause.",
    ),
    Stop.BODY: Why(
        "The request body was not kept, so it cannot be sent again.",
        "In the log, body_not_kept names the limit to raise, or the disk's fault.",
    ),
    Stop.CHAIN: Why(
        "A retry-proxy further in has already retried or given up.",
        "Look at that proxy's page or log.",
    ),
    Stop.KEY_USED: Why(
        "The write with this Idempotency-Key may have run, or ran and left no answer to replay.",
        "Ask the app what happened. A new key would run it again.",
    ),
    Stop.OVERLOADED: Why(
        "A queue is full, a store cannot be used, or the process is out of files, ports or disk.",
        "A full queue usually means a slow upstream. Otherwise raise bulkhead.max_waiting or "
        "limits.waiting, or look at the store.",
    ),
    Stop.RATE_LIMIT: Why(
        "Its turn under the rate limit would not come within retry.max_retry_after.",
        "Callers send more than the limit allows. Send less, or raise the limit.",
    ),
    Stop.FAILOVER: Why(
        "The route's fallback.after or fallback.when applied.",
        "Look at the route's own upstream.",
    ),
    Stop.CALLER_LEFT: Why(
        "The caller closed its connection before the response had ended.",
        "This is normal for event streams.",
    ),
    Stop.BROKEN_OFF: Why(
        "The response broke or failed after the caller had part of it, and could not be resumed.",
        "Give downloads a strong ETag and Range support, and let the upstream drain before it "
        "stops.",
    ),
    Stop.REFUSED: Why(
        "The request is malformed, is too large, lacks a required key or matches no route.",
        "Mend the request. The detail in its answer says how.",
    ),
}

GAVE_UP = Why(
    "The caller gave up before an answer came.",
    "Look at the upstream. So that callers get an error and a reason instead, set timeout.total "
    "below their timeout.",
)
NOT_RETRIED = Why(
    "{} is not a status that this route retries.",
    "Look at the upstream's log. If that status is transient there, add it to retry.statuses.",
)
HUNG = Why(
    "The upstream had the request, and did not answer.",
    "Look at the upstream. Set timeout.attempt, so that a hung attempt is ended and retried.",
)
HIDDEN = "Look at the upstream before the fault grows."

LINES = {
    Line.BREAKER: Why(
        "the breaker, as the upstream is failing",
        "Mend the upstream. They go on as soon as it works.",
    ),
    Line.BULKHEAD: Why(
        "the bulkhead",
        "Find out why answers are slow, or raise bulkhead.max_in_flight.",
    ),
    Line.RATE_LIMIT: Why("the rate limit", STOPS[Stop.RATE_LIMIT].advice),
    Line.CONNECTIONS: Why(
        "the limit on connections",
        "Find out why answers are slow, or raise the upstream's max_connections.",
    ),
}

_REPEATS = {
    Repeat.REPLAYED: "Its Idempotency-Key had run already, so it got the first answer again.",
    Repeat.DONE: "Its Idempotency-Key has run, and the answer was not kept.",
    Repeat.UNKNOWN: "Its Idempotency-Key may have run, and is never sent again.",
}
_FAULTS = {fault.name.lower(): fault.detail for fault in Fault}


def why(record: Record) -> Why:
    if record.gave_up:
        return why_unanswered(record.attempts, record.held_by, gave_up=True)
    reason, advice = _ending(record)
    sentences = [_cause(record.attempts, record.held_by), reason]
    if record.fallback:
        sentences.append(f"The caller got the route's {record.fallback} fallback.")
    if record.outcome_unknown and record.stop not in (Stop.NOT_REPEATABLE, Stop.KEY_USED):
        sentences.append("The write may have run.")
    return _joined(sentences, advice, record.attempts)


def why_unanswered(attempts: Sequence[AttemptRecord], held_by: Line | None, gave_up: bool) -> Why:
    cause, advice = _cause(attempts, held_by), GAVE_UP.advice
    if attempts and not attempts[-1].failed:
        cause, advice = HUNG if attempts[-1].sent else ("No connection had been made.", advice)
    elif held_by is not None and not gave_up:
        advice = LINES[held_by].advice
    ending = GAVE_UP.reason if gave_up else "The caller is still waiting."
    return _joined([cause, ending], advice, attempts)


def not_retried(result: str, status: int) -> Why:
    return Why(NOT_RETRIED.reason.format(result), NOT_RETRIED.advice if status >= 500 else "")


def _ending(record: Record) -> Why:
    stop = record.stop
    if record.detail:
        return Why(record.detail, STOPS[stop or Stop.REFUSED].advice)
    if record.repeat is not None and record.repeat in _REPEATS:
        return Why(_REPEATS[record.repeat], STOPS[stop].advice if stop else "")
    if stop is not None:
        return STOPS[stop]
    if record.status >= 400:
        return not_retried(record.grpc_status or str(record.status), record.status)
    if any(each.failed for each in record.attempts):
        return Why("A later attempt succeeded.", HIDDEN)
    if record.held_by is not None:
        return Why("Then it succeeded.", HIDDEN if record.outcome is Outcome.SAVED else "")
    if record.body_not_kept:
        return Why("It succeeded, but its body was not kept for a retry.", STOPS[Stop.BODY].advice)
    if any(each.hedge for each in record.attempts):
        return Why("It was slow, so a hedge was sent, and it succeeded.")
    return Why("It succeeded.")


def _cause(attempts: Sequence[AttemptRecord], held_by: Line | None) -> str:
    if failure := next((each for each in reversed(attempts) if each.failed), None):
        return _FAULTS.get(failure.result) or f"The upstream answered {failure.result}."
    return f"It was held by {LINES[held_by].reason}." if held_by else ""


def _joined(sentences: list[str], advice: str, attempts: Sequence[AttemptRecord]) -> Why:
    if any(each.injected for each in attempts):
        sentences.append("This is a rehearsal, with inject.")
    return Why(" ".join(filter(None, sentences)), advice)
