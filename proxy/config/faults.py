"""What is wrong with a policy, and where."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

MAX_FAULTS = 1000


@dataclass(frozen=True, slots=True)
class Fault:
    source: str  # a file, a flag or an environment variable
    message: str
    key: str = ""
    line: int = 0
    column: int = 0

    def __str__(self) -> str:
        if not self.line:
            return f"{self.source}: {self.message}"
        return f"{self.source}:{self.line}:{self.column}: {self.key or 'policy'}: {self.message}"


class PolicyError(Exception):
    def __init__(self, faults: Iterable[Fault]) -> None:
        # A fault inside an anchor is met once for each alias, but needs fixing only once.
        distinct: dict[tuple[object, ...], Fault] = {}
        for fault in faults:
            distinct.setdefault((fault.line, fault.column, fault.source, fault.message), fault)
        self.faults = sorted(distinct.values(), key=lambda fault: (fault.line, fault.column))
        super().__init__(self.faults)

    def __str__(self) -> str:
        return "\n".join(map(str, self.faults))


class Faults(list[Fault]):
    """The faults found so far. A file that is no policy at all must not take minutes to refuse."""

    def add(self, fault: Fault) -> None:
        self.append(fault)
        if len(self) >= MAX_FAULTS:
            raise PolicyError([*self, Fault(fault.source, f"stopped after {MAX_FAULTS} faults")])


class Invalid(Exception):
    """A value is wrong. The message goes on from the value: "is not a port; write ..."."""


def closest(word: str, choices: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word[:100].lower(), by_lower_case, n=1, cutoff=0.65)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """The likely fix for `word`, which is not among `choices`."""
    choices = [choice for choice in choices if choice.isprintable()]  # a fault is one line
    if match := closest(word, choices):
        return f"did you mean {match}?"
    return f"choose from {', '.join(choices[:16])}{', ...' if len(choices) > 16 else ''}"


def safe_key(key: str) -> str:
    """`key` as a message may show it. With a space missing, `name:secret` is all one key."""
    start = re.split(r"[^\w.<-]", key[:60], maxsplit=1)[0]
    return key if key and start == key else f"{start}..."
