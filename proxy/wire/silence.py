"""The limit on a connection's silence: `timeout.idle` while it is in use, `pool_idle` between."""

import asyncio
from collections.abc import Callable
from functools import partial

from proxy.engine.lag import Timer
from proxy.policy.durations import FOREVER

# Only this last share of a silence is timed by a `Timer`. That is enough to read what has come
# during a stall, and a connection that is never so quiet does not pay for the steps.
LAST_SHARE = 0.25
FIRST_SHARE = 1 - LAST_SHARE


class Silence:
    """One timer serves all requests: it looks at the time when it fires, and is set again."""

    def __init__(
        self,
        loop: asyncio.AbstractEventLoop,
        heard_at: Callable[[], float],
        too_long: Callable[[], object],
    ) -> None:
        self._loop = loop
        self._heard_at = heard_at
        self._too_long = too_long
        self._limit = FOREVER
        self._timer: asyncio.TimerHandle | Timer | None = None
        self._looks_at = FOREVER

    def allow(self, seconds: float, now: float) -> None:
        self._limit = seconds
        if now + seconds * FIRST_SHARE < self._looks_at:
            self._look_at(now + seconds * FIRST_SHARE)

    def stop(self) -> None:
        self._look_at(FOREVER)

    def _look_at(self, at: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._looks_at = at
        self._timer = self._loop.call_at(at, self._look) if at < FOREVER else None

    def _look(self) -> None:
        heard_at, rest = self._heard_at(), self._limit * LAST_SHARE
        at = heard_at + self._limit * FIRST_SHARE
        if self._loop.time() < at - 0.001:
            self._look_at(at)
        else:
            self._looks_at = FOREVER  # so that `allow` takes the timer back
            self._timer = Timer(self._loop, rest, partial(self._look_last, heard_at))

    def _look_last(self, heard_at: float) -> None:
        if self._heard_at() > heard_at or self._limit == FOREVER:
            self._look()
        else:
            self._too_long()
