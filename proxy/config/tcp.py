"""The entries of `tcp`: a port to listen on, and the server behind it."""

import re
from typing import cast
from urllib.parse import unquote_to_bytes

from proxy.config.addresses import parse_host_and_port
from proxy.config.builders import Values
from proxy.config.mistakes import Invalid
from proxy.config.places import Place, Unusable
from proxy.config.shapes import Scalar
from proxy.policy.settings import Address, TcpScheme, TcpService, TcpUrl

_EXAMPLE = "postgresql://db:5432"
_URL = re.compile(r"([A-Za-z]+)://(?:([^/]*)@)?([^/@]*)(?:/([^/@]*))?")
_PORTS = {"postgresql": 5432, "redis": 6379, "rediss": 6379, "tcp": None}


def _url(text: str) -> TcpUrl:
    text = text.strip()
    if "?" in text or "#" in text:
        raise Invalid("has a query or fragment; options such as sslmode belong in the client's URL")
    parts = _URL.fullmatch(text)
    if not parts or " " in text or not text.isprintable():
        raise Invalid(f"is not a URL; write one like {_EXAMPLE}, with %2F for / in a password")
    scheme, userinfo, authority, path = parts.groups("")
    scheme = "postgresql" if scheme.lower() == "postgres" else scheme.lower()
    if scheme not in _PORTS:
        raise Invalid("has an unknown scheme; write postgresql://, redis://, rediss:// or tcp://")
    host, port = parse_host_and_port(authority, _EXAMPLE)
    port = _PORTS[scheme] if port is None else port
    if not host or not port:
        raise Invalid("needs a host and a port; write one like tcp://queue:5672")
    user, password = map(unquote_to_bytes, userinfo.partition(":")[::2])
    database = unquote_to_bytes(path)
    if scheme == "postgresql":
        if password:
            raise Invalid("has a password, which the readiness check does not need; remove it")
        if b"\0" in user + database:
            raise Invalid("has %00 in its user or database; remove it")
    elif database or (scheme == "tcp" and userinfo):
        raise Invalid("has a path or user that would do nothing; those belong in the client's URL")
    elif user and not password:
        raise Invalid("has a user and no password; write user:password@ or :password@")
    return TcpUrl(cast(TcpScheme, scheme), Address(host, port), user, password, database)


URL = Scalar(_url, _EXAMPLE, str, secret=True)


def build_service(values: Values, place: Place) -> tuple[TcpService, Place]:
    """Its place goes with it, for the checks between addresses."""
    for name, example in (("listen", "5432"), ("upstream", _EXAMPLE)):
        if not place[name]:
            place.refuse_without(name, example)
    if place.has_mistake:
        raise Unusable
    return TcpService(**values), place
