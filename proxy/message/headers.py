"""Header and trailer fields, with their names, case, order, repeats and bytes as they came."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from proxy.policy.settings import Field

# RFC 9110, section 7.6.1. These concern one connection, so no message holds them.
HOP_BY_HOP = frozenset(
    {
        b"connection",
        b"keep-alive",
        b"proxy-authenticate",
        b"proxy-authorization",
        b"proxy-connection",
        b"te",
        b"transfer-encoding",
        b"upgrade",
    }
)
TOKEN = r"[!#$%&'*+.^_`|~0-9A-Za-z-]"  # one character of a method or of a field's name
BLANKS = b" \t"
LONGEST_LENGTH = 18  # digits, so that no parser's integer overflows


def decode(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def tokens(value: bytes) -> list[bytes]:
    """The members of a list, in lower case."""
    return [token.strip(BLANKS) for token in value.lower().split(b",")]


def pack(fields: Iterable[Field]) -> bytes:
    return b"".join([b"\r\n%b: %b" % field for field in fields])


@lru_cache(256)
def _start_of(name: str) -> bytes:
    return b"\r\n%b:" % encode(name).lower()


class Headers(Mapping[str, str]):
    """Immutable. As a mapping it gives the first value of a name, in any letter case.

    The fields lie in one string, each after a CRLF. An object for each would take forty times the
    memory for tiny ones, and most pass with nobody looking at them.
    """

    __slots__ = ("packed",)

    def __init__(self, packed: bytes = b"") -> None:
        self.packed = packed

    @classmethod
    def of(cls, fields: Iterable[Field]) -> "Headers":
        return cls(pack(fields))

    @classmethod
    def of_text(cls, fields: Mapping[str, str]) -> "Headers":
        return cls.of((encode(name), encode(value)) for name, value in fields.items())

    def fields(self) -> list[Field]:
        parts = (line.partition(b":") for line in self.packed.split(b"\r\n")[1:])
        return [(name, value.strip(BLANKS)) for name, _, value in parts]

    def all(self, name: str) -> list[str]:
        packed, start, values = self.packed, _start_of(name), []
        lower, end = packed.lower(), 0
        while end >= 0 and (at := lower.find(start, end)) >= 0:
            at += len(start)
            end = lower.find(b"\r", at)
            values.append(decode(packed[at : end if end >= 0 else None].strip(BLANKS)))
        return values

    def joined(self, name: str) -> str:
        return ", ".join(self.all(name))

    def plus(self, fields: Iterable[Field]) -> "Headers":
        return Headers(self.packed + pack(fields))

    def without(self, names: Iterable[bytes]) -> "Headers":
        unwanted, lines = {name.lower() for name in names}, self.packed.split(b"\r\n")
        return Headers(
            b"\r\n".join(
                [x for x in lines if not x or x.partition(b":")[0].lower() not in unwanted]
            )
        )

    def overridden(self, fields: Sequence[Field]) -> "Headers":
        return self.without(name for name, _ in fields).plus(fields)

    def get(self, name: str, default: Any = None) -> Any:
        values = self.all(name)
        return values[0] if values else default

    def __getitem__(self, name: str) -> str:
        if values := self.all(name):
            return values[0]
        raise KeyError(name)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and bool(self.all(name))

    def __iter__(self) -> Iterator[str]:
        return iter({decode(name.lower()): None for name, _ in self.fields()})

    def __len__(self) -> int:
        return sum(1 for _ in self)


NO_HEADERS = Headers()
