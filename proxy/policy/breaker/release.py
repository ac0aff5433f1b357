"""The backlog, and how many attempts may be in flight while it is let through.

The limit grows with each prompt answer. An upstream objects in one of two ways: it queues, so its
answers slow down and the limit shrinks by steps, or it fails, and the limit is cut.
"""

from collections import OrderedDict

from proxy.policy.breaker.latency import MEMORY, UsualLatency, slow_after
from proxy.policy.breaker.ramp import Ramp
from proxy.policy.breaker.visit import Failed, Visit
from proxy.policy.durations import FOREVER

# As TCP's first window: enough to grow from, and little for any server.
FIRST_SIZE = 10
# A failure cuts the limit to this share of what was in flight. The rest is for new callers.
CUT = 0.75
# What a slow answer takes off the limit, and what a whole round of answers adds after a cut.
STEP = 0.5
# After timeouts, answers may take this share of the time to spare. The rest is their margin.
AIM = 0.5


class Release:
    def __init__(self, usual: UsualLatency) -> None:
        self.backlog: OrderedDict[Visit, None] = OrderedDict()
        self._usual = usual
        self._levels: dict[Visit, int] = {}  # how many were in flight as each went, with it
        self.begin(None, -FOREVER)
        self.active = False

    def begin(self, last: Failed | None, now: float, ramp: Ramp | None = None) -> None:
        self.active, self.overloaded = True, False
        self.cause = last if last and last.unanswered else None
        self._size: float = FIRST_SIZE
        self._moved_at = now  # when it last let a held caller through
        self._unloaded = 0.0  # the time for an answer that does not queue
        self._fails_at = FOREVER  # the fewest in flight at which an attempt has failed
        self.ramp = ramp

    @property
    def next_at(self) -> float:
        """When the ramp lets one go that has only that to wait for."""
        has_room = len(self._levels) + 1 <= self._size
        return self.ramp.next_at if self.ramp and self.backlog and has_room else FOREVER

    @property
    def is_full(self) -> bool:
        """Whether the backlog has taken the room that a new caller would have had."""
        return bool(self.backlog) and len(self._levels) + 1 >= self._fails_at

    def next_out(self, now: float) -> Visit | None:
        """After timeouts the newest goes first, as the oldest are about to give up."""
        if not self.backlog and now >= self._moved_at + MEMORY:
            self.active, self.overloaded, self.cause = False, False, None
        if not self.backlog or len(self._levels) + 1 > self._size:
            return None
        if self.ramp is not None:
            if now < self.ramp.next_at:
                return None
            self.ramp.take()
        self._moved_at = now
        return next(reversed(self.backlog) if self.cause else iter(self.backlog))

    def count(self, visit: Visit) -> None:
        if self.active:
            self._levels[visit] = len(self._levels) + 1

    def uncount(self, visit: Visit) -> int:
        return self._levels.pop(visit, 0)

    def answered(self, visit: Visit, latency: float) -> None:
        if not (level := self.uncount(visit)):
            return
        # `fitting` is the number in flight at which answers would queue for just `aim` seconds.
        if level <= FIRST_SIZE:  # so few cause no queue, and the upstream may just be slower now
            self._unloaded = latency
        prompt = slow_after(self._usual.value or latency)
        spare = (self.cause.waited if self.cause else slow_after(self._unloaded)) - self._unloaded
        aim, queued = max(prompt - self._unloaded, AIM * spare), latency - self._unloaded
        fitting = level * aim / queued if queued > 0 else FOREVER  # a queue grows with the load
        if CUT * level >= self._fails_at:  # so that failure was not for the load
            self._fails_at = FOREVER
        self._size = max(self._size, min(level, fitting, CUT * self._fails_at))
        if self._size > fitting and queued > aim:
            self._size = max(1, self._size - STEP)
        elif self.backlog and self._size < fitting:
            self._size += 1 if self._fails_at == FOREVER else STEP / self._size
        lasting = self.overloaded and bool(self.backlog)
        self.overloaded = self.cause is not None and (latency > prompt or lasting)

    def failed(self, visit: Visit, failed: Failed) -> None:
        if not (level := self.uncount(visit)):
            return
        if failed.unanswered and not (self.cause and self.cause.waited < failed.waited):
            self.cause = failed
        self._fails_at = min(self._fails_at, level)
        self._size = max(1, min(self._size, CUT * level))
