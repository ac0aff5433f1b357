"""The one line that tells what happened to a request."""

import logging
import re
import time

from proxy.engine.attempt import Attempt
from proxy.engine.exchange import Exchange
from proxy.policy import settings
from proxy.policy.outcome import Stop
from proxy.telemetry.logs import REQUESTS, level_of
from proxy.telemetry.sink import Sink
from proxy.telemetry.story import LONGEST_PATH, Outcome, Story, result_of
from proxy.telemetry.throttle import Throttle

log = logging.getLogger(REQUESTS)

PER_SECOND, BURST = 5, 100
MOST_ATTEMPTS = 20

_traceparent = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}").match


class RequestLog:
    def __init__(self, sink: Sink, wanted: settings.Log) -> None:
        self._sink = sink
        self._throttle = Throttle(PER_SECOND, BURST)
        self.use(wanted)

    def use(self, wanted: settings.Log) -> None:
        self._mode, self._least = wanted.requests, level_of(wanted)
        self.wants_plain = wanted.requests == "all" and self._least <= logging.INFO

    def plain(self, exchange: Exchange, seconds: float) -> None:
        """For a request that just worked. A `LogRecord` would cost a third of the request."""
        request, sink = exchange.request, self._sink
        route, path = exchange.route.name, request.path[:LONGEST_PATH]
        sink.write(
            sink.lines.plain_request(
                route, request.method, path, exchange.status, seconds, _trace_id(exchange)
            )
        )

    def in_full(self, exchange: Exchange, story: Story) -> None:
        bad = story.outcome in (Outcome.FAILED, Outcome.FALLBACK) or exchange.outcome_unknown
        level = logging.WARNING if bad else logging.INFO
        if self._admits(level, (exchange.route.name, story.outcome, exchange.outcome_unknown)):
            message = "delivery attempt" if story.background else "request"
            log.log(level, message, extra={"fields": _fields(exchange, story)})

    def unrouted(self, status: int, detail: str) -> None:
        if self._admits(logging.INFO, None):
            fields = {"status": status, "outcome": Outcome.REFUSED, "stop": Stop.REFUSED}
            log.info("request", extra={"fields": {**fields, "detail": detail}})

    def _admits(self, level: int, kind: object) -> bool:
        if self._mode == "off" or level < self._least:
            return False
        if self._mode == "all" or self._throttle.allows(kind, time.monotonic()):
            return True
        self._sink.drop("rate")
        return False


def _fields(exchange: Exchange, story: Story) -> dict[str, object]:
    request, attempts, understudy = exchange.request, exchange.attempts, exchange.understudy
    head = {
        "route": exchange.route.name,
        "method": request.method,
        "path": request.path[:LONGEST_PATH],
        "status": exchange.status,
        "outcome": story.outcome,
        "duration_ms": _ms(story.seconds),
    }
    where_they_apply = {
        "stop": not story.background and exchange.stop,  # the queue decides that
        "error": exchange.error,
        "detail": getattr(exchange, "detail", None),
        "may_have_run": exchange.outcome_unknown,
        "retries": len(story.causes),
        "hedges": exchange.hedges,
        "held_ms": _ms(exchange.held),
        "fallback": exchange.fell_back,
        "body_not_kept": request.body and request.body.not_kept,
        "attempts_omitted": max(0, len(attempts) - MOST_ATTEMPTS),
        "attempts": [_attempt(exchange, each) for each in attempts[-MOST_ATTEMPTS:]],
        "fallback_attempts": understudy and [_attempt(understudy, x) for x in understudy.attempts],
        "trace_id": _trace_id(exchange),
    }
    return head | {key: value for key, value in where_they_apply.items() if value}


def _attempt(exchange: Exchange, attempt: Attempt) -> dict[str, object]:
    took = (attempt.ended_at or attempt.started_at) - attempt.started_at
    fields: dict[str, object] = {"result": result_of(attempt), "took_ms": _ms(took)}
    if attempt.delay:
        fields["delay_ms"] = _ms(attempt.delay)
    if attempt.failure is not None and attempt.failure.floor:
        fields["retry_after_ms"] = _ms(min(attempt.failure.floor, 1e9))  # it can be infinite
    if attempt.hedge:
        fields["hedge"] = True
    if not attempt.sent:
        fields["sent"] = False
    if exchange.route.upstream.sole is None:
        fields["address"] = str(attempt.server.url.address)
    return fields


def _trace_id(exchange: Exchange) -> str | None:
    if exchange.trace is not None:
        return str(exchange.trace)
    header = exchange.request.headers.get("traceparent")
    return found[1] if header and (found := _traceparent(header)) else None


def _ms(seconds: float) -> int:
    return round(seconds * 1000)
