"""What a running proxy does to its store. It all blocks, and so runs on the committer's thread.

A delivery that is being sent stays `waiting` here, so after a crash there is nothing to repair.
"""

import contextlib
import json
import shutil
import sqlite3
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from pathlib import Path

from proxy.deliveries import file
from proxy.deliveries.identity import Identity
from proxy.deliveries.parcel import Parcel
from proxy.deliveries.schedule import Progress, Result, Verdict
from proxy.deliveries.schema import State
from proxy.policy.settings import KIB

PATIENCE = 5.0
AT_ONCE = 250  # rows in one step of housekeeping, which callers may be waiting behind
OVERHEAD = 400  # of a delivery's rows and index entries
DISK_RESERVE = 256 * KIB


class Declined(Enum):
    KEY_REUSED = auto()
    MAX_SIZE = auto()
    DISK_FULL = auto()


@dataclass(slots=True)
class Due:
    seq: int
    progress: Progress
    parcel: Parcel


@dataclass(slots=True)
class Totals:
    counts: dict[str, int] = field(default_factory=dict)  # by state
    oldest: float | None = None  # when the delivery that has waited longest was queued


class Store:
    def __init__(self, name: str, max_size: int) -> None:
        """Raises `StoreError`."""
        self.max_size = max_size
        with file.explained(Path(name)), contextlib.ExitStack() as stack:
            self.path = Path(name).resolve()
            stack.enter_context(file.claim(self.path))
            self._db = stack.enter_context(contextlib.closing(file.connect(self.path, PATIENCE)))
            self._page_size: int = self._db.execute("PRAGMA page_size").fetchone()[0]
            self.totals = self._count()  # as of the last transaction; any thread may read it
            self.close = stack.pop_all().close
        self._used = self._disk_room = 0
        self._cramped = False

    @contextlib.contextmanager
    def transaction(self) -> Iterator[None]:
        """What is done within it is on disk when it ends. Raises `StoreError`."""
        with file.explained(self.path):
            if self._cramped:
                with contextlib.suppress(sqlite3.OperationalError):
                    self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")
            self._db.execute("BEGIN IMMEDIATE")
            self._cramped = True
            with self._db:
                self._measure()
                yield
                totals = self._count()
            self.totals, self._cramped = totals, self._disk_room < DISK_RESERVE

    def add(
        self, route: str, parcel: Parcel, identity: Identity | None, now: float
    ) -> str | Declined:
        """Gives the id, which for a repeat is that of the earlier request."""
        db, (key, fingerprint) = self._db, identity or (None, None)
        if key is not None:
            earlier = db.execute("SELECT id, fingerprint FROM deliveries WHERE key = ?", [key])
            for id, known in earlier.fetchall():
                return str(id) if known == fingerprint else Declined.KEY_REUSED
        cost = len(parcel.head) + len(parcel.body) + len(parcel.path) + OVERHEAD
        if self._used + cost > self.max_size:
            return Declined.MAX_SIZE
        if 2 * cost > self._disk_room:  # it goes to the log first, and then to the file
            return Declined.DISK_FULL
        self._used += cost
        self._disk_room -= 2 * cost
        about = parcel.id, route, parcel.method, parcel.path, len(parcel.body), key, fingerprint
        seq = db.execute(
            """INSERT INTO deliveries
               (id, route, method, path, size, key, fingerprint, accepted_at, queued_at, due_at)
               VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)""",
            (*about, now, now, now),
        ).lastrowid
        caller = parcel.peer, parcel.forwarded, parcel.chunked
        db.execute(
            "INSERT INTO requests VALUES (?, ?, ?, ?, ?, ?, ?)",
            (seq, *caller, parcel.checksum, parcel.head, parcel.body),
        )
        return parcel.id

    def expire(self, route: str, queued_before: float, busy: Collection[int], now: float) -> int:
        """Makes dead letters of up to AT_ONCE deliveries, and gives their number."""
        return self._db.execute(
            """UPDATE deliveries
               SET state = 'dead', reason = 'expired', due_at = NULL, finished_at = ?
               WHERE seq IN (SELECT seq FROM deliveries INDEXED BY by_age
                             WHERE route = ? AND state = 'waiting' AND queued_at <= ?
                             AND seq NOT IN (SELECT value FROM json_each(?)) LIMIT ?)""",
            (now, route, queued_before, json.dumps(list(busy)), AT_ONCE),
        ).rowcount

    def due(
        self, route: str, busy: Collection[int], most: int, room: int, now: float
    ) -> tuple[list[Due], float | None]:
        """Up to `most` with bodies that fit `room`, and when the next is due, if that is later."""
        next_due, chosen = None, []
        for seq, due_at, size in self._db.execute(
            """SELECT seq, due_at, size FROM deliveries INDEXED BY by_due
               WHERE route = ? AND state = 'waiting'
               AND seq NOT IN (SELECT value FROM json_each(?)) ORDER BY due_at LIMIT ?""",
            (route, json.dumps(list(busy)), most),
        ).fetchall():
            if due_at > now:
                next_due = due_at
                break
            if (room := room - size) < 0:
                break
            chosen.append(seq)
        # A request that has gone missing reads as an empty one, which fails its checksum.
        rows = self._db.execute(
            """SELECT seq, queued_at, attempts, failures, last_wait, id, method, path,
                      peer, forwarded, chunked, checksum,
                      CAST(ifnull(head, '') AS BLOB), CAST(ifnull(body, '') AS BLOB)
               FROM deliveries LEFT JOIN requests USING (seq)
               WHERE seq IN (SELECT value FROM json_each(?))""",
            [json.dumps(chosen)],
        )
        return [Due(row[0], Progress(*row[1:5]), Parcel(*row[5:])) for row in rows], next_due

    def record(
        self, seq: int, progress: Progress, result: Result | None, verdict: Verdict, now: float
    ) -> None:
        """A `drop` or `retry` that came during the attempt stands, unless the attempt worked."""
        if result is not None:
            self._db.execute(
                """INSERT INTO attempts
                   SELECT seq, attempts + 1, ?, ?, ? FROM deliveries WHERE seq = ?""",
                (result.at, result.duration, str(result.status or result.error), seq),
            )
        finished_at = None if verdict.state is State.WAITING else now
        outcome = verdict.state, verdict.reason, verdict.due_at, finished_at, verdict.wait
        self._db.execute(
            """UPDATE deliveries
               SET state = ?1, reason = ?2, due_at = ?3, finished_at = ?4, last_wait = ?5,
                   failures = failures + (?1 != 'delivered')
               WHERE seq = ?6 AND (queued_at = ?7 OR ?1 = 'delivered')""",
            (*outcome, seq, progress.queued_at),
        )

    def purge(self, finished_before: float) -> int:
        """Removes up to AT_ONCE finished deliveries, and gives their number."""
        return self._db.execute(
            """DELETE FROM deliveries
               WHERE seq IN (SELECT seq FROM deliveries WHERE finished_at <= ? LIMIT ?)""",
            (finished_before, AT_ONCE),
        ).rowcount

    def _measure(self) -> None:
        """Some of the disk is held back: on a full one no delivery could be marked as done."""
        pages, spare = self._db.execute(
            "SELECT * FROM pragma_page_count, pragma_freelist_count"
        ).fetchone()
        self._used = (pages - spare) * self._page_size
        free = shutil.disk_usage(self.path.parent).free + spare * self._page_size
        self._disk_room = free - file.size_of(file.beside(self.path, "wal")) - DISK_RESERVE

    def _count(self) -> dict[str, Totals]:
        totals: dict[str, Totals] = {}
        for route, state, count, oldest in self._db.execute(
            """SELECT route, state, count, (SELECT min(queued_at) FROM deliveries
                                            WHERE route = totals.route AND state = 'waiting')
               FROM totals WHERE count > 0"""
        ):
            totals.setdefault(route, Totals(oldest=oldest)).counts[state] = count
        return totals
