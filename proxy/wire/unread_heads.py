"""What can be made out of a head that was refused unread. It is for the log, and never sent on."""

import re

from proxy.message.headers import TOKEN, Headers, decode
from proxy.message.heads import Request
from proxy.policy.admission import STANDARD_METHODS

_METHOD = rb"(%b{1,64}+)" % TOKEN.encode()
_TARGET = rb"([^\0- \x7f]{1,1024}+)"
_FIRST_LINE = re.compile(rb"%b ++%b( ++HTTP/)?" % (_METHOD, _TARGET))
_BLANK_LINE = re.compile(rb"\n\r?\n")
_HOST = re.compile(rb"\n(?i:host|:authority):[ \t]*+([\w.:\[\]-]{1,256}+)[ \t]*+(?:\r?\n|\r?\Z)")
_PSEUDO_METHOD = re.compile(rb"\n:method: %b(?:\r|\Z)" % _METHOD)
_PSEUDO_PATH = re.compile(rb"\n:path: %b" % _TARGET)


def of_http1(data: bytes) -> Request | None:
    """Neither a stray body nor this request's own must pass for a head."""
    if (first := _FIRST_LINE.match(data)) is None:
        return None
    if not first[3] and first[1].decode() not in STANDARD_METHODS:
        return None
    end = _BLANK_LINE.search(data)
    whole_lines = data[: end.start()] if end else data.rpartition(b"\n")[0]
    return _request(first[1], first[2], whole_lines[first.end() :])


def of_http2(packed: bytes) -> Request:
    method, target = _PSEUDO_METHOD.search(packed), _PSEUDO_PATH.search(packed)
    return _request(method[1] if method else b"", target[1] if target else b"", packed)


def _request(method: bytes, target: bytes, fields: bytes) -> Request:
    host = _HOST.search(fields)
    return Request(
        method.decode(), decode(target), Headers(fields), decode(host[1]) if host else None
    )
