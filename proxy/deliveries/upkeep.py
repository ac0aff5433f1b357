"""What is done to the store each second: renewing, finding work, expiring and purging."""

import asyncio
import contextlib
import logging

from proxy.deliveries import notices
from proxy.deliveries.courier import Courier
from proxy.deliveries.reports import Reports
from proxy.policy.durations import FOREVER
from proxy.policy.settings import Deliveries
from proxy.store.claiming import LEASE
from proxy.store.records import State, Summary
from proxy.store.removing import STEP
from proxy.store.store import Store

log = logging.getLogger(__name__)

EVERY = 1.0
RENEW_EVERY = LEASE / 4
# With thousands of lanes that have a backlog, a survey takes at most a twentieth of the time.
SURVEY_REST, LONGEST_REST = 20, 10.0


class Upkeep:
    def __init__(self, store: Store, courier: Courier, reports: Reports) -> None:
        self.summary = Summary()
        self.summary_at: float | None = None  # by the store's time
        self.works = False
        self._store, self._courier, self._reports = store, courier, reports
        self._loop = asyncio.get_running_loop()
        self._keep = Deliveries().keep
        self._renew_at = self._survey_at = -FOREVER
        self._policy_is_new = False
        self._woken = asyncio.Event()
        self._task = asyncio.create_task(self._work())

    def use(self, settings: Deliveries) -> None:
        self._keep, self._policy_is_new = settings.keep, True
        self._survey_at = -FOREVER
        self._woken.set()

    async def read_summary(self) -> None:
        """Once the store has been reached."""
        self.summary, self.summary_at = await self._store.summarise(), self._store.now()

    async def stop(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _work(self) -> None:
        while True:
            self._woken.clear()
            try:
                more, self.works = await self._step(), True
            except Exception as error:
                self._reports.failure(error)
                more = self.works = False
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(0 if more else EVERY):
                    await self._woken.wait()

    async def _step(self) -> bool:
        """Gives whether there is more to do at once."""
        store, senders = self._store, self._courier.lanes.senders
        if self._loop.time() >= self._renew_at:
            if held := self._courier.held:
                await store.renew(held)
            self._renew_at = self._loop.time() + RENEW_EVERY
        more = await store.purge(self._keep) >= STEP
        await self.read_summary()
        waiting = {name: x for name, x in self.summary.routes.items() if x.oldest is not None}
        if self._policy_is_new:
            self._policy_is_new = False
            for name in waiting.keys() - self._courier.lanes.senders.keys():
                fields = {"route": name, "waiting": waiting[name].counts.get(State.WAITING, 0)}
                log.warning("deliveries have no route", extra={"fields": fields})
        for name in waiting.keys() & senders.keys():
            lifetime = senders[name].settings.lifetime
            if (waiting[name].oldest or 0) + lifetime <= store.now():
                self._reports.expired(name, deaths := await store.expire(name, lifetime))
                self._courier.lanes.due(notices.LANE)
                more |= len(deaths) >= STEP
        if self._loop.time() >= self._survey_at:
            await self._survey([name for name in waiting if name in senders])
        return more

    async def _survey(self, routes: list[str]) -> None:
        """For what this proxy has not seen: from before its start, another proxy or a command."""
        store, began = self._store, self._loop.time()
        found = await store.survey(routes, store.now() + LONGEST_REST + EVERY) if routes else {}
        now = store.now()
        for lane, due_at in found.items():
            self._courier.lanes.due(lane, due_at - now)
        self._survey_at = began + min(LONGEST_REST, SURVEY_REST * (self._loop.time() - began))
