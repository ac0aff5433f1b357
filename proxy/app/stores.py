"""The stores that are open, and the keys that routes keep in them. Both last until the end."""

import asyncio
import contextlib
import os
from collections.abc import Callable
from functools import partial

from proxy.app.runtime import SetupError
from proxy.deduplication.keys import Keys
from proxy.deduplication.writes import KeyedWrite, open_request
from proxy.engine.exchange import Exchange
from proxy.engine.route import Route
from proxy.message.heads import Request
from proxy.policy.settings import Settings
from proxy.policy.stores import is_url
from proxy.store.database import Away, StoreError
from proxy.store.store import Store, open_store

START_WAIT = 2.0  # for each store to answer


class Stores:
    def __init__(self) -> None:
        self._open: dict[str, Store] = {}
        self._by_spelling: dict[str, Store] = {}
        self._keys: dict[Store, Keys] = {}

    def open(self, location: str) -> Store:
        """Raises `SetupError`."""
        if location not in self._by_spelling:
            name = location if is_url(location) else os.path.realpath(location)
            try:
                self._open[name] = self._open.get(name) or open_store(location)
            except StoreError as error:
                raise SetupError(str(error)) from None
            self._by_spelling[location] = self._open[name]
        return self._by_spelling[location]

    async def check(self) -> None:
        """Raises `SetupError` if one refuses us. One that is away holds up no other route."""
        try:
            for store in self._open.values():
                with contextlib.suppress(Away, TimeoutError):
                    async with asyncio.timeout(START_WAIT):
                        await store.reach()
        except StoreError as error:
            raise SetupError(str(error)) from None

    def deduplicator(self, location: str) -> Callable[[Route, Request], KeyedWrite | Exchange]:
        if (store := self.open(location)) not in self._keys:
            self._keys[store] = Keys(store)
        return partial(open_request, self._keys[store])

    def use(self, settings: Settings) -> None:
        """After a reload. A store that has left the policy only sees its last writes through."""
        blocks = filter(None, (route.policy.deduplicate for route in settings.routes))
        wanted = {self._by_spelling[each.store] for each in blocks}
        for store, keys in self._keys.items():
            keys.wanted = store in wanted

    def keys_work(self) -> bool | None:
        states = [each.works for each in self._keys.values() if each.wanted]
        return all(states) if states else None

    async def close(self, grace: float) -> None:
        """`grace` is for the writes whose callers have left."""
        await asyncio.gather(*(each.close(grace) for each in self._keys.values()))
        for store in self._open.values():
            await store.close()
