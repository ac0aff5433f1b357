"""Finds routes whose every request is taken by earlier ones.

Each match is a sequence of steps in a tree: its host, its path, then its headers and query. A new
match follows every branch that is at least as wide as its own step, so it never meets the routes
that have nothing to do with it. Where there is doubt, a route counts as reachable.
"""

from collections.abc import Hashable
from itertools import islice

from proxy.policy.patterns import is_placeholder, literal_start, prefix_segments, split_host
from proxy.policy.regexes import Regex
from proxy.policy.settings import ANY_VALUE, Match

_ANY_SEGMENT, _BELOW, _EXACT, _ANY_METHOD = object(), object(), object(), object()
_REGEXES_TRIED = 50  # at each branch; expressions cannot be indexed any further


class _Branch:
    __slots__ = ("lines", "regexes", "steps")

    def __init__(self) -> None:
        self.steps: dict[Hashable, _Branch] = {}
        self.regexes: list[Regex] = []  # those among `steps`
        self.lines: dict[object, int] = {}  # by method, of the first route that ends here


class EarlierRoutes:
    def __init__(self) -> None:
        self._root = _Branch()

    def add(self, match: Match, line: int) -> int | None:
        """Records `match`. Returns the line of an earlier route if nothing is left for it."""
        hidden_by = self._hidden_by(match)
        segments, end = _path_steps(match)
        branch = self._root
        for step in (match.host, *segments, end, *_conditions(match)):
            if step not in branch.steps:
                branch.steps[step] = _Branch()
                if isinstance(step, Regex):
                    branch.regexes.append(step)
            branch = branch.steps[step]
        for method in match.methods or [_ANY_METHOD]:
            branch.lines.setdefault(method, line)
        return hidden_by

    def _hidden_by(self, match: Match) -> int | None:
        hosts = {None, match.host, match.host and split_host(match.host)[0]}
        wider = _wider_paths(_follow([self._root], *hosts), match)
        for kind, name, value in _conditions(match):
            wider += _follow(wider, *{(kind, name, value), (kind, name, ANY_VALUE)})
        lines = []
        for method in match.methods or [_ANY_METHOD]:
            takers = [b.lines[m] for b in wider for m in (method, _ANY_METHOD) if m in b.lines]
            if not takers:
                return None
            lines.append(min(takers))
        return min(lines)


def _wider_paths(branches: list[_Branch], match: Match) -> list[_Branch]:
    segments, end = _path_steps(match)
    only_path = match.path if _ANY_SEGMENT not in segments else None
    wider = []
    for segment in segments:
        wider += _follow(branches, _BELOW) + _regexes_found_in(only_path, branches)
        branches = _follow(branches, *{segment, _ANY_SEGMENT if segment else segment})
    return wider + _follow(branches, *{_BELOW, end})


def _regexes_found_in(path: str | None, branches: list[_Branch]) -> list[_Branch]:
    if path is None:
        return []
    return [
        branch.steps[regex]
        for branch in branches
        for regex in islice(branch.regexes, _REGEXES_TRIED)
        if regex.found_in(path)
    ]


def _follow(branches: list[_Branch], *steps: Hashable) -> list[_Branch]:
    return [branch.steps[step] for branch in branches for step in steps if step in branch.steps]


def _path_steps(match: Match) -> tuple[list[Hashable], Hashable]:
    """The whole segments that every path of `match` starts with, and what may follow them."""
    if match.path:
        segments = match.path.split("/")[1:]
        return [_ANY_SEGMENT if is_placeholder(name) else name for name in segments], _EXACT
    if match.regex:
        return [*literal_start(match.regex).split("/")[1:-1]], match.regex
    return [*prefix_segments(match.prefix or "/")], _BELOW


def _conditions(match: Match) -> list[tuple[str, str, str]]:
    headers = [("header", name, value) for name, value in match.headers]
    return sorted(headers + [("query", name, value) for name, value in match.query])
