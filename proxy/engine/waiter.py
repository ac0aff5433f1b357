"""Standing in line at the gate, and holding what the gate grants."""

import asyncio
from collections import OrderedDict
from typing import TYPE_CHECKING, Self

from proxy.engine.attempt import Deadline, Permit
from proxy.engine.message import Request
from proxy.policy.outcome import Stop

if TYPE_CHECKING:
    from proxy.engine.circuit import Ticket
    from proxy.engine.route import Route

FOREVER = float("inf")


class Waiter:
    """The side of an `Exchange` that the gate deals with.

    A line is an ordered dictionary, so joining, leaving and taking from either end cost the same
    at any length. Whoever wakes a waiter puts its permit here at once, so that the permit is freed
    even if the waiter is cancelled before it runs.
    """

    route: "Route"
    request: Request
    deadline: Deadline | None

    eventful: bool  # something failed, waited or was hedged
    held = 0.0  # seconds spent in lines
    first_held: float | None = None  # by the breaker
    since = 0.0  # when it joined its present line

    permits: tuple[Permit, ...]
    ticket: "Ticket | None"  # one of the permits, if a circuit gave one

    _line: "OrderedDict[Self, None] | None" = None
    _woken: "asyncio.Future[Stop | None] | None" = None

    def time_left(self) -> float:
        return self.deadline.at - self.route.loop.time() if self.deadline else FOREVER

    async def wait_in(
        self, line: "OrderedDict[Self, None]", patience: float, too_long: Stop, first: bool = False
    ) -> Stop | None:
        """Until `wake`, which gives None, or until it must give up."""
        loop, waiting = self.route.loop, self.route.quotas.waiting
        if patience <= 0:
            return too_long
        if not waiting.take(1):
            return Stop.OVERLOADED
        if self.time_left() < patience:
            patience, too_long = self.time_left(), Stop.DEADLINE
        self.eventful, self.since, self._woken = True, loop.time(), loop.create_future()
        self.move_to(line)
        line.move_to_end(self, last=not first)
        timer = loop.call_later(patience, self.wake, too_long) if patience < FOREVER else None
        if self.request.body is not None:
            self.request.body.read_ahead()
        try:
            return await self._woken
        finally:
            if timer is not None:
                timer.cancel()
            self.move_to(None)
            self.held += loop.time() - self.since
            waiting.give_back(1)

    def move_to(self, line: "OrderedDict[Self, None] | None") -> None:
        if self._line is not None:
            self._line.pop(self, None)
        self._line = line
        if line is not None:
            line[self] = None

    def wake(self, stop: Stop | None = None) -> bool:
        """False if it has stopped waiting already, and so must not be given anything."""
        if self._woken is None or self._woken.done():
            return False
        self._woken.set_result(stop)
        return True

    def free_permits(self) -> None:
        permits, self.permits, self.ticket = self.permits, (), None
        for permit in permits:
            permit.free()
