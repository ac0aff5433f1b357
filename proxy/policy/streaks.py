"""Which path prefixes of a route are failing: the part of the breaker that decides.

- A request's first failure lengthens the streak of each prefix of its path.
- A prefix opens when its streak reaches the limit, unless a longer prefix that is open accounts
  for all of those failures. So one broken path does not open the paths beside it.
- A success speaks for the moment when it was sent. If that was before the streak began, it only
  restarts the count. If it was among the failures, then failures and successes are mixed here,
  and the limit is raised for a while.
"""

from collections import OrderedDict
from dataclasses import dataclass

DEPTH = 3
MAX_TRACKED = 4096
MAX_PREFIX_LENGTH = 256
IDLE = 30.0
MIXED_FACTOR = 3
MIXED_FOR = 60.0


def prefixes(path: str) -> list[str]:
    """Longest first: `/a/b` gives `/a/b`, `/a` and the empty prefix."""
    found = [""]
    for segment in path[:MAX_PREFIX_LENGTH].split("/", DEPTH + 1)[1 : DEPTH + 1]:
        found.append(f"{found[-1]}/{segment}")
    return found[::-1]


@dataclass(slots=True)
class Streak:
    began: float  # when its first failure was sent
    touched: float = 0
    total: int = 0
    in_a_row: int = 0
    own: int = 0  # of those in a row, the ones that no longer prefix accounts for
    slowest: float = 0
    timed_out: bool = False  # the latest failure was a timeout
    opened_at: float | None = None
    confirmed: bool = False  # an attempt sent after it opened has failed too


class Streaks:
    def __init__(self, failures: int) -> None:
        self._failures = failures
        self.table: OrderedDict[str, Streak] = OrderedDict()  # least recently failed first
        self.open: dict[str, Streak] = {}
        self._raised: OrderedDict[str, tuple[int, float]] = OrderedDict()

    def limit(self, prefix: str, now: float) -> int:
        limit, until = self._raised.get(prefix, (0, now))
        return limit if now < until else self._failures

    def resemblance(self, path_prefixes: list[str]) -> int:
        """How many of the recent failures a request is like."""
        return sum(self.table[each].total for each in path_prefixes if each in self.table)

    def failed(
        self, path_prefixes: list[str], sent: float, now: float, *, first: bool, timed_out: bool
    ) -> None:
        self.expire(now)
        covered, claimed = False, 0
        for prefix in path_prefixes:
            streak = self.table.setdefault(prefix, Streak(sent))
            self.table.move_to_end(prefix)
            streak.touched, streak.timed_out = now, timed_out
            streak.slowest = max(streak.slowest, now - sent)
            streak.total += first
            streak.in_a_row += first
            streak.own = max(0, streak.own + (first and not covered) - claimed)
            if streak.opened_at is not None:
                streak.confirmed |= sent > streak.opened_at
                if not streak.own:
                    streak.opened_at = None
                    del self.open[prefix]
            elif streak.own and streak.in_a_row >= self.limit(prefix, now):
                streak.opened_at = now
                self.open[prefix] = streak
                # This failure has yet to be added further up, so it is not claimed from there.
                claimed += streak.own - (first and not covered)
            covered |= streak.opened_at is not None

    def succeeded(self, path_prefixes: list[str], sent: float, now: float) -> None:
        for prefix in path_prefixes:
            streak = self.table.get(prefix)
            if streak is None:
                continue
            if sent > streak.began:
                if not streak.confirmed:
                    self._raise_limit(prefix, MIXED_FACTOR * streak.total, now)
                self._forget(prefix)
            elif streak.opened_at is None:
                streak.in_a_row = streak.own = 0
        self.expire(now)

    def expire(self, now: float) -> None:
        while self.table:
            prefix, streak = next(iter(self.table.items()))
            if now - streak.touched < IDLE and len(self.table) <= MAX_TRACKED:
                return
            self._forget(prefix)

    def _forget(self, prefix: str) -> None:
        del self.table[prefix]
        self.open.pop(prefix, None)

    def _raise_limit(self, prefix: str, limit: int, now: float) -> None:
        if limit >= self.limit(prefix, now):
            self._raised[prefix] = limit, now + MIXED_FOR
            self._raised.move_to_end(prefix)
            if len(self._raised) > MAX_TRACKED:
                self._raised.popitem(last=False)
