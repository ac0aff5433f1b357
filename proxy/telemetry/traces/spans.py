"""A record as a span with a child for each attempt, by OpenTelemetry's conventions for HTTP."""

import re
import string
from collections.abc import Collection
from typing import NamedTuple
from urllib.parse import quote

from proxy.engine.record import AttemptRecord, Record
from proxy.message.forwarded import client_of, host_of, scheme_of
from proxy.message.headers import encode
from proxy.policy.grpc import MEANINGS
from proxy.policy.outcome import Stop
from proxy.policy.settings import Url
from proxy.telemetry.request_log import LONGEST_PATH

Attributes = dict[str, str | float | None]  # one that is None, zero or empty is not exported

_AUTHORITY = re.compile(r"(?:\[([0-9a-fA-F:.]{2,45})\]|([\w.-]{1,253}))(?::(\d{1,5}))?", re.ASCII)
_is_printable = re.compile(r"[!-~]*").fullmatch
_USUAL_PORTS = {"http": 80, "https": 443}


class Ids(NamedTuple):
    trace: int
    caller: int  # 0 if the trace begins here
    request: int
    attempts: dict[bytes, int]  # by the traceparent that each was given, in order


class Span(NamedTuple):
    """It holds nothing of the request, whose memory is no longer counted."""

    trace_id: int
    parent_id: int
    id: int
    name: str
    is_server: bool
    started_at: int  # nanoseconds since 1970
    ended_at: int
    attributes: Attributes


def spans_of(record: Record, ids: Ids, epoch: int, known_methods: Collection[str]) -> list[Span]:
    """`epoch` is the time in nanoseconds at which the record's clock showed zero."""
    request, spans = record.request, []
    name = request.method
    method: Attributes = {"http.request.method": name}
    if name not in known_methods:  # a caller can make them up, so they stay out of indexes
        method = {"http.request.method": "_OTHER", "http.request.method_original": name}
        name = "HTTP"
    # Their times cannot tell them apart, since the event loop's clock counts milliseconds.
    attempts = {dict(each.fields)[b"traceparent"]: each for each in record.all_attempts}
    for resends, (traceparent, own) in enumerate(ids.attempts.items()):
        attempt = attempts[traceparent]
        start, end = epoch + int(attempt.started_at * 1e9), epoch + int(attempt.ended_at * 1e9)
        attributes = method | _of_attempt(attempt, request.target, resends)
        spans.append(Span(ids.trace, ids.request, own, name, False, start, end, attributes))
    start, end = epoch + int(record.started_at * 1e9), epoch + int(record.ended_at * 1e9)
    name, attributes = f"{name} {record.route}", method | _of_request(record)
    spans.append(Span(ids.trace, ids.caller, ids.request, name, True, start, end, attributes))
    return spans


def _of_request(record: Record) -> Attributes:
    request = record.request
    scheme, named = scheme_of(request), _AUTHORITY.fullmatch(host_of(request) or "")
    return {
        "url.scheme": scheme,
        "url.path": _escaped(request.path),
        "url.query": "REDACTED" if "?" in request.target else None,
        "server.address": named and (named[1] or named[2]),
        "server.port": named and (int(named[3]) if named[3] else _USUAL_PORTS.get(scheme)),
        "client.address": client_of(request),
        "network.peer.address": request.peer,
        "http.response.status_code": 200 if record.grpc_status else record.status,
        "rpc.response.status_code": record.grpc_status,
        "error.type": _error_of(record),
        "retry_proxy.route": record.route,
        "retry_proxy.outcome": record.outcome,
        "retry_proxy.retries": len(record.retries),
        "retry_proxy.stop": record.stop,
        "retry_proxy.held": record.held,
        "retry_proxy.fallback": record.fallback,
        "retry_proxy.may_have_run": record.outcome_unknown,
    }


def _error_of(record: Record) -> str | None:
    """For a server, a 4xx is the caller's error. And many streams end when their caller leaves."""
    if record.status >= 500:
        return record.error or record.grpc_status or str(record.status)
    if record.stop is Stop.BROKEN_OFF:
        return record.stop
    return record.outcome if record.gave_up else None


def _of_attempt(attempt: AttemptRecord, target: str, resends: int) -> Attributes:
    server, is_call = attempt.url.address, attempt.result in MEANINGS
    return {
        "url.full": _redacted_url(attempt.url, target),
        "server.address": server.socket_path or server.host,
        "server.port": server.port,
        "network.peer.address": attempt.address.host if attempt.chosen else None,
        "network.peer.port": attempt.address.port if attempt.chosen else None,
        "http.response.status_code": 200 if is_call else attempt.status,
        "rpc.response.status_code": attempt.result if is_call else None,
        "http.request.resend_count": resends,
        "error.type": attempt.result if attempt.failed or attempt.status >= 400 else None,
        "retry_proxy.cause": attempt.cause,
        "retry_proxy.delay": attempt.delay,
        "retry_proxy.result": attempt.result,
        "retry_proxy.injected": attempt.injected,
    }


def _redacted_url(url: Url, target: str) -> str:
    """The path of an upstream's own URL can be a secret, as a webhook's is. So can any query."""
    path, mark, _ = target.partition("?")
    origin = f"{'https' if url.secure else 'http'}://{url.authority}"
    path = "/REDACTED" * bool(url.path) + (_escaped(path) if path.startswith("/") else "")
    return origin + path + "?REDACTED" * bool(mark or url.query)


def _escaped(path: str) -> str:
    path = path[:LONGEST_PATH]
    return path if _is_printable(path) else quote(encode(path), safe=string.punctuation)
