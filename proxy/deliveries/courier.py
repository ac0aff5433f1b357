"""Claims what the lanes want, makes the attempts, and stores their results."""

import asyncio
import logging
from collections import Counter
from dataclasses import dataclass
from functools import partial
from random import Random

from proxy.deliveries import notices
from proxy.deliveries.lanes import Lane, Lanes
from proxy.deliveries.pace import Pace
from proxy.deliveries.parcels import LARGEST_INLINE
from proxy.deliveries.reports import Reports
from proxy.deliveries.schedule import GONE, decide
from proxy.deliveries.senders import Sender
from proxy.deliveries.sending import Sending
from proxy.message.quota import Quotas
from proxy.policy.durations import FOREVER
from proxy.store.claiming import Claims, Want
from proxy.store.records import Claimed, Reason, Settlement, State, Verdict
from proxy.store.store import Store

log = logging.getLogger(__name__)

AFTER_FAILURE = 0.5  # the wait before a store that has failed is tried again
PAUSE = 0.25  # for a slot that could send nothing, or it would race through the whole backlog
LONGEST_TURN = 1.0  # under a rate. For a longer wait the claim is given back.
MOST_SETTLED = 500  # in one round


@dataclass(slots=True)
class _Held:
    """A claim, until its result is in the store."""

    lane: Lane
    pace: Pace | None  # as before the claim. After a PUT, the old URL must not count for the new.
    task: "asyncio.Task[None]"
    settlement: Settlement
    sending: Sending | None = None


class Courier:
    def __init__(self, store: Store, quotas: Quotas, random: Random, reports: Reports) -> None:
        self._store, self._quotas, self._random, self._reports = store, quotas, random, reports
        self._loop = asyncio.get_running_loop()
        self._woken = asyncio.Event()
        self.lanes = Lanes(self._woken.set)
        self._held: dict[int, _Held] = {}
        self._ended: list[_Held] = []
        self._stopping = False
        self._rounds = asyncio.create_task(self._work())

    @property
    def held(self) -> list[int]:
        return [*self._held]

    async def stop(self, grace: float) -> None:
        """What a receiver has been sent may finish. The rest is given back as it is."""
        self._stopping = True
        self.lanes.close()
        for patience in (grace, None):
            for held in self._held.values():
                if patience is None or not (held.sending and held.sending.under_way):
                    held.task.cancel()
            if tasks := [each.task for each in self._held.values()]:
                await asyncio.wait(tasks, timeout=patience)
        self._woken.set()
        await asyncio.wait([self._rounds])

    async def _work(self) -> None:
        settled = True
        while self._held or not self._stopping:
            await self._woken.wait()
            self._woken.clear()
            ended, self._ended = self._ended[:MOST_SETTLED], self._ended[MOST_SETTLED:]
            # Results that cannot be stored must not pile up: each is a repeat after a crash.
            wants = self.lanes.take_wants() if settled else {}
            paces = {lane: lane.pace for lane in wants}
            settled, claims = await asyncio.gather(self._settle(ended), self._claim(wants))
            self._start(wants, paces, claims)
            if settled or self._stopping:
                self._forget(ended)
            else:
                self._ended += ended
            if not ((settled and claims) or self._stopping):
                await asyncio.sleep(AFTER_FAILURE)
            if self._ended or (not wants and ended):
                self._woken.set()

    async def _settle(self, ended: list[_Held]) -> bool:
        if not ended:
            return True
        try:
            news = await self._store.settle([each.settlement for each in ended])
        except Exception as error:
            self._reports.failure(error)
            return False
        self._reports.tell(news)
        if news:
            self.lanes.due(notices.LANE)
        for each in ended:
            self._reports.count(each.lane.id, each.settlement)
        return True

    async def _claim(self, wants: dict[Lane, Want]) -> Claims | None:
        if not wants:
            return Claims()
        largest = min(LARGEST_INLINE, self._quotas.memory.read_size())
        by_id = {lane.id: want for lane, want in wants.items()}
        try:
            return await self._store.claim(by_id, largest, {*self._held})
        except Exception as error:
            self._reports.failure(error)
            return None

    def _start(
        self, wants: dict[Lane, Want], paces: dict[Lane, Pace | None], claims: Claims | None
    ) -> None:
        lanes, started = {lane.id: lane for lane in wants}, Counter[Lane]()
        for claimed in claims.claimed if claims else ():
            lane = lanes[claimed.lane]
            task = asyncio.create_task(self._deliver(lane, claimed))
            unsent = Settlement(claimed.seq, claimed.progress)
            held = self._held[claimed.seq] = _Held(lane, paces[lane], task, unsent)
            task.add_done_callback(partial(self._end, held))
            started[lane] += 1
        for lane, want in wants.items():
            wait = claims.next_due.get(lane.id, FOREVER) - self._store.now() if claims else 0
            self.lanes.answered(lane, want.most - started[lane], wait)

    def _end(self, held: _Held, task: "asyncio.Task[None]") -> None:
        held.sending = None
        self._woken.set()
        if not task.cancelled() and task.exception() is not None:
            log.error("internal error", exc_info=task.exception())
            del self._held[held.settlement.seq]  # it is tried again when its lease runs out
            self.lanes.free(held.lane, 1, FOREVER)
            return
        self._ended.append(held)
        verdict = held.settlement.verdict
        if verdict is not None and verdict.state is not State.WAITING:
            self.lanes.free(held.lane, 1, FOREVER)

    def _forget(self, ended: list[_Held]) -> None:
        """One that still waits has kept its slot until now, when it can be claimed again."""
        for held in ended:
            del self._held[held.settlement.seq]
            if (verdict := held.settlement.verdict) is None:
                self.lanes.free(held.lane, 1, 0)
            elif verdict.due_at is not None:
                self.lanes.free(held.lane, 1, verdict.due_at - self._store.now())

    async def _deliver(self, lane: Lane, claimed: Claimed) -> None:
        held = self._held[claimed.seq]
        if not await self._take_turn(lane) or not (sender := self.lanes.senders.get(lane.id.route)):
            return
        if self._store.now() >= claimed.progress.queued_at + sender.settings.lifetime:
            held.settlement.verdict = Verdict(State.DEAD, Reason.EXPIRED)
        elif (sending := sender.begin(claimed)) is None:
            held.settlement.verdict = Verdict(State.DEAD, Reason.DELETED)
        else:
            held.sending = sending
            await self._attempt(held, sender, sending, claimed)

    async def _take_turn(self, lane: Lane) -> bool:
        while lane.pace is not None and not lane.pace.rate.take(now := self._loop.time()):
            if (wait := lane.pace.rate.next_turn - now) > LONGEST_TURN:
                return False
            await asyncio.sleep(max(0.001, wait))
        return True

    async def _attempt(
        self, held: _Held, sender: Sender, sending: Sending, claimed: Claimed
    ) -> None:
        settlement, pace, sent = held.settlement, held.pace, self._loop.time()
        result, draw = await sending.run(), self._random.random()
        if sending.damaged:
            settlement.verdict = Verdict(State.DEAD, Reason.DAMAGED)
        elif result is not None:
            now = self._store.now()
            settlement.result = result
            settlement.verdict = decide(sender.settings, claimed.progress, result, now, draw)
            settlement.disables = claimed.endpoint if result.status == GONE else None
            if pace is not None:
                was_failing = pace.failing
                pace.note(result, sent, self._loop.time(), draw)
                if pace.failing != was_failing:
                    self._reports.outage(claimed.lane, result if pace.failing else None)
        if not sending.under_way and (pace is None or result is None):
            await asyncio.sleep(PAUSE)
