"""Which path prefixes of a route are failing: the part of the breaker that decides.

"In a row" goes by the order of sending. Failures tend to be quick and successes slow, so the order
of answers would show an outage in mere flakiness, and hide the start of a real one.

- A request's first failure lengthens the streak of each prefix of its path.
- A success ends a streak, unless it was sent before the streak began. So does an attempt that is
  still unanswered long after a failure would have come.
- A prefix opens when its streak reaches the limit and nothing sent among those failures is still
  unanswered. Failures under a longer prefix that is open do not count, so one broken path does not
  open the paths beside it.
- A streak that ends before it opens shows that failures and successes are mixed here, and raises
  the limit for a while.
"""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from typing import Protocol

DEPTH = 8
MAX_TRACKED = 4096
MAX_PREFIX_LENGTH = 256
IDLE = 30.0
MIXED_FACTOR = 3
MEMORY = 60.0  # for a raised limit, and for how slow failures can be
OUTLAST_MARGIN, OUTLAST_FACTOR = 0.05, 3

_END_OF_HOST = " "  # no target holds one


class Sent(Protocol):
    started_at: float
    written_at: float | None
    ended_at: float | None


def prefixes(path: str, host: str | None = None, query: str = "") -> list[str]:
    """Longest first: `/a/b` gives `/a/b`, `/a` and the empty prefix.

    Tenants may differ in Host or query, so the same prefixes under the Host come before those,
    and first of all the whole query.
    """
    found, prefix = [""], ""
    for segment in path[:MAX_PREFIX_LENGTH].split("/", DEPTH + 1)[1 : DEPTH + 1]:
        prefix = f"{prefix}/{segment}"
        found.append(prefix)
    if host:
        tenant = f"{hash(host)}{_END_OF_HOST}"
        found += [tenant + each for each in found]
    if query:
        found.append(f"{found[-1]}?{hash(query)}")
    return found[::-1]


def path_of(prefix: str) -> str:
    return prefix.rpartition(_END_OF_HOST)[2].partition("?")[0] or "/"


@dataclass(slots=True)
class Streak:
    began: float  # when its first failure was sent
    touched: float = 0
    length: int = 0
    own: int = 0  # the part of its length that no longer prefix accounts for
    timed_out: bool = False  # the latest failure was a timeout
    reached_limit: float | None = None  # when the failure that did so was sent
    opened_at: float | None = None
    pending: deque[tuple[Sent, list[str]]] = field(default_factory=deque)

    def oldest_pending(self) -> tuple[Sent, list[str]] | None:
        while self.pending and self.pending[0][0].ended_at is not None:
            self.pending.popleft()
        return self.pending[0] if self.pending else None


class Streaks:
    def __init__(self, failures: int) -> None:
        self._failures = failures
        self.table: OrderedDict[str, Streak] = OrderedDict()  # least recently failed first
        self.open: dict[str, Streak] = {}
        self._raised: OrderedDict[str, tuple[int, float]] = OrderedDict()
        self._slowest_failure = self._slowest_at = 0.0

    def limit(self, prefix: str, now: float) -> int:
        limit, until = self._raised.get(prefix, (0, now))
        return limit if now < until else self._failures

    def resemblance(self, path: list[str]) -> int:
        """How many of the recent failures a request is like."""
        return sum(self.table[each].length for each in path if each in self.table)

    def sent(self, path: list[str], attempt: Sent) -> None:
        for prefix in path:
            if (streak := self.table.get(prefix)) is not None:
                streak.oldest_pending()
                streak.pending.append((attempt, path))

    def failed(
        self, path: list[str], sent: float, now: float, *, first: bool, timed_out: bool
    ) -> None:
        remembered = now - self._slowest_at < MEMORY
        if not timed_out and (now - sent >= self._slowest_failure or not remembered):
            self._slowest_failure, self._slowest_at = now - sent, now
        covered, claimed = False, 0
        for prefix in path:
            self.end_if_outlasted(prefix, now)
        for prefix in path:
            streak = self.table.get(prefix) or self.table.setdefault(prefix, Streak(sent))
            self.table.move_to_end(prefix)
            streak.touched, streak.timed_out = now, timed_out
            streak.length += first
            added = first and not covered
            streak.own = max(0, streak.own + added - claimed)
            if streak.opened_at is not None:
                if not streak.own:
                    streak.opened_at = None
                    del self.open[prefix]
            elif self._should_open(prefix, streak, sent, now):
                streak.opened_at = now
                self.open[prefix] = streak
                claimed += streak.own - added  # shorter prefixes will not be given this failure
            covered |= streak.opened_at is not None
        self.expire(now)

    def succeeded(self, path: list[str], sent: float, now: float) -> None:
        for prefix in path:
            streak = self.table.get(prefix)
            if streak is not None and sent >= streak.began:
                if streak.opened_at is None or sent < streak.opened_at:
                    self._raise_limit(prefix, MIXED_FACTOR * streak.own, now)
                self._forget(prefix)
        self.expire(now)

    def end_if_outlasted(self, prefix: str, now: float) -> None:
        """Where failures are timeouts, silence is no good news."""
        streak = self.table.get(prefix)
        if streak is None or streak.timed_out or (oldest := streak.oldest_pending()) is None:
            return
        attempt, path = oldest
        patience = OUTLAST_MARGIN + OUTLAST_FACTOR * self._slowest_failure
        if attempt.written_at is not None and now - attempt.written_at > patience:
            self.succeeded(path, attempt.started_at, now)
        elif now - attempt.started_at > patience and attempt.written_at is None:
            streak.pending.popleft()  # still connecting or uploading, which says nothing

    def reopen(self, prefix: str, now: float) -> None:
        """What closed it by outlasting the failures has turned out to be one of them."""
        if (streak := self.table.get(prefix)) is not None and streak.opened_at is None:
            streak.opened_at, streak.own = now, max(1, streak.own)
            self.open[prefix] = streak

    def expire(self, now: float) -> None:
        while self.table:
            prefix, streak = next(iter(self.table.items()))
            if now - streak.touched < IDLE and len(self.table) <= MAX_TRACKED:
                return
            self._forget(prefix)

    def _should_open(self, prefix: str, streak: Streak, sent: float, now: float) -> bool:
        if streak.own < self.limit(prefix, now):
            return False
        if streak.reached_limit is None:
            streak.reached_limit = sent
        oldest = streak.oldest_pending()
        return oldest is None or oldest[0].started_at >= streak.reached_limit

    def _forget(self, prefix: str) -> None:
        del self.table[prefix]
        self.open.pop(prefix, None)

    def _raise_limit(self, prefix: str, limit: int, now: float) -> None:
        if limit >= self.limit(prefix, now):
            self._raised[prefix] = limit, now + MEMORY
            self._raised.move_to_end(prefix)
            if len(self._raised) > MAX_TRACKED:
                self._raised.popitem(last=False)
