"""Who may see paths. The admin port has no login, and the image opens it to the network."""

import hmac

from aiohttp import web

from proxy.message.headers import encode
from proxy.policy.settings import Address

MESH_SOURCE = "127.0.0.6"  # Istio passes on the network's callers from here


def has_token(request: web.BaseRequest, wanted: bytes | None) -> bool:
    scheme, _, token = request.headers.get("Authorization", "").partition(" ")
    fits = wanted is not None and hmac.compare_digest(encode(token.strip()), wanted)
    return fits and scheme.lower() == "bearer"


def is_local(request: web.BaseRequest) -> bool:
    """On loopback or a Unix socket, and not relayed for someone else."""
    if "Forwarded" in request.headers or "X-Forwarded-For" in request.headers:
        return False
    if not request.remote:
        return isinstance(request.get_extra_info("sockname"), str | bytes)
    peer = request.remote.removeprefix("::ffff:")
    return peer != MESH_SOURCE and Address(peer).is_local and _names_this_machine(request)


def _names_this_machine(request: web.BaseRequest) -> bool:
    """Any web page can have its own name resolve to loopback, and then read what is there."""
    try:
        host = request.url.host or ""
    except ValueError:
        return False
    is_one_label = "." not in host and ":" not in host  # which no web page can own
    return is_one_label or Address(host).is_local
