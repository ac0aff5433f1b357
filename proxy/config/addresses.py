"""Hosts, listening addresses, networks and upstream URLs."""

import re
from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Address, IPv6Network, ip_address, ip_network
from string import punctuation
from urllib.parse import quote, unquote_to_bytes

from proxy.config.mistakes import Invalid, closest
from proxy.config.shapes import OFF, ON, ListOf, Scalar
from proxy.policy.settings import Address, Url

_HOST_AND_PORT = re.compile(r"(\[[^\]]*\]|[^:\[\]]*)(?::([0-9]{1,9}))?")
_HOST_NAME = re.compile(r"[a-z0-9_][a-z0-9_-]*(\.[a-z0-9_-]+)*\.?")
_URL = re.compile(r"(https?)://(?:([^/]*)@)?([^/@]*)(/.*)?", re.IGNORECASE)
_HOST_MODES = ("auto", "preserve", "rewrite")


@dataclass(frozen=True, slots=True)
class WrittenUrl:
    url: Url
    login: bytes | None = field(default=None, repr=False)  # user:password


def parse_host(text: str) -> str:
    """A name in lower-case ASCII, or an IP address without brackets."""
    text = text.strip()
    try:
        if ":" in text or text.startswith("["):
            return str(IPv6Address(text.removeprefix("[").removesuffix("]").replace("%25", "%")))
        if re.fullmatch(r"[0-9.]+", text):
            return str(ip_address(text))
        name = (text if text.isascii() else _in_ascii(text[:254])).lower()
        if len(name) <= 253 and _HOST_NAME.fullmatch(name) and not re.search("[^.]{64}", name):
            return name
    except ValueError:
        pass
    raise Invalid("has no valid host; write a whole name or an IP address, without wildcards")


def _in_ascii(name: str) -> str:
    """Python's own codec follows IDNA 2003, which turns faß.de into another host, fass.de."""
    import idna

    def spell(label: str) -> str:
        try:
            return label if label.isascii() else idna.alabel(label).decode()
        except idna.IDNAError:  # symbols, which only the old rules allow
            return label.encode("idna").decode()

    return ".".join(map(spell, idna.uts46_remap(name, std3_rules=False).split(".")))


def parse_host_and_port(text: str, example: str) -> tuple[str, int | None]:
    parts = _HOST_AND_PORT.fullmatch(text)
    if not parts:
        raise Invalid(f"is not a host and port; write one like {example}, with IPv6 in brackets")
    if parts[2] and int(parts[2]) > 65535:
        raise Invalid("has a port that is out of range; write one up to 65535")
    return parts[1] and parse_host(parts[1]), int(parts[2]) if parts[2] else None


def _unix_socket(text: str) -> Address:
    path = text[len("unix:") :].removeprefix("//")
    if not path.startswith("/") or not path.isprintable():
        raise Invalid("has no absolute path; write one like unix:/run/app.sock")
    return Address(socket_path=path)


def parse_listener(text: str) -> Address:
    """The host is empty where `text` names none."""
    text = text.strip()
    if text.lower().startswith("unix:"):
        return _unix_socket(text)
    host, port = parse_host_and_port(f":{text}" if text.isdigit() else text, "127.0.0.1:8080")
    if port is None:
        raise Invalid("has no port; write a port, host:port or unix:/path")
    return Address(host, port)


def _admin(text: str) -> Address | bool:
    word = text.strip().lower()
    return word in ON if word in ON + OFF else parse_listener(text)


def parse_url(text: str) -> WrittenUrl:
    text = text.strip()
    if text.lower().startswith("unix:"):
        return WrittenUrl(Url(_unix_socket(text)))
    if "#" in text:
        raise Invalid("has a fragment; remove it, or in a password or query write %23 for #")
    before_query, _, query = text.partition("?")
    if "@" in query:  # a password with a ? would pass for a port and a query
        raise Invalid("has an @ after a ?; write %3F for ? in a password, %40 for @ in a query")
    parts = _URL.fullmatch(before_query)
    if not parts or " " in text or not text.isprintable():
        raise Invalid("is not a URL; write one like http://127.0.0.1:8000 or unix:/run/app.sock")
    scheme, userinfo, authority, path = parts.groups("")
    if re.search("[^/]@", path):  # a password with a slash would pass for a port and a path
        raise Invalid("has an @ after a slash; write %2F for / in a password, %40 for @ in a path")
    host, port = parse_host_and_port(authority, "http://127.0.0.1:8000")
    if not host or port == 0:
        raise Invalid("has no host, or port 0; write one like http://127.0.0.1:8000")
    secure = scheme.lower() == "https"
    path = "" if path == "/" else quote(path, safe="/%!$&'()*+,;=:@")
    address = Address(host, port or (443 if secure else 80))
    url = Url(address, secure, path, quote(query, safe=punctuation))
    user, _, password = userinfo.partition(":")
    return WrittenUrl(url, unquote_to_bytes(f"{user}:{password}") if userinfo else None)


def _authority(text: str) -> str:
    host, port = parse_host_and_port(text.strip(), "shop.example.com")
    if not host:
        raise Invalid("has no host; write one like shop.example.com")
    name = f"[{host}]" if ":" in host else host.removesuffix(".")
    return name if port is None else f"{name}:{port}"


def _host_pattern(text: str) -> str:
    wildcard, name = ("*.", text[2:]) if text.startswith("*.") else ("", text)
    if "*" in name:
        raise Invalid('has a * out of place; write one like "*.example.com"')
    return wildcard + _authority(name)


def _host_header(text: str) -> str:
    word = text.strip().lower()
    if word in _HOST_MODES:
        return word
    if word in ON + OFF:
        raise Invalid("is not a choice here; write auto, preserve, rewrite or a host name")
    authority = _authority(text)
    # A misspelt mode would otherwise go out as the Host of every request.
    if word.isalpha() and (mode := closest(word, _HOST_MODES)) and abs(len(mode) - len(word)) < 2:
        raise Invalid(f"is nearly a mode; did you mean {mode}? If it is a host, add its port")
    return authority


def _network(text: str) -> IPv4Network | IPv6Network:
    try:
        return ip_network(text, strict=False)
    except ValueError:
        raise Invalid("is not an IP address or network; write one like 10.0.0.0/8") from None


def reaches(target: Address, listener: Address) -> bool:
    """Whether a connection to `target` surely arrives at `listener`. No name is looked up."""
    if target.socket_path or listener.socket_path:
        return target.socket_path == listener.socket_path
    if target.port != listener.port or not target.port:
        return False
    hosts = _local_addresses(target.host)
    if listener.host in ("0.0.0.0", "::"):
        return any(is_loopback(host) and (listener.host == "::" or "." in host) for host in hosts)
    return bool(hosts & _local_addresses(listener.host))


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or bool(re.fullmatch(r"127(\.[0-9]+){3}", host))


def _local_addresses(host: str) -> set[str]:
    aliases = {"localhost": {"127.0.0.1", "::1"}, "0.0.0.0": {"127.0.0.1"}, "::": {"::1"}}
    return aliases.get(host.removesuffix("."), {host})


def _split_urls(text: str) -> list[str]:
    return re.split(r"(?i)[, ](?=https?://|unix:)", text.replace(", ", ","))


LISTEN = Scalar(parse_listener, "127.0.0.1:8080", str)
ADMIN = Scalar(_admin, "127.0.0.1:9901", str)
URLS = ListOf(Scalar(parse_url, "http://127.0.0.1:8000"), split=_split_urls, needs_one=True)
HOSTS = ListOf(
    Scalar(_host_pattern, "shop.example.com"), lambda x: tuple(sorted(set(x))), needs_one=True
)
HOST_HEADER = Scalar(_host_header, "preserve", words=_HOST_MODES, pattern=".+")
SERVER_NAME = Scalar(parse_host, "billing.internal")
NETWORKS = ListOf(Scalar(_network, "10.0.0.0/8", str))
