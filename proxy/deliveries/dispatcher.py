"""An open store and the lanes that empty it. It outlasts reloads."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterable
from functools import partial

from proxy.deliveries.acceptance import LARGEST_BODY, Acceptance
from proxy.deliveries.committer import Committer
from proxy.deliveries.file import StoreError
from proxy.deliveries.lane import Lane
from proxy.deliveries.schema import State
from proxy.deliveries.storage import Storage
from proxy.deliveries.store import AT_ONCE, Store, Totals
from proxy.engine.backlog import Backlog
from proxy.engine.route import Route
from proxy.message.heads import Request
from proxy.message.quota import Quota
from proxy.policy.settings import Deliveries, Limits

log = logging.getLogger(__name__)

PURGE_EVERY = 1.0


class Dispatcher:
    def __init__(self, settings: Deliveries, clock: Callable[[], float] = time.time) -> None:
        """Raises `StoreError`."""
        assert settings.store is not None
        store = Store(settings.store, settings.max_size)
        self.storage = Storage(store, Committer(store), clock)
        self.memory = Quota(0)  # for bodies that are being accepted
        self.lanes: dict[str, Lane] = {}
        self._keep = settings.keep
        self._purger = asyncio.create_task(self._purge())

    def use(self, settings: Deliveries, limits: Limits, routes: Iterable[Route]) -> None:
        self._keep, self.storage.store.max_size = settings.keep, settings.max_size
        self.memory.limit = max(limits.buffer_memory, 2 * LARGEST_BODY)
        delivering = {route.name: route for route in routes if route.policy.deliver}
        for name in delivering.keys() - self.lanes.keys():
            self.lanes[name] = Lane(self.storage, name)
        for name, lane in self.lanes.items():
            lane.route = delivering.get(name)
            lane.wake()
        for name, backlog in self.backlogs().items():
            if backlog.orphaned and backlog.waiting:
                fields = {"route": name, "waiting": backlog.waiting}
                log.warning("deliveries have no route", extra={"fields": fields})

    def opener(self, route: Route) -> Callable[[Route, Request], Acceptance] | None:
        if not route.policy.deliver:
            return None
        return partial(Acceptance, self.storage, self.memory, self.lanes[route.name].wake)

    def backlogs(self) -> dict[str, Backlog]:
        now, totals = self.storage.clock(), self.storage.store.totals
        live = {name for name, lane in self.lanes.items() if lane.route is not None}
        unfinished = {
            name for name, each in totals.items() if each.counts.keys() - {State.DELIVERED}
        }
        backlogs = {}
        for name in sorted(live | unfinished):
            each = totals.get(name) or Totals()
            backlogs[name] = Backlog(
                waiting=each.counts.get(State.WAITING, 0),
                oldest_age=0.0 if each.oldest is None else max(0.0, now - each.oldest),
                dead=each.counts.get(State.DEAD, 0),
                delivered=self.lanes[name].delivered if name in self.lanes else 0,
                orphaned=name not in live,
            )
        return backlogs

    async def stop_sending(self, grace: float) -> None:
        self._purger.cancel()
        await asyncio.gather(*(lane.stop(grace) for lane in self.lanes.values()))

    async def close(self) -> None:
        """After `stop_sending`, once no caller is left."""
        await self.storage.committer.close()

    async def _purge(self) -> None:
        while True:
            removed = 0
            with contextlib.suppress(StoreError):
                job = partial(self.storage.store.purge, self.storage.clock() - self._keep)
                removed = await self.storage.committer.submit(job)
            if removed < AT_ONCE:
                await asyncio.sleep(PURGE_EVERY)
