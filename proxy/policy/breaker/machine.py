"""A route's breaker. Events and the time go in, and `advance` gives the verdicts.

Failures form streaks (streaks.py), and a request is in the state of the oldest one that it is like:

    CLOSED       No streak is about it. It goes.
    FAILING      Its own failure is in a streak. With `backoff.stretch` it waits for that to end.
    OPEN         `failures` requests have failed in a row. New ones wait too.
    UNREACHABLE  No address accepts a connection. Everyone waits in the backlog.
    OVERLOADED   Answers are slow, after a streak of none. Everyone goes through the backlog.

1. A streak's waiters share one backoff: now and then one of them goes as a probe (waiters.py).
2. A success ends the streaks that it is like. Their callers go, through the backlog if it was open.
3. The backlog leaves as fast as the upstream takes it (release.py). New callers do not wait for it.
4. A streak's horizon is `max_wait` after it first held a caller. Past it nothing is retried, and a
   caller is refused once a probe that was sent after it came has failed.
5. Nobody is held for longer than `max_wait` and GRACE.
6. Callers who left show only that the upstream is slow. For that, nobody is refused.
7. While retries cure a busy route's failures, it follows only requests that fail (scatter.py).

fleet_machine.py adds the rules for a fleet.
"""

import heapq
from collections.abc import Collection
from enum import Enum, auto
from itertools import count

from proxy.policy import settings
from proxy.policy.breaker.latency import GRACE, SLOW_MARGIN, UsualLatency
from proxy.policy.breaker.marks import Marks
from proxy.policy.breaker.peers import Peers
from proxy.policy.breaker.ramp import Ramp
from proxy.policy.breaker.release import FIRST_SIZE, Release
from proxy.policy.breaker.scatter import Scatter
from proxy.policy.breaker.streaks import Streak, Streaks
from proxy.policy.breaker.visit import Failed, Sent, Visit
from proxy.policy.breaker.waiters import Waiters
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Ending
from proxy.policy.retry import Outlook

# A caller who outstays those that left by this factor may wait for a slow answer, so it is sent.
PATIENT = 1.25
# The backlog holds a caller for at most this many times as long as it had waited. A limit that
# grows with each answer is too slow for an upstream whose answers take seconds.
REPLAY = 2


class State(Enum):
    CLOSED = auto()
    FAILING = auto()
    OPEN = auto()
    UNREACHABLE = auto()
    OVERLOADED = auto()


class Machine:
    def __init__(self, breaker: settings.Breaker) -> None:
        self.peers = Peers()  # none
        # Unless `holding`, a request need not `ask`, but for a retry that `may_share_backoff`.
        self.holding = False
        # Unless `watching`, it need not hear that an attempt was sent, and a first attempt's
        # answer goes only to `usual`.
        self.watching = False
        self._scatter = Scatter()
        self.usual = UsualLatency()
        self.release = Release(self.usual)
        self.streaks = Streaks(breaker.failures, breaker.max_wait)
        self._max_wait = breaker.max_wait
        self._down_since = FOREVER
        self._waiters: dict[Streak, Waiters] = {}
        self._waiters_of: dict[Visit, Waiters] = {}
        self._due: dict[Visit | Waiters, float] = {}  # when each is next looked at
        self._heap: list[tuple[float, int, Visit | Waiters]] = []  # some times no longer apply
        self._order = count()
        self._verdicts: dict[Visit, bool] = {}

    def state_of(self, visit: Visit) -> tuple[State, Streak | None]:
        if self._down_since < FOREVER:
            return State.UNREACHABLE, None
        if streak := self.streaks.open_for(visit):
            return State.OPEN, streak
        if visit.stretch and (streak := self.streaks.unbroken_for(visit)):
            return State.FAILING, streak
        return State.OVERLOADED if self.release.overloaded else State.CLOSED, None

    def bars(self, visit: Visit) -> bool:
        """Whether it has opened against a request that it had let through."""
        state, _ = self.state_of(visit)
        return state is State.UNREACHABLE or (state is State.OPEN and not visit.probe)

    def may_share_backoff(self, visit: Visit) -> bool:
        return visit.stretch and visit.last_failed > -FOREVER and bool(self.streaks.table)

    def outlook(self, visit: Visit, now: float) -> Outlook:
        state, streak = self.state_of(visit)
        own = min(visit.troubled_since, now) + self._max_wait
        horizon = streak.horizon if streak else self._down_since + self._max_wait
        last_retry = min(own, horizon) if state is State.FAILING else horizon
        return Outlook(own - now, last_retry - now, is_open=state is State.OPEN)

    def ask(self, visit: Visit, retry: int, draw: float, now: float) -> bool | None:
        """Whether it may go. None if it must wait for a verdict, or else `leave`."""
        visit.retry, visit.draw, visit.asked_at = retry, draw, now
        state, streak = self.state_of(visit)
        if state is not State.CLOSED:
            visit.troubled_since = min(visit.troubled_since, now)
        if streak is not None:
            self._hold(visit, streak, now)
        elif state is not State.CLOSED:
            self._queue(visit)
        elif self.release.is_full:  # it takes the next free place, or soon goes anyway
            self._queue(visit)
            self.release.backlog.move_to_end(visit, last=False)
            self._look_at(visit, now + SLOW_MARGIN)
        else:
            self._go(visit, now)
        self._catch_up(now)
        return self._verdicts.pop(visit, None)

    def leave(self, visit: Visit) -> None:
        self._due.pop(visit, None)
        self.release.backlog.pop(visit, None)
        if waiters := self._waiters_of.pop(visit, None):
            waiters.remove(visit)
            if not waiters.ranks:
                del self._waiters[waiters.streak]
                self._due.pop(waiters, None)

    def ended(self, visit: Visit, attempt: Sent, ending: Ending, now: float) -> None:
        sent = attempt.started_at
        if ending is Ending.ANSWERED:
            if visit.failures:
                self._scatter.cured(now)
            if not self.release.backlog:  # which brings its quick answers first
                self.usual.add(sent, now)
            self.release.answered(visit, now - sent)
            if self.streaks.table or self.streaks.runs:
                self._end(self._succeeded(visit.marks, sent, now, True), now, now - sent)
            return
        visit.troubled_since = min(visit.troubled_since, now)
        left = ending is Ending.ABANDONED
        if ending is Ending.NO_NEWS or (left and not self.usual.overdue(visit, attempt, now)):
            return
        visit.failures += 1
        if self._scatter.excuses(visit, ending, now) and not self.holding:
            return
        failed = Failed.of(visit, ending, now - (visit.arrived if left else sent))
        self._count_outlasted(now)
        self._failed(visit, failed, sent, now)

    def unreachable(self, since: float) -> None:
        if self._down_since == FOREVER:
            self._down_since = since
            self.streaks.announce(None, opened=True)

    def reachable(self, now: float) -> None:
        self._down_since = FOREVER
        self.streaks.announce(None, opened=False)
        self._begin_release(None, self.usual.value, now)
        self._replay(self.release.backlog, now)

    def advance(self, now: float) -> dict[Visit, bool]:
        """Who may go, and who is refused. Call it after each event, and at `next_at`."""
        self._catch_up(now)
        verdicts, self._verdicts = self._verdicts, {}
        return verdicts

    @property
    def next_at(self) -> float:
        due = self._heap[0][0] if self._due else FOREVER
        outlasts = self.streaks.next_outlasts_at if self._waiters else FOREVER
        is_releasing = self.release.backlog and self._down_since == FOREVER
        released = self.release.next_at if is_releasing else FOREVER
        return min(due, outlasts, released, self.streaks.next_expires_at)

    def _failed(self, visit: Visit, failed: Failed, sent: float, now: float) -> list[Streak]:
        streaks = self.streaks.failed(visit, failed, sent, now)
        if streaks[0].requests > 1:  # one stray failure says nothing about load
            self.release.failed(visit, failed)
        for streak in streaks:
            if sent >= streak.horizon and not (failed.left or streak.cause.left):
                for waiter in [x for x in self._held_by(streak) if x.asked_at <= sent]:
                    self._decide(waiter, False)
        return streaks

    def _succeeded(self, marks: Marks, sent: float, now: float, answered: bool) -> list[Streak]:
        """Gives the streaks that this ends."""
        return self.streaks.succeeded(marks, sent, now, answered)

    def _count_outlasted(self, now: float) -> None:
        for marks, sent in self.streaks.outlasted(now):
            self._end(self._succeeded(marks, sent, now, answered=False), now)

    def _begin_release(self, cause: Failed | None, latency: float | None, now: float) -> None:
        size, usual = self.peers.size, latency and max(latency, self.usual.value or 0)
        ramp = Ramp(FIRST_SIZE, size, self.peers.draw(now), usual, now) if size > 1 else None
        self.release.begin(cause, now, ramp)

    def _catch_up(self, now: float) -> None:
        streaks, release = self.streaks, self.release
        if streaks.pending:
            self._count_outlasted(now)
        if expired := streaks.expired(now):
            self._end(expired, now)
        while release.active and self._down_since == FOREVER and (visit := release.next_out(now)):
            self._go(visit, now)  # first, so that nobody is refused while there is room
        while self._heap and (self._heap[0][0] <= now or not self._due):
            at, _, item = heapq.heappop(self._heap)
            if self._due.get(item) != at:
                continue
            del self._due[item]
            if isinstance(item, Waiters):
                self._probe(item, now)
            else:
                self._look_again(item, now)
        if self._scatter.holds:
            self.holding = bool(streaks.open_now or release.backlog or release.cause)
            self.watching = self.holding or bool(self._waiters)
        else:
            self.holding = bool(streaks.open_now or release.active)
            self.watching = self.holding or bool(streaks.table)

    def _queue(self, visit: Visit) -> None:
        self.release.backlog[visit], visit.queued = None, True
        self._look_at(visit, self._waits_until(visit, self.release.cause))

    def _replay(self, visits: Collection[Visit], now: float) -> None:
        """Sets the latest time for each to go: in the order and at half the pace that they came."""
        first = min((each.asked_at for each in visits), default=now)
        # In a fleet each proxy has an oldest caller, and those must not all go at once.
        spread = self.peers.draw(now) * (now - first) if self.release.ramp else 0
        for visit in visits:
            self._look_at(visit, now + spread + REPLAY * (visit.asked_at - first))

    def _hold(self, visit: Visit, streak: Streak, now: float) -> None:
        self.streaks.hold(visit, now)
        if (waiters := self._waiters.get(streak)) is None:
            waiters = self._waiters[streak] = Waiters(streak, self.peers)
        self._waiters_of[visit] = waiters
        due = waiters.add(visit, now)
        self._look_at(visit, min(due, self._waits_until(visit, streak.cause)))
        self._probe(waiters, now)

    def _waits_until(self, visit: Visit, cause: Failed | None) -> float:
        since = min(self._down_since, visit.troubled_since, visit.asked_at)
        until = max(since + self._max_wait, visit.asked_at) + min(GRACE, self._max_wait)
        if cause and cause.left:
            return min(until, visit.asked_at + PATIENT * cause.waited)
        return until

    def _look_again(self, visit: Visit, now: float) -> None:
        """A time that `_look_at` set has come. It goes, waits on, or is refused."""
        waiters, is_down = self._waiters_of.get(visit), self._down_since < FOREVER
        cause = waiters.streak.cause if waiters else None if is_down else self.release.cause
        if not (waiters or is_down or self.release.overloaded):
            self._go(visit, now)
        elif now < (until := self._waits_until(visit, cause)):
            self._look_at(visit, until)
            if waiters:  # its retry has come due
                waiters.add(visit, now)
                self._probe(waiters, now)
        elif cause and cause.left:
            self._go(visit, now, probe=True)
        else:
            self._decide(visit, False)

    def _probe(self, waiters: Waiters, now: float) -> None:
        if now >= waiters.next_probe_at():
            self._send_probe(waiters, now)
        if waiters.ranks:
            self._look_at(waiters, waiters.next_probe_at())

    def _send_probe(self, waiters: Waiters, now: float) -> Visit:
        self._go(probe := waiters.choose_probe(), now, probe=True)
        return probe

    def _end(
        self,
        streaks: list[Streak],
        now: float,
        latency: float | None = None,
        looks_again: bool = False,
    ) -> None:
        """With `looks_again`, another streak that holds the same callers is probed at once."""
        looked = set[Streak]()
        for streak in streaks:
            if streak not in self._waiters:
                continue
            held = self._held_by(streak)
            if streak.opening and not self.release.backlog:
                self._begin_release(streak.cause, latency, now)
            for visit in held:
                self.leave(visit)
                if other := self.streaks.open_for(visit):
                    if looks_again and other not in looked:
                        other.looked_at = other.began
                        looked.add(other)
                    self._hold(visit, other, now)
                elif self.release.cause or (streak.opening and visit.asked_at <= streak.failed_at):
                    self._queue(visit)
                else:
                    self._go(visit, now)
            self._replay([each for each in held if each in self.release.backlog], now)

    def _held_by(self, streak: Streak) -> list[Visit]:
        return list(self._waiters[streak].ranks) if streak in self._waiters else []

    def _go(self, visit: Visit, now: float, probe: bool = False) -> None:
        visit.probe = probe
        self.streaks.look(visit, now)
        self._decide(visit, True)
        if not probe:
            self.release.count(visit)

    def _decide(self, visit: Visit, may_go: bool) -> None:
        self.leave(visit)
        self._verdicts[visit] = may_go

    def _look_at(self, item: Visit | Waiters, at: float) -> None:
        if at < self._due.get(item, FOREVER):
            self._due[item] = at
            heapq.heappush(self._heap, (at, next(self._order), item))
