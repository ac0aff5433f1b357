"""A scene is a scenario of proxy/lab, the figures to take from it, and their bars.

Its fields are what `--set` can change. Figures, all lower-is-better: `errors` is the percentage of
callers left without the right answer, `load` is upstream requests per caller request, `p99_ms` is
caller latency, `duplicates` counts POSTs that the upstream saw twice. `bar` is the most that
retry-proxy may score, at the default rates.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from bench.options import Options
from proxy.lab.calls import Call
from proxy.lab.figures import Figures
from proxy.lab.scenario import QUICK, Callers, Capacity, Incident, Replicas, Scenario

Scores = dict[str, float]


def pick(calls: Iterable[Call], *names: str, label: str = "{}") -> Scores:
    """The named figures of these calls. `label` gives each its name in the report."""
    figures = Figures.of(list(calls))
    known = {
        "errors": figures.error_percent,
        "load": figures.load,
        "p50_ms": 1000 * figures.p50_seconds,
        "p99_ms": 1000 * figures.p99_seconds,
        "duplicates": figures.duplicates,
    }
    return {label.format(name): known[name] for name in names}


@dataclass
class Scene:
    rate: float = 150  # over all sidecars
    seconds: float = 8
    patience: float = 20
    usual: float = QUICK  # the time to answer
    sidecars: int = 1
    seed: int = 1
    spread: ClassVar[float] = 0
    hops: ClassVar[int] = 1
    replicas: ClassVar[Replicas] = Replicas()
    for_peers: ClassVar[bool] = True
    bar: ClassVar[Scores] = {}

    def scenario(self) -> Scenario:
        parts = tuple(self.callers()), tuple(self.incidents()), self.capacity()
        more: dict[str, Any] = {"hops": self.hops, "seed": self.seed, "replicas": self.replicas}
        return Scenario(*parts, self.seconds, self.sidecars, **more)

    def stream(self, share: float = 1, **changes: Any) -> Callers:
        """A share of the scene's callers."""
        usual = Callers(
            rate=self.rate * share,
            patience=self.patience,
            request_ids=True,  # over sockets they have one anyway, to be told apart
            answer_time=self.usual,
            spread=self.spread,
        )
        return replace(usual, **changes)

    def callers(self) -> list[Callers]:
        return [self.stream()]

    def incidents(self) -> list[Incident]:
        return []

    def capacity(self) -> Capacity | None:
        return None

    def options(self) -> Options:
        return Options()

    def score(self, calls: list[Call]) -> Scores:
        return pick(calls, "errors", "load")
