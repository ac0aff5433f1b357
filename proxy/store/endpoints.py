"""The table of endpoints."""

import json
import secrets
from collections.abc import Collection, Sequence
from dataclasses import replace

from proxy.store.database import Row, Session
from proxy.store.records import Declined, Disabled, Endpoint, LaneId
from proxy.store.transaction import Transaction

MOST_MADE_DUE = 1000

_SELECT = "SELECT id, url, secrets, headers, revision, updated_at, disabled_at FROM endpoints"


async def put(
    tx: Transaction, route: str, wanted: Endpoint, new_secret: str
) -> tuple[Endpoint, bool]:
    """Gives it as stored, and whether it is new. With no secrets given, it keeps those it has."""
    revision = secrets.randbits(62)
    await tx.rows(
        """INSERT INTO endpoints VALUES ($1, $2, $3, '{}', $4, $5, NULL)
           ON CONFLICT (id) DO NOTHING""",
        *(wanted.id, wanted.url, json.dumps([new_secret]), revision, tx.wall),
    )
    rows = await tx.rows(f"{_SELECT} WHERE id = $1 FOR UPDATE", wanted.id)
    if not rows:  # another proxy has just deleted it
        return await put(tx, route, wanted, new_secret)
    old = _endpoint(rows[0])
    new = replace(wanted, secrets=wanted.secrets or old.secrets, revision=revision)
    await tx.rows(
        """UPDATE endpoints SET url = $2, secrets = $3, headers = $4, revision = $5,
           updated_at = $6, disabled_at = NULL WHERE id = $1""",
        *(new.id, new.url, json.dumps(new.secrets), json.dumps(new.headers), revision, tx.wall),
    )
    is_same = (old.url, old.secrets, old.headers) == (new.url, new.secrets, new.headers)
    if not is_same or old.disabled_at is not None:
        await _make_due(tx, LaneId(route, new.id))
    return replace(new, updated_at=tx.wall), old.revision == revision


async def delete(tx: Transaction, id: str) -> bool:
    found = await tx.rows("SELECT id FROM endpoints WHERE id = $1 FOR UPDATE", id)
    await tx.rows("DELETE FROM endpoints WHERE id = $1", id)
    return bool(found)


async def disable(tx: Transaction, endpoints: Sequence[Endpoint]) -> list[Disabled]:
    """Unless a PUT has come since they were read."""
    rows = await tx.each(
        """SELECT id FROM endpoints WHERE id = $1 AND revision = $2 AND disabled_at IS NULL
           FOR UPDATE""",
        sorted({(each.id, each.revision) for each in endpoints}),
    )
    update = "UPDATE endpoints SET disabled_at = $2 WHERE id = $1"
    await tx.each(update, [(id, tx.wall) for (id,) in rows])
    return [Disabled(id) for (id,) in rows]


async def by_id(session: Session, ids: Collection[str]) -> dict[str, Endpoint]:
    named = [*filter(None, ids)]  # a route's lane has an empty one
    rows = await session.rows(f"{_SELECT} WHERE id = ANY($1)", named) if named else ()
    return {row[0]: _endpoint(row) for row in rows}


async def refusals(session: Session, ids: Collection[str]) -> dict[str, Declined]:
    """For those that take no events."""
    named = [*filter(None, ids)]
    query = "SELECT id, disabled_at FROM endpoints WHERE id = ANY($1)"
    known = dict(await session.rows(query, named)) if named else {}
    gone = {id: Declined.NO_ENDPOINT for id in named if id not in known}
    return gone | {id: Declined.DISABLED for id, at in known.items() if at is not None}


async def page(session: Session, after: str, most: int) -> list[Endpoint]:
    rows = await session.rows(f"{_SELECT} WHERE id > $1 ORDER BY id LIMIT $2", after, most)
    return [*map(_endpoint, rows)]


async def _make_due(tx: Transaction, lane: LaneId) -> None:
    """Their waits were for failures that the PUT may have mended."""
    await tx.rows(
        f"""UPDATE deliveries SET due_at = $3 WHERE seq IN
            (SELECT seq FROM deliveries
             WHERE route = $1 AND endpoint = $2 AND state = 'waiting' AND due_at > $3
             ORDER BY due_at DESC LIMIT {MOST_MADE_DUE} FOR UPDATE SKIP LOCKED)""",
        *lane,
        tx.now,
    )


def _endpoint(row: Row) -> Endpoint:
    id, url, keys, headers, *rest = row
    return Endpoint(id, url, tuple(json.loads(keys)), json.loads(headers), *rest)
