"""The queues under a rate limit that a fleet shares."""

import asyncio
from functools import partial
from random import Random

from proxy.engine.fleet import Group
from proxy.engine.gate.claim import Claim
from proxy.engine.gate.pacer import Pacer, Pacers
from proxy.message.headers import pack
from proxy.policy.bookings import Booking, Grant, Totals
from proxy.policy.credentials import credential_of
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Stop
from proxy.policy.rate import TICK
from proxy.policy.settings import RateLimit, Upstream
from proxy.policy.shared_rate import SharedRate

COMMON = 0  # in place of an owner


class SharedPacer(Pacer):
    """Its `rate` is the fleet's, or its last known share of that while the fleet is lost."""

    common: Pacer | None = None  # which is told of its first refusal

    def __init__(self, shared: SharedRate, group: Group, owner: int, random: Random) -> None:
        super().__init__(None)
        self.rate = self._shared = shared
        self._group, self._owner, self._random = group, owner, random
        self._booked: asyncio.Event | None = None  # while a booking is under way
        self._early = 0  # callers who wait for that
        self._reporter: asyncio.TimerHandle | None = None
        self._reports_at = FOREVER

    @property
    def has_turn(self) -> bool:
        self._follow_fleet()
        return super().has_turn

    def try_take(self) -> bool:
        self._follow_fleet()
        taken = not self.queue and self.rate.take(self._loop.time())
        if taken and self._shared.is_running_low:
            self._book()
        return taken

    async def take(self, claim: Claim) -> Stop | None:
        """Waiting for a booking does not count as being held."""
        for _ in range(2):  # since one that is already under way may have no turn for this caller
            now = self._loop.time()
            if self.queue or not (self._follow_fleet() and self._shared.lacks_turns(now)):
                break
            self._early += 1
            try:
                self._book()
                if self._booked is not None:
                    await self._booked.wait()
            finally:
                self._early -= 1
        return await super().take(claim)

    def succeeded(self, sent: float, now: float) -> None:
        self.rate.succeeded(sent, now)
        if now < self._shared.counts_until:
            self._report()

    def refused(self, wait: float, now: float) -> None:
        self._follow_fleet()
        super().refused(wait, now)
        self._book()

    def heard(self, totals: Totals) -> None:
        self._shared.heard(totals, self._loop.time())
        self._go_on()

    def retire(self) -> None:
        self._shared.resign()

    def _follow_fleet(self) -> bool:
        """Switches `rate` if the fleet has been lost or joined. Gives whether it is joined."""
        fleet = self._group.fleet
        if fleet.joined:
            self.rate = self._shared
        elif self.rate is self._shared:
            self.rate = self._shared.alone(self._group.size, fleet.lost_at)
        return fleet.joined

    def _serve(self) -> None:
        self._follow_fleet()
        super()._serve()
        self._book()

    def _book(self) -> None:
        if self._booked is not None or not self._follow_fleet():
            return
        if booking := self._shared.booking(len(self.queue) + self._early, self._loop.time()):
            self._booked = asyncio.Event()
            then = partial(self._on_booked, booking, self._booked)
            self._group.fleet.book(self._group, self._owner, booking, then)

    def _on_booked(self, booking: Booking, booked: asyncio.Event, grant: Grant | None) -> None:
        if grant is not None:
            self._shared.granted(booking, grant, self._random.random(), now := self._loop.time())
            if self.common is not None and 0 < booking.refused == grant.totals.refused:
                self.common.refused(0, now)
        self._booked = None
        booked.set()
        self._go_on()

    def _go_on(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._serve()
        self._report()

    def _report(self) -> None:
        now = self._loop.time()
        if (at := self._shared.reports_at(now)) < self._reports_at:
            if self._reporter is not None:
                self._reporter.cancel()
            self._reporter = self._loop.call_later(max(0, at - now) + TICK, self._on_report_due)
            self._reports_at = at

    def _on_report_due(self) -> None:
        self._reporter, self._reports_at = None, FOREVER
        self._book()
        if self._booked is None and self._follow_fleet():
            self._report()


class SharedPacers(Pacers):
    def __init__(
        self,
        limit: RateLimit,
        group: Group,
        upstream: Upstream,
        longest_wait: float,
        random: Random,
    ) -> None:
        self._group, self._longest_wait, self._random = group, longest_wait, random
        # Proxies that add different credentials of their own are different owners.
        added = credential_of(pack(upstream.set_headers), f"?{upstream.urls[0].query}")
        self._scope_and_added = limit.scope, added if limit.scope == "credential" else ()
        super().__init__(limit)

    def heard(self, owner: int, totals: Totals) -> None:
        pacer = self.common if owner == COMMON else self._of(owner)
        if isinstance(pacer, SharedPacer):
            pacer.heard(totals)

    def refused(self, own: Pacer | None, wait: float, now: float) -> None:
        """Only the server can tell which of several proxies had an owner's first refusal."""
        if isinstance(own, SharedPacer) and self._group.fleet.joined:
            own.common = self.common
            own.refused(wait, now)
        else:
            super().refused(own, wait, now)

    def retire(self) -> None:
        for pacer in self.all:
            if isinstance(pacer, SharedPacer):
                pacer.retire()

    def _digest(self, owner: object) -> int:
        return self._group.digest((self._scope_and_added, owner))

    def _make(self, owner: int = COMMON) -> Pacer:
        shared = SharedRate(self._per_second, self._longest_wait, self._group.fleet.member)
        return SharedPacer(shared, self._group, owner, self._random)
