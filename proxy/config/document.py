"""Reads YAML into a tree of `Node`s. Nothing is guessed from how a value looks.

The tree is built here from the parser's events, because libyaml's own composer recurses in C,
where deep nesting ends the process.
"""

import re
from typing import Any, NoReturn

import yaml

from proxy.config.mistakes import Mistake, Mistakes, PolicyError
from proxy.config.nodes import KeyPath, Node, dotted

MAX_DEPTH = 32
# A node weighs its text plus NODE_WEIGHT, and an alias weighs as much as what it stands for.
NODE_WEIGHT = 32
MAX_WEIGHT = 400_000 * NODE_WEIGHT

_Parser = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = frozenset({"", "~", "null", "Null", "NULL"})
_PASTED_SPACE = re.compile(rb"[ -]*(?:\w+:)?\xc2\xa0")  # from a web page, where YAML needs a space
_TAGS = {None, "!"} | {
    f"tag:yaml.org,2002:{name}"
    for name in ("str", "int", "float", "bool", "null", "map", "seq", "merge")
}


def parse_document(data: bytes, file: str, mistakes: Mistakes) -> Node:
    """Adds to `mistakes` where reading can go on, and raises PolicyError where it cannot."""
    try:
        return _Composer(data, file, mistakes).document()
    except yaml.MarkedYAMLError as error:
        mistake = _syntax_mistake(error, data, file)
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        before = data[: getattr(error, "position", 0)]
        line, column = before.count(b"\n") + 1, len(before) - before.rfind(b"\n")
        message = "this is not printable text; save the file as UTF-8"
        mistake = Mistake(file, message, "syntax", line, column)
    raise PolicyError([*mistakes, mistake])


def _syntax_mistake(error: yaml.MarkedYAMLError, data: bytes, file: str) -> Mistake:
    # An unclosed quote, or a key without its colon, is noticed only lines later.
    began_earlier = "quoted scalar" in str(error.context) or "simple key" in str(error.context)
    mark = (began_earlier and error.context_mark) or error.problem_mark
    line, column = (mark.line, mark.column) if mark else (0, 0)
    lines = data.splitlines()[: line + 1]
    text = b"".join(lines[line:])
    pasted = [number for number, each in enumerate(lines, 1) if _PASTED_SPACE.match(each)]
    if pasted:
        fix = f"line {pasted[0]} has a no-break space; type an ordinary one"
    elif text.lstrip().startswith(b"```"):
        fix = "remove the ``` lines, which belong to Markdown"
    elif "escape" in str(error.problem):
        fix = "put text with backslashes in single quotes"
    elif b"\t" in text[: column + 1]:
        fix = "indent with spaces, not tabs"
    elif "quoted scalar" in str(error.context):
        fix = "close the quote"
    elif "flow" in str(error.context):
        fix = "close every bracket, and inside brackets quote a value that has { } [ ] or ${...}"
    else:
        fix = (
            "check the indentation and the space after each colon, and quote a value that "
            "starts with one of * [ { @ % or has ': ' in it"
        )
    return Mistake(file, f"{error.problem}; {fix}", "syntax", line + 1, column + 1)


class _Composer:
    def __init__(self, data: bytes, file: str, mistakes: Mistakes) -> None:
        self._next: Any = _Parser(data).get_event
        self._file = file
        self._mistakes = mistakes
        self._anchors: dict[str, tuple[Node, int]] = {}
        self._weight = 0

    def document(self) -> Node:
        root = Node(None)
        self._next()
        while isinstance(self._next(), yaml.DocumentStartEvent):
            node = self._node(self._next(), ())
            if root.value is None:
                root = node
            elif node.value is not None:
                self._report(node, (), "a second document starts here; remove the --- above it")
            self._next()
        return root

    def _node(self, event: Any, path: KeyPath) -> Node:
        node = Node(None, event.start_mark.line + 1, event.start_mark.column + 1)
        weight_before = self._weight
        kind = type(event)
        if kind is yaml.AliasEvent:
            return self._alias(event.anchor, node, path)
        if event.tag not in _TAGS:
            self._report(node, path, "YAML tags are not read; quote a value that starts with !")
        if kind is yaml.ScalarEvent:
            is_null = event.implicit[0] and event.value in _NULLS
            node.value = None if is_null or event.tag == "tag:yaml.org,2002:null" else event.value
            self._weigh(NODE_WEIGHT + len(event.value), node, path)
        elif len(path) >= MAX_DEPTH:
            self._stop(node, path[:3], f"is nested over {MAX_DEPTH} deep; check the brackets")
        else:
            self._weigh(NODE_WEIGHT, node, path)
            is_list = kind is yaml.SequenceStartEvent
            node.value = self._items(path) if is_list else self._entries(path)
        if event.anchor:
            self._anchors[event.anchor] = (node, self._weight - weight_before)
        return node

    def _alias(self, anchor: str, here: Node, path: KeyPath) -> Node:
        if anchor not in self._anchors:
            self._stop(here, path, "no anchor of this name ends above; define it first, with &")
        node, weight = self._anchors[anchor]
        self._weigh(weight, here, path)
        return node

    def _items(self, path: KeyPath) -> list[Node]:
        items: list[Node] = []
        while type(event := self._next()) is not yaml.SequenceEndEvent:
            items.append(self._node(event, (*path, len(items))))
        return items

    def _entries(self, path: KeyPath) -> dict[str, tuple[Node, Node]]:
        entries: dict[str, tuple[Node, Node]] = {}
        while type(event := self._next()) is not yaml.MappingEndEvent:
            key = self._node(event, (*path, ""))
            name = key.value if isinstance(key.value, str) else ""
            value = self._node(self._next(), (*path, name))
            if not name:
                self._report(key, path, "a key must be a name; quote a value that starts with {")
            elif name in entries:
                message = f"is given twice, first on line {entries[name][0].line}; keep one"
                self._report(key, (*path, name), message)
            else:
                entries[name] = (key, value)
        if "<<" in entries:
            self._merge(entries, entries.pop("<<")[1], (*path, "<<"))
        return entries

    def _merge(self, entries: dict[str, tuple[Node, Node]], merged: Node, path: KeyPath) -> None:
        for source in merged.value if isinstance(merged.value, list) else [merged]:
            if isinstance(source.value, dict):
                for name, entry in source.value.items():
                    entries.setdefault(name, entry)
            else:
                self._report(source, path, "only a block of keys can be merged; write <<: *name")

    def _weigh(self, weight: int, node: Node, path: KeyPath) -> None:
        self._weight += weight
        if self._weight > MAX_WEIGHT:
            self._stop(node, path, "too many values, counting each alias in full; use defaults")

    def _report(self, node: Node, path: KeyPath, message: str) -> None:
        self._mistakes.add(Mistake(self._file, message, dotted(path), node.line, node.column))

    def _stop(self, node: Node, path: KeyPath, message: str) -> NoReturn:
        self._report(node, path, message)
        raise PolicyError(self._mistakes)
