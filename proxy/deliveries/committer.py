"""The one thread that touches the store. All that piles up during a commit shares the next one."""

import asyncio
import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from proxy.deliveries.file import Damaged, StoreError
from proxy.deliveries.store import Store

log = logging.getLogger(__name__)

T = TypeVar("T")
Job = Callable[[], Any]

COMPLAIN_EVERY = 10.0


class Committer:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._loop = asyncio.get_running_loop()
        self._thread = ThreadPoolExecutor(1, "deliveries")
        self._jobs: dict[asyncio.Future[Any], Job] = {}
        self._working: asyncio.Task[None] | None = None
        self._damage: str | None = None
        self._quiet_until = float("-inf")

    def submit(self, job: Callable[[], T]) -> "asyncio.Future[T]":
        """Its result comes once it is on disk, or else `StoreError`."""
        future: asyncio.Future[T] = self._loop.create_future()
        self._jobs[future] = job
        # A job that nobody waits for is dropped, unless it has begun, and its memory with it.
        future.add_done_callback(lambda done: self._jobs.pop(done, None))
        if self._working is None:
            self._working = asyncio.create_task(self._work())
        return future

    def complain(self, error: str) -> None:
        """Logs a fault of the store, but not for each of the many requests that meet it."""
        if self._loop.time() >= self._quiet_until:
            self._quiet_until = self._loop.time() + COMPLAIN_EVERY
            log.error("delivery store failing", extra={"fields": {"error": error}})

    async def close(self) -> None:
        if self._working is not None:
            await asyncio.wait([self._working])
        self._thread.shutdown()
        self._store.close()

    async def _work(self) -> None:
        while self._jobs:
            jobs, self._jobs = self._jobs, {}
            results = await self._loop.run_in_executor(self._thread, self._commit, [*jobs.values()])
            for future, result in zip(jobs, results, strict=True):
                if isinstance(result, StoreError):
                    self.complain(str(result))
                if future.cancelled():
                    continue
                if isinstance(result, Exception):
                    future.set_exception(result)
                else:
                    future.set_result(result)
        self._working = None

    def _commit(self, jobs: list[Job]) -> list[object]:
        # Nothing more is promised to callers once the file has proved unable to keep it.
        if self._damage is not None:
            return [StoreError(self._damage) for _ in jobs]
        begun = False
        try:
            with self._store.transaction():
                begun = True
                return [job() for job in jobs]
        except Damaged as error:
            self._damage = str(error)
            return self._commit(jobs)
        except Exception as error:
            if not begun or len(jobs) == 1:
                return [error] * len(jobs)
        # One body that does not fit must not fail the others.
        return [self._commit([job])[0] for job in jobs]
