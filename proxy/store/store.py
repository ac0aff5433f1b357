"""The store's interface. Any call can raise `StoreError`."""

import secrets
import time
from collections.abc import Awaitable, Callable, Container, Mapping, Sequence
from typing import TypeVar

from proxy.policy.durations import FOREVER
from proxy.policy.settings import ENDPOINTS_ROUTE, MIB, Deliveries
from proxy.policy.stores import is_url
from proxy.store import adding, answers, claiming, endpoints, finding, removing, settling
from proxy.store.answers import Answer, Holder, KeyResult, Ticket
from proxy.store.batches import Batches
from proxy.store.claiming import Claimant, Claims, Want
from proxy.store.clock import Clock, Reading
from proxy.store.database import Database, Session, StoreError
from proxy.store.finding import NEWEST, Record
from proxy.store.records import (
    Addition,
    Deaths,
    Declined,
    Died,
    Endpoint,
    Filter,
    LaneId,
    News,
    Settlement,
    Summary,
)
from proxy.store.transaction import Notify, Transaction, read_clock

T = TypeVar("T")

BATCH_WEIGHT = 2 * MIB
BATCH_KEYS = 1000
PARTS = 16  # of each total, so that proxies seldom wait for each other's commits
# After an outage of the database, those whose leases ran out in it get this long to renew them.
GRACE = 10.0


def open_store(location: str, serving: bool = True) -> "Store":
    """Without `serving` it is for a command, which creates nothing and may run beside a proxy."""
    if not is_url(location):
        from proxy.store.sqlite import Sqlite

        return Store(Sqlite(location, serving))
    try:
        from proxy.store.postgresql import Postgresql
    except ModuleNotFoundError:
        raise StoreError("a PostgreSQL store needs the extra postgres; install it") from None
    return Store(Postgresql(location, serving))


def _share_of_result(result: KeyResult) -> float:
    return 1 / BATCH_KEYS + result.answer.size / BATCH_WEIGHT


class Store:
    def __init__(self, database: Database, steady: Callable[[], float] = time.monotonic) -> None:
        self.name = database.name
        self.max_size = Deliveries().max_size
        self.notify: Notify = lambda _: None
        self._database, self._steady, self._clock = database, steady, Clock()
        self._token = secrets.randbits(62)
        self._additions = Batches(self._add, lambda x: adding.weight_of(x) / BATCH_WEIGHT)
        self._tickets = Batches(self._take_keys, lambda _: 1 / BATCH_KEYS)
        self._results = Batches(self._record_results, _share_of_result)

    def now(self) -> float:
        """The store's time, once it has been reached."""
        return self._clock.estimate(self._steady())

    async def reach(self) -> None:
        self._clock.take(await self._database.read(self._read_clock))

    async def close(self) -> None:
        for batches in (self._additions, self._tickets, self._results):
            await batches.finish()
        await self._database.close()

    # Sending

    async def add(self, addition: Addition) -> str | Declined:
        """Gives the id, which for a repeat is that of the earlier request."""
        return await self._additions.submit(addition)

    async def survey(self, routes: Sequence[str], until: float) -> dict[LaneId, float]:
        return await self._database.read(lambda db: claiming.survey(db, routes, until))

    async def claim(
        self, wants: Mapping[LaneId, Want], largest_body: int, held: Container[int] = ()
    ) -> Claims:
        return await self._write(
            lambda tx: claiming.claim(tx, self._claimant(tx), wants, largest_body, held)
        )

    async def renew(self, seqs: Sequence[int]) -> None:
        await self._write(lambda tx: claiming.renew(tx, self._token, seqs))

    async def piece_of_body(self, seq: int, offset: int, size: int) -> bytes:
        return await self._database.read(lambda db: db.piece_of_body(seq, offset, size))

    async def settle(self, settlements: Sequence[Settlement]) -> list[News]:
        return await self._write(lambda tx: settling.settle(tx, self._token, settlements))

    # Upkeep, a step at a time

    async def expire(self, route: str, lifetime: float) -> list[Died]:
        return await self._write(
            lambda tx: settling.expire(tx, self._claimant(tx), route, lifetime)
        )

    async def purge(self, keep: float) -> int:
        return await self._write(lambda tx: removing.remove_finished(tx, keep))

    # Looking up and mending

    async def summarise(self) -> Summary:
        return await self._database.read(finding.summarise)

    async def newest_deaths(self) -> Deaths:
        return await self._database.read(finding.newest_deaths)

    async def find(
        self, wanted: Filter, most: int, attempts: int, before: int = NEWEST
    ) -> tuple[list[Record], int | None]:
        skew = self._clock.skew
        return await self._database.read(
            lambda db: finding.find(db, wanted, before, most, attempts, skew)
        )

    async def show(self, id: str) -> Record | None:
        records, _ = await self.find(Filter(id=id), 1, settling.ATTEMPTS_KEPT)
        return records[0] if records else None

    async def requeue(self, ids: Sequence[str], all_or_none: bool = True) -> dict[str, Declined]:
        return await self._write(lambda tx: settling.requeue(tx, ids, all_or_none))

    async def drop(self, ids: Sequence[str], all_or_none: bool = True) -> dict[str, Declined]:
        return await self._write(lambda tx: removing.drop(tx, ids, all_or_none))

    # Endpoints

    async def put_endpoint(self, endpoint: Endpoint, new_secret: str) -> tuple[Endpoint, bool]:
        return await self._write(
            lambda tx: endpoints.put(tx, ENDPOINTS_ROUTE, endpoint, new_secret)
        )

    async def endpoint(self, id: str) -> Endpoint | None:
        return (await self._database.read(lambda db: endpoints.by_id(db, [id]))).get(id)

    async def endpoints(self, after: str, most: int) -> list[Endpoint]:
        return await self._database.read(lambda db: endpoints.page(db, after, most))

    async def delete_endpoint(self, id: str) -> bool:
        lane = LaneId(ENDPOINTS_ROUTE, id)
        while (found := await self._write(lambda tx: settling.delete_endpoint(tx, lane))) is None:
            pass
        return found

    # Writes that run once

    async def take_key(self, ticket: Ticket) -> Holder:
        return await self._tickets.submit(ticket)

    async def record_result(self, result: KeyResult) -> None:
        await self._results.submit(result)

    async def renew_keys(self, tickets: Sequence[Ticket]) -> None:
        await self._write(lambda tx: answers.renew(tx, tickets))

    async def read_answer(self, key: bytes, ticket: int) -> Answer | None:
        return await self._database.read(lambda db: answers.read(db, key, ticket))

    async def purge_keys(self) -> bool:
        return await self._write(answers.purge)

    async def _take_keys(self, tickets: list[Ticket]) -> list[Holder]:
        return await self._write(
            lambda tx: answers.take(tx, tickets, self._claimant(tx, answers.GRACE))
        )

    async def _record_results(self, results: list[KeyResult]) -> list[None]:
        return await self._write(lambda tx: answers.record(tx, results))

    async def _add(self, additions: list[Addition]) -> list[str | Declined]:
        return await self._write(lambda tx: adding.add(tx, additions, self.max_size))

    async def _write(self, work: Callable[[Transaction], Awaitable[T]]) -> T:
        async def job(session: Session) -> T:
            tx = Transaction(session, self._clock, await self._read_clock(session), self.notify)
            result = await work(tx)
            await tx.finish(self._token % PARTS if self._database.shared else 0)
            return result

        return await self._database.write(job)

    async def _read_clock(self, session: Session) -> Reading:
        return await read_clock(session, self.name, self._steady)

    def _claimant(self, tx: Transaction, grace: float | None = None) -> Claimant:
        if not self._database.shared:
            return Claimant(self._token, FOREVER)  # any other lease is from before a restart
        settled = self._clock.in_reach_for(self._steady()) >= (GRACE if grace is None else grace)
        return Claimant(self._token, tx.now if settled else -FOREVER)
