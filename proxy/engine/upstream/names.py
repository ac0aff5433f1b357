"""Following a name: it is looked up in the background, and its last answer is kept."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Protocol

from proxy.engine.upstream.replica import Place
from proxy.policy.durations import FOREVER

# Kubernetes answers for 5 s at a time, and a change should take effect within 10 s.
LOOK_UP_EVERY = 4.0
# While connections fail, since the upstream may have moved. A burst of them makes one lookup.
HURRIED = 0.25


class Resolver(Protocol):
    """For one name. It may outlive a reload, and then its last answer does too."""

    places: Sequence[Place]

    async def look_up(self) -> bool:
        """Gives whether there was an answer. If not, `places` stay as they are."""


class Name:
    def __init__(self, resolver: Resolver, looked_up: Callable[[bool], object]) -> None:
        """`looked_up` is told of each lookup's end, and whether `failing` has changed."""
        self.resolver = resolver
        self.failing = False
        self._looked_up = looked_up
        self._loop = asyncio.get_running_loop()
        self._following = False
        self._lookup: asyncio.Task[None] | None = None
        self._ended_at = -FOREVER
        self._timer: asyncio.TimerHandle | None = None
        self._due_at = FOREVER
        self._waiters: dict[Callable[[], object], None] = {}

    def follow(self) -> None:
        self._following = True
        self.hurry()

    def stop(self) -> None:
        """From here on it is looked up only for those who wait."""
        self._following = False
        if not self._waiters:
            for pending in (self._timer, self._lookup):
                if pending is not None:
                    pending.cancel()
            self._timer, self._lookup, self._due_at = None, None, FOREVER

    def hurry(self) -> None:
        self._look_up_by(self._ended_at + HURRIED)

    def after_lookup(self, callback: Callable[[], object]) -> Callable[[], object]:
        """Calls back once, when a lookup next ends. Gives a way to withdraw."""
        self._waiters[callback] = None
        self.hurry()
        return lambda: self._waiters.pop(callback, None)

    def _look_up_by(self, at: float) -> None:
        """A slow lookup is never given up or doubled: its answer is the soonest there can be."""
        if self._lookup is None and at < self._due_at:
            if self._timer is not None:
                self._timer.cancel()
            self._due_at = at
            self._timer = self._loop.call_later(max(0, at - self._loop.time()), self._begin)

    def _begin(self) -> None:
        self._timer, self._due_at = None, FOREVER
        self._lookup = self._loop.create_task(self._look_up())

    async def _look_up(self) -> None:
        was_failing, self.failing = self.failing, not await self.resolver.look_up()
        self._lookup, self._ended_at = None, self._loop.time()
        if self._following:
            self._look_up_by(self._ended_at + LOOK_UP_EVERY)
        self._looked_up(self.failing != was_failing)
        waiters, self._waiters = self._waiters, {}
        for callback in waiters:
            callback()
