"""The one line that tells what happened to a request."""

import logging
import re
import time
from collections.abc import Mapping
from functools import lru_cache

from proxy.engine.attempt import Attempt
from proxy.engine.record import AttemptRecord, Outcome, Record, Unrouted
from proxy.message.heads import Request
from proxy.policy import settings
from proxy.policy.outcome import Stop
from proxy.policy.settings import Address
from proxy.telemetry.lines import Lines
from proxy.telemetry.logs import REQUESTS, level_of
from proxy.telemetry.sink import Sink
from proxy.telemetry.throttle import Throttle

log = logging.getLogger(REQUESTS)

PER_SECOND, BURST = 5, 100
MOST_ATTEMPTS = 20
LONGEST_PATH = 256

_request_id = re.compile(rb"\n(?i:x-request-id): *+([\w.:=+/@|-]{1,128}+) *+(?:\r|\Z)").search
_trace_id = re.compile(
    rb"\n(?i:traceparent): *+[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}"
).search


class RequestLog:
    def __init__(self, sink: Sink, wanted: settings.Log) -> None:
        self._sink = sink
        self._throttle = Throttle(PER_SECOND, BURST)
        self._parties = lru_cache(64)(_parties_text)  # a sidecar has few callers
        self.use(wanted)

    def use(self, wanted: settings.Log) -> None:
        self._mode, self._least = wanted.requests, level_of(wanted)
        self.wants_plain = wanted.requests == "all" and self._least <= logging.INFO

    def plain(self, route: str, attempt: Attempt, status: int, seconds: float) -> None:
        """For a request that just worked. A `LogRecord` would cost a third of the request."""
        request, lines = attempt.request, self._sink.lines
        self._sink.write(
            lines.plain_request(
                route,
                request.method,
                request.path[:LONGEST_PATH],
                status,
                seconds,
                self._parties(lines, request.peer, _host(request), attempt.target.address),
                request.body.received if request.body else 0,
                attempt.response.size if attempt.response else 0,
                lines.more(ids) if (ids := _ids(request)) else "",
            )
        )

    def in_full(self, record: Record, trace_id: str | None) -> None:
        bad = record.outcome in (Outcome.FAILED, Outcome.FALLBACK) or record.outcome_unknown
        level = logging.WARNING if bad else logging.INFO
        if self._admits(level, (record.route, record.outcome, record.outcome_unknown)):
            message = "delivery attempt" if record.background else "request"
            log.log(level, message, extra={"fields": _fields(record, trace_id)})

    def unrouted(self, refusal: Unrouted) -> None:
        if not self._admits(logging.INFO, None):
            return
        request, path = refusal.request, refusal.path
        fields = {
            "method": request and request.method[:LONGEST_PATH],
            "path": path and path[:LONGEST_PATH],
            "status": refusal.status,
            "outcome": Outcome.REFUSED,
            **_parties(refusal.peer, _host(request) if request else None, None),
            "stop": Stop.REFUSED,
            "detail": refusal.detail,
            **(_ids(request) if request else {}),
        }
        log.info("request", extra={"fields": _present(fields)})

    def _admits(self, level: int, kind: object) -> bool:
        if self._mode == "off" or level < self._least:
            return False
        if self._mode == "all" or self._throttle.allows(kind, time.monotonic()):
            return True
        self._sink.drop("rate")
        return False


def _fields(record: Record, trace_id: str | None) -> dict[str, object]:
    request, attempts = record.request, record.attempts
    head = {
        "route": record.route,
        "method": request.method,
        "path": request.path[:LONGEST_PATH],
        "status": record.status,
        "outcome": record.outcome,
        "duration_ms": _ms(record.seconds),
        **_parties(request.peer, _host(request), _address(record)),
        "request_bytes": request.body.received if request.body else 0,
        "response_bytes": record.response_bytes,
    }
    where_they_apply = {
        "stop": not record.background and record.stop,  # the queue decides that
        "grpc_status": record.grpc_status,
        "error": record.error,
        "detail": record.detail,
        "repeat": record.repeat,
        "may_have_run": record.outcome_unknown,
        "retries": len(record.retries),
        "hedges": sum(each.hedge for each in attempts),
        "held_ms": _ms(record.held),
        "fallback": record.fallback,
        "body_not_kept": record.body_not_kept,
        "attempts_omitted": max(0, len(attempts) - MOST_ATTEMPTS),
        "attempts": [_attempt(each) for each in attempts[-MOST_ATTEMPTS:]],
        "fallback_attempts": [_attempt(each) for each in record.fallback_attempts],
        "injected": record.injected,
    }
    return head | _present(where_they_apply) | _ids(request) | _present({"trace_id": trace_id})


def _address(record: Record) -> Address | None:
    """Of the attempt that answered, which a lost hedge may follow, or else of the last."""
    tried = sorted(record.all_attempts, key=lambda each: each.started_at)
    tried = [each for each in tried if 0 < each.status == record.status] or tried
    return tried[-1].address if tried else None


def _parties(peer: str | None, host: str | None, address: Address | None) -> dict[str, object]:
    return _present({"caller": peer, "host": host, "address": address and str(address)})


def _parties_text(lines: Lines, peer: str | None, host: str | None, address: Address) -> str:
    return lines.more(_parties(peer, host, address))


def _host(request: Request) -> str | None:
    """A client may wrongly leave a login in it."""
    return request.host and request.host.rpartition("@")[2][:LONGEST_PATH]


def _ids(request: Request) -> dict[str, object]:
    """They are free text from the caller, so only well-formed ones are taken."""
    ids: dict[str, object] = {}
    if found := _request_id(request.headers.packed):
        ids["request_id"] = found[1].decode()
    if found := _trace_id(request.headers.packed):
        ids["trace_id"] = found[1].decode()
    return ids


def _present(fields: Mapping[str, object]) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value}


def _attempt(attempt: AttemptRecord) -> dict[str, object]:
    took = attempt.ended_at - attempt.started_at
    fields: dict[str, object] = {"result": attempt.result, "took_ms": _ms(took)}
    if attempt.delay:
        fields["delay_ms"] = _ms(attempt.delay)
    if attempt.retry_after:
        fields["retry_after_ms"] = _ms(min(attempt.retry_after, 1e9))  # it can be infinite
    if attempt.hedge:
        fields["hedge"] = True
    if not attempt.sent:
        fields["sent"] = False
    if attempt.injected:
        fields["injected"] = True
    if attempt.chosen:
        fields["address"] = str(attempt.address)
    return fields


def _ms(seconds: float) -> int:
    return round(seconds * 1000)
