"""The shapes that a value can have. `keys` describes the policy file with them."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Protocol

from proxy.config.mistakes import Invalid, closest, safe_key, suggest
from proxy.config.places import Place, Unusable
from proxy.config.synonyms import hint_for

ON = ("on", "true", "yes")
OFF = ("off", "false", "no")
NEVER: Any = object()  # as `Block.off`: the block cannot be switched off


class Shape(Protocol):
    def read(self, place: Place) -> Any:
        """The value at `place`. Records every mistake, and raises Unusable if nothing is usable."""


@dataclass(frozen=True, eq=False)
class Scalar:
    parse: Callable[[str], Any]  # raises Invalid
    example: str
    show: Callable[[Any], Any] = lambda value: value  # back into the words of the file
    secret: bool = False
    check_written: Callable[[str], None] | None = None  # before ${NAME} is filled in
    # For editors: words that it takes, a pattern for any other text, and the range of a number.
    words: tuple[str, ...] = ()
    pattern: str | None = None
    bounds: tuple[float, float] | None = None

    def read(self, place: Place) -> Any:
        text = place.text()
        if text is None:
            if not place:
                place.refuse(f"has no value; write one, such as {self.example}")
            place.refuse(
                f"takes a single value, such as {self.example}; quote text that starts with [ or {{"
            )
        return self.convert(text, place)

    def convert(self, text: str, place: Place) -> Any:
        try:
            if self.check_written:
                self.check_written(str(place.node.value))
            return self.parse(text)
        except Invalid as problem:
            place.refuse(f"{place.quote(text, self.secret)} {problem}")
        except UnicodeError:
            place.refuse("is not valid text; write it as UTF-8")


def split_words(text: str) -> list[str]:
    """`reset, 503` is two entries, and `500 - 504` is one."""
    return re.sub(" ?- ?", "-", " ".join(text.replace(",", " ").split())).split()


@dataclass(frozen=True, eq=False)
class ListOf:
    item: Shape
    collect: Callable[[list[Any]], Any] = tuple
    split: Callable[[str], list[str]] = split_words
    needs_one: bool = False

    def read(self, place: Place) -> Any:
        values = []
        for entry in [] if switch(place) is False else place.items():
            with suppress(Unusable):
                text = entry.text()
                if text is None or not isinstance(self.item, Scalar):
                    values.append(self.item.read(entry))
                    continue
                for word in self.split(text) or [text]:
                    with suppress(Unusable):
                        values.append(self.item.convert(word, entry))
        if self.needs_one and not values:
            if place.has_mistake:
                raise Unusable
            place.refuse("is empty, so it can never apply; list at least one")
        return self.collect(values)


@dataclass(frozen=True, eq=False)
class MapOf:
    """Names of the user's choosing, such as headers, each with a value."""

    name: Callable[[str], Any]  # raises Invalid
    value: Shape
    collect: Callable[[Iterable[tuple[Any, Any]]], Any] = tuple
    ignores_case: bool = False

    def read(self, place: Place) -> Any:
        entries = place.node.value
        if switch(place) is False or entries == []:
            return self.collect([])
        if not isinstance(entries, dict):
            place.refuse("takes names with values; write {name: value}, with no dash before it")
        pairs = []
        lines: dict[str, int] = {}
        for name, (key, node) in entries.items():
            if node.value is None and isinstance(self.value, Scalar):
                # The name is not shown: after a stray comma it is the rest of a secret.
                fix = f"write name: {self.value.example}, and quote a value that has a comma"
                place.report(f"this name has no value; {fix}", at=key)
                continue
            identity = name.lower() if self.ignores_case else name
            try:
                if identity in lines:
                    raise Invalid(f"is given twice, first on line {lines[identity]}; keep one")
                lines[identity] = key.line
                pairs.append((self.name(name), self.value.read(place[name])))
            except Invalid as problem:
                place[name].report(str(problem), at=key)
            except Unusable:
                pass
        return self.collect(pairs)


@dataclass(frozen=True, eq=False)
class Key:
    WHOLE: ClassVar[str] = "*"  # as `field`: the value is an instance that sets every field

    shape: Shape
    meaning: str
    field: str | None = None  # of the settings class, where its name is not the key's


@dataclass(frozen=True, slots=True)
class Patch:
    """The keys that one block writes. The others are inherited."""

    block: "Block"
    changes: dict[str, Any]


def inherit(inherited: Any, written: Any) -> Any:
    if not isinstance(written, Patch):
        return written
    if inherited is None or inherited is written.block.off:
        inherited = written.block.default
    changes = {
        name: inherit(getattr(inherited, name), value) for name, value in written.changes.items()
    }
    return replace(inherited, **changes) if changes else inherited


@dataclass(frozen=True, eq=False)
class Block:
    """Fixed keys. Reads as a Patch for `default`, unless `build` makes a whole value of them."""

    keys: dict[str, Key]
    default: Any = None
    off: Any = NEVER
    build: Callable[[dict[str, Any], Place], Any] | None = None
    # What a bare value is read as, and the key that it stands for, if not for the whole block.
    shorthand: tuple[str | None, Shape] | None = None
    example: str = ""

    def read(self, place: Place) -> Any:
        if isinstance(place.node.value, dict):
            values = self._read_keys(place, place.node.value)
        elif self.off is not NEVER and switch(place) is False:
            return self.off
        elif self.shorthand:
            name, shape = self.shorthand
            if name is None:
                return shape.read(place)
            values = {self.keys[name].field or name: shape.read(place)}
        elif switch(place) and self.default is not None and not self.build:
            values = {}
        else:
            wanted = "takes keys" if self.off is NEVER else "takes keys, or off"
            example = self.example or f"{{{next(iter(self.keys))}: ...}}"
            place.refuse(f"{wanted}; write {example}")
        return self.build(values, place) if self.build else Patch(self, values)

    def _read_keys(self, place: Place, names: Iterable[str]) -> dict[str, Any]:
        values = {}
        for name in names:
            child = place[name]
            key = self.keys.get(name)
            if key is None:
                # A top-level `x-` key is a home for anchors, as in Compose files.
                if place.path or not name.startswith("x-"):
                    child.report(f"unknown key; {self._fix_for(name, place)}", at=child.key)
            elif child:
                with suppress(Unusable):
                    values[key.field or name] = key.shape.read(child)
        return asdict(values[Key.WHOLE]) if Key.WHOLE in values else values

    def _fix_for(self, name: str, place: Place) -> str:
        if "\N{NO-BREAK SPACE}" in name:
            return "it has a no-break space; type an ordinary one"
        if safe_key(name).removesuffix("...") in self.keys and ":" in name:
            return "put a space after the colon"
        if hint := hint_for(name, place.path[-1] if place.path else None, self.keys):
            return hint
        homes = [path for path, _ in self.walk() if path[-1] == name]
        near = closest(name, self.keys)
        if homes and not (near and near.startswith(name)):
            shortest = min(homes, key=len)
            return f"did you mean {'.'.join(shortest)}?"
        if not near and not place[name]:
            return (
                f"if it is part of the value before it, quote that; else {suggest('', self.keys)}"
            )
        return suggest(name, self.keys)

    def walk(self) -> Iterator[tuple[tuple[str, ...], Key]]:
        """Every key in this block and in the blocks directly or indirectly under it."""
        for name, key in self.keys.items():
            yield (name,), key
            if isinstance(key.shape, Block):
                for path, inner in key.shape.walk():
                    yield (name, *path), inner


def switch(place: Place) -> bool | None:
    """True for `on`, False for `off`, and None for anything else."""
    word = (place.text() or "").strip().lower()
    return True if word in ON else False if word in OFF else None
