"""A place in the document: its value with the environment filled in, and a way to report it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

from proxy.config.mistakes import Mistake, Mistakes
from proxy.config.nodes import KeyPath, Node, dotted

_REFERENCE = re.compile(r"\$\$\{|\$\{(?:([A-Za-z_][A-Za-z0-9_]*)(?::-((?:(?!\$\{)[^}])*))?\})?")


class Unusable(Exception):
    """This value is unusable and its mistake is on record. Reading goes on with the next."""


@dataclass(frozen=True, slots=True)
class Source:
    file: str
    environ: Mapping[str, str]
    mistakes: Mistakes

    def parse(self, data: bytes) -> Node:
        from proxy.config.document import parse_document  # a run with no file needs no PyYAML

        return parse_document(data, self.file, self.mistakes)


class Place:
    __slots__ = ("_children", "has_mistake", "key", "node", "parent", "path", "source")

    def __init__(
        self,
        source: Source,
        node: Node,
        path: KeyPath = (),
        parent: "Place | None" = None,
        key: Node | None = None,
    ) -> None:
        self.source = source
        self.node = node
        self.path = path
        self.parent = parent
        self.key = key or node
        self.has_mistake = False  # here or further down; checks across keys then keep quiet
        self._children: dict[str, Place] = {}

    def __bool__(self) -> bool:
        """Whether a value is written here."""
        return self.node.value is not None

    def __getitem__(self, name: str) -> "Place":
        """The key `name`. One that is not written has no value and this place's position."""
        if name not in self._children:
            entries = self.node.value
            if isinstance(entries, dict) and name in entries:
                key, node = entries[name]
            else:
                key = node = Node(None, self.key.line, self.key.column, self.node.flag)
            self._children[name] = Place(self.source, node, (*self.path, name), self, key)
        return self._children[name]

    def items(self) -> list["Place"]:
        """The entries of a list. A single value stands for a list of one."""
        if not isinstance(self.node.value, list):
            return [self]
        return [
            Place(self.source, node, (*self.path, index), self)
            for index, node in enumerate(self.node.value)
        ]

    def text(self) -> str | None:
        """The value with `${NAME}` filled in, or None if it is not a single value."""
        written = self.node.value
        if not isinstance(written, str):
            return None
        if self.node.flag or "${" not in written:
            return written
        problems: list[str] = []
        text = _REFERENCE.sub(lambda reference: self._fill_in(reference, problems), written)
        for problem in problems:
            self.report(problem)
        if problems:
            raise Unusable
        return text

    def _fill_in(self, reference: re.Match[str], problems: list[str]) -> str:
        name, default = reference.groups()
        if reference[0] == "$${":
            return "${"
        if not name:
            problems.append("write ${NAME} or ${NAME:-default}, or $${ for a literal ${")
            return ""
        value = self.source.environ.get(name)
        if value is None and default is None:
            problems.append(f"{name} is not set; set it, or write ${{{name}:-default}}")
        return value or default or ""

    def quote(self, text: str, secret: bool = False) -> str:
        """`text`, read here, as a message may show it: never a secret, a password or a query."""
        written = self.node.value
        references = _REFERENCE.findall(written) if isinstance(written, str) else []
        if names := [name for name, _ in references if name]:
            return f"the value from {', '.join(names[:5])}"
        if secret or "@" in text or "?" in text:
            return "the value"
        return repr(text if len(text) <= 60 else f"{text[:57]}...")

    def report(self, message: str, at: Node | None = None) -> None:
        # A block starts on the line after its key, and the key is what the reader looks for.
        at = at or (self.node if isinstance(self.node.value, str) else self.key)
        place: Place | None = self
        while place is not None:
            place.has_mistake = True
            place = place.parent
        if self.node.flag:
            self.source.mistakes.add(Mistake(self.node.flag, message))
        else:
            key = dotted(self.path)
            self.source.mistakes.add(Mistake(self.source.file, message, key, at.line, at.column))

    def refuse(self, message: str) -> NoReturn:
        self.report(message)
        raise Unusable

    def refuse_without(self, name: str, example: str) -> NoReturn:
        """For a block that lacks the key `name`. A mistake inside it may be why, and is enough."""
        if not self.has_mistake:
            self.report(f"has no {name}; add one like {name}: {example}")
        raise Unusable
