"""How many attempts may be in flight while held callers are let through.

The limit grows with each prompt answer. An upstream objects in one of two ways: it queues, so its
answers slow down and the limit shrinks by steps, or it fails, and the limit is cut.
"""

from proxy.policy.breaker.latency import slow_after
from proxy.policy.durations import FOREVER

# As TCP's first window: enough to grow from, and little for any server.
FIRST_SIZE = 10
# A failure cuts the limit to this share of what was in flight. The rest is for new callers.
CUT = 0.75
CREEP = 0.25
SHRINK = 0.5
AIM = 1 / 3


class Limit:
    def __init__(self, usual: float, now: float) -> None:
        self.size: float = FIRST_SIZE
        self.in_flight = 0
        self.overloaded = False  # new callers are under the limit too
        self.moved_at = now  # when it last let a held caller through
        self.timeout = FOREVER  # what the attempts that went unanswered had been given
        self._usual = usual
        self._quickest = FOREVER
        self._wall = FOREVER  # the fewest in flight at which an attempt has failed

    @property
    def has_room(self) -> bool:
        return self.in_flight + 1 <= self.size

    def answered(self, level: int, latency: float, is_wanted: bool) -> None:
        if level <= FIRST_SIZE:
            self._quickest = min(self._quickest, latency)
        usual = max(self._usual, self._quickest if self._quickest < FOREVER else 0)
        aim = slow_after(usual) if self.timeout == FOREVER else usual + AIM * (self.timeout - usual)
        fitting = level * aim / latency if latency else FOREVER
        if level >= self._wall:  # so that failure was not for the load
            self._wall = FOREVER
        if self._wall == FOREVER:
            self.size = max(self.size, min(level, fitting))
        if self.size > fitting and latency > aim:
            self.size = max(1, self.size - SHRINK)
        elif is_wanted and self.size < fitting:
            self.size += 1 if self._wall == FOREVER else CREEP / self.size
        slow = latency > min(aim, slow_after(usual))
        self.overloaded = self.timeout < FOREVER and (slow or (self.overloaded and is_wanted))

    def failed(self, level: int, patience: float) -> None:
        self.timeout = min(self.timeout, patience)
        self._wall = min(self._wall, level)
        self.size = max(1, min(self.size, CUT * level))
