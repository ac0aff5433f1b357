"""A request's credentials: whose rate limit it counts against, and who may be shown them."""

import re

from proxy.policy.settings import Upstream, UpstreamFallback

# Authorization, X-Api-Key, Private-Token and their like, but no key or token that is for one use.
_NAME = (
    rb"(?:x-)?authorization|[a-z-]{0,30}(?:api-?key|subscription-key|access-key"
    rb"|auth-key|(?:api|auth|access|private|job|vault)-token)"
)
_IN_FIELDS = re.compile(rb"\r\n(?:%b):[ \t]*+([^\r]*+)" % _NAME).findall
_SECRET_FIELD = re.compile(rb"\r\n(?:cookie|%b):[^\r]*+" % _NAME, re.IGNORECASE)
_IN_A_QUERY = re.compile(r"[?&](?:api[_-]?key|key|access_token|token|appid)=([^&#]*+)").findall
# What stays the same in a header that signs each request, as AWS's and OAuth 1's do.
_SIGNER = re.compile(rb'\b(?:credential|oauth_token|keyid)="?([^/,"]++)').search


def credential_of(packed_fields: bytes, target: str) -> tuple[bytes | str, ...]:
    """Empty if it has none."""
    values = _IN_FIELDS(packed_fields.lower())
    found = [signer[1] if b"=" in x and (signer := _SIGNER(x)) else x for x in values]
    return tuple(found or (_IN_A_QUERY(target.lower()) if "?" in target else ()))


def without_credentials(packed_fields: bytes) -> bytes:
    return _SECRET_FIELD.sub(b"", packed_fields)


def gets_credentials(fallback: UpstreamFallback, own: Upstream, other: Upstream) -> bool:
    """Whether `other` gets those that the caller meant for `own`.

    With plain HTTP on both sides, they are two services of one network. With TLS, another host
    may be another company.
    """
    if fallback.send_credentials is not None:
        return fallback.send_credentials
    hosts = {url.address.host for url in own.urls}
    uses_tls = any(url.secure for url in own.urls + other.urls)
    return not uses_tls or all(url.address.host in hosts for url in other.urls)
