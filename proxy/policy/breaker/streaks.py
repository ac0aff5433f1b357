"""The evidence: for each mark, the failures since a request with that mark last succeeded.

"In a row" goes by the order of sending. Failures tend to be quick and successes slow, so the order
of answers would show an outage in mere flakiness, and hide the start of a real one.
"""

from collections import OrderedDict, deque
from collections.abc import Container
from dataclasses import dataclass, field

from proxy.policy.breaker.latency import GRACE, MEMORY, slow_after
from proxy.policy.breaker.marks import ENDPOINT, REPEATS, ROUTE, Mark, Marks, Profile, common_path
from proxy.policy.breaker.visit import Failed, Sent, Visit
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Ending

# The streaks of one route. Each id in a failed request starts one, so they need a bound.
MOST_STREAKS = 4096
# The latest failures that describe a streak: enough to tell ten kinds from ids.
SAMPLES = 32
# Where successes have ended runs of failures, an outage is a run this many times the longest.
# A run that long is as unlikely as that many record runs one after another.
MIXED_FACTOR = 3


@dataclass(slots=True, eq=False)
class Opening:
    """One fault, as people are told of it. It usually opens the streaks of several marks."""

    prefix: str  # empty if only other proxies have met it
    streaks: int = 0


@dataclass(slots=True, eq=False)
class Streak:
    """Only `Streaks` changes one, but for its part in a fleet."""

    mark: Mark
    max_wait: float
    began: float  # when its first failure was sent
    noticed: float  # when that failed
    looked_at: float  # when a request with its mark was last sent
    failed_at: float = 0  # when its latest failure was sent
    touched: float = 0  # when a request with its mark last failed, waited or was sent
    requests: int = 0  # different ones, however they failed
    length: int = 0  # those of them that count towards opening
    horizon: float = FOREVER  # `max_wait` after it first held a caller
    opening: Opening | None = None
    failures: list[Failed] = field(default_factory=list)
    profile: Profile | None = None  # of those, once it is needed
    first_hand: bool = False  # one of its failures was this proxy's
    shared: bool = False  # the fleet knows of it

    def is_about(self, marks: Marks) -> bool:
        self.profile = self.profile or Profile([each.marks for each in self.failures])
        return self.profile.fits(marks)

    @property
    def may_hold(self) -> bool:
        """Whether it is about more than one request."""
        return self.requests > 1 or self.mark[0] in (ROUTE, ENDPOINT)

    @property
    def endpoints(self) -> set[int]:
        return {each.marks[ENDPOINT] for each in self.failures}

    @property
    def cause(self) -> Failed:
        """A typical failure. Of callers that left, it is the least patient."""
        left = [each for each in self.failures if each.left]
        if 2 * len(left) > len(self.failures):
            return min(left, key=lambda each: each.waited)
        return next(each for each in reversed(self.failures) if not each.left)


class Streaks:
    def __init__(self, failures: int, max_wait: float) -> None:
        self.openings = self.open_now = 0
        self.margin = 0.0  # for how much longer an attempt must be unanswered to have outlasted
        self.news: deque[tuple[str | None, bool]] = deque()  # each prefix that opened or closed
        self._failures, self._max_wait = failures, max_wait
        self.table: OrderedDict[Mark, Streak] = OrderedDict()  # the least recently touched first
        # The longest run of failures, the successes in a row since, and when it was noted.
        self.runs: dict[Mark, tuple[int, int, float]] = {}
        self._failure_times, self._patience = deque([0.0], SAMPLES), slow_after(0)
        self.pending: OrderedDict[Sent, Marks] = OrderedDict()  # in order of sending

    def open_for(self, visit: Visit) -> Streak | None:
        if not self.open_now:
            return None
        return _oldest_like(visit, [each for each in self._of(visit.marks) if each.opening])

    def unbroken_for(self, visit: Visit) -> Streak | None:
        """One that holds the request's last failure, and is not about this request alone."""
        if visit.last_failed == -FOREVER:
            return None
        streaks = self._of(visit.marks)
        general = (x for x in streaks if x.requests >= REPEATS or x.mark[0] in (ROUTE, ENDPOINT))
        return _oldest_like(visit, [each for each in general if each.began <= visit.last_failed])

    def hold(self, visit: Visit, now: float) -> None:
        """A caller is made to wait, which starts the time to each of its streaks' horizons."""
        for streak in self._of(visit.marks):
            self._touch(streak, now)
            if streak.horizon == FOREVER:
                streak.horizon = max(streak.noticed, visit.troubled_since) + self._max_wait

    def look(self, visit: Visit, now: float) -> None:
        """A request is sent, which puts off the next probe of its streaks."""
        self._look(visit.marks, visit.probe, now)

    def _look(self, marks: Marks, is_probe: bool, now: float) -> None:
        for streak in self._of(marks):
            self._touch(streak, now)
            # New requests stand in for probes only at first: some upstreams fail all first tries.
            if is_probe or streak.length < self._failures:
                streak.looked_at = now

    def sent(self, marks: Marks, attempt: Sent) -> None:
        self.pending[attempt] = marks
        self._look(marks, False, attempt.started_at)

    def failed(self, visit: Visit, failed: Failed, sent: float, now: float) -> list[Streak]:
        """Gives the streaks that this belongs to."""
        if not failed.left:
            self._failure_times.append(failed.waited)
            self._patience = slow_after(max(self._failure_times))
        # A caller that leaves may just be impatient. It shows overload only if nobody is answered.
        marks = [(ROUTE, 0)] if failed.left else visit.marks.items()
        streaks = [self.table.get(x) or Streak(x, self._max_wait, sent, now, sent) for x in marks]
        for streak in streaks:
            self._touch(self.table.setdefault(streak.mark, streak), now)
            streak.failed_at = max(streak.failed_at, sent)
            if visit.last_failed < streak.began or not streak.requests:
                streak.requests += 1
                # A success sent before it began would not end it, so such a failure is no proof.
                streak.length += sent >= streak.began and failed.ending is not Ending.DECLINED
                streak.failures, streak.profile = [*streak.failures[1 - SAMPLES :], failed], None
        visit.last_failed = sent
        long = [each for each in streaks if each.length >= self._failures and not each.opening]
        if ripe := [x for x in long if x.length >= MIXED_FACTOR * self._longest_run(x.mark, now)]:
            known = self.open_for(visit)
            paths = [each.path for each in ripe[0].failures if each.path]
            opening = (known and known.opening) or Opening(common_path(paths) if paths else "")
            for streak in ripe:
                streak.opening = opening
                self._count(opening, 1)
        return streaks

    def succeeded(self, marks: Marks, sent: float, now: float, answered: bool) -> list[Streak]:
        """Gives the streaks that this ends."""
        like = [each for each in self._of(marks) if sent >= each.began]
        ended = [self._drop(each) for each in like if answered or not each.cause.left]
        for streak in ended:
            longest = streak.length if streak.length < SAMPLES else SAMPLES
            if streak.mark in self.runs:
                longest = max(longest, self._longest_run(streak.mark, now))
            if MIXED_FACTOR * longest > self._failures:
                self.runs[streak.mark] = longest, 0, now
        for mark in self.runs.keys() & marks.items() if self.runs else ():
            longest, successes, at = self.runs.pop(mark)
            successes += answered and mark not in self.table
            if successes <= self._failures:  # or else it is simply working again
                self.runs[mark] = longest, successes, at
        if len(self.runs) > MOST_STREAKS:
            self.runs.clear()
        return ended

    def outlasted(self, now: float) -> list[tuple[Marks, float]]:
        """Attempts still unanswered long after a failure would have come, and when each went."""
        lasting = []
        while attempt := next(iter(self.pending), None):
            if attempt.ended_at is None and now < self.next_outlasts_at:
                break
            marks = self.pending.pop(attempt)
            if attempt.ended_at is None and attempt.written_at is not None:
                lasting.append((marks, attempt.started_at))
        return lasting

    @property
    def next_outlasts_at(self) -> float:
        if (first := next(iter(self.pending), None)) is None:
            return FOREVER
        return (first.written_at or first.started_at) + self._patience + self.margin

    def expired(self, now: float) -> list[Streak]:
        ended = []
        while now >= self.next_expires_at or len(self.table) > MOST_STREAKS:
            ended.append(self._drop(next(iter(self.table.values()))))
        return ended

    def forget_hearsay(self, in_use: Container[Streak]) -> None:
        for streak in [x for x in self.table.values() if not (x.first_hand or x in in_use)]:
            self._drop(streak)

    @property
    def next_expires_at(self) -> float:
        oldest = next(iter(self.table.values()), None)
        return oldest.touched + self._max_wait + MEMORY if oldest else FOREVER

    def announce(self, prefix: str | None, opened: bool) -> None:
        self.openings += opened
        self.open_now += 1 if opened else -1
        self.news.append((prefix, opened))

    def _of(self, marks: Marks) -> list[Streak]:
        return list(filter(None, map(self.table.get, marks.items())))

    def _touch(self, streak: Streak, now: float) -> None:
        if now - streak.touched > self._max_wait + GRACE:
            streak.horizon = FOREVER  # it may have ended unseen, and this be another fault
        streak.touched = now
        self.table.move_to_end(streak.mark)

    def _drop(self, streak: Streak) -> Streak:
        if streak.opening:
            self._count(streak.opening, -1)
        return self.table.pop(streak.mark)

    def _count(self, opening: Opening, change: int) -> None:
        if not (opening.streaks and opening.streaks + change):
            self.announce(opening.prefix, opened=change > 0)
        opening.streaks += change

    def _longest_run(self, mark: Mark, now: float) -> int:
        longest, _, at = self.runs.get(mark, (0, 0, now))
        return longest if now - at < MEMORY else 0


def _oldest_like(visit: Visit, streaks: list[Streak]) -> Streak | None:
    """The mark that has gone longest without a success is the likeliest to be the fault's."""
    by_age = sorted(streaks, key=lambda each: each.began)
    return next((each for each in by_age if each.is_about(visit.marks)), None)
