"""Who calls, what the upstream can take, and what goes wrong meanwhile.

A scenario is only a value. `calls` draws its callers and `faults` answers them, on either clock.
Times are seconds from the start of a run.
"""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from proxy.policy.settings import Pairs

QUICK = 0.001  # an answer that takes no work


@dataclass(frozen=True)
class Callers:
    """A stream of like requests. They arrive independently, and do not wait for one another."""

    name: str = ""
    rate: float = 150  # over all sidecars
    arrivals: tuple[float, ...] = ()  # of further callers, who come at these very times
    patience: float = 20  # a caller leaves after this long

    methods: tuple[str, ...] = ("GET",)
    path: str = "/items/{id}"  # each {id}, {hex} or {word} is drawn anew, and {tenant} filled in
    tenant: str = ""  # the proxy sees it only where the path or a header shows it
    headers: Pairs = ()
    request_ids: bool = False  # each request has a header that no other has
    keyed: bool = False  # writes have an Idempotency-Key

    answer_time: float = QUICK  # the median
    spread: float = 0  # each copy's time lies, by chance, within this share of it
    skew: float = 0  # requests differ in size, with this deviation of the logarithm
    long_poll: bool = False  # the upstream only waits, so this takes none of its capacity


@dataclass(frozen=True)
class Scope:
    """The callers that an incident hits. With nothing given, that is all of them."""

    path: str | None = None  # as `Callers.path` spells it
    method: str | None = None
    tenant: str | None = None

    def covers(self, callers: Callers) -> bool:
        return (
            self.path in (None, callers.path)
            and self.method in (None, *callers.methods)
            and self.tenant in (None, callers.tenant)
        )


Kind = Literal[
    "error",  # `status`, after `delay`
    "reset",  # the connection closes after `delay`, with no answer
    "cut",  # the answer breaks off in its body
    "hang",  # the answer takes `delay`, which may be for ever
    "pause",  # work starts only when the incident is over
    "slow",  # work takes `factor` times as long
    "closed",  # the port is, whatever the scope
    "surge",  # `factor` times as many callers arrive
]


@dataclass(frozen=True)
class Incident:
    """One fault. Where several hit an attempt, the first that ends it counts."""

    kind: Kind
    start: float = 0
    length: float = math.inf
    share: float = 1  # of the attempts in its scope, by chance
    scope: Scope = Scope()
    status: int = 503
    delay: float = QUICK
    factor: float = 1
    replica: int | None = None  # the only one that it hits

    @property
    def end(self) -> float:
        return self.start + self.length

    def lasts(self, now: float) -> bool:
        return self.start <= now < self.start + self.length

    def reaches(self, replica: int) -> bool:
        return self.replica in (None, replica)


@dataclass(frozen=True)
class Throughput:
    """The upstream gets through so many requests a second, however long their answers take."""

    per_second: float
    excess: Literal["queue", "throttle", "shed"] = "queue"  # the last two are a 429 and a 503
    burst: float = 0.1  # seconds' worth that it takes at once, if it refuses the excess
    refusal_time: float = QUICK


@dataclass(frozen=True)
class Workers:
    """Each request keeps one busy until it is answered."""

    count: int
    excess: Literal["queue", "shed"] = "queue"


@dataclass(frozen=True)
class Allowance:
    """So many requests in each fixed window. The rest get a 429 that says when the next begins."""

    requests: int
    window: float


Capacity = Throughput | Workers | Allowance


@dataclass(frozen=True)
class Replicas:
    """They share the upstream's capacity. A balancer gives each connection to one of them."""

    count: int = 1
    behind: Literal["name", "balancer"] = "name"


@dataclass(frozen=True)
class Scenario:
    callers: tuple[Callers, ...] = (Callers(),)
    incidents: tuple[Incident, ...] = ()
    capacity: Capacity | None = None
    seconds: float = 8  # for which callers keep arriving
    sidecars: int = 1  # side by side, before the one upstream
    _: KW_ONLY
    fleet_delay: float | None = None  # they are a fleet, and news takes so long to pass
    in_turn: bool = True  # callers go to each sidecar in turn, or else to any by chance
    hops: int = 1  # proxies in a row that make up each sidecar
    seed: int = 1
    replicas: Replicas = Replicas()

    @property
    def closures(self) -> list[Incident]:
        return [each for each in self.incidents if each.kind == "closed"]
