"""What is wrong with a policy, and where."""

import re
from collections.abc import Iterable
from dataclasses import dataclass

MAX_MISTAKES = 1000


@dataclass(frozen=True, slots=True)
class Mistake:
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
    def __init__(self, mistakes: Iterable[Mistake]) -> None:
        # A mistake inside an anchor is met once for each alias, but needs fixing only once.
        distinct: dict[tuple[object, ...], Mistake] = {}
        for mistake in mistakes:
            distinct.setdefault(
                (mistake.line, mistake.column, mistake.source, mistake.message), mistake
            )
        self.mistakes = sorted(
            distinct.values(), key=lambda mistake: (mistake.line, mistake.column)
        )
        super().__init__(self.mistakes)

    def __str__(self) -> str:
        return "\n".join(map(str, self.mistakes))


class Mistakes(list[Mistake]):
    """Those found so far. A file that is no policy at all must not take minutes to refuse."""

    def add(self, mistake: Mistake) -> None:
        self.append(mistake)
        if len(self) >= MAX_MISTAKES:
            raise PolicyError(
                [*self, Mistake(mistake.source, f"stopped after {MAX_MISTAKES} mistakes")]
            )


class Invalid(Exception):
    """A value is wrong. The message goes on from the value: "is not a port; write ..."."""


def closest(word: str, choices: Iterable[str]) -> str | None:
    from difflib import get_close_matches

    by_lower_case = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(word[:100].lower(), by_lower_case, n=1, cutoff=0.65)
    return by_lower_case[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """The likely fix for `word`, which is not among `choices`."""
    choices = [choice for choice in choices if choice.isprintable()]  # a mistake is one line
    if match := closest(word, choices):
        return f"did you mean {match}?"
    return f"choose from {', '.join(choices[:16])}{', ...' if len(choices) > 16 else ''}"


def safe_key(key: str) -> str:
    """`key` as a message may show it. With a space missing, `name:secret` is all one key."""
    start = re.split(r"[^\w.<-]", key[:60], maxsplit=1)[0]
    return key if key and start == key else f"{start}..."
