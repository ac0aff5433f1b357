"""SQLite, on one thread that writes and one that reads."""

import asyncio
import contextlib
import json
import re
import shutil
import sqlite3
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from proxy.policy.settings import KIB
from proxy.store import sqlite_file as file
from proxy.store.batches import Batches
from proxy.store.database import Job, Row

T = TypeVar("T")

PROXYS_PATIENCE, COMMANDS_PATIENCE = 5.0, 30.0  # for another process that is writing
DISK_RESERVE = 256 * KIB  # on a full disk no delivery could be marked as done


class Sqlite:
    shared = False

    def __init__(
        self, name: str, serving: bool = True, wall: Callable[[], float] = time.time
    ) -> None:
        """Raises `StoreError`."""
        patience = PROXYS_PATIENCE if serving else COMMANDS_PATIENCE
        with file.explained(Path(name)), contextlib.ExitStack() as stack:
            path = self._path = Path(name).resolve()
            if serving:
                stack.enter_context(file.ready_for_proxy(path))
            else:
                file.ready_for_command(path)
            self._writer = stack.enter_context(contextlib.closing(_Session(path, patience, wall)))
            self._reader = stack.enter_context(contextlib.closing(_Session(path, patience, wall)))
            self._close = stack.pop_all().close
        self.name = str(path)
        self._jobs: Batches[Job[Any], Any] = Batches(self._commit)
        self._damage: file.Damaged | None = None

    async def write(self, job: Job[T]) -> T:
        result: T = await self._jobs.submit(job)
        return result

    async def read(self, job: Job[T]) -> T:
        result: T = (await self._run(self._reader, "BEGIN", [job]))[0]
        return result

    async def close(self) -> None:
        await self._jobs.finish()
        self._close()

    async def _commit(self, jobs: list[Job[Any]]) -> list[Any]:
        # Nothing more is promised to callers once the file has proved unable to keep it.
        if self._damage is not None:
            raise self._damage.with_traceback(None)
        return await self._run(self._writer, "BEGIN IMMEDIATE", jobs)

    async def _run(self, session: "_Session", begin: str, jobs: list[Job[Any]]) -> list[Any]:
        try:
            with file.explained(self._path):
                loop = asyncio.get_running_loop()
                return await loop.run_in_executor(session.thread, session.run, begin, jobs)
        except file.Damaged as damage:
            self._damage = damage
            raise


class _Session:
    """Its coroutines never wait, so a job runs to its end in one go."""

    def __init__(self, path: Path, patience: float, wall: Callable[[], float]) -> None:
        self.thread = ThreadPoolExecutor(1, "store")
        self._path = path
        self._db = file.connect(path, patience)
        self._db.create_function("wall_time", 0, wall)
        self._page_size: int = self._db.execute("PRAGMA page_size").fetchone()[0]
        self._cramped = False

    def close(self) -> None:
        self.thread.shutdown()
        self._db.close()

    def run(self, begin: str, jobs: list[Job[Any]]) -> list[Any]:
        if self._cramped:  # the log may be what fills the disk
            with contextlib.suppress(sqlite3.OperationalError):
                self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        self._db.execute(begin)
        self._cramped = False
        try:
            with self._db:
                return [self._result_of(job) for job in jobs]
        except sqlite3.OperationalError:
            self._cramped = True
            raise

    async def rows(self, sql: str, *arguments: object) -> Sequence[Row]:
        values = [json.dumps(x) if isinstance(x, list | tuple) else x for x in arguments]
        return self._db.execute(_translated(sql), values).fetchall()

    async def each(self, sql: str, arguments: Sequence[Row]) -> Sequence[Row]:
        sql = _translated(sql)
        if sql.startswith(("SELECT", "WITH")):
            return [row for values in arguments for row in self._db.execute(sql, values)]
        if arguments:
            self._db.executemany(sql, arguments)
        return ()

    async def piece_of_body(self, seq: int, offset: int, size: int) -> bytes:
        if not await self.rows("SELECT 1 FROM requests WHERE seq = $1", seq):
            return b""
        with self._db.blobopen("requests", "body", seq, readonly=True) as body:
            body.seek(min(offset, len(body)))
            return body.read(size)

    def room(self, max_size: int) -> tuple[float, float]:
        query = "SELECT * FROM pragma_page_count, pragma_freelist_count"
        size, spare = (pages * self._page_size for pages in self._db.execute(query).fetchone())
        log = file.size_of(file.beside(self._path, "wal"))
        free = shutil.disk_usage(self._path.parent).free + spare - log - DISK_RESERVE
        self._cramped = free < DISK_RESERVE
        return max_size - size + spare, free / 2  # it goes to the log first, and then to the file

    def _result_of(self, job: Job[T]) -> T:
        try:
            job(self).send(None)
        except StopIteration as end:
            result: T = end.value
            return result
        raise RuntimeError("a job has awaited something other than its session")


@lru_cache(256)
def _translated(sql: str) -> str:
    """From PostgreSQL's dialect. With one writer at a time, no row needs a lock."""
    sql = re.sub(r"= ANY\((\$\d+)\)", r"IN (SELECT value FROM json_each(\1))", sql)
    return re.sub(r"FOR UPDATE( SKIP LOCKED)?", "", sql).replace("$", "?")
