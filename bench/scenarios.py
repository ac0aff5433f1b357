"""The faults. Each scenario says who calls, how the upstream misbehaves, and what is measured.

Figures, all lower-is-better: `errors` is the percentage of callers left without the right answer,
`load` is upstream requests per caller request, `p99_ms` is caller latency, `duplicates` counts
POSTs that the upstream saw twice. `bar` is the most that retry-proxy may score, at the default
rates.
"""

import asyncio
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

from bench.options import Options
from bench.traffic import Call, Reply, Trial

Figures = dict[str, float]


def errors(calls: Sequence[Call]) -> float:
    return 100 * sum(not call.ok for call in calls) / len(calls)


def load(calls: Sequence[Call]) -> float:
    return sum(len(call.hits) for call in calls) / len(calls)


def p99_ms(calls: Sequence[Call]) -> float:
    return 1000 * sorted(call.latency for call in calls)[int(len(calls) * 0.99)]


def duplicates(calls: Sequence[Call]) -> float:
    return sum(call.method == "POST" and len(call.hits) > 1 for call in calls)


@dataclass
class Scenario:
    rate: float = 150
    seconds: float = 8
    patience: float = 20
    seed: int = 1
    hops: ClassVar[int] = 1
    for_peers: ClassVar[bool] = True
    bar: ClassVar[Figures] = {}

    def __post_init__(self) -> None:
        self.random = random.Random(self.seed)

    def options(self) -> Options:
        return Options()

    def rate_at(self, now: float) -> float:
        return self.rate

    def call(self, at: float) -> Call:
        return Call(at, path=f"/items/{self.random.randrange(10_000)}")

    def calls(self) -> Iterator[Call]:
        at = 0.0
        while (at := at + self.random.expovariate(self.rate_at(at))) < self.seconds:
            yield self.call(at)

    async def answer(self, call: Call, now: float) -> Reply:
        return Reply()

    async def disturb(self, trial: Trial) -> None:
        """Runs beside the callers."""

    def score(self, calls: list[Call]) -> Figures:
        return {"errors": errors(calls), "load": load(calls)}


@dataclass
class Flaky(Scenario):
    """A share of all attempts fails, independently."""

    share: float = 0.25
    bar: ClassVar = {"errors": 0.3, "load": 1.42}

    async def answer(self, call: Call, now: float) -> Reply:
        return Reply(503 if self.random.random() < self.share else 200)


@dataclass
class Blip(Scenario):
    """Everything fails for a moment, as behind a load balancer during a deploy."""

    start: float = 2
    length: float = 3
    bar: ClassVar = {"errors": 0.2, "load": 1.1}

    def down(self, now: float) -> bool:
        return self.start <= now < self.start + self.length

    async def answer(self, call: Call, now: float) -> Reply:
        return Reply(503 if self.down(now) else 200)

    def score(self, calls: list[Call]) -> Figures:
        return super().score([call for call in calls if self.down(call.at)])


@dataclass
class Restart(Blip):
    """The upstream's port is closed for a while. Half of the callers POST."""

    length: float = 4
    bar: ClassVar = {"errors": 0.2, "duplicates": 0, "lag_ms": 150}

    def call(self, at: float) -> Call:
        return Call(at, self.random.choice(["GET", "POST"]))

    async def answer(self, call: Call, now: float) -> Reply:
        return Reply()

    async def disturb(self, trial: Trial) -> None:
        await asyncio.sleep(self.start)
        await trial.stop_upstream()
        await asyncio.sleep(self.start + self.length - trial.now())
        await trial.start_upstream()

    def score(self, calls: list[Call]) -> Figures:
        caught = [call for call in calls if self.down(call.at)]
        last_answer = max(call.at + call.latency for call in caught)
        lag = 1000 * max(0, last_answer - self.start - self.length)
        return {"errors": errors(caught), "duplicates": duplicates(calls), "lag_ms": lag}


@dataclass
class Outage(Blip):
    """Everything fails for long. Spare the upstream, answer callers soon, notice the recovery."""

    seconds: float = 20
    length: float = 16
    bar: ClassVar = {"load": 0.08, "late_p99_ms": 700, "errors_after": 0.5}

    def score(self, calls: list[Call]) -> Figures:
        end = self.start + self.length
        hits = sum(self.down(hit) for call in calls for hit in call.hits)
        return {
            "load": hits / sum(self.down(call.at) for call in calls),
            "p99_ms": p99_ms([call for call in calls if self.down(call.at)]),
            "late_p99_ms": p99_ms([call for call in calls if end - 4 < call.at < end]),
            "errors_after": errors([call for call in calls if call.at >= end]),
        }


@dataclass
class Overload(Scenario):
    """A surge overfills a small upstream, which also works for callers that have left."""

    seconds: float = 16
    patience: float = 2
    workers: int = 4
    service: float = 0.02
    surge: float = 2.5
    start: float = 2
    length: float = 3
    attempt_timeout: float = 0.5
    bar: ClassVar = {"errors": 24, "errors_after": 3}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.free_at = 0.0

    def options(self) -> Options:
        return Options(attempt_timeout=self.attempt_timeout)

    def rate_at(self, now: float) -> float:
        return self.rate * (self.surge if self.start <= now < self.start + self.length else 1)

    async def answer(self, call: Call, now: float) -> Reply:
        begins = max(self.free_at, now)
        self.free_at = begins + self.service / self.workers
        await asyncio.sleep(begins - now + self.service)
        return Reply()

    def score(self, calls: list[Call]) -> Figures:
        after = [call for call in calls if call.at > self.start + self.length + 2]
        return {"errors": errors(calls), "errors_after": errors(after), "load": load(calls)}


@dataclass
class Throttled(Scenario):
    """Callers run at twice an API's rate limit. It answers 429 with Retry-After."""

    rate: float = 200
    seconds: float = 4
    limit: float = 100
    bar: ClassVar = {"errors": 0.3, "refusals": 0.1, "p99_ms": 5500}

    def __post_init__(self) -> None:
        super().__post_init__()
        self.tokens, self.filled = self.limit / 5, 0.0

    def options(self) -> Options:
        return Options(rate_limited=True)

    async def answer(self, call: Call, now: float) -> Reply:
        self.tokens = min(self.limit / 5, self.tokens + (now - self.filled) * self.limit)
        self.filled = now
        if self.tokens < 1:
            return Reply(429, "Retry-After: 1\r\n")
        self.tokens -= 1
        return Reply()

    def score(self, calls: list[Call]) -> Figures:
        refusals = load(calls) - 1 + errors(calls) / 100
        return {"errors": errors(calls), "refusals": refusals, "p99_ms": p99_ms(calls)}


@dataclass
class Tail(Scenario):
    """A few attempts stall. Peers get a well-chosen timeout; retry-proxy must find its own."""

    usual: float = 0.01
    share: float = 0.03
    stall: float = 0.6
    bar: ClassVar = {"p99_ms": 45, "load": 1.1, "errors": 0}

    def options(self) -> Options:
        return Options(hedge_after=self.usual * 2)

    async def answer(self, call: Call, now: float) -> Reply:
        stalled = self.random.random() < self.share
        await asyncio.sleep(self.stall if stalled else self.usual * self.random.uniform(0.5, 1.5))
        return Reply()

    def score(self, calls: list[Call]) -> Figures:
        warm = [call for call in calls if call.at > 2]
        return {"p99_ms": p99_ms(warm), **super().score(warm)}


@dataclass
class CutShort(Scenario):
    """Some responses break off in the middle of the body."""

    seconds: float = 5
    share: float = 0.1
    bar: ClassVar = {"errors": 0.2, "load": 1.2}

    async def answer(self, call: Call, now: float) -> Reply:
        return Reply(cut_short=self.random.random() < self.share)


@dataclass
class BadPath(Scenario):
    """Most traffic goes to one broken path. The rest, a little flaky, must not suffer for it."""

    broken_share: float = 0.85
    flaky_share: float = 0.1
    broken: str = "/api/reports"
    sound: str = "/api/users"
    bar: ClassVar = {"sound_errors": 1, "sound_p99_ms": 700, "broken_load": 0.4}

    def call(self, at: float) -> Call:
        prefix = self.broken if self.random.random() < self.broken_share else self.sound
        return Call(at, path=f"{prefix}/{self.random.randrange(10_000)}")

    async def answer(self, call: Call, now: float) -> Reply:
        fails = call.path.startswith(self.broken) or self.random.random() < self.flaky_share
        return Reply(503 if fails else 200)

    def score(self, calls: list[Call]) -> Figures:
        sound = [call for call in calls if call.path.startswith(self.sound)]
        broken = [call for call in calls if call.path.startswith(self.broken)]
        return {
            "sound_errors": errors(sound),
            "sound_p99_ms": p99_ms(sound),
            "broken_load": load(broken),
        }


@dataclass
class Chain(BadPath):
    """Three proxies in a row, and a rare request that always fails at the bottom."""

    rate: float = 60
    seconds: float = 5
    broken_share: float = 0.02
    flaky_share: float = 0
    hops: ClassVar = 3
    bar: ClassVar = {"sound_errors": 0, "broken_load": 6}

    def score(self, calls: list[Call]) -> Figures:
        figures = super().score(calls)
        del figures["sound_p99_ms"]
        return figures


SCENARIOS: dict[str, type[Scenario]] = {
    "flaky": Flaky,
    "blip": Blip,
    "restart": Restart,
    "outage": Outage,
    "overload": Overload,
    "bad-path": BadPath,
    "chain": Chain,
    "throttled": Throttled,
    "tail": Tail,
    "cut-short": CutShort,
}
