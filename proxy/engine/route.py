"""A route as it runs: its policy, joined to the state that its requests share."""

import asyncio
from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from typing import TypeVar

from proxy.engine.fallback import Fixed, Stale
from proxy.engine.fleet import Fleet, Group, topic_of
from proxy.engine.gate.breaker import Breaker
from proxy.engine.gate.pacer import Pacers
from proxy.engine.gate.shared_pacer import SharedPacers
from proxy.engine.gate.slots import Slots
from proxy.engine.gate.stages import Gate
from proxy.engine.record import Observer
from proxy.engine.registry import Registry
from proxy.engine.upstream import Upstream
from proxy.policy import settings
from proxy.policy.budget import Budget
from proxy.policy.classify import suspect_statuses
from proxy.policy.credentials import gets_credentials
from proxy.policy.hedge import Hedging
from proxy.policy.outcome import Line
from proxy.policy.retry import fallback_policy, passthrough_policy, repeated_reads

S = TypeVar("S")
T = TypeVar("T")

UNOBSERVED = Observer()


class Route:
    __slots__ = (
        "budget",
        "fallback",
        "gate",
        "hedging",
        "hides_credentials",
        "injects",
        "loop",
        "makes_keys",
        "name",
        "observer",
        "policy",
        "quotas",
        "random",
        "real_upstream",
        "repeated_reads",
        "settings",
        "stale",
        "suspect",
        "suspect_calls",
        "upstream",
    )

    def __init__(
        self,
        route: settings.Route,
        upstreams: Mapping[str, Upstream],
        registry: Registry,
        observer: Observer = UNOBSERVED,
        fleet: Fleet | None = None,
    ) -> None:
        self.settings = route
        self.name = route.name
        self.policy = policy = route.policy
        self.real_upstream, self.injects = upstreams[route.upstream], policy.inject is not None
        self.upstream = upstream = _with_faults(self.real_upstream, policy.inject, registry)
        self.observer = observer
        self.quotas = registry.quotas
        self.stale = registry.stale
        self.random = registry.random
        self.loop = asyncio.get_running_loop()

        self.suspect = suspect_statuses(policy.retry, policy.failover_conditions)
        self.suspect_calls = policy.retry.grpc_statuses
        self.repeated_reads = repeated_reads(policy.retry)
        self.hides_credentials = False  # for a fallback at a stranger's upstream
        self.makes_keys = policy.retry.idempotency_key == "generate"

        def kept(wanted: S | None, make: Callable[[S], T], *owners: object) -> T | None:
            # What a rehearsal has taught or spent goes with it.
            key = (route.name, wanted, policy.inject, *owners)
            return None if wanted is None else registry.keep(key, partial(make, wanted))

        self.budget = kept(policy.budget, lambda each: Budget(each, self.loop.time()))
        self.hedging = kept(policy.hedge, Hedging)
        watched = upstream if "connect" in policy.retry.errors else None
        group = self._group(fleet, registry)
        peers = None if self.injects else group  # a rehearsal is no news for a fleet
        breaker = partial(Breaker, route.name, addresses=watched, random=self.random, group=peers)
        self.gate = Gate(
            kept(policy.breaker, breaker, upstream, watched, peers),
            self._bulkhead(registry),
            self._pacers(group, registry),
            None if route.passthrough else upstream.connections,
        )
        self.fallback = self._fallback(upstreams, registry)
        if group is not None:
            gate = self.gate
            on_totals = gate.pacers.heard if isinstance(gate.pacers, SharedPacers) else None
            on_report = gate.breaker.hear if gate.breaker and peers else None
            registry.on_commit(partial(group.join, on_report, on_totals))

    def passed_through(self) -> "Route":
        """The same route as `passthrough: on` would make it."""
        route = copy(self)
        route.policy = policy = passthrough_policy(self.policy)
        route.settings = replace(self.settings, policy=policy, passthrough=True)
        route.gate, route.makes_keys = Gate(None, None, None, None), False
        route.upstream, route.injects = self.real_upstream, False
        route.budget = route.hedging = route.fallback = None
        return route

    def _group(self, fleet: Fleet | None, registry: Registry) -> Group | None:
        upstream, has_news = self.upstream.settings, self.policy.breaker or self.policy.rate_limit
        if fleet is None or not (upstream.is_shared and has_news):
            return None
        about = fleet, topic_of(fleet, upstream), self.name
        return registry.keep(about, partial(Group, *about), fleet.remove)

    def _pacers(self, group: Group | None, registry: Registry) -> Pacers | None:
        if (wanted := self.policy.rate_limit) is None:
            return None
        if group is None:
            return registry.keep((self.name, wanted, self.policy.inject), partial(Pacers, wanted))
        about = wanted, group, self.upstream.settings, self.policy.retry.max_retry_after
        return registry.keep(about, partial(SharedPacers, *about, self.random), SharedPacers.retire)

    def _bulkhead(self, registry: Registry) -> Slots | None:
        """It is resized and not replaced, since attempts in flight must go on counting."""
        if (wanted := self.policy.bulkhead) is None:
            return None
        size = wanted.max_in_flight, wanted.max_waiting
        slots = registry.keep((self.name, "bulkhead"), partial(Slots, Line.BULKHEAD, *size))
        registry.on_commit(partial(slots.resize, *size))
        return slots

    def _fallback(
        self, upstreams: Mapping[str, Upstream], registry: Registry
    ) -> "Fixed | Stale | tuple[Route, ...] | None":
        match self.policy.fallback:
            case settings.FixedFallback() as fixed:
                return Fixed(fixed)
            case settings.StaleFallback(max_age):
                upstream = self.upstream.settings
                scope = repr((self.name, upstream, upstream.set_headers))
                return Stale(registry.stale, upstream, scope, max_age)
            case settings.UpstreamFallback() as fallback:
                names = fallback.names
                return tuple(self._route_to(each, fallback, upstreams, registry) for each in names)
        return None

    def _route_to(
        self,
        name: str,
        fallback: settings.UpstreamFallback,
        upstreams: Mapping[str, Upstream],
        registry: Registry,
    ) -> "Route":
        other = upstreams[name].settings
        policy = fallback_policy(self.policy, other)
        route = Route(settings.Route(self.name, name, policy=policy), upstreams, registry)
        route.hides_credentials = not gets_credentials(fallback, self.upstream.settings, other)
        return route


def _with_faults(real: Upstream, inject: settings.Inject | None, registry: Registry) -> Upstream:
    if inject is None:
        return real
    from proxy.engine.upstream.injecting import Injecting

    def make() -> Injecting:
        registry.on_commit((twin := Injecting(real, inject)).start)
        return twin

    return registry.keep((real, inject), make, Injecting.retire)
