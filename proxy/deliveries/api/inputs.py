"""Reading what a call to the API says. Bad input raises `Refused`, which quotes no secret."""

import asyncio
import contextlib
import json
import re
import socket
from collections.abc import Callable, Collection
from ipaddress import IPv4Address
from typing import TypeVar

from aiohttp import web

from proxy.config.deliveries import parse_exact_url
from proxy.config.http_values import parse_header_value, parse_sent_name
from proxy.config.mistakes import Invalid
from proxy.config.values import parse_signing_key
from proxy.policy.admission import Refused
from proxy.policy.networks import may_dial
from proxy.policy.outcome import Fault
from proxy.policy.settings import Endpoints
from proxy.store.records import Endpoint
from proxy.wire.net.names import is_name

T = TypeVar("T")

ID = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.:@-]{0,199}")
MOST_SECRETS = 10
PAGE, LARGEST_PAGE = 100, 1000
PATIENCE = 30.0  # for a body that has stopped arriving

_SET_FOR_EACH_EVENT = {
    *("content-type", "content-encoding", "expect", "idempotency-key", "retry-attempt"),
    *("webhook-id", "webhook-timestamp", "webhook-signature"),
}


def id_in(request: web.Request) -> str:
    if not ID.fullmatch(id := request.match_info["id"]):
        raise Refused(
            400, "An id has 1 to 200 letters, digits and _ . : @ -, and starts with no . : @ -."
        )
    return id


def query_of(request: web.Request, *names: str) -> dict[str, str]:
    """An empty value is no value."""
    known = (*names, "limit", "cursor")
    if not set(request.query) <= set(known) or len(set(request.query)) < len(request.query):
        raise Refused(400, f"The parameters here are {', '.join(known)}, each at most once.")
    query = {name: value for name, value in request.query.items() if value}
    for name, value in query.items():
        if not value.isprintable():
            raise Refused(400, f"{name} has a control character.")
    return query


def number_in(query: dict[str, str], name: str, usual: int, most: int) -> int:
    text = query.get(name, str(usual))
    if not re.fullmatch("[0-9]{1,19}", text) or not 1 <= int(text) <= most:
        raise Refused(400, f"{name} is not a number from 1 to {most}.")
    return int(text)


async def endpoint_in(request: web.Request, settings: Endpoints) -> Endpoint:
    id, document = id_in(request), await _document(request, ("url", "secrets", "headers"))
    url = _text("url", document.get("url"), lambda text: _permitted(text, settings))
    return Endpoint(id, url, _secrets(document.get("secrets")), _headers(document.get("headers")))


async def _document(request: web.Request, names: Collection[str]) -> dict[str, object]:
    try:
        async with asyncio.timeout(PATIENCE):
            document = json.loads(await request.read())
    except TimeoutError:
        raise Refused(Fault.CALLER_STALLED.status, Fault.CALLER_STALLED.detail) from None
    except web.HTTPRequestEntityTooLarge:
        raise Refused(413, f"The body is over {request.client_max_size} bytes.") from None
    except (ValueError, RecursionError):
        raise Refused(400, "The body is not JSON.") from None
    if not isinstance(document, dict) or not document.keys() <= set(names):
        raise Refused(400, f"The body must be an object with no members but {', '.join(names)}.")
    return document


def _text(name: str, value: object, parse: Callable[[str], T]) -> T:
    if not isinstance(value, str):
        raise Refused(400, f"{name} must be a string.")
    try:
        value.encode()
        return parse(value)
    except Invalid as problem:
        raise Refused(400, f"{name} {problem}.") from None
    except UnicodeError:
        raise Refused(400, f"{name} is not valid text.") from None


def _permitted(url: str, settings: Endpoints) -> str:
    """This only tells the caller early. What counts is the address that is dialled."""
    address = parse_exact_url(url)[0].address
    hosts = [] if is_name(address) else [address.host]
    with contextlib.suppress(OSError):  # such as 0x7f.1
        hosts = [str(IPv4Address(socket.inet_aton(address.host)))]
    if is_name(address) and address.is_local:
        hosts = ["127.0.0.1", "::1"]
    if hosts and not any(may_dial(each, settings.allow_networks) for each in hosts):
        raise Invalid("leads to an address that is not public, and not in allow_networks")
    return url.strip()


def _secrets(secrets: object) -> tuple[str, ...]:
    if secrets is None:
        return ()
    if not isinstance(secrets, list) or not 1 <= len(secrets) <= MOST_SECRETS:
        raise Refused(400, f"secrets must be a list of 1 to {MOST_SECRETS}, or be left out.")
    for index, secret in enumerate(secrets):
        _text(f"secrets[{index}]", secret, parse_signing_key)
    return tuple(secrets)


def _headers(headers: object) -> dict[str, str]:
    if not isinstance(headers, dict | None):
        raise Refused(400, "headers must be an object of names and values.")
    checked: dict[str, tuple[str, str]] = {}
    for written, value in (headers or {}).items():
        name = _text("A name in headers", written, _header_name)
        if name.lower() in checked:
            raise Refused(400, f"headers has {name} twice.")
        checked[name.lower()] = name, _text(f"headers.{name}", value, parse_header_value)
    return dict(checked.values())


def _header_name(text: str) -> str:
    if text.strip().lower() in (*_SET_FOR_EACH_EVENT, "host"):
        raise Invalid(f"is {text.strip()}, which is set for each event; leave it out")
    return parse_sent_name(text).decode()
