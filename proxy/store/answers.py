"""The keys of writes that run once, and their answers.

Rows are locked in the order of their keys, so two proxies cannot deadlock.
"""

from collections.abc import Sequence
from enum import StrEnum, auto
from typing import NamedTuple

from proxy.policy.settings import KIB
from proxy.store.claiming import Claimant
from proxy.store.database import Session
from proxy.store.records import Identity
from proxy.store.transaction import Transaction

LEASE = 8.0  # a write whose proxy is silent for so long has an unknown outcome
GRACE = 3.0  # after an outage of the database, for others to renew leases that ran out in it
PURGE_STEP = 500
SMALL_ANSWER = 8 * KIB  # a whole batch of repeats may hold one each, before any is counted


class Fate(StrEnum):
    RUNNING = auto()
    ANSWERED = auto()
    DONE = auto()  # and its answer was not kept
    UNKNOWN = auto()
    UNSENT = auto()  # it expires at once, which frees the key


class Ticket(NamedTuple):
    """One request's claim to a key. Its random number tells it from repeats."""

    identity: Identity
    number: int
    keep: float  # how long the key is remembered after the write


class Answer(NamedTuple):
    status: int
    head: bytes = b""  # the reason phrase, and then the packed fields
    body: bytes = b""
    trailers: bytes = b""

    @property
    def size(self) -> int:
        return len(self.head) + len(self.body) + len(self.trailers)


class Holder(NamedTuple):
    """The request that has a key."""

    ticket: int
    fingerprint: bytes
    fate: Fate
    status: int
    answer: Answer | None  # if it is a small one. Any other must be `read`.


class KeyResult(NamedTuple):
    """How the write that holds a key has ended."""

    ticket: Ticket
    fate: Fate
    answer: Answer = Answer(0)

    def without_answer(self) -> "KeyResult":
        return KeyResult(self.ticket, Fate.DONE, Answer(self.answer.status))


async def take(tx: Transaction, tickets: Sequence[Ticket], claimant: Claimant) -> list[Holder]:
    """Gives each key's holder, which is its own ticket if the key was free."""
    token = claimant.token
    await tx.each(
        """INSERT INTO answers (key, fingerprint, ticket, leased_by, leased_until, expires_at, fate)
           VALUES ($1, $2, $3, $4, $5, $6, 'running')
           ON CONFLICT (key) DO UPDATE SET fingerprint = $2, ticket = $3, leased_by = $4,
               leased_until = $5, expires_at = $6, fate = 'running', status = 0,
               head = NULL, body = NULL, trailers = NULL
           WHERE answers.expires_at <= $7""",
        sorted(
            (*each.identity[:2], each.number, token, tx.now + LEASE, _expiry(tx, each), tx.now)
            for each in tickets
        ),
    )
    rows = await tx.each(
        """SELECT key, ticket, fingerprint, fate, status, leased_by, leased_until
           FROM answers WHERE key = $1""",
        [(each.identity.key,) for each in tickets],
    )
    small = await _small_answers(tx, [row[0] for row in rows if row[3] == Fate.ANSWERED])
    holders = []
    for key, ticket, fingerprint, fate, status, leased_by, leased_until in rows:
        limit = tx.now if leased_by == token else claimant.void_before
        fate = Fate.UNKNOWN if fate == Fate.RUNNING and leased_until < limit else Fate(fate)
        holders.append(Holder(ticket, fingerprint, fate, status, small.get(key)))
    return holders


async def record(tx: Transaction, results: Sequence[KeyResult]) -> list[None]:
    """One that comes after its lease has lapsed still counts, but a second one does not."""
    await tx.each(
        """UPDATE answers SET expires_at = $3, fate = $4, status = $5, head = $6, body = $7,
               trailers = $8
           WHERE key = $1 AND ticket = $2 AND fate = 'running'""",
        sorted(
            (
                each.ticket.identity.key,
                each.ticket.number,
                0 if each.fate is Fate.UNSENT else tx.now + each.ticket.keep,
                str(each.fate),
                *each.answer,
            )
            for each in results
        ),
    )
    return [None] * len(results)


async def renew(tx: Transaction, tickets: Sequence[Ticket]) -> None:
    await tx.each(
        """UPDATE answers SET leased_until = $3, expires_at = $4
           WHERE key = $1 AND ticket = $2 AND fate = 'running'""",
        sorted((x.identity.key, x.number, tx.now + LEASE, _expiry(tx, x)) for x in tickets),
    )


async def read(session: Session, key: bytes, ticket: int) -> Answer | None:
    query = "SELECT status, head, body, trailers FROM answers WHERE key = $1 AND ticket = $2"
    return next((Answer(*row) for row in await session.rows(query, key, ticket)), None)


async def purge(tx: Transaction) -> bool:
    """Gives whether more may be left."""
    rows = await tx.rows(
        f"""SELECT key FROM answers WHERE expires_at <= $1
            ORDER BY expires_at LIMIT {PURGE_STEP} FOR UPDATE SKIP LOCKED""",
        tx.now,
    )
    await tx.each("DELETE FROM answers WHERE key = $1", [tuple(row) for row in rows])
    return len(rows) == PURGE_STEP


async def _small_answers(tx: Transaction, keys: list[bytes]) -> dict[bytes, Answer]:
    """They come with the key, which spares each repeat a transaction of its own."""
    rows = await tx.each(
        """SELECT key, status, head, body, trailers FROM answers
           WHERE key = $1 AND length(head) + length(body) + length(trailers) <= $2""",
        [(key, SMALL_ANSWER) for key in set(keys)],
    )
    return {key: Answer(*answer) for key, *answer in rows}


def _expiry(tx: Transaction, ticket: Ticket) -> float:
    return tx.now + LEASE + ticket.keep
