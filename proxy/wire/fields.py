"""Header fields that a proxy must not simply pass on, and the framing of heads and chunks."""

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
BLANK_LINE = b"\r\n\r\n"  # ends every head, and every chunked body


def is_forwarding(lower_name: bytes) -> bool:
    return lower_name == b"forwarded" or lower_name.startswith(b"x-forwarded-")


def tokens(value: bytes) -> list[bytes]:
    return [token.strip() for token in value.split(b",")]


def without_nominated(fields: list[Field], connection: bytes) -> list[Field]:
    """Drops what `Connection` names. Losing the framing or Host would make it another message."""
    return without(fields, set(tokens(connection.lower())) - FRAMING - {b"host", b"upgrade"})


def past_blank_line(before: bytes | bytearray, data: bytes, start: int) -> int:
    """Where the next blank line ends, which may have begun in `before`; or else the end."""
    if before:
        before = before[-3:]
        found = (before + data[start : start + 3]).find(BLANK_LINE)
        if found >= 0:
            return start + found + 4 - len(before)
    found = data.find(BLANK_LINE, start)
    return found + 4 if found >= 0 else len(data)


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""
