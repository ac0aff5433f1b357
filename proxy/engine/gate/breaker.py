"""Runs a route's breaker: tells `policy.breaker` what happens, and carries out its verdicts."""

import asyncio
import logging
from random import Random
from typing import Protocol

from proxy.engine.gate.claim import Claim
from proxy.policy import settings
from proxy.policy.breaker.machine import Machine, News
from proxy.policy.breaker.visit import Ending, Outlook, Sent, Ticket, Visit
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Stop

log = logging.getLogger(__name__)

TICK = 0.001  # uvloop's clock and timers move in these steps


class Watcher(Protocol):
    @property
    def waiting(self) -> int: ...

    def reachable(self) -> None: ...


class Addresses(Protocol):
    down_since: float | None  # set while none accepts a connection

    def tell_when_up(self, watcher: Watcher) -> None: ...


class Breaker:
    def __init__(
        self, route_name: str, wanted: settings.Breaker, addresses: Addresses, random: Random
    ) -> None:
        self.machine = Machine(wanted)
        self._route_name = route_name
        self._addresses = addresses
        self._random = random
        self._loop = asyncio.get_running_loop()
        self._held: dict[Visit, Claim] = {}
        self._further_on: dict[Visit, Claim] = {}  # past the breaker, and in a later queue
        self._timer: asyncio.TimerHandle | None = None
        self._wakes_at = FOREVER

    @property
    def state(self) -> str:
        if self._addresses.down_since is not None or self.machine.open_now:
            return "open"
        return "releasing" if self.machine.releasing else "closed"

    @property
    def waiting(self) -> int:
        return len(self._held)

    async def take(self, claim: Claim, visit: Visit) -> Stop | None:
        """A caller that is let through at once, as a probe may be, needs no room to wait."""
        self.check_addresses(visit)
        now = self._loop.time()
        verdict = self.machine.ask(visit, claim.retry, self._random.random(), now)
        if verdict is None:
            self._held[visit] = claim
        self._advance(now)
        if verdict is not None:
            claim.grant(Pass(self, verdict))
            return None
        try:
            return await claim.wait()
        finally:
            del self._held[visit]
            self.machine.leave(visit)

    def check_addresses(self, visit: Visit) -> None:
        if visit.waits_for_address and (since := self._addresses.down_since) is not None:
            self._addresses.tell_when_up(self)
            self.machine.unreachable(since)

    def holds(self, visit: Visit) -> bool:
        self.check_addresses(visit)
        return self.machine.holds(visit)

    def outlook(self, visit: Visit) -> Outlook:
        self.check_addresses(visit)
        self._advance(now := self._loop.time())
        return self.machine.outlook(visit, now)

    def reachable(self) -> None:
        self.machine.reachable(now := self._loop.time())
        self._advance(now)

    def follow(self, claim: Claim, visit: Visit) -> None:
        """Until `unfollow`, an opening wakes the claim with `Stop.BREAKER`, wherever it waits."""
        self._further_on[visit] = claim

    def unfollow(self, visit: Visit) -> None:
        del self._further_on[visit]

    def ended(self, visit: Visit, attempt: Sent, ending: Ending) -> None:
        self.machine.ended(visit, attempt, ending, now := self._loop.time())
        self._advance(now)

    def give_back(self, ticket: Ticket) -> None:
        if self.machine.give_back(ticket):
            self._advance(self._loop.time())

    def _advance(self, now: float) -> None:
        while actions := self.machine.advance(now):
            for action in actions:
                if isinstance(action, News):
                    self._tell(action)
                else:
                    self._carry_out(*action)
        if (at := self.machine.next_at(now)) < self._wakes_at:
            if self._timer is not None:
                self._timer.cancel()
            self._timer = self._loop.call_later(max(TICK, at - now), self._on_timer)
            self._wakes_at = at

    def _on_timer(self) -> None:
        self._timer, self._wakes_at = None, FOREVER
        self._advance(self._loop.time())

    def _carry_out(self, visit: Visit, verdict: Ticket | Stop) -> None:
        claim = self._held[visit]
        if isinstance(verdict, Stop):
            claim.wake(verdict)
        elif claim.wake():
            claim.grant(Pass(self, verdict))
        else:
            self.machine.give_back(verdict)

    def _tell(self, news: News) -> None:
        about = {"cause": "unreachable"} if news.prefix is None else {"prefix": news.prefix}
        extra = {"fields": {"route": self._route_name, **about, "held": self.waiting}}
        if not news.opened:
            log.info("breaker closed", extra=extra)
            return
        log.warning("breaker opened", extra=extra)
        for visit, claim in self._further_on.items():
            if self.machine.bars(visit):
                claim.wake(Stop.BREAKER)


class Pass:
    """A ticket, as one of an attempt's permits."""

    __slots__ = ("_breaker", "_ticket")

    def __init__(self, breaker: Breaker, ticket: Ticket) -> None:
        self._breaker = breaker
        self._ticket = ticket

    def free(self) -> None:
        self._breaker.give_back(self._ticket)
