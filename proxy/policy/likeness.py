"""How unlike the recent failures a request is, in its headers and query.

A broken tenant may share its path with sound ones. A probe with a value that no failure had is the
likeliest to be one of those.
"""

from collections import deque
from collections.abc import Iterable

from proxy.policy.settings import Field

REMEMBERED = 16


def marks(fields: Iterable[Field], target: str) -> frozenset[int]:
    return frozenset((*map(hash, fields), *map(hash, target.partition("?")[2].split("&"))))


class RecentFailures:
    def __init__(self) -> None:
        self._marks: deque[frozenset[int]] = deque(maxlen=REMEMBERED)

    def add(self, failed: frozenset[int]) -> None:
        self._marks.append(failed)

    def novelty(self, candidate: frozenset[int]) -> int:
        return len(candidate.difference(*self._marks))
