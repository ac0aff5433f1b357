"""One route's deliveries. Each route has its own slots and memory, so none waits for another."""

import asyncio
import contextlib
import logging
from functools import partial

from proxy.deliveries.file import StoreError
from proxy.deliveries.schedule import Progress, Result, Verdict, decide
from proxy.deliveries.schema import Reason, State
from proxy.deliveries.sending import Sending
from proxy.deliveries.storage import Storage
from proxy.deliveries.store import AT_ONCE, Due
from proxy.engine.route import Route
from proxy.policy.settings import MIB, Deliver

log = logging.getLogger(__name__)

LOOK_EVERY = 1.0  # for changes by the `deliveries` command, and of the clock
PAUSE = 0.25  # of a slot that could send nothing; it would race through the whole backlog
BODY_MEMORY = 32 * MIB


class Lane:
    def __init__(self, storage: Storage, name: str) -> None:
        self.route: Route | None = None  # None while the policy has no such route
        self.delivered = 0
        self._storage = storage
        self._name = name
        self._tasks: dict[int, asyncio.Task[None]] = {}  # until the result is in the store
        self._slots: dict[int, int] = {}  # those not yet answered, and the size of each
        self._sendings: dict[int, Sending] = {}
        self._woken = asyncio.Event()
        self._feeder = asyncio.create_task(self._feed())

    def wake(self) -> None:
        self._woken.set()

    async def stop(self, grace: float) -> None:
        """What the upstream has been sent may finish. The rest stays in the store as it is."""
        self._feeder.cancel()
        for seq in self._slots:
            if seq not in self._sendings or not self._sendings[seq].under_way:
                self._tasks[seq].cancel()
        tasks = [self._feeder, *self._tasks.values()]
        await asyncio.wait(tasks, timeout=grace)
        for seq in self._slots:
            self._tasks[seq].cancel()
        await asyncio.wait(tasks)

    async def _feed(self) -> None:
        while True:
            self._woken.clear()
            try:
                pause = await self._fill_slots()
            except StoreError:
                await asyncio.sleep(LOOK_EVERY)
                continue
            except Exception:
                log.exception("internal error")
                pause = LOOK_EVERY
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(min(pause, LOOK_EVERY)):
                    await self._woken.wait()

    async def _fill_slots(self) -> float:
        """Gives how long nothing more is due."""
        storage, route = self._storage, self.route
        if route is None or (deliver := route.policy.deliver) is None:
            return LOOK_EVERY
        store, name, now, busy = storage.store, self._name, storage.clock(), [*self._tasks]
        # Results that cannot be stored must not pile up: each is a repeat after a crash.
        free = min(deliver.concurrency - len(self._slots), 2 * deliver.concurrency - len(busy))
        room = BODY_MEMORY - sum(self._slots.values())

        def look() -> tuple[int, list[Due], float | None]:
            expired = store.expire(name, now - deliver.lifetime, busy, now)
            if expired == AT_ONCE:
                return expired, [], now
            return expired, *store.due(name, busy, max(0, free), room, now)

        expired, found, next_due = await storage.committer.submit(look)
        if expired:
            fields = {"route": name, "reason": Reason.EXPIRED, "count": expired}
            log.warning("dead letters", extra={"fields": fields})
        for due in found:
            if self.route is not route:
                return 0
            self._slots[due.seq] = len(due.parcel.body)
            task = self._tasks[due.seq] = asyncio.create_task(self._deliver(route, deliver, due))
            task.add_done_callback(partial(self._done, due.seq))
            await asyncio.sleep(0)  # callers get a turn between any two
        return LOOK_EVERY if next_due is None else max(0.001, next_due - storage.clock())

    async def _deliver(self, route: Route, deliver: Deliver, due: Due) -> None:
        result, verdict = None, Verdict(State.DEAD, Reason.DAMAGED)
        if due.parcel.intact:
            sending = self._sendings[due.seq] = Sending(route, deliver, due, self._storage.clock)
            result = await sending.run()
            now, draw = self._storage.clock(), route.random.random()
            if not sending.under_way:
                await asyncio.sleep(PAUSE)
            if result is None:
                return
            verdict = decide(deliver, due.progress, result, now, draw)
        self._free_slot(due.seq)
        await self._record(due.seq, due.progress, result, verdict)
        if verdict.state is State.DELIVERED:
            self.delivered += 1
        elif verdict.state is State.DEAD:
            last = result and (result.status or result.error)
            fields = {"route": self._name, "id": due.parcel.id, "reason": verdict.reason}
            log.warning("dead letter", extra={"fields": {**fields, "result": last}})

    async def _record(
        self, seq: int, progress: Progress, result: Result | None, verdict: Verdict
    ) -> None:
        """It insists, since a result that is lost means that the request is sent again."""
        storage = self._storage
        job = partial(storage.store.record, seq, progress, result, verdict, storage.clock())
        while True:
            with contextlib.suppress(StoreError):
                return await storage.committer.submit(job)
            if self._feeder.done():
                return None
            await asyncio.sleep(LOOK_EVERY)

    def _free_slot(self, seq: int) -> None:
        self._slots.pop(seq, None)
        self._sendings.pop(seq, None)
        self.wake()

    def _done(self, seq: int, task: "asyncio.Task[None]") -> None:
        self._free_slot(seq)
        if not task.cancelled() and task.exception() is not None:
            # It stays among the tasks for a while, or it would fail again at once.
            log.error("internal error", exc_info=task.exception())
            task.get_loop().call_later(60, self._tasks.pop, seq)
        else:
            del self._tasks[seq]
