"""One contender's simulated run, summed up and over time."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import fmean

from proxy.lab.calls import Call
from proxy.lab.figures import Figures, load_during
from proxy.lab.presets import Preset


@dataclass(frozen=True)
class Timeline:
    """One entry for each step, from the start of the run. Rates are per second."""

    step_seconds: float
    caller_rate: list[float]
    upstream_rate: list[float]
    error_rate: list[float]  # by when the callers arrived
    slowest_seconds: list[float]  # likewise


@dataclass(frozen=True)
class Result:
    name: str
    overall: Figures
    peak_rate: int  # upstream requests per second
    # These are None for a fault that lasts throughout.
    in_fault: Figures | None  # of the callers who arrived while it lasted
    after_fault: Figures | None
    load_in_fault: float | None  # what the upstream received meanwhile, for each of those callers
    timeline: Timeline

    @classmethod
    def of(cls, name: str, preset: Preset, calls: list[Call]) -> "Result":
        timeline = _timeline(preset, calls)
        in_fault = after_fault = load_in_fault = None
        if preset.length is not None:
            if caught := [call for call in calls if preset.in_fault(call.at)]:
                in_fault = Figures.of(caught)
                load_in_fault = load_during(calls, preset.in_fault)
            if later := [call for call in calls if call.at >= preset.end]:
                after_fault = Figures.of(later)
        peak = round(max(timeline.upstream_rate))
        return cls(name, Figures.of(calls), peak, in_fault, after_fault, load_in_fault, timeline)


def _timeline(preset: Preset, calls: list[Call]) -> Timeline:
    def step_of(at: float) -> int:
        return int(at / preset.step + 1e-9)

    arrivals = Counter(step_of(call.at) for call in calls)
    hits = Counter(step_of(hit) for call in calls for hit in call.hits)
    errors = Counter(step_of(call.at) for call in calls if not call.ok)
    steps = max(math.ceil(preset.seconds / preset.step - 1e-9), max([0, *arrivals, *hits]) + 1)
    slowest = [0.0] * steps
    for call in calls:
        slowest[step_of(call.at)] = max(slowest[step_of(call.at)], round(call.latency, 4))

    def rates(counts: Counter[int]) -> list[float]:
        return [round(counts[step] / preset.step, 4) for step in range(steps)]

    return Timeline(preset.step, rates(arrivals), rates(hits), rates(errors), slowest)


@dataclass(frozen=True)
class TimeAxis:
    """Fits the first `steps` of timelines into a chart's columns."""

    step_seconds: float
    steps: int
    columns: int

    @classmethod
    def covering(cls, results: Sequence[Result], columns: int, stretch: bool) -> "TimeAxis":
        steps = max(len(result.timeline.upstream_rate) for result in results)
        step_seconds = results[0].timeline.step_seconds
        return cls(step_seconds, steps, columns if stretch else min(steps, columns))

    @property
    def seconds(self) -> float:
        return self.steps * self.step_seconds

    @property
    def edges(self) -> list[float]:
        return [step * self.step_seconds for step in self._first_steps()]

    def means(self, values: Sequence[float]) -> list[float]:
        return [fmean(column) for column in self._split(values)]

    def peaks(self, values: Sequence[float]) -> list[float]:
        return [max(column) for column in self._split(values)]

    def error_percents(self, timeline: Timeline) -> list[float]:
        pairs = zip(self.means(timeline.error_rate), self.means(timeline.caller_rate), strict=True)
        return [100 * failed / (arrived or 1) for failed, arrived in pairs]

    def _first_steps(self) -> list[int]:
        return [column * self.steps // self.columns for column in range(self.columns + 1)]

    def _split(self, values: Sequence[float]) -> list[list[float]]:
        padded = [*values, *[0.0] * (self.steps - len(values))]
        return [
            padded[left : max(right, left + 1)] for left, right in pairwise(self._first_steps())
        ]
