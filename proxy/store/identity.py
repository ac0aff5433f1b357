"""Whether a request repeats an earlier one that had the same Idempotency-Key.

A header that is not known to vary between a caller's tries counts as part of the request. A wrong
guess then costs a 422, where the opposite rule would lose a delivery in silence.
"""

import hashlib
import re
from collections.abc import Iterable

from proxy.message.headers import encode
from proxy.message.heads import Request
from proxy.policy.retry import has_key
from proxy.store.records import Identity, bare_key

_CREDENTIAL = re.compile(rb"(^|-)(authorization|auth|cookie|api-?key|token|secret)$")
_INCIDENTAL = re.compile(
    rb"""
    ^(host|expect|content-length|transfer-encoding|trailer|user-agent|via|accept(-.*)?)$
    | ^(forwarded|x-real-ip|b3|baggage|newrelic|traceparent|tracestate)$
    | ^(x-forwarded|x-b3|x-datadog|x-envoy|x-stainless|amz-sdk|sentry)-
    | (^|-)(date|timestamp|nonce|signature|trace|span|retry|attempt)(-|$)
    | (^|-)(request|correlation)-id$
    """,
    re.VERBOSE,
)
_PORT = re.compile(r":[0-9]*$")


def host_name_of(request: Request) -> str:
    return _PORT.sub("", request.host or "").lower()


def identify(route: str, host: str, request: Request, body: bytes | bytearray) -> Identity | None:
    """`host` is whatever else tells two users of one route apart."""
    if not has_key(request.headers):
        return None
    scope = [encode(route), encode(host)]
    content = [encode(request.method), encode(request.target)]
    scope += map(encode, request.headers.all("idempotency-key"))
    for name, value in sorted(request.headers.fields(), key=lambda field: field[0].lower()):
        name = name.lower()
        if _CREDENTIAL.search(name):
            scope += name, value
        elif not _INCIDENTAL.search(name):
            content += name, value
    key = bare_key(encode(request.headers["idempotency-key"]))
    return Identity(_digest(scope), _digest([*content, body]), key)


def _digest(parts: Iterable[bytes | bytearray]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8))
        digest.update(part)
    return digest.digest()[:16]
