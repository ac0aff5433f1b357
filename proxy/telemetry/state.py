"""All that the admin port can show, and the readings that metrics and the status page share."""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from proxy.engine.backlog import Backlog, StoreStatus
from proxy.engine.fleet import Fleet
from proxy.engine.gate.slots import Slots
from proxy.engine.record import Unanswered
from proxy.engine.registry import Registry
from proxy.engine.route import Route
from proxy.engine.upstream import Upstream
from proxy.engine.upstream.addresses import Addresses
from proxy.message.quota import Quota
from proxy.policy.outcome import Line
from proxy.policy.settings import Address, Deliveries
from proxy.telemetry.flights import NO_FLIGHTS, Flights, flights_by_route
from proxy.telemetry.observer import RouteObserver
from proxy.telemetry.recent import Recent
from proxy.telemetry.sink import Sink
from proxy.telemetry.tally import Tally
from proxy.telemetry.totals import Totals

if TYPE_CHECKING:
    from aiohttp import web


class TcpCounts(Protocol):
    """A TCP service's port, which is in a layer that this one may not import."""

    listen: Address
    outcomes: dict[str, int]
    held_seconds: float
    open: int

    @property
    def waiting(self) -> int: ...

    @property
    def upstream(self) -> Addresses[Any]: ...


class Live(NamedTuple):
    """A route, with what is known of its requests."""

    route: Route
    observer: RouteObserver
    flights: Flights

    @property
    def tally(self) -> Tally:
        return self.observer.tally


class ProxyState:
    ready = False
    deliveries = Deliveries()
    policy_version: str | None = None
    reload_error: str | None = None  # until a reload succeeds
    ask_store: Callable[[], Awaitable[StoreStatus]] | None = None
    store: StoreStatus | None = None  # its last answer
    keys_work: Callable[[], bool | None] | None = None  # the stores of `deduplicate`
    unanswered: Callable[[], Sequence[Unanswered]] = list
    fleet: Fleet | None = None
    api: "Callable[[web.BaseRequest], Awaitable[web.StreamResponse]] | None" = None

    def __init__(self, registry: Registry, sink: Sink) -> None:
        self.loop = asyncio.get_running_loop()
        self.registry = registry
        self.sink = sink
        self.started_at = self.loaded_at = time.time()
        self.routes: Mapping[str, Route] = {}
        self.upstreams: Mapping[str, Upstream] = {}
        self.tcp: Sequence[TcpCounts] = ()
        self.observers: dict[str, RouteObserver] = {}
        self.totals = Totals()
        self.stepped_at = self.loop.time()  # when the charts' newest step ended
        self.recent = Recent()
        self.reloads = {"success": 0, "failure": 0}
        self.needs_restart: list[str] = []
        self.unrouted: Counter[int] = Counter()  # by status

    def tcp_upstreams(self) -> list[Addresses[Any]]:
        return list(dict.fromkeys(each.upstream for each in self.tcp))

    def backlogs(self) -> Mapping[str, Backlog]:
        return self.store.backlogs if self.store else {}

    def routes_with_callers(self) -> dict[str, Route]:
        """On one with `deliver`, nobody waits for the upstream."""
        return {name: each for name, each in self.routes.items() if each.policy.deliver is None}

    def injections(self) -> dict[str, list[str]]:
        """Each fault of `inject`, in words, with its routes."""
        found: dict[str, list[str]] = {}
        for name, route in self.routes.items():
            if route.injects:
                found.setdefault(str(route.policy.inject), []).append(name)
        return found

    def quotas(self) -> dict[str, Quota]:
        """By their keys under `limits`."""
        used = self.registry.quotas
        return {"waiting": used.waiting, "buffer_memory": used.memory, "buffer_disk": used.disk}

    def flights(self) -> dict[str, Flights]:
        def peak_of(route: str) -> float:
            return self.observers[route].history.peak if route in self.observers else 0

        return flights_by_route(self.unanswered(), peak_of, self.loop.time())

    def live_routes(self, flights: Mapping[str, Flights]) -> list[Live]:
        return [
            Live(route, self.observers[name], flights.get(name, NO_FLIGHTS))
            for name, route in self.routes.items()
        ]

    async def refresh(self) -> None:
        if self.ask_store is not None:
            self.store = await self.ask_store()


def waiting(route: Route) -> dict[Line, int]:
    """The callers in each of the lines that this route has."""
    gate, lines = route.gate, {}
    if gate.breaker is not None:
        lines[Line.BREAKER] = gate.breaker.waiting
    if gate.bulkhead is not None:
        lines[Line.BULKHEAD] = len(gate.bulkhead.queue)
    if gate.pacers is not None:
        lines[Line.RATE_LIMIT] = sum(len(each.queue) for each in gate.pacers.all)
    return lines


def own_connections(upstream: Upstream) -> Slots | None:
    """A twin that `inject` has made counts towards the real one's."""
    return None if upstream.is_twin else upstream.connections


def budget_left(route: Route) -> float | None:
    return None if route.budget is None else max(0, route.budget.left(route.loop.time()))


def rate_limit(route: Route) -> float | None:
    """The lowest, where each credential has its own."""
    if route.policy.rate_limit and route.policy.rate_limit.per_second:
        return route.policy.rate_limit.per_second
    pacers = route.gate.pacers.all if route.gate.pacers else ()
    return min(filter(None, (each.rate.per_second for each in pacers)), default=None)


def hedge_after(route: Route) -> float | None:
    return route.hedging.after if route.hedging else None
