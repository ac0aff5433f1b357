"""Quiet sidecars before three replicas: behind HAProxy in TCP mode, or behind one name.

Where one replica fails, half of the callers POST, which no proxy can repeat. `connections` is new
connections to the replicas for each request. Direct callers make one for every request. `checks` is
health checks for each request, which `load` leaves out.
"""

import math
from dataclasses import dataclass
from typing import ClassVar

from bench.options import Options
from bench.scene import Scene, Scores, pick
from bench.scenes import Blip, Outage
from proxy.lab.calls import Call
from proxy.lab.scenario import Callers, Incident, Replicas

BALANCER, NAME = Replicas(3, "balancer"), Replicas(3, "name")


@dataclass
class Balancer503(Scene):
    """One of three replicas behind a TCP balancer answers 503."""

    rate: float = 2
    seconds: float = 120
    replicas: ClassVar = BALANCER
    bar: ClassVar = {"get_errors": 0, "post_errors": 8}

    def callers(self) -> list[Callers]:
        return [self.stream(methods=("GET", "POST"))]

    def incidents(self) -> list[Incident]:
        return [Incident("error", replica=1)]

    def score(self, calls: list[Call]) -> Scores:
        gets = pick((x for x in calls if x.repeatable), "errors", label="get_{}")
        posts = pick((x for x in calls if not x.repeatable), "errors", label="post_{}")
        connections = sum(each.connections for each in calls) / (len(calls) or 1)
        return gets | posts | {"connections": connections} | pick(calls, "load", "duplicates")


@dataclass
class BalancerHang(Balancer503):
    """One of three replicas behind a TCP balancer never answers."""

    patience: float = 10
    attempt_timeout: float = 1

    def options(self) -> Options:
        return Options(attempt_timeout=self.attempt_timeout)

    def incidents(self) -> list[Incident]:
        return [Incident("hang", delay=math.inf, replica=1)]


@dataclass
class BalancerFlaky(Balancer503):
    """Behind a TCP balancer, attempts fail at random. A new connection would not help."""

    share: float = 0.25
    bar: ClassVar = {"connections": 0.15}

    def incidents(self) -> list[Incident]:
        return [Incident("error", share=self.share)]


@dataclass
class Name503(Balancer503):
    """One of a name's three addresses answers 503."""

    replicas: ClassVar = NAME


@dataclass
class NameHang(BalancerHang):
    """One of a name's three addresses never answers."""

    replicas: ClassVar = NAME


@dataclass
class NameFlaky(BalancerFlaky):
    """At all of a name's three addresses, attempts fail at random."""

    replicas: ClassVar = NAME


@dataclass
class SidecarsOneFails(Name503):
    """Forty sidecars each get a request a second. One of three replicas answers 503 for 60 s."""

    rate: float = 40
    sidecars: int = 40
    seconds: float = 65
    start: float = 5
    bar: ClassVar = {"get_errors": 0, "post_errors": 8, "duplicates": 0}

    def incidents(self) -> list[Incident]:
        return [Incident("error", self.start, replica=1)]

    def score(self, calls: list[Call]) -> Scores:
        return super().score([call for call in calls if call.at >= self.start])


@dataclass
class SidecarsBlip(Blip):
    """Forty sidecars each get a GET a second. All three replicas answer 503 for 4 s."""

    rate: float = 40
    sidecars: int = 40
    seconds: float = 19
    start: float = 5
    length: float = 4
    replicas: ClassVar = NAME
    bar: ClassVar = {"errors": 0, "load": 3.2, "errors_after": 0}

    def score(self, calls: list[Call]) -> Scores:
        return super().score(calls) | pick(self.caught(calls), "p99_ms") | self.after(calls)


@dataclass
class SidecarsOutage(Outage):
    """Forty sidecars each get a GET a second. All three replicas answer 503 for 30 s."""

    rate: float = 40
    sidecars: int = 40
    seconds: float = 45
    start: float = 5
    length: float = 30
    replicas: ClassVar = NAME
    bar: ClassVar = {"load": 1.5, "errors_after": 0.5}

    def score(self, calls: list[Call]) -> Scores:
        return pick(self.caught(calls), "errors") | super().score(calls)


SIDECARS: dict[str, type[Scene]] = {
    "sidecars-one-fails": SidecarsOneFails,
    "sidecars-outage": SidecarsOutage,
    "sidecars-blip": SidecarsBlip,
}
REPLICAS: dict[str, type[Scene]] = {
    "balancer-503": Balancer503,
    "balancer-hang": BalancerHang,
    "balancer-flaky": BalancerFlaky,
    "name-503": Name503,
    "name-hang": NameHang,
    "name-flaky": NameFlaky,
}
