"""A policy's regular expressions, which no path or body can make stall the proxy.

Python's `re` cannot be stopped, and takes seconds for `/.*/.*x$` on a path of 6 kB. So the search
is done by `regex`, which has the same syntax and a time limit. A pattern that ever reaches that
limit goes to RE2, whose time is linear, wherever RE2 would give the same answer.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass, field

PATIENCE = 0.02  # seconds of CPU for one search

Search = Callable[[str], object]


@dataclass(unsafe_hash=True)
class Regex:
    pattern: str
    flags: int = field(init=False, compare=False)

    def __post_init__(self) -> None:
        """Raises `re.error`."""
        import regex

        self.flags = re.compile(self.pattern).flags  # whose syntax is the one that is promised
        try:
            self._backtracking = regex.compile(self.pattern).search
        except regex.error as error:
            raise re.error(str(error)) from None
        self._linear: Search | None = None
        self._was_slow = False

    def found_in(self, text: str) -> bool | None:
        """None if that cannot be told in time."""
        if self._linear is not None and self._reads_alike(text):
            return self._linear(text) is not None
        try:
            return self._backtracking(text, timeout=PATIENCE) is not None
        except TimeoutError:
            if self._was_slow:
                return None
        self._was_slow, self._linear = True, _linear_search(self.pattern)
        return self.found_in(text) if self._linear else None

    def _reads_alike(self, text: str) -> bool:
        r"""RE2's classes know only ASCII, its `\s` fewer controls, and its `$` no last newline."""
        last_newline = text.endswith("\n") and "$" in self.pattern
        return text.isascii() and not last_newline and not re.search("[\v\x1c-\x1f]", text)


def _linear_search(pattern: str) -> Search | None:
    """None for lookarounds, backreferences, and `{,n}`, which RE2 would take for plain text."""
    import re2

    options = re2.Options()
    options.log_errors, options.never_capture = False, True
    try:
        search: Search = re2.compile(pattern, options).search
    except re2.error:
        return None
    return None if "{," in pattern or not pattern.isascii() else search
