"""Which lanes may send now, and how much.

A lane is the queue of one route or one endpoint, and a slot is its room for one attempt. A lane is
in memory only while it has work.
"""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import chain

from proxy.deliveries.pace import Pace
from proxy.deliveries.senders import Sender
from proxy.policy.durations import FOREVER
from proxy.policy.settings import Endpoints
from proxy.store.claiming import Want
from proxy.store.records import LaneId

MOST_CLAIMED = 256  # in one round
MOST_PACED = 4096  # attempts at all endpoints together


@dataclass(slots=True, eq=False)
class Lane:
    id: LaneId
    pace: Pace | None = None
    due_at: float = FOREVER  # by the event loop's clock, and as far as this proxy knows
    busy: int = 0
    asking: bool = False  # a claim for it is under way
    timer: asyncio.TimerHandle | None = None


class Lanes:
    def __init__(self, on_ready: Callable[[], object]) -> None:
        self.senders: Mapping[str, Sender] = {}
        self._on_ready = on_ready
        self._loop = asyncio.get_running_loop()
        self._all: dict[LaneId, Lane] = {}
        self._ready: dict[Lane, None] = {}
        self._new: list[Lane] = []  # those of them that go first, as they had no backlog
        self._busy = 0  # of lanes that have a pace

    def __len__(self) -> int:
        return len(self._all)

    def use(self, senders: Mapping[str, Sender]) -> None:
        old, self.senders = self.senders, senders
        for lane in [*self._all.values()]:
            if old.get(lane.id.route) is not senders.get(lane.id.route):
                lane.pace = self._new_pace(lane.id)
                self._review(lane)

    def due(self, id: LaneId, wait: float = 0) -> None:
        """Something in it is due in `wait` seconds."""
        at, lane = self._loop.time() + wait, self._all.get(id)
        if lane is None:
            lane = self._all[id] = Lane(id, self._new_pace(id), at)
            self._review(lane)
            if wait == 0 and lane in self._ready:
                self._new.append(lane)
        elif at < lane.due_at:
            lane.due_at = at
            self._review(lane)

    def start_afresh(self, id: LaneId) -> None:
        """What was learnt about its receiver no longer holds."""
        if (lane := self._all.get(id)) is not None:
            lane.pace, lane.due_at = lane.pace and lane.pace.afresh(), FOREVER
        self.due(id)

    def take_wants(self) -> dict[Lane, Want]:
        """Their slots are set aside until `answered`."""
        wants: dict[Lane, Want] = {}
        room, share = MOST_CLAIMED, max(2, MOST_CLAIMED // (len(self._ready) or 1))
        for lane in chain((each for each in self._new if each in self._ready), self._ready):
            if room <= 0:
                self._on_ready()
                break
            if lane in wants or (lane.id.endpoint and self._busy >= MOST_PACED):
                continue
            want = self._want(lane)
            want = wants[lane] = Want(max(0, min(room, share, want.most)), want.probe)
            room -= want.most
            self._occupy(lane, want.most)
        for lane in wants:
            del self._ready[lane]
            lane.due_at, lane.asking = FOREVER, True
        self._new = [each for each in self._new if each in self._ready]
        return wants

    def answered(self, lane: Lane, unused: int, wait: float) -> None:
        lane.asking = False
        self.free(lane, unused, wait)

    def free(self, lane: Lane, slots: int, wait: float) -> None:
        """`wait` is until something in it is due, as far as the caller knows."""
        self._occupy(lane, -slots)
        lane.due_at = min(lane.due_at, self._loop.time() + wait)
        self._review(lane)

    def close(self) -> None:
        self.use({})

    def _occupy(self, lane: Lane, slots: int) -> None:
        lane.busy += slots
        self._busy += slots if lane.id.endpoint else 0

    def _new_pace(self, id: LaneId) -> Pace | None:
        sender = self.senders.get(id.route)
        return Pace(sender.settings) if sender and isinstance(sender.settings, Endpoints) else None

    def _want(self, lane: Lane) -> Want:
        if lane.pace is not None:
            return lane.pace.want(lane.busy, self._busy)
        return Want(self.senders[lane.id.route].settings.concurrency - lane.busy)

    def _review(self, lane: Lane) -> None:
        """Puts it in line, sets its timer or forgets it. A busy one is reviewed as slots free."""
        if lane.timer is not None:
            lane.timer.cancel()
            lane.timer = None
        if lane.asking:
            return
        if lane.id.route not in self.senders:
            lane.due_at = FOREVER
        is_empty, turn = lane.due_at == FOREVER, lane.pace.next_turn if lane.pace else 0
        # An empty one is kept until its next turn, or a trickle of events would escape its pace.
        wait = (turn if is_empty else max(turn, lane.due_at)) - self._loop.time()
        if lane.busy and (is_empty or self._want(lane).most <= 0):
            self._ready.pop(lane, None)
        elif wait > 0:
            self._ready.pop(lane, None)
            lane.timer = self._loop.call_later(max(0.001, wait), self._review, lane)
        elif is_empty:
            self._ready.pop(lane, None)
            del self._all[lane.id]
        else:
            self._ready[lane] = None
            self._on_ready()
