"""How many new streams a turn of the event loop takes on, from all callers together.

One read can bring thousands of requests. If all were begun at once, they would also connect and be
answered at once, and everyone else would wait for each of those long turns.
"""

import asyncio
from functools import lru_cache

from proxy.wire.batching import batcher_of

NEW_STREAMS = 128
AT_LEAST = 2  # for each connection, so that a quiet one never waits behind the busy ones


class Turn:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.behind = 0  # connections that have left frames for a later turn
        self._opened = 0
        self._batcher = batcher_of(loop)

    def share(self) -> int:
        """How many streams one connection may open now."""
        share = min(NEW_STREAMS - self._opened, NEW_STREAMS // (self.behind + 1))
        return share if share > AT_LEAST else AT_LEAST

    def count(self, opened: int) -> None:
        if not self._opened:
            self._batcher.step(self._begin_next)
        self._opened += opened

    def _begin_next(self) -> None:
        self._opened = 0


@lru_cache(1)
def turn_of(loop: asyncio.AbstractEventLoop) -> Turn:
    return Turn(loop)
