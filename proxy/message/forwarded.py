"""What trusted proxies before us say of a request, in X-Forwarded-* or in Forwarded (RFC 7239)."""

import re
from ipaddress import ip_address

from proxy.message.headers import TOKEN
from proxy.message.heads import Request

NAME = rb"forwarded|x-forwarded-[^:]*+"  # a pattern for the names of these fields
is_forwarding = re.compile(NAME).fullmatch  # of a name in lower case

# A comma, which ends one proxy's element, or a parameter.
_PART = re.compile(rf'(,)|({TOKEN}++)(?:=(?:"((?:[^"\\]|\\.)*+)"?|([^\s,;]*+)))?')
_SCHEME = re.compile(r"[a-z][a-z0-9+.-]*")
_PORT = re.compile(r"\[([^]]*)\].*|([^:]*):[^:]*")


def scheme_of(request: Request) -> str:
    """The one that the first client used."""
    said = _first(request, "proto").lower()
    return said if _SCHEME.fullmatch(said) else request.scheme


def host_of(request: Request) -> str | None:
    """The one that the first client asked for."""
    return _first(request, "host") or request.host


def client_of(request: Request) -> str | None:
    """The first client's address, or the caller's if no trusted proxy has given one."""
    said = _address(_first(request, "for")) if request.forwarded else "unknown"
    return request.peer if said == "unknown" else said


def earlier_clients(request: Request) -> list[str]:
    """The addresses in Forwarded, as X-Forwarded-For spells them."""
    elements = _elements(request) if request.forwarded else []
    return [_address(each["for"]) for each in elements if "for" in each]


def _first(request: Request, name: str) -> str:
    if not request.forwarded:
        return ""
    if said := request.headers.get(f"x-forwarded-{name}", "").partition(",")[0].strip():
        return str(said)
    return next((each[name] for each in _elements(request) if name in each), "")


def _elements(request: Request) -> list[dict[str, str]]:
    elements: list[dict[str, str]] = [{}]
    for comma, name, quoted, plain in _PART.findall(request.headers.joined("forwarded")):
        if comma:
            elements.append({})
        else:
            elements[-1][name.lower()] = plain or re.sub(r"\\(.)", r"\1", quoted)
    return elements


def _address(node: str) -> str:
    with_port = _PORT.fullmatch(node)
    try:
        return str(ip_address(with_port[1] or with_port[2] if with_port else node))
    except ValueError:
        return "unknown"  # which keeps the positions in the list right
