"""A route's last few minutes, so that the status page has charts as soon as it is opened."""

from array import array
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from itertools import chain, islice, pairwise
from operator import sub
from typing import Any, NamedTuple

from proxy.engine.record import Outcome
from proxy.telemetry.durations import quantile
from proxy.telemetry.tally import Tally

STEP = 2
STEPS = 90
WINDOW = STEP * STEPS

COUNTS = (*map(str, Outcome), "gave_up", "retries", "requests")


class Reading(NamedTuple):
    """At the end of a step. The steps of an idle route all share one."""

    counts: Sequence[int]  # since the start
    pairs: Sequence[int] = ()  # each bucket of durations that the step has used, then its count
    peak: float = 0

    @property
    def buckets(self) -> dict[int, int]:
        return dict(zip(self.pairs[::2], self.pairs[1::2], strict=True))


_NOTHING = Reading([0] * len(COUNTS))
_NO_CHANGE = dict.fromkeys(COUNTS, 0)


class History:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._readings = deque([_NOTHING], maxlen=STEPS + 1)  # the first is where the window starts
        self._buckets: dict[int, int] = {}  # of all the others

    def step(self) -> None:
        durations, last = self._tally.durations, self._readings[-1]
        if durations.lately:
            pairs = array("I", chain.from_iterable(durations.lately.items()))
            self._readings.append(Reading(array("Q", self._read()), pairs, durations.peak))
            self._buckets = Counter(self._buckets) + Counter(durations.lately)
            durations.start_afresh()
        else:
            self._readings.append(Reading(last.counts) if last.pairs else last)
        if (first := self._readings[0]).pairs:
            self._buckets = Counter(self._buckets) - Counter(first.buckets)

    def since_start(self) -> Mapping[str, int]:
        return _between(_NOTHING.counts, self._read())

    def counts(self) -> Mapping[str, int]:
        """From the start of the window up to this moment."""
        return _between(self._readings[0].counts, self._read())

    @property
    def peak(self) -> float:
        peaks = (each.peak for each in islice(self._readings, 1, None)) if self._buckets else ()
        return max((self._tally.durations.peak, *peaks))

    def latency(self) -> dict[str, float | None]:
        lately = self._tally.durations.lately
        buckets = Counter(self._buckets) + Counter(lately) if lately else self._buckets
        return _latency(buckets, self.peak)

    def series(self) -> dict[str, list[Any]]:
        """One value for each step, the oldest first."""
        steps = [
            {**_between(earlier.counts, later.counts), **_latency(later.buckets, later.peak)}
            for earlier, later in pairwise(self._readings)
        ]
        return {key: [step[key] for step in steps] for key in (*COUNTS, *_latency({}, 0))}

    def _read(self) -> Sequence[int]:
        tally = self._tally
        if not tally.durations.lately:
            return self._readings[-1].counts
        outcomes = tally.outcomes.values()
        return *outcomes, tally.gave_up, tally.retries.total(), sum(outcomes)


def _between(earlier: Sequence[int], later: Sequence[int]) -> Mapping[str, int]:
    if earlier is later:  # as for most routes of a large policy
        return _NO_CHANGE
    return dict(zip(COUNTS, map(sub, later, earlier), strict=True))


def _latency(buckets: Mapping[int, int], peak: float) -> dict[str, float | None]:
    shares = {"p50": 0.5, "p99": 0.99, "peak": 1}
    found = {name: quantile(share, buckets, peak) for name, share in shares.items()}
    return {name: seconds and round(seconds, 4) for name, seconds in found.items()}
