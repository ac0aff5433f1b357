"""A route as it runs: its policy, joined to the state that its requests share."""

import asyncio
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from random import Random

from proxy.engine import fallback
from proxy.engine.attempt import Deadline
from proxy.engine.breaker import Breaker
from proxy.engine.conclusion import annotate
from proxy.engine.exchange import Exchange
from proxy.engine.gate import Gate
from proxy.engine.hedger import Hedger
from proxy.engine.message import Request, Response, lookup_table, overridden
from proxy.engine.pacer import Pacer
from proxy.engine.problems import problem
from proxy.engine.quota import Quotas
from proxy.engine.slots import Slots
from proxy.engine.stale import StaleStore
from proxy.engine.upstream import Upstream
from proxy.policy import settings
from proxy.policy.budget import Budget
from proxy.policy.classify import knows_unprocessed, suspect_statuses
from proxy.policy.outcome import Stop
from proxy.policy.retry import lacks_key, repeated_reads


class Observer:
    """Sees each of a route's requests. This one does nothing."""

    traces = False  # whether `started` is called

    def started(self, exchange: Exchange) -> None: ...

    def finished(self, exchange: Exchange) -> None: ...


@dataclass
class Commons:
    """What all routes share. It outlasts reloads."""

    quotas: Quotas
    random: Random = field(default_factory=Random)
    stale: StaleStore = field(init=False)

    def __post_init__(self) -> None:
        self.stale = StaleStore(self.quotas.memory, asyncio.get_running_loop().time)


class Route:
    __slots__ = (
        "_makes_keys",
        "budget",
        "fallback",
        "gate",
        "hedger",
        "loop",
        "name",
        "observer",
        "policy",
        "quotas",
        "random",
        "repeated_reads",
        "settings",
        "suspect_statuses",
        "upstream",
        "waits_for_address",
    )

    def __init__(
        self,
        route: settings.Route,
        upstreams: Mapping[str, Upstream],
        commons: Commons,
        observer: Observer | None = None,
        previous: "Route | None" = None,
    ) -> None:
        """Whatever is set as it was in `previous` keeps its state."""
        self.settings = route
        self.name = route.name
        self.policy = policy = route.policy
        self.upstream = upstreams[route.upstream]
        self.observer = observer or Observer()
        self.quotas = commons.quotas
        self.random = commons.random
        self.loop = asyncio.get_running_loop()

        self.suspect_statuses = suspect_statuses(policy.retry)
        self.repeated_reads = repeated_reads(policy.retry)
        self.waits_for_address = "connect" in policy.retry.errors
        self._makes_keys = policy.retry.idempotency_key == "generate"

        self.budget: Budget | None = (
            Budget(policy.budget, self.loop.time()) if policy.budget else None
        )
        self.hedger: Hedger | None = Hedger(policy.hedge) if policy.hedge else None
        self.gate: Gate = self._make_gate(previous)
        self.fallback = self._make_fallback(upstreams, commons)
        if previous is not None and previous.policy.budget == policy.budget:
            self.budget = previous.budget
        if previous is not None and previous.policy.hedge == policy.hedge:
            self.hedger = previous.hedger

    def open(self, request: Request) -> Exchange:
        """The caller of this runs the exchange, and must close it."""
        policy = self.policy
        if self._makes_keys and lacks_key(policy.retry, request.method, request.headers):
            key = (b"Idempotency-Key", str(uuid.uuid4()).encode())
            request.fields = overridden(request.fields, [key])
            request.headers = lookup_table(request.fields)
        exchange = Exchange(self, request)
        if policy.timeout.total or request.timeout:
            seconds = min(filter(None, (policy.timeout.total, request.timeout)))
            exchange.deadline = Deadline(request, exchange.started_at, seconds)
        if request.body is not None and request.body.inline is None:
            request.body.wanted_again = self._may_resend(exchange)
        if self.observer.traces:
            self.observer.started(exchange)
        return exchange

    def _may_resend(self, exchange: Exchange) -> bool:
        ledger = exchange.ledger
        if not (ledger.traits.repeatable or knows_unprocessed(self.policy.retry)):
            return False
        return ledger.max_retries > 0 or isinstance(self.fallback, fallback.OtherUpstream)

    def _make_gate(self, previous: "Route | None") -> Gate:
        policy, upstream = self.policy, self.upstream
        breaker = (
            Breaker(self.name, policy.breaker, upstream, self.random) if policy.breaker else None
        )
        limits = policy.bulkhead
        bulkhead = Slots(limits.max_in_flight, limits.max_waiting) if limits else None
        pacer = Pacer(policy.rate_limit) if policy.rate_limit else None
        if previous is not None:
            old, gate = previous.policy, previous.gate
            if old.breaker == policy.breaker and previous.upstream is upstream:
                breaker = gate.breaker
            if limits and gate.bulkhead:
                bulkhead = gate.bulkhead
                bulkhead.resize(limits.max_in_flight, limits.max_waiting)
            pacer = gate.pacer if old.rate_limit == policy.rate_limit else pacer
        if breaker is not None:
            breaker.attempt_timeout = policy.timeout.attempt or policy.timeout.total
        return Gate(upstream, breaker, bulkhead, pacer, counts=not self.settings.passthrough)

    def _make_fallback(
        self, upstreams: Mapping[str, Upstream], commons: Commons
    ) -> fallback.Fallback | None:
        match self.policy.fallback:
            case settings.FixedFallback() as fixed:
                return fallback.Fixed(fixed)
            case settings.StaleFallback(max_age):
                upstream = self.upstream.settings
                scope = repr((self.name, upstream, upstream.set_headers))
                return fallback.Stale(commons.stale, scope, max_age)
            case settings.UpstreamFallback(name):
                retry = self.policy.retry
                others = min(retry.max_retries, len(upstreams[name].servers) - 1)
                once = settings.Policy(  # for each of its URLs
                    retry=replace(retry, max_retries=others, max_retry_after=0),
                    backoff=settings.Backoff(base=0),
                    timeout=self.policy.timeout,
                    budget=None,
                    breaker=None,
                    proxy_status=False,
                )
                route = settings.Route(self.name, name, policy=once)
                return fallback.OtherUpstream(Route(route, upstreams, commons))
        return None


class Refusal(Exchange):
    """A request that is at fault, and so goes nowhere."""

    def __init__(self, route: Route, request: Request, status: int, detail: str) -> None:
        super().__init__(route, request)
        self.detail = detail
        self.status, self.stop, self.eventful = status, Stop.REFUSED, True
        self.error = "http_request_error"

    async def run(self) -> Response:
        return annotate(self, problem(self.status, self.detail, stop=Stop.REFUSED))
