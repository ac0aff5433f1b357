"""Header fields that a proxy must not simply pass on, and how a head is written."""

from collections.abc import Iterable

from proxy.engine.message import without
from proxy.policy.settings import Field

# RFC 9110, section 7.6.1. Transfer-Encoding stays, since a chunked body goes on as one.
HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"upgrade",
    }
)
FRAMING = frozenset({b"content-length", b"transfer-encoding"})
LAST_CHUNK = b"0\r\n\r\n"

_join_field = b": ".join


def is_forwarding(lower_name: bytes) -> bool:
    return lower_name == b"forwarded" or lower_name.startswith(b"x-forwarded-")


def tokens(value: bytes) -> list[bytes]:
    return [token.strip() for token in value.split(b",")]


def without_nominated(fields: list[Field], connection: bytes) -> list[Field]:
    """Drops what `Connection` names. Losing the framing or Host would make it another message."""
    return without(fields, set(tokens(connection.lower())) - FRAMING - {b"host", b"upgrade"})


def lines(fields: Iterable[Field]) -> bytes:
    block = b"\r\n".join(map(_join_field, fields))
    return block + b"\r\n" if block else b""


def size(fields: Iterable[Field]) -> int:
    return sum(len(name) + len(value) + 4 for name, value in fields)


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""
