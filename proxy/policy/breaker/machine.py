"""A route's breaker: events and the time go in, and verdicts come out of `advance`."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from proxy.policy import settings
from proxy.policy.backoff import stretched
from proxy.policy.breaker.agenda import Agenda
from proxy.policy.breaker.latency import MEMORY, UsualLatency
from proxy.policy.breaker.limit import Limit
from proxy.policy.breaker.line import Line, Rank
from proxy.policy.breaker.marks import common_path
from proxy.policy.breaker.streaks import Failed, Opening, Streak, Streaks
from proxy.policy.breaker.visit import Ending, Outlook, Sent, Ticket, Visit
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Stop

GRACE = 0.45
PATIENT = 1.25
REPLAY = 2


class News(NamedTuple):
    prefix: str | None  # None if the upstream accepts no connection
    opened: bool


Queue = OrderedDict[Visit, None]
Verdict = tuple[Visit, Ticket | Stop]


class Machine:
    def __init__(self, breaker: settings.Breaker) -> None:
        self.watching = False
        self.openings = 0
        self.open_now = 0
        self.usual = UsualLatency()
        self._max_wait = breaker.max_wait
        self._streaks = Streaks(breaker.failures)
        self._lines: dict[Streak, Line] = {}
        self._down_since: float | None = None
        self._for_address = Queue()
        self._backlog = Queue()
        self._limit: Limit | None = None
        self._places: dict[Visit, Line | Queue] = {}
        self._agenda = Agenda[Visit | Line]()
        self._out: list[Verdict | News] = []

    @property
    def releasing(self) -> bool:
        return bool(self._backlog)

    def holds(self, visit: Visit) -> bool:
        return self._is_down(visit) or self._open_streak(visit) is not None

    def bars(self, visit: Visit) -> bool:
        """Whether it has opened against a request that it had let through."""
        return self._is_down(visit) or (
            not (visit.ticket and visit.ticket.probe) and self.holds(visit)
        )

    def outlook(self, visit: Visit, now: float) -> Outlook:
        own = min(visit.troubled_since, now) + self._max_wait
        if self._down_since is not None and visit.waits_for_address:
            return Outlook(own - now, self._down_since + self._max_wait - now, is_open=False)
        if (streak := self._streak_for(visit)) is None:
            return Outlook(own - now, FOREVER, is_open=False)
        horizon = self._horizon(streak) if streak.opening else min(own, self._horizon(streak))
        return Outlook(own - now, horizon - now, streak.opening is not None)

    # Events

    def ask(self, visit: Visit, retry: int, draw: float, now: float) -> Ticket | None:
        visit.retry, visit.draw, visit.asked_at, visit.ticket = retry, draw, now, None
        self._place(visit, now, released=False)
        if visit.ticket is not None:
            self._out.remove((visit, visit.ticket))
        return visit.ticket

    def leave(self, visit: Visit) -> None:
        place = self._places.pop(visit, None)
        if place is None:
            return
        self._agenda.cancel(visit)
        if not isinstance(place, Line):
            del place[visit]
            return
        place.remove(visit)
        if not place:
            del self._lines[place.streak]
            self._agenda.cancel(place)

    def sent(self, visit: Visit, attempt: Sent) -> None:
        self._streaks.sent(visit.marks, attempt)

    def give_back(self, ticket: Ticket) -> int:
        level, ticket.level = ticket.level, 0
        if level and self._limit:
            self._limit.in_flight -= 1
        return level

    def ended(self, visit: Visit, attempt: Sent, ending: Ending, now: float) -> None:
        sent, limit = attempt.started_at, self._limit
        level = self.give_back(visit.ticket) if visit.ticket else 0
        if ending is Ending.ANSWERED:
            self.usual.add(sent, now)
            if limit and level:
                limit.answered(level, now - sent, is_wanted=bool(self._backlog))
            self._end(self._streaks.succeeded(visit.marks, sent, now), now)
            return
        visit.troubled_since = min(visit.troubled_since, now)
        left = ending is Ending.ABANDONED
        if ending is Ending.NO_NEWS or (
            left and not self.usual.overdue(now - (attempt.written_at or now))
        ):
            return
        patience = (
            now - visit.arrived if left else now - sent if ending is Ending.TIMED_OUT else FOREVER
        )
        if limit and level:
            limit.failed(level, patience)
        self._end(self._streaks.outlasted(now), now)
        streaks = self._streaks.failed(
            visit, Failed(visit.marks, visit.path, ending, patience), sent, now
        )
        visit.last_failed = sent
        if ripe := list(filter(self._streaks.should_open, streaks)):
            self._open(ripe, visit, now)
        for streak in () if left else streaks:
            if sent >= self._horizon(streak):
                for waiter in self._lines.get(streak, ()):
                    if waiter.asked_at <= sent:
                        self._decide(waiter, Stop.BREAKER)

    def unreachable(self, since: float) -> None:
        if self._down_since is None:
            self._down_since, self.watching = since, True
            self._announce(None, opened=True)

    def reachable(self, now: float) -> None:
        if self._down_since is not None:
            self._down_since = None
            self._announce(None, opened=False)
            self._start_release(FOREVER, now)
            self._place_again(self._for_address, now)

    def advance(self, now: float) -> list[Verdict | News]:
        self._end(self._streaks.outlasted(now), now)
        self._end(self._streaks.expired(now, self._lines.__contains__), now)
        for item in self._agenda.due(now):
            if isinstance(item, Line):
                self._probe(item, now)
            else:
                self._look_again(item, now)
        if self._limit:
            self._release(self._limit, now)
        self.watching = bool(self._streaks.table or self._limit or self.open_now)
        out, self._out = self._out, []
        return out

    def next_at(self, now: float) -> float:
        at = min(self._streaks.next_expires_at, self._agenda.next_at)
        if self._lines:
            at = min(at, self._streaks.next_outlasts_at(now))
        if self._limit and not self._backlog and not self._limit.in_flight:
            at = min(at, self._limit.moved_at + MEMORY)
        return at

    def _open(self, streaks: list[Streak], visit: Visit, now: float) -> None:
        known = self._open_streak(visit)
        opening = known.opening if known else None
        if opening is None:
            opening = Opening(common_path(each.path for each in streaks[0].failures))
            self._announce(opening.prefix, opened=True)
        for streak in streaks:
            streak.opening = opening
            opening.streaks += 1
        self._place_again(filter(self._open_streak, self._backlog), now)

    def _announce(self, prefix: str | None, opened: bool) -> None:
        self.openings += opened
        self.open_now += 1 if opened else -1
        self._out.append(News(prefix, opened))

    def _end(self, streaks: list[Streak], now: float) -> None:
        for streak in streaks:
            if opening := streak.opening:
                opening.streaks -= 1
                if not opening.streaks:
                    self._announce(opening.prefix, opened=False)
            if line := self._lines.get(streak):
                if opening:
                    self._start_release(streak.failures[-1].patience, now)
                self._place_again(line, now)

    def _start_release(self, timeout: float, now: float) -> None:
        old = self._limit
        if old is None or not self._backlog:
            self._limit = Limit(self.usual.value or 0, now)
            self._limit.in_flight = old.in_flight if old else 0
            self._limit.timeout = timeout

    def _is_down(self, visit: Visit) -> bool:
        return self._down_since is not None and visit.waits_for_address

    def _open_streak(self, visit: Visit) -> Streak | None:
        return self._streaks.open_for(visit) if self.open_now else None

    def _streak_for(self, visit: Visit) -> Streak | None:
        streak = self._open_streak(visit)
        if streak is None and visit.stretch and visit.was_troubled:
            return self._streaks.unbroken_for(visit)
        return streak

    def _horizon(self, streak: Streak) -> float:
        return streak.held_since + self._max_wait

    def _place_again(self, visits: Iterable[Visit], now: float) -> None:
        visits = list(visits)
        first = min((each.asked_at for each in visits), default=now)
        for visit in visits:
            self.leave(visit)
            self._place(visit, now, released=True)
            if visit in self._backlog:
                self._agenda.no_later_than(visit, now + REPLAY * (visit.asked_at - first))

    def _place(self, visit: Visit, now: float, released: bool) -> None:
        limit = self._limit
        if self._down_since is not None and visit.waits_for_address:
            self._queue(visit, self._for_address, self._down_since, now)
        elif streak := self._open_streak(visit) if released else self._streak_for(visit):
            self._hold(visit, streak, now, released)
        elif limit and (released or limit.overloaded) and (self._backlog or not limit.has_room):
            self._queue(visit, self._backlog, now, now)
        else:
            self._go(visit, now, probe=False)

    def _gives_up_at(self, visit: Visit, since: float = FOREVER) -> float:
        horizon = min(since, visit.troubled_since) + self._max_wait
        return max(horizon, visit.asked_at) + min(GRACE, self._max_wait)

    def _queue(self, visit: Visit, queue: Queue, since: float, now: float) -> None:
        visit.troubled_since = min(visit.troubled_since, now)
        queue[visit] = None
        self._places[visit] = queue
        self._agenda.no_later_than(visit, self._gives_up_at(visit, since))

    def _hold(self, visit: Visit, streak: Streak, now: float, released: bool) -> None:
        since = visit.troubled_since = min(visit.troubled_since, now)
        for each in self._streaks.of(visit.marks):
            if each.held_since == FOREVER:
                each.held_since = max(each.noticed, since)
        line = self._lines.get(streak)
        if line is None:
            line = self._lines[streak] = Line(streak)
            if released:
                streak.looked_at = -FOREVER
        until = self._gives_up_at(visit)
        last = streak.failures[-1]
        if last.ending is Ending.ABANDONED:
            until = min(until, visit.asked_at + PATIENT * last.patience)
        if visit.retry:
            due = now
            if visit.stretch and not released:
                span = min(self._max_wait, self._horizon(streak) - since)
                due = since + stretched(
                    visit.retry, visit.max_retries, visit.draw, span, visit.deadline - since
                )
            if visit.retry < visit.max_retries:
                rank = Rank.EARLY if now < due else Rank.DUE
            else:
                rank = Rank.LAST_EARLY if now < due else Rank.LAST_DUE
            until = min(until, due) if now < due else until
        elif visit.repeatable or now >= self._horizon(streak):
            rank = Rank.UNTRIED
        else:
            rank = Rank.ONLY_TRY
        line.add(visit, rank)
        self._places[visit] = line
        self._agenda.no_later_than(visit, until)
        self._probe(line, now)

    def _look_again(self, visit: Visit, now: float) -> None:
        place = self._places[visit]
        if place is self._backlog:
            if not (self._limit and self._limit.overloaded):
                self._go(visit, now, probe=False)
            elif now < self._gives_up_at(visit):
                self._agenda.no_later_than(visit, self._gives_up_at(visit))
            else:
                self._decide(visit, Stop.OVERLOADED)
        elif isinstance(place, Line) and place.streak.failures[-1].ending is Ending.ABANDONED:
            self._go(visit, now, probe=True)
        elif isinstance(place, Line) and now < self._gives_up_at(visit):
            self.leave(visit)
            self._hold(visit, place.streak, now, released=False)
        else:
            self._decide(visit, Stop.BREAKER)

    def _probe(self, line: Line, now: float) -> None:
        horizon = self._horizon(line.streak)
        if now >= line.next_probe_at(horizon):
            self._go(line.choose_probe(), now, probe=True)
        if line:
            self._agenda.no_later_than(line, max(now + 0.001, line.next_probe_at(horizon)))

    def _release(self, limit: Limit, now: float) -> None:
        while self._backlog and limit.has_room:
            limit.moved_at = now
            order = reversed(self._backlog) if limit.timeout < FOREVER else iter(self._backlog)
            self._go(next(order), now, probe=False)
        if not (self._backlog or limit.in_flight) and now >= limit.moved_at + MEMORY:
            self._limit = None

    def _go(self, visit: Visit, now: float, probe: bool) -> None:
        ticket = visit.ticket = Ticket(probe)
        limit = self._limit
        if limit and not probe and (self._backlog or now < limit.moved_at + MEMORY):
            limit.in_flight += 1
            ticket.level = limit.in_flight
        for streak in self._streaks.of(visit.marks):
            if now - streak.touched > self._max_wait and streak not in self._lines:
                streak.held_since = FOREVER
            streak.looked_at = now
            self._streaks.touch(streak, now)
        self._decide(visit, ticket)

    def _decide(self, visit: Visit, verdict: Ticket | Stop) -> None:
        self.leave(visit)
        self._out.append((visit, verdict))
