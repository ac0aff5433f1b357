"""Traffic on which a breaker, a limiter or a hedge can do more harm than no proxy at all.

Figures are as in scene.py. `work` is upstream time spent, as a multiple of what was asked for.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

from bench.options import Options
from bench.scene import Scene, Scores, pick
from bench.scenes import Blip, Flaky, Restart
from proxy.lab.calls import Call
from proxy.lab.scenario import Allowance, Callers, Capacity, Incident, Scope, Workers


@dataclass
class SlowAnswers(Blip):
    """Answers always take seconds. Callers who come after an outage must not pay for it."""

    rate: float = 40
    seconds: float = 17
    patience: float = 10
    start: float = 0
    length: float = 11
    usual: float = 3
    spread: ClassVar = 0.2
    bar: ClassVar = {"errors_after": 5, "p99_after_ms": 5000}

    def score(self, calls: list[Call]) -> Scores:
        return self.after(calls)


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

    def incidents(self) -> list[Incident]:
        return [Incident("error", self.start, self.length, delay=2 * self.attempt_timeout)]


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

    def callers(self) -> list[Callers]:
        polls = self.stream(
            self.poll_share, path="/events", answer_time=self.poll, spread=0, long_poll=True
        )
        return [self.stream(1 - self.poll_share), polls]

    def score(self, calls: list[Call]) -> Scores:
        return self.after([call for call in calls if not call.callers.long_poll])


@dataclass
class BadTenant(Scene):
    """A busy tenant's POSTs always fail. Nothing in the head tells them from everyone else's."""

    seconds: float = 14
    patience: float = 5
    usual: float = 0.05
    broken_share: float = 0.85
    bar: ClassVar = {"sound_errors": 1, "sound_p50_ms": 100}

    def callers(self) -> list[Callers]:
        return [
            self.stream(share, methods=("POST",), path="/graphql", tenant=tenant)
            for tenant, share in (("broken", self.broken_share), ("sound", 1 - self.broken_share))
        ]

    def incidents(self) -> list[Incident]:
        return [Incident("error", scope=Scope(tenant="broken"))]

    def score(self, calls: list[Call]) -> Scores:
        sound = (call for call in calls if call.callers.tenant == "sound" and call.at > 4)
        return pick(sound, "errors", "p50_ms", label="sound_{}")


@dataclass
class HalfDead(Flaky):
    """One of two servers behind a load balancer is dead."""

    rate: float = 100
    seconds: float = 14
    share: float = 0.5
    bar: ClassVar = {"errors": 5, "load": 2.15}


@dataclass
class Shedding(Scene):
    """At twice its capacity, the upstream refuses the excess at once. Waiting gains nothing."""

    rate: float = 200
    seconds: float = 12
    patience: float = 5
    workers: int = 50
    usual: float = 0.5
    spread: ClassVar = 0.2
    bar: ClassVar = {"errors": 55, "load": 1.35, "p99_ms": 1500}

    def capacity(self) -> Capacity:
        return Workers(self.workers, "shed")

    def score(self, calls: list[Call]) -> Scores:
        return pick(calls, "errors", "load", "p99_ms")


@dataclass
class Quota(Scene):
    """Callers run a fifth over a limit that is counted in fixed windows."""

    rate: float = 120
    seconds: float = 10
    patience: float = 12
    window: float = 3
    limit: int = 300
    bar: ClassVar = {"errors": 1, "load": 1.55, "p99_ms": 6000}

    def capacity(self) -> Capacity:
        return Allowance(self.limit, self.window)

    def options(self) -> Options:
        return Options(rate_limited=True)

    def score(self, calls: list[Call]) -> Scores:
        return pick(calls, "errors", "load", "p99_ms")


@dataclass
class CostlyTail(Scene):
    """The slow requests are slow because they are big, so a hedge only doubles their work."""

    seconds: float = 20
    patience: float = 5
    workers: int = 10
    usual: float = 0.01
    big: float = 0.5
    big_share: float = 0.08
    spread: ClassVar = 0.2
    for_peers: ClassVar = False  # none hedges by percentile, and a fixed timeout ruins big requests
    bar: ClassVar = {"errors": 0, "p50_ms": 300, "work": 1.27}

    def callers(self) -> list[Callers]:
        return [
            self.stream(1 - self.big_share, path="/search"),
            self.stream(self.big_share, path="/search?all", answer_time=self.big),
        ]

    def capacity(self) -> Capacity:
        return Workers(self.workers)

    def options(self) -> Options:
        return Options(hedge_after=self.usual * 10)

    def score(self, calls: list[Call]) -> Scores:
        asked = sum(call.callers.answer_time for call in calls)
        done = sum(call.callers.answer_time * len(call.hits) for call in calls)
        return pick(calls, "errors", "p50_ms") | {"work": done / (asked or 1)}


@dataclass
class Flapping(Scene):
    """The upstream is up and down in alternate seconds, and its answers take a while."""

    seconds: float = 12
    period: float = 1
    usual: float = 0.2
    bar: ClassVar = {"errors": 2}

    def incidents(self) -> list[Incident]:
        periods = math.ceil((self.seconds + self.patience) / self.period)
        return [Incident("error", odd * self.period, self.period) for odd in range(1, periods, 2)]

    def score(self, calls: list[Call]) -> Scores:
        return pick(calls, "errors", "load", "p99_ms")


@dataclass
class RestartShedding(Restart):
    """A restarted upstream sheds load. The callers who were held must not crowd out the rest."""

    seconds: float = 14
    workers: int = 30
    usual: float = 0.1
    bar: ClassVar = {"errors_after": 2, "duplicates": 0}

    def capacity(self) -> Capacity:
        return Workers(self.workers, "shed")

    def score(self, calls: list[Call]) -> Scores:
        held = pick(self.caught(calls), "errors", label="{}_held")
        return held | self.after(calls) | pick(calls, "duplicates")


@dataclass
class Stray429s(Scene):
    """A few 429s come whatever the rate. An adaptive route must not slow down for them."""

    seconds: float = 12
    share: float = 0.03
    usual: float = 0.01
    bar: ClassVar = {"errors": 0.2, "p50_ms": 30, "p99_ms": 500}

    def options(self) -> Options:
        return Options(rate_limited=True)

    def incidents(self) -> list[Incident]:
        return [Incident("error", share=self.share, status=429)]

    def score(self, calls: list[Call]) -> Scores:
        return pick(calls, "errors", "p50_ms", "p99_ms")


HARMS: dict[str, type[Scene]] = {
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
