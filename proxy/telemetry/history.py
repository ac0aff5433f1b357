"""A route's last few minutes, so that the status page has charts as soon as it is opened."""

from array import array
from collections import deque
from collections.abc import Sequence
from itertools import pairwise
from operator import sub
from typing import Any

from proxy.engine.record import Outcome
from proxy.telemetry.tally import DURATIONS, Tally, quantile

STEP = 2
STEPS = 90

_COUNTS = (*Outcome, "retries")  # a reading holds these, and then the buckets of durations
_FAILED = _COUNTS.index(Outcome.FAILED)
_NOTHING = array("Q", [0] * (len(_COUNTS) + len(DURATIONS) + 1))


class History:
    def __init__(self, tally: Tally) -> None:
        self._tally = tally
        self._readings = deque([_NOTHING], maxlen=STEPS + 1)
        self._latest, self._latest_requests = _NOTHING, 0

    def step(self) -> None:
        self._readings.append(self._read())

    def recent(self) -> dict[str, Any]:
        """From the oldest reading up to this moment."""
        return _between(self._readings[0], self._read())

    def failed_and_all(self) -> tuple[int, int]:
        """Two figures of `recent`, at a tenth of the cost."""
        earlier, later = self._readings[0], self._read()
        requests = sum(later[len(_COUNTS) :]) - sum(earlier[len(_COUNTS) :])
        return later[_FAILED] - earlier[_FAILED], requests

    def series(self) -> dict[str, list[float | None]]:
        """One value for each step, the oldest first."""
        steps = [_between(*pair) for pair in pairwise(self._readings)]
        return {key: [step[key] for step in steps] for key in _between(_NOTHING, _NOTHING)}

    def _read(self) -> "array[int]":
        """The steps of an idle route all share one reading."""
        tally = self._tally
        if tally.requests != self._latest_requests:
            counts = (*tally.outcomes.values(), tally.retries.total(), *tally.durations.counts)
            self._latest, self._latest_requests = array("Q", counts), tally.requests
        return self._latest


def _between(earlier: Sequence[int], later: Sequence[int]) -> dict[str, Any]:
    change = list(map(sub, later, earlier))
    buckets = change[len(_COUNTS) :]
    summary: dict[str, Any] = dict(zip(_COUNTS, change, strict=False), requests=sum(buckets))
    for name, share in (("p50", 0.5), ("p99", 0.99)):
        seconds = quantile(share, DURATIONS, buckets)
        summary[name] = seconds and round(seconds, 4)
    return summary
