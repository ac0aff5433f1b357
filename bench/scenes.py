"""The faults that a retry proxy is there to hide. scene.py explains the figures."""

from dataclasses import dataclass
from typing import ClassVar

from bench.options import Options
from bench.scene import Scene, Scores, pick
from proxy.lab.calls import Call
from proxy.lab.figures import load_during
from proxy.lab.scenario import Callers, Capacity, Incident, Scope, Throughput


@dataclass
class Flaky(Scene):
    """A share of all attempts fails, independently."""

    share: float = 0.25
    bar: ClassVar = {"errors": 0.3, "load": 1.42}

    def incidents(self) -> list[Incident]:
        return [Incident("error", share=self.share)]


@dataclass
class Blip(Scene):
    """Everything fails for a moment, as behind a load balancer during a deploy."""

    start: float = 2
    length: float = 3
    bar: ClassVar = {"errors": 0.2, "load": 1.1}

    @property
    def end(self) -> float:
        return self.start + self.length

    def down(self, now: float) -> bool:
        return self.start <= now < self.end

    def caught(self, calls: list[Call]) -> list[Call]:
        return [call for call in calls if self.down(call.at)]

    def after(self, calls: list[Call]) -> Scores:
        later = pick((call for call in calls if call.at >= self.end), "errors", "p99_ms")
        return {"errors_after": later["errors"], "p99_after_ms": later["p99_ms"]}

    def incidents(self) -> list[Incident]:
        return [Incident("error", self.start, self.length)]

    def score(self, calls: list[Call]) -> Scores:
        return pick(self.caught(calls), "errors", "load")


@dataclass
class FleetBlip(Blip):
    """A blip, as forty sidecars see it that each get one request a second."""

    rate: float = 40
    seconds: float = 10
    sidecars: int = 40
    length: float = 4
    bar: ClassVar = {"errors": 0, "load": 3.2}


@dataclass
class LoneCaller(Blip):
    """The only caller arrives just as a long blip begins."""

    rate: float = 0
    start: float = 0.5
    length: float = 8
    bar: ClassVar = {"errors": 0}

    def callers(self) -> list[Callers]:
        return [self.stream(arrivals=(self.start + 0.01,))]


@dataclass
class Restart(Blip):
    """The upstream's port is closed for a while. Half of the callers POST."""

    length: float = 4
    bar: ClassVar = {"errors": 0.2, "duplicates": 0, "lag_ms": 150}

    def callers(self) -> list[Callers]:
        return [self.stream(methods=("GET", "POST"), path="/items")]

    def incidents(self) -> list[Incident]:
        return [Incident("closed", self.start, self.length)]

    def score(self, calls: list[Call]) -> Scores:
        caught = self.caught(calls)
        last_answer = max([self.end, *(call.at + call.latency for call in caught)])
        lag = 1000 * (last_answer - self.end)
        return pick(caught, "errors") | pick(calls, "duplicates") | {"lag_ms": lag}


@dataclass
class Outage(Blip):
    """Everything fails for long. Spare the upstream, answer callers soon, notice the recovery."""

    seconds: float = 20
    length: float = 16
    bar: ClassVar = {"load": 0.08, "late_p99_ms": 700, "errors_after": 0.5}

    def score(self, calls: list[Call]) -> Scores:
        late = (call for call in calls if self.end - 4 < call.at < self.end)
        return {
            "load": load_during(calls, self.down),
            **pick(self.caught(calls), "p99_ms"),
            **pick(late, "p99_ms", label="late_{}"),
            "errors_after": self.after(calls)["errors_after"],
        }


@dataclass
class Overload(Blip):
    """A surge overfills a small upstream, which also works for callers that have left."""

    seconds: float = 16
    patience: float = 2
    workers: int = 4
    usual: float = 0.02
    surge: float = 2.5
    attempt_timeout: float | None = 0.5
    bar: ClassVar = {"errors": 24, "errors_after": 3}

    def incidents(self) -> list[Incident]:
        return [Incident("surge", self.start, self.length, factor=self.surge)]

    def capacity(self) -> Capacity:
        return Throughput(self.workers / self.usual)

    def options(self) -> Options:
        return Options(attempt_timeout=self.attempt_timeout)

    def score(self, calls: list[Call]) -> Scores:
        later = (call for call in calls if call.at > self.end + 2)
        return pick(calls, "errors") | pick(later, "errors", label="{}_after") | pick(calls, "load")


@dataclass
class OverloadNoTimeout(Overload):
    """A queueing upstream goes from 75% of its capacity to 150%, and no timeout is set."""

    seconds: float = 26
    start: float = 3
    length: float = 12
    surge: float = 2
    attempt_timeout: float | None = None
    bar: ClassVar = {"errors": 30, "errors_after": 5}


@dataclass
class Throttled(Scene):
    """Callers run at twice an API's rate limit. It answers 429 with Retry-After."""

    rate: float = 200
    seconds: float = 4
    limit: float = 100
    bar: ClassVar = {"errors": 0.3, "refusals": 0.1, "p99_ms": 5500}

    def capacity(self) -> Capacity:
        return Throughput(self.limit, "throttle", burst=0.2 - 1 / self.limit)

    def options(self) -> Options:
        return Options(rate_limited=True)

    def score(self, calls: list[Call]) -> Scores:
        refusals = sum(len(call.hits) - call.ok for call in calls) / (len(calls) or 1)
        return pick(calls, "errors") | {"refusals": refusals} | pick(calls, "p99_ms")


@dataclass
class Tail(Scene):
    """A few attempts stall. Peers get a well-chosen timeout; retry-proxy must find its own."""

    usual: float = 0.01
    share: float = 0.03
    stall: float = 0.6
    spread: ClassVar = 0.5
    bar: ClassVar = {"p99_ms": 45, "load": 1.1, "errors": 0}

    def incidents(self) -> list[Incident]:
        return [Incident("hang", share=self.share, delay=self.stall)]

    def options(self) -> Options:
        return Options(hedge_after=self.usual * 2)

    def score(self, calls: list[Call]) -> Scores:
        return pick((call for call in calls if call.at > 2), "p99_ms", "errors", "load")


@dataclass
class CutShort(Scene):
    """Some responses break off in the middle of the body."""

    seconds: float = 5
    share: float = 0.1
    bar: ClassVar = {"errors": 0.2, "load": 1.2}

    def incidents(self) -> list[Incident]:
        return [Incident("cut", share=self.share)]


@dataclass
class BadPath(Scene):
    """Most traffic goes to one broken path. The rest, a little flaky, must not suffer for it."""

    broken_share: float = 0.85
    flaky_share: float = 0.1
    broken: str = "/api/reports"
    sound: str = "/api/users"
    bar: ClassVar = {"sound_errors": 1, "sound_p99_ms": 700, "broken_load": 0.4}

    def callers(self) -> list[Callers]:
        return [
            self.stream(self.broken_share, name="broken", path=self.broken + "/{id}"),
            self.stream(1 - self.broken_share, name="sound", path=self.sound + "/{id}"),
        ]

    def incidents(self) -> list[Incident]:
        always = Incident("error", scope=Scope(path=self.broken + "/{id}"))
        return [always, Incident("error", share=self.flaky_share)]

    def score(self, calls: list[Call]) -> Scores:
        sound = (call for call in calls if call.callers.name == "sound")
        broken = (call for call in calls if call.callers.name == "broken")
        scores = pick(sound, "errors", "p99_ms", label="sound_{}")
        return scores | pick(broken, "load", label="broken_{}")


@dataclass
class Chain(BadPath):
    """Three proxies in a row, and a rare request that always fails at the bottom."""

    rate: float = 60
    seconds: float = 5
    broken_share: float = 0.02
    flaky_share: float = 0
    hops: ClassVar = 3
    bar: ClassVar = {"sound_errors": 0, "broken_load": 6}

    def score(self, calls: list[Call]) -> Scores:
        scores = super().score(calls)
        del scores["sound_p99_ms"]
        return scores


FAULTS: dict[str, type[Scene]] = {
    "flaky": Flaky,
    "blip": Blip,
    "fleet-blip": FleetBlip,
    "lone-caller": LoneCaller,
    "restart": Restart,
    "outage": Outage,
    "overload": Overload,
    "overload-no-timeout": OverloadNoTimeout,
    "bad-path": BadPath,
    "chain": Chain,
    "throttled": Throttled,
    "tail": Tail,
    "cut-short": CutShort,
}
