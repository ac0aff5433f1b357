"""The block `deliveries`: its store, its API token and its endpoints."""

import re
from dataclasses import replace
from functools import lru_cache
from string import punctuation
from urllib.parse import quote

from proxy.config.addresses import parse_host_and_port
from proxy.config.builders import beside_policy
from proxy.config.mistakes import Invalid
from proxy.config.places import Place
from proxy.config.proxies import for_endpoints
from proxy.config.shapes import Scalar
from proxy.config.values import FILE
from proxy.policy import stores
from proxy.policy.settings import ENDPOINTS_ROUTE, NOTIFY_ROUTE, Address, Settings, Url

_POSTGRESQL = re.compile(r"postgres(?:ql)?(?:\+\w+)?://(.*)", re.IGNORECASE)
# A URL of another kind, one with no scheme, or libpq's keywords. Any of them may hold a password.
_NO_FILE = re.compile(r"://|^[^/:]*:.*@|password *=", re.IGNORECASE)
_URL = re.compile(r"(https?)://([^/?]*)(.*)", re.IGNORECASE)


def parse_store(text: str) -> str:
    text = str(FILE.parse(text))
    if not (url := _POSTGRESQL.fullmatch(text)):
        if _NO_FILE.search(text):
            raise Invalid("is neither a file nor a URL like postgresql://user:password@host/name")
        return text
    # Otherwise a part of the password would pass for a host or a name, and be shown.
    if not re.fullmatch(r"(?:[^@/?#\[\]]*@)?[^@#]*", url[1]):
        raise Invalid("has one of @ / ? # [ ] in its password or a parameter; percent-encode it")
    return f"postgresql://{url[1]}"


@lru_cache(256)
def parse_exact_url(text: str) -> tuple[Url, str]:
    """Its origin, and its target as it is written."""
    text = text.strip()
    parts = _URL.fullmatch(text)
    if not parts or " " in text or not text.isprintable():
        raise Invalid("is not a URL; write one like https://example.com/webhooks")
    scheme, authority, target = parts.groups()
    if "#" in text:
        raise Invalid("has a fragment; remove it, or write %23 for #")
    if "@" in authority:
        raise Invalid("has a user or password; remove them, and send an Authorization header")
    host, port = parse_host_and_port(authority, "https://example.com")
    if not host or port == 0 or "%" in host:
        raise Invalid("has no host, port 0 or an IPv6 zone; write one like https://example.com")
    secure = scheme.lower() == "https"
    origin = Url(Address(host, port or (443 if secure else 80)), secure)
    return origin, quote(target if target.startswith("/") else f"/{target}", safe=punctuation)


def _exact_url(text: str) -> str:
    parse_exact_url(text)
    return text.strip()


def _token(text: str) -> bytes:
    if not re.fullmatch("[!-~]+", text.strip()):
        raise Invalid("is empty, or has a space or a character outside ASCII; write a long token")
    return text.strip().encode()


def finish_deliveries(settings: Settings, root: Place) -> Settings:
    """Checks the keys that depend on each other, and fills in what the environment says."""
    deliveries, place = settings.deliveries, root["deliveries"]
    for name in ("api_token", "endpoints"):
        if getattr(deliveries, name) and not place["store"]:
            place[name].report("needs a store; add store: deliveries.db")
    if deliveries.api_token and settings.admin is None:
        place["api_token"].report("has no effect, as the API is on the admin port; switch admin on")
    if deliveries.store and not stores.is_url(deliveries.store):
        deliveries = replace(deliveries, store=beside_policy(deliveries.store, root))
    if (endpoints := deliveries.endpoints) is not None:
        place = place["endpoints"]
        for name in {ENDPOINTS_ROUTE, NOTIFY_ROUTE} & {route.name for route in settings.routes}:
            place.report(f"needs the name {name} for its deliveries; give that route another")
        if endpoints.sign_with and not place["notify"]:
            place["sign_with"].report("signs only what notify gets, as endpoints have own secrets")
        deliveries = replace(deliveries, endpoints=for_endpoints(endpoints, settings, place))
    return replace(settings, deliveries=deliveries)


STORE = Scalar(parse_store, "deliveries.db", stores.shown, secret=True)
NOTIFY = Scalar(_exact_url, "http://127.0.0.1:8000/results", lambda _: "(hidden)", secret=True)
TOKEN = Scalar(_token, "${API_TOKEN}", lambda _: "(hidden)", secret=True)
