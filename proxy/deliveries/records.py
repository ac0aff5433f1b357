"""The store as the `deliveries` command sees it, beside a running proxy or without one.

It never reads a request, so it cannot show one. It works in short steps, so a proxy never waits.
"""

import contextlib
import sqlite3
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from proxy.deliveries import file
from proxy.deliveries.schema import State

PATIENCE = 30.0
STEP = 500
BREATHER = 0.02  # between steps that write, as SQLite's lock has no queue

Record = dict[str, Any]

_COLUMNS = """seq, id, route, state, reason, method, path, size, accepted_at,
    due_at AS next_attempt_at, finished_at, attempts AS attempt_count,
    (SELECT result FROM attempts WHERE seq = deliveries.seq AND number = deliveries.attempts)
    AS last_result"""
_REQUEUE = """UPDATE deliveries SET state = 'waiting', reason = NULL, finished_at = NULL,
    queued_at = :now, due_at = :now, failures = 0, last_wait = NULL"""


class BadId(Exception):
    """Its text is one line for the user."""


@contextlib.contextmanager
def open_records(name: str) -> Iterator["Records"]:
    """Raises `StoreError`, also for what goes wrong within."""
    with file.explained(Path(name)):
        path = Path(name).resolve()
        file.check(path)
        with contextlib.closing(file.connect(path, PATIENCE)) as db:
            db.row_factory = sqlite3.Row
            yield Records(db)


class Records:
    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db

    def totals(self, route: str | None) -> dict[tuple[str, str], int]:
        """By route and state."""
        rows = self._db.execute(
            "SELECT * FROM totals WHERE count > 0 AND route = ifnull(?, route)", [route]
        )
        return {(row["route"], row["state"]): row["count"] for row in rows}

    def newest_first(self, route: str | None, state: str | None) -> Iterator[Record]:
        before = 2**63 - 1
        while rows := self._db.execute(
            f"""SELECT {_COLUMNS} FROM deliveries
                WHERE seq < ? AND route = ifnull(?, route) AND state = ifnull(?, state)
                ORDER BY seq DESC LIMIT ?""",
            (before, route, state, STEP),
        ).fetchall():
            for record in map(dict, rows):
                before = record.pop("seq")
                yield record

    def show(self, id: str) -> Record:
        record = self._find(id)
        attempts = self._db.execute(
            "SELECT number, at, duration, result FROM attempts WHERE seq = ? ORDER BY number",
            [record.pop("seq")],
        )
        return {**record, "attempts": [dict(each) for each in attempts]}

    def retry(self, ids: Sequence[str], now: float) -> None:
        """All or none."""
        with self._writing():
            for id in ids:
                if self._find(id)["state"] == State.DELIVERED:
                    raise BadId(f"{id} was delivered, and its request is no longer stored")
                self._db.execute(f"{_REQUEUE} WHERE id = :id", {"id": id, "now": now})

    def retry_dead(self, route: str | None, now: float) -> list[str]:
        ids: list[str] = []
        after = 0  # one that dies again meanwhile is not picked twice
        while rows := self._db.execute(
            """SELECT seq, id FROM deliveries
               WHERE seq > ? AND state = 'dead' AND route = ifnull(?, route)
               ORDER BY seq LIMIT ?""",
            (after, route, STEP),
        ).fetchall():
            with self._writing():
                for after, id in rows:
                    requeue = f"{_REQUEUE} WHERE seq = :seq AND state = 'dead'"
                    if self._db.execute(requeue, {"seq": after, "now": now}).rowcount:
                        ids.append(id)
            time.sleep(BREATHER)
        return ids

    def drop(self, ids: Sequence[str]) -> None:
        """All or none."""
        with self._writing():
            for id in ids:
                self._db.execute("DELETE FROM deliveries WHERE seq = ?", [self._find(id)["seq"]])

    def _find(self, id: str) -> Record:
        query = f"SELECT {_COLUMNS} FROM deliveries WHERE id = ?"
        rows = self._db.execute(query, [id]).fetchall() if id.isascii() else []
        if not rows:
            raise BadId(f"no delivery has the id {id!a}; `retry-proxy deliveries list` shows them")
        return dict(rows[0])

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        self._db.execute("BEGIN IMMEDIATE")
        with self._db:
            yield
