"""Whether a request repeats an earlier one that had the same Idempotency-Key.

A header that is not known to vary between a caller's tries counts as part of the request. A wrong
guess then costs a 422, where the opposite rule would lose a delivery in silence.
"""

import hashlib
import re
from collections.abc import Iterable
from functools import lru_cache
from operator import itemgetter
from typing import Literal

from proxy.message.headers import encode
from proxy.message.heads import Request
from proxy.policy.retry import has_key
from proxy.store.records import Identity, bare_key

LONGEST_USUAL_NAME = 64  # of a header. Longer ones are not cached, as a caller chooses them.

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
    """From `Host`, without its port."""
    return _PORT.sub("", request.host or "").lower()


def identify(route: str, host: str, request: Request, body: bytes | bytearray) -> Identity | None:
    """`host` is whatever else tells two users of one route apart.

    The digests are stored, so a change to them would let a repeat run again after an upgrade.
    """
    if not has_key(request.headers):
        return None
    fields = [(name.lower(), value) for name, value in request.headers.fields()]
    fields.sort(key=itemgetter(0))
    keys = [value for name, value in fields if name == b"idempotency-key"]
    scope = [encode(route), encode(host), *keys]
    content = [encode(request.method), encode(request.target)]
    for field in fields:
        name = field[0]
        role = _usual_role(name) if len(name) <= LONGEST_USUAL_NAME else _role(name)
        if role == "scope":
            scope += field
        elif role == "content":
            content += field
    return Identity(_digest(scope), _digest([*content, body]), bare_key(keys[0]))


def _role(name: bytes) -> Literal["scope", "content", "none"]:
    if _CREDENTIAL.search(name):
        return "scope"
    return "none" if _INCIDENTAL.search(name) else "content"


_usual_role = lru_cache(256)(_role)


def _digest(parts: Iterable[bytes | bytearray]) -> bytes:
    digest = hashlib.sha256()
    for part in parts:
        digest.update(len(part).to_bytes(8))
        digest.update(part)
    return digest.digest()[:16]
