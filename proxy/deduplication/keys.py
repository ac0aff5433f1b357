"""One store's keys, as this proxy holds them. It outlasts reloads."""

import asyncio
import contextlib
import logging
from collections.abc import Coroutine
from random import Random
from typing import Any, TypeVar

from proxy.policy.settings import MIB
from proxy.store.answers import LEASE, Fate, Holder, KeyResult, Ticket
from proxy.store.database import StoreError
from proxy.store.records import Identity
from proxy.store.store import Store

log = logging.getLogger(__name__)

UPKEEP_EVERY = 1.0
RENEW_EVERY = LEASE / 4
# While the store is away. Past these, a key that may have been taken for nothing is left to become
# unknown, and an answer is remembered only as done.
MOST_UNSAVED, MOST_UNSAVED_BYTES = 10_000, 16 * MIB

T = TypeVar("T")

_random = Random()  # a ticket must be unique but is no secret, and this spares a system call


class Keys:
    def __init__(self, store: Store) -> None:
        self.store, self.works = store, True
        self.wanted = True  # by the policy in force
        self._held: dict[int, tuple[Ticket, asyncio.Event]] = {}  # until the result is stored
        self._unsaved: list[KeyResult] = []
        self._unsaved_bytes = 0
        self._runs: set[asyncio.Task[Any]] = set()
        self._upkeep = asyncio.create_task(self._keep_up())

    async def take(self, identity: Identity, keep: float) -> Ticket | Holder:
        """A ticket if the key was free, and then `record` must follow. Raises `StoreError`."""
        ticket = Ticket(identity, _random.getrandbits(62), keep)
        self._held[ticket.number] = ticket, asyncio.Event()
        try:
            holder = await self.store.take_key(ticket)
        except asyncio.CancelledError:
            self.detach(self._give_back(ticket))
            raise
        except Exception as error:
            if isinstance(error, StoreError):
                self._report(error)
            self._save_later(KeyResult(ticket, Fate.UNSENT))  # the commit may have gone through
            raise
        if holder.ticket == ticket.number:
            return ticket
        self._let_go(ticket)
        if holder.fate is Fate.UNKNOWN and holder.ticket in self._held:
            return holder._replace(fate=Fate.RUNNING)  # the store was away, and we were not
        return holder

    async def record(self, result: KeyResult) -> None:
        """If the store is away, it is written once that is back."""
        try:
            await self.store.record_result(result)
        except StoreError as error:
            self._report(error)
            self._save_later(result)
        except asyncio.CancelledError:
            self._save_later(result)  # for `close`
            raise
        else:
            self._let_go(result.ticket)

    async def wait_for(self, holder: Holder, seconds: float) -> None:
        """It ends early if the holder is one of ours, and finishes."""
        _, finished = self._held.get(holder.ticket) or (None, asyncio.Event())
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await finished.wait()

    def detach(self, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """It goes on when its caller leaves."""
        self._runs.add(task := asyncio.create_task(work))
        task.add_done_callback(self._runs.discard)
        return task

    async def close(self, grace: float) -> None:
        """Once no caller is left."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(grace):
                while self._runs:  # one may start another
                    await asyncio.wait(self._runs)
        for task in (tasks := [*self._runs, self._upkeep]):
            task.cancel()
        await asyncio.wait(tasks)
        with contextlib.suppress(StoreError):
            await self._save_unsaved()

    async def _give_back(self, ticket: Ticket) -> None:
        """Its caller has left, perhaps during the commit that takes the key.

        Keys are taken one batch after another, so taking it again waits for that commit.
        """
        try:
            with contextlib.suppress(StoreError):
                await self.store.take_key(ticket)
        except asyncio.CancelledError:
            self._save_later(KeyResult(ticket, Fate.UNSENT))  # for `close`
            raise
        await self.record(KeyResult(ticket, Fate.UNSENT))

    async def _keep_up(self) -> None:
        loop, renewed_at, more = asyncio.get_running_loop(), 0.0, False
        while True:
            await asyncio.sleep(0 if more else UPKEEP_EVERY)
            if not (self.wanted or self._held):
                more = False
                continue
            try:
                # This comes first: it makes room, and a store that refuses it is asked no more.
                more = await self.store.purge_keys()
                if self._held and loop.time() >= renewed_at + RENEW_EVERY:
                    await self.store.renew_keys([ticket for ticket, _ in self._held.values()])
                    renewed_at = loop.time()
                await self._save_unsaved()
                self._report(None)
            except StoreError as error:
                more = False
                self._report(error)
                if not self.wanted:  # or a wrong password would be tried for ever
                    self._forget([x for x in self._unsaved if x.fate is Fate.UNSENT])

    def _save_later(self, result: KeyResult) -> None:
        size = result.answer.size
        if result.fate is Fate.UNSENT and len(self._unsaved) >= MOST_UNSAVED:
            self._let_go(result.ticket)
        elif self._unsaved_bytes + size <= MOST_UNSAVED_BYTES or not size:
            self._unsaved.append(result)
            self._unsaved_bytes += size
        else:
            self._unsaved.append(result.without_answer())

    async def _save_unsaved(self) -> None:
        """An answer that does not fit must not keep the others unsaved."""
        due = self._unsaved[:]
        errors = await asyncio.gather(*map(self.store.record_result, due), return_exceptions=True)
        self._forget([each for each, error in zip(due, errors, strict=True) if error is None])
        if error := next(filter(None, errors), None):
            raise error

    def _forget(self, results: list[KeyResult]) -> None:
        for result in results:
            self._let_go(result.ticket)
        self._unsaved = [each for each in self._unsaved if each.ticket.number in self._held]
        self._unsaved_bytes = sum(each.answer.size for each in self._unsaved)

    def _let_go(self, ticket: Ticket) -> None:
        self._held.pop(ticket.number)[1].set()

    def _report(self, error: StoreError | None) -> None:
        if error is not None and self.works:
            log.error("key store failed", extra={"fields": {"error": str(error)}})
        elif error is None and not self.works:
            log.info("key store works", extra={"fields": {"store": self.store.name}})
        self.works = error is None
