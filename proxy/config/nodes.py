"""A policy as a tree of text with positions, whether a file or flags gave it."""

from dataclasses import dataclass

from proxy.config.mistakes import safe_key

MAX_FILE_SIZE = 4 * 1024 * 1024

KeyPath = tuple[str | int, ...]


@dataclass(slots=True)
class Node:
    value: "str | list[Node] | dict[str, tuple[Node, Node]] | None"  # name -> (key, value)
    line: int = 1
    column: int = 1
    flag: str | None = None  # the flag or variable that gave the value, if the file did not


def dotted(path: KeyPath) -> str:
    parts = (f"[{step}]" if isinstance(step, int) else f".{safe_key(step)}" for step in path)
    return "".join(parts).removeprefix(".")
