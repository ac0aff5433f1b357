"""The evidence: for each mark, the failures since a request with that mark last succeeded.

"In a row" goes by the order of sending. Failures tend to be quick and successes slow, so the order
of answers would show an outage in mere flakiness, and hide the start of a real one.
"""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from proxy.policy.breaker.latency import MEMORY, Peak, slow_after
from proxy.policy.breaker.marks import ENDPOINT, ROUTE, Mark, Marks, Profile
from proxy.policy.breaker.visit import Ending, Sent, Visit
from proxy.policy.durations import FOREVER

# The streaks of one route. Each id in a failed request starts one, so they need a bound.
MOST_STREAKS = 4096
# The latest failures that describe a streak: enough to tell ten kinds from ids.
SAMPLES = 32
# Where successes have ended runs of failures, an outage is a run this many times the longest.
MIXED_FACTOR = 3


class Failed(NamedTuple):
    marks: Marks
    path: str
    ending: Ending
    patience: float  # how long it was given, if it ended for lack of an answer


@dataclass(slots=True, eq=False)
class Opening:
    """One fault, as people are told of it. It usually opens the streaks of several marks."""

    prefix: str
    streaks: int = 0


@dataclass(slots=True, eq=False)
class Streak:
    mark: Mark
    began: float  # when its first failure was sent
    noticed: float  # when that failed
    looked_at: float  # when a request with its mark was last sent
    touched: float = 0
    requests: int = 0  # different ones, however they failed
    length: int = 0  # those of them that count towards opening
    long_enough_at: float = FOREVER  # when the failure that made it so was sent
    held_since: float = FOREVER  # when a caller first waited for it to end
    opening: Opening | None = None
    failures: list[Failed] = field(default_factory=list)
    _profile: Profile | None = None

    @property
    def profile(self) -> Profile:
        if self._profile is None:
            self._profile = Profile([each.marks for each in self.failures])
        return self._profile

    def add(self, failed: Failed) -> None:
        self.requests += 1
        self.length += failed.ending is not Ending.DECLINED
        self.failures.append(failed)
        del self.failures[:-SAMPLES]
        self._profile = None


class Streaks:
    def __init__(self, failures: int) -> None:
        self._failures = failures
        self.table: OrderedDict[Mark, Streak] = OrderedDict()  # the least recently touched first
        self._longest_runs: OrderedDict[Mark, Peak] = OrderedDict()
        self._slowest_failure = Peak()
        self._pending: OrderedDict[Sent, Marks] = OrderedDict()  # in order of sending

    def of(self, marks: Marks) -> list[Streak]:
        return list(filter(None, map(self.table.get, marks.items())))

    def open_for(self, visit: Visit) -> Streak | None:
        return _oldest_like(visit, [each for each in self.of(visit.marks) if each.opening])

    def unbroken_for(self, visit: Visit) -> Streak | None:
        """One that holds the request's last failure, and is not about this request alone."""
        unbroken = [
            each
            for each in self.of(visit.marks)
            if each.began <= visit.last_failed
            and (each.requests > 1 or each.mark[0] in (ROUTE, ENDPOINT))
        ]
        return _oldest_like(visit, unbroken)

    def touch(self, streak: Streak, now: float) -> None:
        streak.touched = now
        self.table.move_to_end(streak.mark)

    def sent(self, marks: Marks, attempt: Sent) -> None:
        self._pending[attempt] = marks

    def failed(self, visit: Visit, failed: Failed, sent: float, now: float) -> list[Streak]:
        """Gives the streaks that this belongs to."""
        self._slowest_failure.add(now - sent, now)
        # A caller that leaves may just be impatient. It shows overload only if nobody is answered.
        marks = [(ROUTE, 0)] if failed.ending is Ending.ABANDONED else visit.marks.items()
        streaks = []
        for mark in marks:
            streak = self.table.get(mark) or self.table.setdefault(
                mark, Streak(mark, sent, now, sent)
            )
            self.touch(streak, now)
            streak.looked_at = max(streak.looked_at, sent)
            if visit.last_failed < streak.began or not streak.requests:
                streak.add(failed)
            if streak.long_enough_at == FOREVER and self._long_enough(streak, now):
                streak.long_enough_at = sent
            streaks.append(streak)
        return streaks

    def should_open(self, streak: Streak) -> bool:
        """Not while an attempt that was sent among its failures may yet succeed."""
        if streak.opening or streak.long_enough_at == FOREVER:
            return False
        for attempt, marks in self._pending.items():
            if attempt.started_at >= streak.long_enough_at:
                break
            among = attempt.started_at >= streak.began and streak.mark in marks.items()
            if among and attempt.ended_at is None:
                return False
        return True

    def succeeded(self, marks: Marks, sent: float, now: float) -> list[Streak]:
        """Gives the streaks that this ends."""
        ended = [each for each in self.of(marks) if sent >= each.began]
        for streak in ended:
            del self.table[streak.mark]
            if streak.opening is None and MIXED_FACTOR * streak.length > self._failures:
                self._longest_runs.setdefault(streak.mark, Peak()).add(streak.length, now)
                self._longest_runs.move_to_end(streak.mark)
                if len(self._longest_runs) > MOST_STREAKS:
                    self._longest_runs.popitem(last=False)
        return ended

    def outlasted(self, now: float) -> list[Streak]:
        """An attempt that is unanswered long after a failure would have come counts as a success."""
        ended = []
        while self._pending:
            attempt = next(iter(self._pending))
            if attempt.ended_at is None and now < self.next_outlasts_at(now):
                break
            marks = self._pending.pop(attempt)
            if attempt.ended_at is None and attempt.written_at is not None:
                ended += self.succeeded(marks, attempt.started_at, now)
        return ended

    def next_outlasts_at(self, now: float) -> float:
        for attempt in self._pending:
            since = attempt.written_at or attempt.started_at
            return since + slow_after(self._slowest_failure.get(now))
        return FOREVER

    def expired(self, now: float, in_use: Callable[[Streak], bool]) -> list[Streak]:
        ended = []
        for _ in range(len(self.table)):
            if now < self.next_expires_at and len(self.table) <= MOST_STREAKS:
                break
            if in_use(streak := next(iter(self.table.values()))):
                self.touch(streak, now)
            else:
                ended.append(self.table.pop(streak.mark))
        return ended

    @property
    def next_expires_at(self) -> float:
        for streak in self.table.values():
            return streak.touched + MEMORY
        return FOREVER

    def _long_enough(self, streak: Streak, now: float) -> bool:
        if streak.length < self._failures:
            return False
        longest = self._longest_runs.get(streak.mark)
        return longest is None or streak.length >= MIXED_FACTOR * longest.get(now)


def _oldest_like(visit: Visit, streaks: list[Streak]) -> Streak | None:
    """The mark that has gone longest without a success is the likeliest to be the fault's."""
    for streak in sorted(streaks, key=lambda each: each.began):
        if streak.failures[-1].marks is visit.marks and streak.requests == 1:
            return streak
        if streak.profile.fits(visit.marks):
            return streak
    return None
