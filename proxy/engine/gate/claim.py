"""One wait at the gate: what the gate needs to know, and what it has granted so far."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from proxy.message.quota import Quota
from proxy.policy.breaker.visit import Visit
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Line, Stop


class Permit(Protocol):
    def free(self) -> None: ...


class Undo(NamedTuple):
    """A permit that is just a function to call."""

    free: Callable[[], None]


# An ordered dictionary, so that joining, leaving and serving cost the same at any length.
Queue = OrderedDict["Claim", None]


@dataclass(slots=True, eq=False)
class Claim:
    """Whoever wakes it grants the permit at once, so that a cancellation cannot lose the permit."""

    loop: asyncio.AbstractEventLoop
    room: Quota  # limits.waiting
    time_left: Callable[[], float]
    on_wait: Callable[[Line], None]
    visit: Visit | None  # None on a route with no breaker
    retry: int
    slot_patience: float
    rate_patience: float
    hurried: bool = False  # it has a fallback, and does not wait for an open breaker

    held: float = field(default=0, init=False)  # seconds, in all queues
    paced: float = field(default=0, init=False)  # the part of them under the rate limit
    waited: bool = field(default=False, init=False)
    permits: tuple[Permit, ...] = field(default=(), init=False)
    _woken: "asyncio.Future[Stop | None] | None" = field(default=None, init=False)

    def grant(self, permit: Permit) -> None:
        self.permits += (permit,)

    def free(self) -> None:
        permits, self.permits = self.permits, ()
        for permit in permits:
            permit.free()

    def wake(self, stop: Stop | None = None) -> bool:
        """False if it has stopped waiting already, and so must not be granted anything."""
        if self._woken is None or self._woken.done():
            return False
        self._woken.set_result(stop)
        return True

    async def wait(
        self, line: Line, patience: float = FOREVER, too_long: Stop = Stop.DEADLINE
    ) -> Stop | None:
        """Until `wake`, or until it must give up."""
        if patience <= 0:
            return too_long
        if not self.room.take(1):
            return Stop.OVERLOADED
        if self.time_left() < patience:
            patience, too_long = self.time_left(), Stop.DEADLINE
        loop = self.loop
        self.waited, self._woken, began = True, loop.create_future(), loop.time()
        timer = loop.call_later(patience, self.wake, too_long) if patience < FOREVER else None
        self.on_wait(line)
        try:
            return await self._woken
        finally:
            if timer is not None:
                timer.cancel()
            self.held += loop.time() - began
            self.room.give_back(1)

    async def wait_for_slot(self, line: Line, queue: Queue) -> Stop | None:
        queue[self] = None
        try:
            return await self.wait(line, self.slot_patience, Stop.OVERLOADED)
        finally:
            queue.pop(self, None)

    async def wait_for_turn(self, queue: Queue) -> Stop | None:
        queue[self], before = None, self.held
        queue.move_to_end(self, last=not self.retry)  # a retry has waited once already
        try:
            return await self.wait(
                Line.RATE_LIMIT, self.rate_patience - self.paced, Stop.RATE_LIMIT
            )
        finally:
            queue.pop(self, None)
            self.paced += self.held - before
