"""The latest notable requests, for whoever asks why one of them failed."""

import re
from collections import Counter, OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from heapq import nlargest
from typing import NamedTuple

from proxy.engine.attempt import Attempt
from proxy.engine.record import (
    AttemptRecord,
    Outcome,
    Record,
    Unanswered,
    Unrouted,
    attempt_records,
)
from proxy.message.heads import Request
from proxy.policy.outcome import Stop
from proxy.policy.targets import match_path
from proxy.telemetry.reasons import STOPS, Why, not_retried, why, why_unanswered
from proxy.telemetry.request_log import LONGEST_PATH

MOST_KEPT = 2000
LONGEST_METHOD = 64
MOST_RESULTS = 8
MOST_LISTED = 50

GAVE_UP_OUTCOME, WAITING_OUTCOME = "gave_up", "waiting"

_ORIGIN = re.compile("^https?://[^/]*", re.IGNORECASE)


class Kind(NamedTuple):
    route: str | None
    outcome: str
    why: Why


class Entry(NamedTuple):
    kind: Kind
    method: str | None
    path: str | None
    times: int  # it stands for earlier ones too, with the same kind, method and path
    first_at: float  # when the first of those came, by the event loop's clock
    at: float  # when it came itself
    seconds: float | None
    status: int
    attempts: int
    results: tuple[str, ...]  # of the last of them

    @property
    def ended_at(self) -> float:
        return self.at + (self.seconds or 0)


# An `Entry` is kept as bare tuples of its fields, since some healthy routes give little but 4xx.
_Name = tuple[str | None, str | None]
_Latest = tuple[float, float | None, int, int, tuple[str, ...]]
_Entries = OrderedDict[_Name, tuple[int, float, _Latest]]


class Recent:
    """When it is full, a kind that has more than its share makes room."""

    def __init__(self) -> None:
        self._kinds: dict[Kind, _Entries] = {}
        self._size = 0

    def __iter__(self) -> Iterator[Entry]:
        """Within each kind, the newest first."""
        for kind, entries in self._kinds.items():
            for (method, path), (times, first_at, latest) in reversed(entries.items()):
                yield Entry(kind, method, path, times, first_at, *latest)

    def add_plain(self, route: str, attempt: Attempt, status: int, seconds: float) -> None:
        """For a 4xx at the first attempt."""
        assert attempt.response is not None
        kind, results = _plain(route, status, attempt.response.grpc_status)
        self._keep(kind, _named(attempt.request), (attempt.started_at, seconds, status, 1, results))

    def add(self, record: Record) -> None:
        outcome = GAVE_UP_OUTCOME if record.gave_up else record.outcome
        kind, attempts = Kind(record.route, outcome, why(record)), record.attempts
        latest = record.started_at, record.seconds, record.status, len(attempts), _results(attempts)
        self._keep(kind, _named(record.request), latest)

    def add_unrouted(self, refusal: Unrouted, now: float) -> None:
        kind = Kind(None, Outcome.REFUSED, Why(refusal.detail, STOPS[Stop.REFUSED].advice))
        method = refusal.request.method[:LONGEST_METHOD] if refusal.request else None
        path = refusal.path and refusal.path[:LONGEST_PATH]
        self._keep(kind, (method, path), (now, None, refusal.status, 0, ()))

    def _keep(self, kind: Kind, name: _Name, latest: _Latest) -> None:
        if (entries := self._kinds.get(kind)) is None:
            entries = self._kinds[kind] = OrderedDict()
        if earlier := entries.pop(name, None):
            entries[name] = earlier[0] + 1, earlier[1], latest
            return
        entries[name] = 1, latest[0], latest
        if self._size < MOST_KEPT:
            self._size += 1
        elif len(entries) > 1 and len(entries) * len(self._kinds) > MOST_KEPT:
            entries.popitem(last=False)
        else:
            self._make_room()

    def _make_room(self) -> None:
        """The largest kind gives way. Where each has one entry, that is the oldest kind."""
        kinds = self._kinds
        largest = next(iter(kinds))
        if len(kinds) <= self._size:
            sizes = list(map(len, kinds.values()))
            largest = list(kinds)[sizes.index(max(sizes))]
        kinds[largest].popitem(last=False)
        if not kinds[largest]:
            del kinds[largest]


def listing(recent: Recent, overdue: Sequence[Unanswered], path: str, now: float) -> list[Entry]:
    """Those with exactly this path, and then those that contain it, each the newest first."""
    path = _bare(path)
    overdue = [each for each in overdue if path in each.request.path]
    found = [in_flight(x, now) for x in nlargest(MOST_KEPT, overdue, lambda x: x.started_at)]
    found += (each for each in recent if path in (each.path or ""))
    found.sort(key=lambda each: -each.at)
    exact = fair_share((each for each in found if each.path == path), MOST_LISTED)
    return exact + fair_share((x for x in found if x.path != path), MOST_LISTED - len(exact))


def in_flight(each: Unanswered, now: float) -> Entry:
    attempts, gave_up = attempt_records(each.attempts, chosen=False), each.given_up
    outcome = GAVE_UP_OUTCOME if gave_up else WAITING_OUTCOME
    kind = Kind(each.route, outcome, why_unanswered(attempts, each.held_by, gave_up))
    latest = each.started_at, now - each.started_at, 0, len(attempts), _results(attempts)
    method, path = _named(each.request)
    return Entry(kind, method, path, 1, each.started_at, *latest)


def fair_share(newest_first: Iterable[Entry], most: int) -> list[Entry]:
    """The newest of each kind in turn, so that a flood of one kind hides no other."""
    seen, ranked = Counter[Kind](), []
    for place, entry in enumerate(newest_first):
        seen[entry.kind] = rank = seen[entry.kind] + 1
        ranked.append((rank, place, entry))
    return [entry for _, entry in sorted(each[1:] for each in sorted(ranked)[:most])]


@lru_cache(1024)
def _plain(route: str, status: int, grpc_status: str | None) -> tuple[Kind, tuple[str]]:
    result = grpc_status or str(status)
    return Kind(route, Outcome.OK, not_retried(result, status)), (result,)


def _results(attempts: Sequence[AttemptRecord]) -> tuple[str, ...]:
    results = (each.result for each in attempts[-MOST_RESULTS:])
    return tuple("no answer" if each == "cancelled" else each for each in results)


def _bare(pasted: str) -> str:
    """People paste whole URLs."""
    path = _ORIGIN.sub("", pasted.strip()).partition("?")[0]
    return (match_path(path) if path.startswith("/") else path)[:LONGEST_PATH]


def _named(request: Request) -> tuple[str, str]:
    return request.method[:LONGEST_METHOD], request.path[:LONGEST_PATH]
