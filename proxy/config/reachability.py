"""Finds routes whose every request is taken by earlier ones.

Each match is a sequence of steps in a tree: its host, its path, then its headers and query. A new
match follows every branch that is at least as wide as its own step, so it never meets the routes
that have nothing to do with it. Where there is doubt, a route counts as reachable.
"""

from collections.abc import Hashable
from itertools import islice
from typing import NamedTuple

from proxy.policy.patterns import (
    is_placeholder,
    literal_start,
    prefix_segments,
    split_host,
    with_wildcards,
)
from proxy.policy.regexes import Regex
from proxy.policy.settings import ANY_VALUE, Match

_ANY_SEGMENT, _BELOW, _EXACT, _ANY_METHOD = object(), object(), object(), object()
_REGEXES_TRIED = 50  # at each branch; expressions cannot be indexed any further


class Taker(NamedTuple):
    """A route or service that takes requests."""

    line: int
    is_service: bool = False


class _Search(NamedTuple):
    regex: Regex
    mount: str


class _Branch:
    __slots__ = ("regexes", "steps", "takers")

    def __init__(self) -> None:
        self.steps: dict[Hashable, _Branch] = {}
        self.regexes: list[_Search] = []  # those among `steps`
        self.takers: dict[object, Taker] = {}  # by method, the first that ends here


class EarlierRoutes:
    def __init__(self) -> None:
        self._root = _Branch()

    def add(self, match: Match, taker: Taker) -> Taker | None:
        """Records `match`. Returns an earlier taker if nothing is left for it."""
        hosts = match.hosts or (None,)
        earlier = [self._hidden_by(match, host) for host in hosts]
        segments, end = _path_steps(match)
        for host in hosts:
            branch = self._root
            for step in (host, *segments, end, *_conditions(match)):
                if step not in branch.steps:
                    branch.steps[step] = _Branch()
                    if isinstance(step, _Search):
                        branch.regexes.append(step)
                branch = branch.steps[step]
            for method in match.methods or [_ANY_METHOD]:
                branch.takers.setdefault(method, taker)
        return min(filter(None, earlier)) if all(earlier) else None

    def _hidden_by(self, match: Match, host: str | None) -> Taker | None:
        wider = _wider_paths(_follow([self._root], *_wider_hosts(host)), match)
        for kind, name, value in _conditions(match):
            wider += _follow(wider, *{(kind, name, value), (kind, name, ANY_VALUE)})
        firsts = []
        for method in match.methods or [_ANY_METHOD]:
            takers = [b.takers[m] for b in wider for m in (method, _ANY_METHOD) if m in b.takers]
            if not takers:
                return None
            firsts.append(min(takers))
        return min(firsts)


def _wider_hosts(host: str | None) -> set[str | None]:
    if host is None:
        return {None}
    name, port = split_host(host)
    return {None, *(each + end for each in with_wildcards(name) for end in ("", f":{port}"))}


def _wider_paths(branches: list[_Branch], match: Match) -> list[_Branch]:
    segments, end = _path_steps(match)
    only_path = match.mount + match.path if match.path and _ANY_SEGMENT not in segments else None
    wider = []
    for segment in segments:
        wider += _follow(branches, _BELOW) + _regexes_found_in(only_path, branches)
        branches = _follow(branches, *{segment, _ANY_SEGMENT if segment else segment})
    return wider + _follow(branches, *{_BELOW, end})


def _regexes_found_in(path: str | None, branches: list[_Branch]) -> list[_Branch]:
    if path is None:
        return []
    return [
        branch.steps[search]
        for branch in branches
        for search in islice(branch.regexes, _REGEXES_TRIED)
        if search.regex.found_in(path.removeprefix(search.mount) or "/")
    ]


def _follow(branches: list[_Branch], *steps: Hashable) -> list[_Branch]:
    return [branch.steps[step] for branch in branches for step in steps if step in branch.steps]


def _path_steps(match: Match) -> tuple[list[Hashable], Hashable]:
    """The whole segments that every path of `match` starts with, and what may follow them."""
    if match.path:
        segments = (match.mount + match.path).split("/")[1:]
        return [_ANY_SEGMENT if is_placeholder(name) else name for name in segments], _EXACT
    start: list[Hashable] = [*prefix_segments(match.mount + (match.prefix or ""))]
    if match.regex and not match.prefix:
        start += literal_start(match.regex).split("/")[1:-1]
    return start, _Search(match.regex, match.mount) if match.regex else _BELOW


def _conditions(match: Match) -> list[tuple[str, str, str]]:
    headers = [("header", name, value) for name, value in match.headers]
    return sorted(headers + [("query", name, value) for name, value in match.query])
