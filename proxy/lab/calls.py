"""A scenario's requests, drawn from its seed."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from random import Random

from proxy.lab.scenario import Callers, Scenario
from proxy.policy.settings import Retry

IDEMPOTENT = Retry().idempotent_methods
IDS = 10_000

_PLACEHOLDER = re.compile(r"\{(id|hex|word|tenant)\}")


@dataclass(slots=True)
class Call:
    """One caller's request, and what became of it."""

    at: float
    method: str
    path: str  # with its query
    callers: Callers = field(default=Callers())
    number: int = 0
    sidecar: int = 0

    hits: list[float] = field(default_factory=list)  # when the upstream received it
    connections: int = 0  # new ones to the upstream that it was the first to use
    ok: bool = False
    fell_back: bool = False
    latency: float = 0.0

    @property
    def repeatable(self) -> bool:
        return self.method in IDEMPOTENT

    @property
    def headers(self) -> dict[str, str]:
        headers = dict(self.callers.headers)
        if self.callers.request_ids:
            headers["X-Request-Id"] = str(self.number)
        if self.callers.keyed and not self.repeatable:
            headers["Idempotency-Key"] = "simulated"
        return headers


def luck(*about: object) -> float:
    """A draw between 0 and 1 that depends on `about` alone, and not on the draws before it."""
    digest = blake2b(repr(about).encode(), digest_size=6).digest()
    return (int.from_bytes(digest) + 0.5) / 2**48


def draw_calls(scenario: Scenario, random: Random | None = None) -> list[Call]:
    """In order of arrival."""
    random = random or Random(scenario.seed)
    calls = [
        _call(at, callers, random)
        for callers in scenario.callers
        for at in _arrivals(scenario, callers, random)
    ]
    calls.sort(key=lambda call: call.at)
    for number, call in enumerate(calls):
        call.number = number
        if scenario.in_turn:
            call.sidecar = number % scenario.sidecars
        else:
            call.sidecar = int(luck(scenario.seed, number, "sidecar") * scenario.sidecars)
    return calls


def _arrivals(scenario: Scenario, callers: Callers, random: Random) -> Iterator[float]:
    yield from callers.arrivals
    if not callers.rate:
        return
    surges = [x for x in scenario.incidents if x.kind == "surge" and x.scope.covers(callers)]
    changes = {edge for surge in surges for edge in (surge.start, surge.end)}
    # The gap to the next caller is counted in callers, so it holds across a change of rate.
    at, gap = 0.0, random.expovariate(1)
    for until in [*sorted(edge for edge in changes if edge < scenario.seconds), scenario.seconds]:
        rate = callers.rate * math.prod(surge.factor for surge in surges if surge.lasts(at))
        while rate and at + gap / rate < until:
            at += gap / rate
            yield at
            gap = random.expovariate(1)
        at, gap = until, gap - (until - at) * rate


def _call(at: float, callers: Callers, random: Random) -> Call:
    def fill(found: re.Match[str]) -> str:
        match found[1]:
            case "id":
                return str(random.randrange(IDS))
            case "hex":
                return f"{random.getrandbits(64):016x}"
            case "word":
                return "".join(random.choices("aeioubdklmnprst", k=6))
        return callers.tenant

    methods = callers.methods
    method = random.choice(methods) if len(methods) > 1 else methods[0]
    return Call(at, method, _PLACEHOLDER.sub(fill, callers.path), callers)
