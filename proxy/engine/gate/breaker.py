"""Runs a route's breaker: tells `policy.breaker` what happens, and carries out its verdicts."""

import asyncio
import logging
from functools import partial
from random import Random

from proxy.engine.fleet import Group
from proxy.engine.gate.claim import Claim, Undo
from proxy.engine.watching import Watched
from proxy.message.heads import Request
from proxy.policy import settings
from proxy.policy.breaker.fleet_machine import FleetMachine
from proxy.policy.breaker.machine import Machine
from proxy.policy.breaker.marks import MEMBER, Marks, marks_of
from proxy.policy.breaker.peers import Report
from proxy.policy.breaker.visit import Sent, Visit
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Ending, Line, Stop
from proxy.policy.rate import TICK
from proxy.policy.retry import Outlook

log = logging.getLogger(__name__)


class Breaker:
    def __init__(
        self,
        route_name: str,
        wanted: settings.Breaker,
        addresses: Watched | None,
        random: Random,
        group: Group | None = None,
    ) -> None:
        """Without `addresses` it holds nobody for a closed port."""
        self._in_fleet = FleetMachine(wanted, group.fleet.member) if group else None
        self.machine = self._in_fleet or Machine(wanted)
        self._group = group
        self.further_on: dict[Visit, Claim] = {}  # in a later queue, from which an opening recalls
        self._route_name = route_name
        self._addresses = addresses
        self._random = random
        self._loop = asyncio.get_running_loop()
        self._held: dict[Visit, Claim] = {}
        self._timer: asyncio.TimerHandle | None = None
        self._wakes_at = FOREVER

    @property
    def state(self) -> str:
        if self.machine.streaks.open_now or self.down_since is not None:
            return "open"
        return "releasing" if self.machine.release.backlog else "closed"

    @property
    def waiting(self) -> int:
        return len(self._held)

    @property
    def down_since(self) -> float | None:
        return self._addresses.down_since if self._addresses else None

    async def take(self, claim: Claim, visit: Visit) -> Stop | None:
        """A caller that is let through at once, as a probe may be, needs no room to wait."""
        self._check_addresses()
        now = self._now()
        may_go = self.machine.ask(visit, claim.retry, self._random.random(), now)
        if may_go is None and claim.hurried and self.machine.bars(visit):
            self.machine.leave(visit)
            may_go = False
        self._advance(now)
        if may_go is not None:
            claim.grant(Undo(partial(self._give_back, visit)))
            return None if may_go else Stop.BREAKER
        self._held[visit] = claim
        try:
            return await claim.wait(Line.BREAKER)
        finally:
            del self._held[visit]
            self.machine.leave(visit)

    def bars(self, visit: Visit) -> bool:
        self._check_addresses()
        return self.machine.bars(visit)

    def outlook(self, visit: Visit) -> Outlook:
        self._check_addresses()
        return self.machine.outlook(visit, self._loop.time())

    def reachable(self) -> None:
        self.machine.reachable(now := self._now())
        self._advance(now)

    def ended(self, visit: Visit, attempt: Sent, ending: Ending) -> None:
        self.machine.ended(visit, attempt, ending, now := self._now())
        self._advance(now)

    def hear(self, report: Report) -> None:
        assert self._in_fleet is not None
        self._in_fleet.hear(report, now := self._now())
        self._advance(now)

    def marks_of(self, request: Request) -> Marks:
        about = request.method, request.path, request.target, request.host, request.headers.fields()
        if (group := self._group) is None:
            return marks_of(*about)
        return marks_of(*about, group.digest) | {MEMBER: group.fleet.member}

    def _now(self) -> float:
        """It also brings the machine's view of the fleet up to date."""
        if (group := self._group) and self._in_fleet:
            self._in_fleet.resize(group.size if group.fleet.joined else 0)
        return self._loop.time()

    def _check_addresses(self) -> None:
        if self._addresses and (since := self.down_since) is not None:
            self._addresses.tell_when_up(self)
            self.machine.unreachable(since)

    def _give_back(self, visit: Visit) -> None:
        if self.machine.release.uncount(visit):
            self._advance(self._now())

    def _advance(self, now: float) -> None:
        verdicts = self.machine.advance(now)
        while self._group is not None and self.machine.peers.reports:
            self._group.fleet.tell(self._group, self.machine.peers.reports.pop(0))
        while self.machine.streaks.news:
            self._announce(*self.machine.streaks.news.popleft())
        for visit, may_go in verdicts.items():
            # One that has just stopped waiting frees its permit all the same.
            self._held[visit].grant(Undo(partial(self._give_back, visit)))
            self._held[visit].wake(None if may_go else Stop.BREAKER)
        if (at := self.machine.next_at) < self._wakes_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self._loop.call_later(max(TICK, at - now), self._on_timer)
            self._wakes_at = at

    def _on_timer(self) -> None:
        self._timer, self._wakes_at = None, FOREVER
        self._advance(self._now())

    def _announce(self, prefix: str | None, opened: bool) -> None:
        """Logs an opening or closing, and calls back those who must not wait where they are."""
        cause = "unreachable" if prefix is None else "fleet"
        about = {"prefix": prefix} if prefix else {"cause": cause}
        extra = {"fields": {"route": self._route_name, **about, "held": self.waiting}}
        level, news = (logging.WARNING, "opened") if opened else (logging.INFO, "closed")
        log.log(level, f"breaker {news}", extra=extra)
        hurried = {visit: claim for visit, claim in self._held.items() if claim.hurried}
        for visit, claim in (self.further_on | hurried).items():
            if self.machine.bars(visit):
                claim.wake(Stop.BREAKER)
