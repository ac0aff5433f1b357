"""Telling the proxy's own slowness from the upstream's.

A process that is stopped, throttled or swamped finds out in one way: its timers fire late. So
whatever times an upstream does so in short steps, and the time by which a step is late is ours.
`Timer` gives that time back to the upstream, and `Lag` adds it up for those who judge latencies.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from functools import lru_cache, partial

# A step that is later than this shows a stall. Less is the noise of any busy event loop.
LATE = 0.01
# Each step takes a turn of the loop, and a handshake through a forward proxy needs about a dozen.
STEPS = 16
# A stall that fits between two beats goes unseen, so they are closer than the breaker's margin for
# noise. It is also no divisor of the 100 ms in which Linux deals out a CPU limit.
BEAT = 0.03


class Timer:
    """A timeout on which any stall counts as one step, and which is the plain one without stalls.

    It never fires straight after a stall, when the answer may be lying unread.
    """

    __slots__ = ("_callback", "_due", "_handle", "_loop", "_may_extend", "_step")

    def __init__(
        self, loop: asyncio.AbstractEventLoop, seconds: float, callback: Callable[[], object]
    ) -> None:
        self._loop = loop
        self._callback = callback
        self._step = seconds / STEPS if seconds > STEPS * LATE else LATE
        self._may_extend = True
        now = loop.time()
        self._due = now + seconds
        self._take_step(now)

    def cancel(self) -> None:
        self._handle.cancel()

    def _take_step(self, now: float) -> None:
        at = now + self._step
        at = at if at < self._due else self._due  # a healthy request comes this way; `min` is slow
        self._handle = self._loop.call_later(at - now, self._stepped, at)

    def _stepped(self, at: float) -> None:
        now, last = self._loop.time(), at >= self._due
        if now - at > LATE:
            self._due += now - at
            if last and self._may_extend:
                self._due, self._may_extend, last = now + self._step, False, False
        if last:
            self._callback()
        else:
            self._take_step(now)


@contextlib.asynccontextmanager
async def within(seconds: float | None) -> AsyncIterator[None]:
    """`asyncio.timeout`, on a `Timer`."""
    async with asyncio.timeout(None) as timeout:
        expire = partial(timeout.reschedule, 0)
        timer = None if seconds is None else Timer(asyncio.get_running_loop(), seconds, expire)
        try:
            yield
        finally:
            if timer is not None:
                timer.cancel()


class Lag:
    """A running total of stalls, in seconds. An idle proxy keeps none, and is not woken for it."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._users = 0
        self._total = 0.0
        self._beating = False
        self._beat_at = self._late_at = 0.0

    def total(self, now: float) -> float:
        """A stall may have begun at any time since the last beat, so all of that time counts."""
        return self._total if now < self._late_at else self._total + now - self._beat_at

    def begin(self, now: float) -> float:
        """Keeps the total up until `end`. Both give the total."""
        self._users += 1
        if not self._beating:
            self._beating = True
            self._await_beat(self._loop.time())
        return self._total if now < self._late_at else self.total(now)

    def end(self, now: float) -> float:
        self._users -= 1
        return self._total if now < self._late_at else self.total(now)

    def _await_beat(self, now: float) -> None:
        self._beat_at, self._late_at = now, now + BEAT + LATE
        self._loop.call_later(BEAT, self._beat)

    def _beat(self) -> None:
        self._total = self.total(now := self._loop.time())
        self._beating = self._users > 0
        if self._beating:
            self._await_beat(now)


@lru_cache(1)
def lag_of(loop: asyncio.AbstractEventLoop) -> Lag:
    return Lag(loop)
