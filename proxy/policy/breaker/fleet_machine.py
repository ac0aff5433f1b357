"""A route's breaker in a fleet. These rules add to those of machine.py.

1. It reports its failures and probes, and each success that ends a streak which the fleet knows of.
2. The others' attempts count like its own.
3. All share one pace of release (ramp.py).
4. A proxy that has failed where another then succeeded stands apart until it succeeds itself: it
   reports no failures, and heeds none of the others' attempts.
"""

from proxy.policy import settings
from proxy.policy.breaker.machine import Machine
from proxy.policy.breaker.marks import ENDPOINT, MEMBER, Marks
from proxy.policy.breaker.peers import News, Peers, Report
from proxy.policy.breaker.streaks import Streak
from proxy.policy.breaker.visit import Failed, Sent, Visit
from proxy.policy.breaker.waiters import Waiters
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Ending

# One proxy that stalls must not tell a whole fleet that an attempt has outlasted a failure.
STALL_MARGIN = 0.25

_ENDINGS = {
    News.FAILED: Ending.FAILED,
    News.TIMED_OUT: Ending.TIMED_OUT,
    News.ABANDONED: Ending.ABANDONED,
}
_NEWS = {ending: news for news, ending in _ENDINGS.items()}


class FleetMachine(Machine):
    def __init__(self, breaker: settings.Breaker, member: int) -> None:
        super().__init__(breaker)
        self.peers = Peers(member)
        self._refuted: Streak | None = None  # its own failures, after another's success

    def resize(self, size: int) -> None:
        """0 while the fleet is lost."""
        self.peers.size, self.streaks.margin = size, STALL_MARGIN if size > 1 else 0

    def ended(self, visit: Visit, attempt: Sent, ending: Ending, now: float) -> None:
        ramp = self.release.ramp
        if ending is Ending.ANSWERED and ramp and ramp.is_slow(now - attempt.started_at):
            self._strained(visit, attempt.started_at, now)
        super().ended(visit, attempt, ending, now)

    def hear(self, report: Report, now: float) -> None:
        """Of another proxy's attempt."""
        self.peers.heard(now)
        sent, last_failed = now - report.sent, now - report.last_failed
        visit = Visit(report.marks, "", sent, FOREVER, 0, False, False, last_failed=last_failed)
        visit.probe, visit.troubled_since = True, now
        if report.news is News.STRAINED:
            if self.release.ramp is not None:
                self.release.ramp.cut(sent, now)
        elif self._is_apart:
            return
        elif report.news is News.PROBED:
            self.streaks.look(visit, now)
        elif report.news in _ENDINGS:
            failed = Failed.of(visit, _ENDINGS[report.news], report.waited)
            for streak in super()._failed(visit, failed, sent, now):
                streak.shared = True
            self.streaks.hold(visit, now)  # so that the fleet has one horizon
        else:
            self._heard_success(report, now)

    @property
    def next_at(self) -> float:
        return min(super().next_at, self.peers.forgets_at)

    @property
    def _is_apart(self) -> bool:
        return self._refuted is not None and self._refuted is self._own_streak

    @property
    def _own_streak(self) -> Streak | None:
        return self.streaks.table.get((MEMBER, self.peers.member))

    def _heard_success(self, report: Report, now: float) -> None:
        marks, sent, answered = report.marks, now - report.sent, report.news is News.ANSWERED
        ended = self.streaks.succeeded(marks, sent, now, answered)
        own = self._own_streak
        if answered and own and own.began <= sent and marks[ENDPOINT] in own.endpoints:
            self._refuted = own
            for streak in self.streaks.table.values():
                streak.shared = False
        self._end(ended, now, report.sent if answered else None, looks_again=True)

    def _strained(self, visit: Visit, sent: float, now: float) -> None:
        if visit.queued and self.release.ramp and self.release.ramp.cut(sent, now):
            self.peers.tell(Report(News.STRAINED, visit.marks, now - sent), now, urgent=True)

    # Its own events, of which it tells the others

    def _failed(self, visit: Visit, failed: Failed, sent: float, now: float) -> list[Streak]:
        self._strained(visit, sent, now)
        news, times = _NEWS.get(failed.ending), (now - sent, failed.waited, now - visit.last_failed)
        report = Report(news, visit.marks, *times) if news and not self._is_apart else None
        told = report is not None and self.peers.tell(report, now)
        streaks = super()._failed(visit, failed, sent, now)
        for streak in streaks:
            streak.first_hand, streak.shared = True, streak.shared or told
        return streaks

    def _succeeded(self, marks: Marks, sent: float, now: float, answered: bool) -> list[Streak]:
        ended = super()._succeeded(marks, sent, now, answered)
        if any(each.shared and each.may_hold for each in ended):
            news = News.ANSWERED if answered else News.OUTLASTED
            self.peers.tell(Report(news, marks, now - sent), now, urgent=True)
        return ended

    def _send_probe(self, waiters: Waiters, now: float) -> Visit:
        probe, streak = super()._send_probe(waiters, now), waiters.streak
        if streak.shared:
            self.peers.tell(Report(News.PROBED, probe.marks), now, urgent=bool(streak.opening))
        return probe

    def _catch_up(self, now: float) -> None:
        if now >= self.peers.forgets_at:
            self.peers.forgets_at = FOREVER
            self.streaks.forget_hearsay(self._waiters)
        super()._catch_up(now)
