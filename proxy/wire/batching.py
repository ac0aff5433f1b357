"""Work that is done together at the end of a turn of the event loop.

Code that alternates with system calls runs on cold caches, and a peer that is woken for each
message costs more than one that finds several. So a turn first reads all its sockets, then takes
each request one step further, and then writes.
"""

import asyncio
from collections.abc import Callable
from functools import lru_cache


class Batcher:
    """A step that is added during the steps waits for the next turn, so nobody can hog one."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._due = False
        self._steps: list[Callable[[], None]] = []
        self._writes: list[tuple[Callable[[bytes], None], bytes]] = []

    def step(self, step: Callable[[], None]) -> None:
        self._steps.append(step)
        if not self._due:
            self._due = True
            self._loop.call_soon(self._flush)

    def post(self, write: Callable[[bytes], None], data: bytes) -> None:
        self._writes.append((write, data))
        if not self._due:
            self._due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        steps, self._steps = self._steps, []
        for step in steps:
            try:
                step()
            except Exception as error:
                self._report(error)
        writes, self._writes = self._writes, []
        for write, data in writes:
            try:
                write(data)
            except Exception as error:
                self._report(error)
        self._due = bool(self._steps or self._writes)
        if self._due:
            self._loop.call_soon(self._flush)

    def _report(self, error: Exception) -> None:
        self._loop.call_exception_handler({"message": "internal error", "exception": error})


@lru_cache(1)
def batcher_of(loop: asyncio.AbstractEventLoop) -> Batcher:
    return Batcher(loop)
