"""The block `fleet`: the server through which proxies share what they learn."""

import re
from urllib.parse import unquote

from proxy.config.addresses import parse_host_and_port
from proxy.config.builders import Values
from proxy.config.mistakes import Invalid
from proxy.config.places import Place
from proxy.config.shapes import Scalar
from proxy.policy.settings import Address, Fleet, FleetUrl

_EXAMPLE = "redis://valkey:6379/0"
_URL = re.compile(r"(?:redis|valkey)(s?)://(?:([^/]*)@)?([^/@]*)(?:/([0-9]{0,5}))?", re.IGNORECASE)


def _url(text: str) -> FleetUrl:
    text = text.strip()
    if "?" in text or "#" in text:
        raise Invalid("has ? or #; percent-encode it in a password, and put certificates under tls")
    parts = _URL.fullmatch(text)
    if not parts or " " in text or not text.isprintable():
        raise Invalid(f"is not a URL; write one like {_EXAMPLE}, with %2F for / in a password")
    secure, userinfo, authority, database = parts.groups("")
    host, port = parse_host_and_port(authority, _EXAMPLE)
    if not host or port == 0:
        raise Invalid(f"has no host, or port 0; write one like {_EXAMPLE}")
    user, password = map(unquote, userinfo.partition(":")[::2])
    if user and not password:
        raise Invalid("has a user and no password; write user:password@ or :password@")
    return FleetUrl(Address(host, port or 6379), bool(secure), int(database or 0), user, password)


URL = Scalar(_url, _EXAMPLE, str, secret=True)


def build_fleet(values: Values, place: Place) -> Fleet:
    if "url" not in values:
        place.refuse_without("url", _EXAMPLE)
    fleet = Fleet(**values)
    if place["tls"].node.value and not fleet.url.secure:
        place["tls"].report("has no effect on a plain URL; start the URL with rediss://")
    return fleet
