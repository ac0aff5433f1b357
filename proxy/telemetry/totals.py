"""The whole proxy's counts, which keep the share of a route that is renamed or removed."""

import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from proxy.telemetry.history import COUNTS, History
from proxy.telemetry.observer import RouteObserver
from proxy.telemetry.turns import in_turns


class Totals:
    def __init__(self) -> None:
        # An observer lives while its route is in the policy, or a request of that is in flight.
        self._histories: dict[History, weakref.ref[RouteObserver]] = {}
        self._of_former_routes: Counter[str] = Counter()

    def include(self, observers: Iterable[RouteObserver]) -> None:
        self._histories |= {each.history: weakref.ref(each) for each in observers}

    async def step(self) -> None:
        async for history, observer in in_turns(self._histories.items()):
            history.step()
            if observer() is None and not history.counts()["requests"]:
                self._of_former_routes.update(history.since_start())
                del self._histories[history]

    async def recent(self) -> dict[str, int]:
        return await self._sum(History.counts, {})

    async def since_start(self) -> dict[str, int]:
        return await self._sum(History.since_start, self._of_former_routes)

    async def _sum(
        self, read: Callable[[History], Mapping[str, int]], start: Mapping[str, int]
    ) -> dict[str, int]:
        total = {key: start.get(key, 0) for key in COUNTS}
        async for history in in_turns(self._histories):
            if (counts := read(history))["requests"]:
                for key, count in counts.items():
                    total[key] += count
        return total
