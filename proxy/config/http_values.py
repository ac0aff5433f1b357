"""Values that come from HTTP: methods, statuses, headers and paths."""

import re
from itertools import chain

from proxy.config.mistakes import Invalid, suggest
from proxy.config.shapes import ListOf, MapOf, Scalar
from proxy.config.values import choice, parse_regex
from proxy.message.headers import HOP_BY_HOP, TOKEN
from proxy.policy import grpc
from proxy.policy.admission import STANDARD_METHODS
from proxy.policy.patterns import is_placeholder
from proxy.policy.regexes import Regex
from proxy.policy.targets import match_path

_OWN_HEADERS = {name.decode() for name in HOP_BY_HOP} | {"content-length", "trailer"}
_TOKEN = re.compile(f"{TOKEN}+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_NGINX_VARIABLE = re.compile(
    r"\$(?:args|host|hostname|msec|query_string|scheme|uri|(?:arg|binary_remote|content|cookie"
    r"|http|proxy|realip|remote|request|server|ssl|time|upstream)_[a-z0-9_]{1,30})\b"
)
_ERROR = choice("connect", "reset", "timeout")


def _method(text: str) -> str:
    """Any token, unless it is a slip of the finger away from a standard one."""
    name = text.upper()
    if not _TOKEN.fullmatch(text) or len(text) > 64:
        raise Invalid("is not a method; write one like GET")
    if name == "CONNECT":
        raise Invalid("is not a method that the proxy accepts")
    if name in ("*", "ALL", "ANY") or "|" in name:
        raise Invalid("is not a method; list each one, like [GET, HEAD]")
    if name not in STANDARD_METHODS and (
        meant := next((x for x in STANDARD_METHODS if _is_slip(name, x)), None)
    ):
        raise Invalid(f"is not a known method; did you mean {meant}?")
    return name


def _is_slip(written: str, meant: str) -> bool:
    """One letter is missing, extra or wrong, or two have changed places."""
    same = sum(written[:n] == meant[:n] for n in range(1, len(meant) + 1))
    one, other = written[same:], meant[same:]
    swapped = one[1::-1] + one[2:]
    return one == other[1:] or one[1:] in (other, other[1:]) or swapped == other


METHOD = Scalar(_method, "GET", words=STANDARD_METHODS, pattern=f"{TOKEN}+")


def methods(needs_one: bool = False) -> ListOf:
    return ListOf(METHOD, frozenset, needs_one=needs_one)


def statuses(lowest: int = 200, needs_one: bool = False) -> ListOf:
    pattern = "([0-9])[xX][xX]|([0-9]{3})(?: *- *([0-9]{3}))?"

    def parse(text: str) -> range:
        parts = re.fullmatch(pattern, text)
        if not parts:
            if text.upper() in grpc.STATUSES:
                raise Invalid("is not an HTTP status; list it under retry.grpc_statuses")
            if text.lower() in _ERROR.words:
                raise Invalid("is not a status; list it under retry.errors")
            raise Invalid("is not a status; write one like 503, 5xx or 500-504")
        if parts[1]:
            first, last = int(parts[1]) * 100, int(parts[1]) * 100 + 99
        else:
            first, last = int(parts[2]), int(parts[3] or parts[2])
        if not lowest <= first <= last <= 599:
            raise Invalid(f"is out of range; write statuses from {lowest} to 599, the lower first")
        return range(first, last + 1)

    status = Scalar(parse, "503", pattern=pattern, bounds=(lowest, 599))
    return ListOf(status, lambda ranges: frozenset(chain(*set(ranges))), needs_one=needs_one)


def _grpc_status(text: str) -> str:
    """A name, in any of the spellings that libraries use, or a number."""
    word = re.sub("[-_ ]", "", text).upper().replace("CANCELED", "CANCELLED")
    for number, name in enumerate(grpc.STATUSES):
        if word in (name.replace("_", ""), str(number)):
            if not number:
                raise Invalid("is not a failure; write one like UNAVAILABLE")
            return name
    raise Invalid(f"is not a gRPC status; {suggest(text.strip().upper(), grpc.STATUSES[1:])}")


def _error(text: str) -> object:
    if re.fullmatch("[0-9][0-9xX-]+", text):
        raise Invalid("is not a kind of error; list it under retry.statuses")
    return _ERROR.parse(text)


def _header_name(text: str) -> str:
    text = text.strip()
    if not _TOKEN.fullmatch(text):
        raise Invalid("is not a header name; use letters, digits and dashes")
    return text.lower()


def _changeable_name(text: str) -> str:
    name = _header_name(text)
    if name in _OWN_HEADERS:
        raise Invalid("is a framing or hop-by-hop header, which the proxy manages; leave it out")
    if name == "host":
        raise Invalid("cannot be changed here; use the upstream's host_header")
    return name


def parse_sent_name(text: str) -> bytes:
    _changeable_name(text)
    return text.strip().encode()


def parse_header_value(text: str) -> str:
    text = text.strip(" \t\r\n")  # a secret that was read from a file ends in a line break
    if _CONTROL.search(text):
        raise Invalid("has a line break or a control character; write it on one line")
    return text


def _sent_value(text: str) -> bytes:
    return parse_header_value(text).encode(errors="surrogateescape")


def _no_nginx_variable(written: str) -> None:
    if found := _NGINX_VARIABLE.search(written):
        raise Invalid(
            f"has nginx's variable {found[0]}, which would be sent as it stands; a value is "
            "fixed text or ${NAME} from the environment, and X-Forwarded-* are set for you"
        )


def _route_path(text: str) -> str:
    text = text.strip()
    if not text.startswith("/"):
        raise Invalid("does not start with a slash; write one like /orders")
    if "?" in text or "#" in text:
        raise Invalid("can never match, as a path ends before ? and #; use match.query")
    if "*" in text:
        raise Invalid(
            "has a *, which is no wildcard; use a bare prefix, {name} in a path, or regex"
        )
    if re.search(r",\s*/", text):
        raise Invalid("looks like several paths; write a route for each, or use regex")
    if not text.isprintable() or re.search(r"/(\.|%2[eE]){1,2}(/|$)", text):
        raise Invalid("can never match; remove its dot segments and unprintable characters")
    return match_path(text.replace(" ", "%20"))


def _prefix(text: str) -> str:
    prefix = _route_path(text)
    if "{" in prefix or "}" in prefix:
        raise Invalid("has a placeholder, which a prefix cannot have; use path or regex")
    return prefix.rstrip("/") or "/"


def _path(text: str) -> str:
    path = _route_path(text)
    for segment in path.split("/"):
        if segment.startswith(":"):
            raise Invalid("has a :name segment; write {name}, or use regex for a real colon")
        if re.search("[{}:]", segment[1:-1]) if is_placeholder(segment) else {*"{}"} & {*segment}:
            raise Invalid("has a placeholder that is not a whole segment like {id}; use regex")
    return path


def _target(text: str) -> str:
    text = text.strip()
    if not text.startswith("/"):
        raise Invalid("does not start with a slash; write one like /healthz")
    if not re.fullmatch("[!-~]+", text) or "#" in text:
        raise Invalid("has a space, a # or a character outside ASCII; write a percent escape")
    return text


def _path_regex(text: str) -> Regex:
    if not text.isascii():
        raise Invalid("can never match, as paths are ASCII; write percent escapes, like %C3%A9")
    return parse_regex(text)


ERRORS = ListOf(Scalar(_error, "reset", words=_ERROR.words), frozenset)
GRPC_STATUSES = ListOf(
    Scalar(_grpc_status, "UNAVAILABLE", words=grpc.STATUSES[1:], bounds=(1, 16)), frozenset
)
HEADER_NAME = Scalar(_header_name, "x-ratelimit-reset", secret=True)
REMOVED_HEADERS = ListOf(Scalar(_changeable_name, "cookie", secret=True), frozenset)
LIMITED_PER = Scalar(_header_name, "X-Tenant")
_SENT_VALUE = Scalar(_sent_value, '"text"', secret=True, check_written=_no_nginx_variable)
SENT_HEADERS = MapOf(parse_sent_name, _SENT_VALUE, ignores_case=True)
WANTED_HEADERS = MapOf(
    _header_name, Scalar(parse_header_value, '"*"', secret=True), ignores_case=True
)
WANTED_QUERY = MapOf(str, Scalar(str, '"*"', secret=True))
PREFIX = Scalar(_prefix, "/orders", pattern="/.*")
PATH = Scalar(_path, "'/orders/{id}'", pattern="/.*")
TARGET = Scalar(_target, "/healthz", pattern="/.*")
PATH_REGEX = Scalar(_path_regex, "'^/orders/[0-9]+$'", lambda regex: regex.pattern)
