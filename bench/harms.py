"""Traffic on which a breaker, a limiter or a hedge can do more harm than no proxy at all.

Figures are as in scenarios.py. `work` is upstream time spent, as a multiple of what was asked for.
"""

import asyncio
import math
from dataclasses import dataclass
from typing import ClassVar

from bench.options import Options
from bench.scenarios import Blip, Figures, Flaky, Restart, Scenario, duplicates, errors, p99_ms
from bench.traffic import Call, Reply


def p50_ms(calls: list[Call]) -> float:
    return 1000 * sorted(call.latency for call in calls)[len(calls) // 2]


@dataclass
class Capacity:
    """An upstream that refuses at once what it has no worker for."""

    free: int

    async def serve(self, seconds: float) -> Reply:
        if not self.free:
            return Reply(503)
        self.free -= 1
        await asyncio.sleep(seconds)
        self.free += 1
        return Reply()


@dataclass
class SlowAnswers(Blip):
    """Answers always take seconds. Callers who come after an outage must not pay for it."""

    rate: float = 40
    seconds: float = 17
    patience: float = 10
    start: float = 0
    length: float = 11
    usual: float = 3
    bar: ClassVar = {"errors_after": 5, "p99_after_ms": 5000}

    async def answer(self, call: Call, now: float) -> Reply:
        if self.down(now):
            return Reply(503)
        await asyncio.sleep(self.usual * self.random.uniform(0.8, 1.2))
        return Reply()

    def score(self, calls: list[Call]) -> Figures:
        after = [call for call in calls if call.at >= self.start + self.length]
        return {"errors_after": errors(after), "p99_after_ms": p99_ms(after)}


@dataclass
class TightTimeout(SlowAnswers):
    """The upstream hangs for a while. Its healthy answers take over half the attempt timeout."""

    rate: float = 100
    seconds: float = 14
    patience: float = 6
    start: float = 1
    length: float = 3
    usual: float = 0.65
    attempt_timeout: float = 1
    bar: ClassVar = {"errors_after": 2, "p99_after_ms": 5000}

    def options(self) -> Options:
        return Options(attempt_timeout=self.attempt_timeout)

    async def answer(self, call: Call, now: float) -> Reply:
        if self.down(now):
            await asyncio.sleep(2 * self.attempt_timeout)
        return await super().answer(call, now)


@dataclass
class LongPolls(SlowAnswers):
    """A short blip, where a few callers wait long for events. The quick ones are measured."""

    rate: float = 100
    seconds: float = 8
    start: float = 1
    length: float = 1
    usual: float = 0.01
    poll_share: float = 0.1
    poll: float = 8
    bar: ClassVar = {"errors_after": 0.5, "p99_after_ms": 1200}

    def call(self, at: float) -> Call:
        polls = self.random.random() < self.poll_share
        return Call(at, path="/events") if polls else super().call(at)

    async def answer(self, call: Call, now: float) -> Reply:
        if call.path == "/events" and not self.down(now):
            await asyncio.sleep(self.poll)
            return Reply()
        return await super().answer(call, now)

    def score(self, calls: list[Call]) -> Figures:
        return super().score([call for call in calls if call.path != "/events"])


@dataclass
class BadTenant(Scenario):
    """A busy tenant's POSTs always fail. Nothing in the head tells them from everyone else's."""

    seconds: float = 14
    patience: float = 5
    broken_share: float = 0.85
    bar: ClassVar = {"sound_errors": 1, "sound_p50_ms": 100}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.broken: set[float] = set()

    def call(self, at: float) -> Call:
        if self.random.random() < self.broken_share:
            self.broken.add(at)
        return Call(at, "POST", "/graphql")

    async def answer(self, call: Call, now: float) -> Reply:
        if call.at in self.broken:
            return Reply(503)
        await asyncio.sleep(0.05)
        return Reply()

    def score(self, calls: list[Call]) -> Figures:
        sound = [call for call in calls if call.at not in self.broken and call.at > 4]
        return {"sound_errors": errors(sound), "sound_p50_ms": p50_ms(sound)}


@dataclass
class HalfDead(Flaky):
    """One of two servers behind a load balancer is dead."""

    rate: float = 100
    seconds: float = 14
    share: float = 0.5
    bar: ClassVar = {"errors": 5, "load": 2.15}


@dataclass
class Shedding(Scenario):
    """At twice its capacity, the upstream refuses the excess at once. Waiting gains nothing."""

    rate: float = 200
    seconds: float = 12
    patience: float = 5
    workers: int = 50
    usual: float = 0.5
    bar: ClassVar = {"errors": 55, "load": 1.35, "p99_ms": 1500}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.capacity = Capacity(self.workers)

    async def answer(self, call: Call, now: float) -> Reply:
        return await self.capacity.serve(self.usual * self.random.uniform(0.8, 1.2))

    def score(self, calls: list[Call]) -> Figures:
        return {**super().score(calls), "p99_ms": p99_ms(calls)}


@dataclass
class Quota(Scenario):
    """Callers run a fifth over a limit that is counted in fixed windows."""

    rate: float = 120
    seconds: float = 10
    patience: float = 12
    window: float = 3
    limit: int = 300
    bar: ClassVar = {"errors": 1, "load": 1.55, "p99_ms": 6000}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.used, self.resets = 0, 0.0

    def options(self) -> Options:
        return Options(rate_limited=True)

    async def answer(self, call: Call, now: float) -> Reply:
        if now >= self.resets:
            self.used, self.resets = 0, (now // self.window + 1) * self.window
        if self.used >= self.limit:
            return Reply(429, f"Retry-After: {math.ceil(self.resets - now)}\r\n")
        self.used += 1
        return Reply()

    def score(self, calls: list[Call]) -> Figures:
        return {**super().score(calls), "p99_ms": p99_ms(calls)}


@dataclass
class CostlyTail(Scenario):
    """The slow requests are slow because they are big, so a hedge only doubles their work."""

    seconds: float = 20
    patience: float = 5
    workers: int = 10
    usual: float = 0.01
    big: float = 0.5
    big_share: float = 0.08
    for_peers: ClassVar = False  # none hedges by percentile, and a fixed timeout ruins big requests
    bar: ClassVar = {"errors": 0, "p50_ms": 300, "work": 1.27}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.free_at = [0.0] * self.workers

    def options(self) -> Options:
        return Options(hedge_after=self.usual * 10)

    def call(self, at: float) -> Call:
        return Call(at, path="/search?all" if self.random.random() < self.big_share else "/search")

    def cost(self, call: Call) -> float:
        return self.big if call.path.endswith("?all") else self.usual

    async def answer(self, call: Call, now: float) -> Reply:
        self.free_at.sort()
        ends = max(self.free_at[0], now) + self.cost(call) * self.random.uniform(0.8, 1.2)
        self.free_at[0] = ends
        await asyncio.sleep(ends - now)
        return Reply()

    def score(self, calls: list[Call]) -> Figures:
        work = sum(self.cost(call) * len(call.hits) for call in calls) / sum(map(self.cost, calls))
        return {"errors": errors(calls), "p50_ms": p50_ms(calls), "work": work}


@dataclass
class Flapping(Scenario):
    """The upstream is up and down in alternate seconds, and its answers take a while."""

    seconds: float = 12
    period: float = 1
    usual: float = 0.2
    bar: ClassVar = {"errors": 2}

    async def answer(self, call: Call, now: float) -> Reply:
        if now // self.period % 2:
            return Reply(503)
        await asyncio.sleep(self.usual)
        return Reply()

    def score(self, calls: list[Call]) -> Figures:
        return {**super().score(calls), "p99_ms": p99_ms(calls)}


@dataclass
class RestartShedding(Restart):
    """A restarted upstream sheds load. The callers who were held must not crowd out the rest."""

    seconds: float = 14
    workers: int = 30
    usual: float = 0.1
    bar: ClassVar = {"errors_after": 2, "duplicates": 0}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.capacity = Capacity(self.workers)

    async def answer(self, call: Call, now: float) -> Reply:
        return await self.capacity.serve(self.usual)

    def score(self, calls: list[Call]) -> Figures:
        after = [call for call in calls if call.at >= self.start + self.length]
        return {
            "errors_held": errors([call for call in calls if self.down(call.at)]),
            "errors_after": errors(after),
            "p99_after_ms": p99_ms(after),
            "duplicates": duplicates(calls),
        }


@dataclass
class Stray429s(Scenario):
    """A few 429s come whatever the rate. An adaptive route must not slow down for them."""

    seconds: float = 12
    share: float = 0.03
    usual: float = 0.01
    bar: ClassVar = {"errors": 0.2, "p50_ms": 30, "p99_ms": 500}

    def options(self) -> Options:
        return Options(rate_limited=True)

    async def answer(self, call: Call, now: float) -> Reply:
        if self.random.random() < self.share:
            return Reply(429)
        await asyncio.sleep(self.usual)
        return Reply()

    def score(self, calls: list[Call]) -> Figures:
        return {"errors": errors(calls), "p50_ms": p50_ms(calls), "p99_ms": p99_ms(calls)}


HARMS: dict[str, type[Scenario]] = {
    "slow-answers": SlowAnswers,
    "tight-timeout": TightTimeout,
    "long-polls": LongPolls,
    "bad-tenant": BadTenant,
    "half-dead": HalfDead,
    "shedding": Shedding,
    "quota": Quota,
    "costly-tail": CostlyTail,
    "flapping": Flapping,
    "restart-shedding": RestartShedding,
    "stray-429s": Stray429s,
}
