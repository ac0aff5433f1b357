"""What outlives a reload: limits on memory, and each budget, breaker, rate and pool.

State is kept under a key that holds the settings it depends on, so it lasts until they change.
"""

import asyncio
from collections.abc import Callable, Hashable
from random import Random
from typing import Any, NamedTuple, TypeVar

from proxy.engine.stale import StaleStore
from proxy.message.quota import Quotas
from proxy.policy.settings import Limits

T = TypeVar("T")


class _Entry(NamedTuple):
    state: Any
    retire: Callable[[Any], object] | None


class Registry:
    """A reload builds with `keep` and `on_commit`, which change nothing that is running."""

    def __init__(self, limits: Limits, random: Random | None = None) -> None:
        self.quotas = Quotas(limits)
        self.random = random or Random()
        self.stale = StaleStore(self.quotas.memory, asyncio.get_running_loop().time)
        self._live: dict[Hashable, _Entry] = {}
        self._draft: dict[Hashable, _Entry] = {}
        self._changes: list[Callable[[], object]] = []

    def begin(self) -> None:
        """Drops what was built and never committed."""
        self._draft, self._changes = {}, []

    def keep(
        self, key: Hashable, make: Callable[[], T], retire: Callable[[T], object] | None = None
    ) -> T:
        """The live state under `key`, or else new. `retire` gets it once a commit leaves it out."""
        entry = self._draft.get(key) or self._live.get(key) or _Entry(make(), retire)
        self._draft[key] = entry
        state: T = entry.state
        return state

    def on_commit(self, change: Callable[[], object]) -> None:
        self._changes.append(change)

    def commit(self) -> None:
        """It cannot fail."""
        for key, entry in self._live.items():
            if entry.retire is not None and key not in self._draft:
                entry.retire(entry.state)
        for change in self._changes:
            change()
        self._live = self._draft
        self.begin()

    def close(self) -> None:
        self.begin()
        self.commit()
