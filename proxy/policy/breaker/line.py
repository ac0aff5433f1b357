"""The callers who wait for one streak to end: when one of them goes to look, and which."""

import math
from collections import OrderedDict
from collections.abc import Iterator
from enum import Enum, auto
from itertools import islice

from proxy.policy.breaker.streaks import SAMPLES, Streak
from proxy.policy.breaker.visit import Visit

# Probes come every sqrt(PROBE_COST * age / callers waiting) seconds. That is the cheapest pace if a
# failed probe is as bad as a few seconds of one caller's time, and an outage is likely to last
# about as long again. A fixed pace floods in a quiet fleet, or is slow on a busy route.
PROBE_COST = 5.0
# The longest that a request which has not failed waits for a probe to be sent.
LONGEST_GAP = 0.35
# A gap is up to this share shorter, so that sidecars fall out of step.
GAP_JITTER = 0.2


class Rank(Enum):
    """How good a probe a caller is, the best first."""

    DUE = auto()  # a retry whose time has come, and not its last
    UNTRIED = auto()  # it can be retried if it fails
    EARLY = auto()  # a retry ahead of its time, and not its last
    ONLY_TRY = auto()  # from here on, a failed probe is a failed caller
    LAST_DUE = auto()
    LAST_EARLY = auto()


_NOT_YET = (Rank.EARLY, Rank.LAST_EARLY)


class Line:
    def __init__(self, streak: Streak) -> None:
        self.streak = streak
        self._groups: dict[Rank, OrderedDict[Visit, None]] = {}
        self._ranks: dict[Visit, Rank] = {}
        self._untried_next = False
        self._draw = 0.0

    def __len__(self) -> int:
        return len(self._ranks)

    def __iter__(self) -> Iterator[Visit]:
        return iter(list(self._ranks))

    def add(self, visit: Visit, rank: Rank) -> None:
        self._ranks[visit] = rank
        self._groups.setdefault(rank, OrderedDict())[visit] = None

    def remove(self, visit: Visit) -> None:
        rank = self._ranks.pop(visit)
        del self._groups[rank][visit]
        if not self._groups[rank]:
            del self._groups[rank]

    def next_probe_at(self, horizon: float) -> float:
        streak, groups = self.streak, self._groups
        looked_at = streak.looked_at
        age = max(0, looked_at - streak.began)
        gap = (
            math.sqrt(PROBE_COST * age / len(self)) if streak.requests > 1 or streak.opening else 0
        )
        if Rank.UNTRIED in groups or Rank.ONLY_TRY in groups or looked_at >= horizon:
            gap = min(gap, LONGEST_GAP)
        at = looked_at + gap * (1 - GAP_JITTER * self._draw)
        if looked_at >= horizon:
            return at
        return horizon if all(each in _NOT_YET for each in groups) else min(at, horizon)

    def choose_probe(self) -> Visit:
        """Retries and new requests take turns, since either may be what would get through."""
        rank = next(each for each in Rank if each in self._groups)
        if self._untried_next and Rank.UNTRIED in self._groups:
            rank = Rank.UNTRIED
        self._untried_next = rank is not Rank.UNTRIED
        group, profile = self._groups[rank], self.streak.profile
        if rank is Rank.DUE:  # some upstreams fail each request at first
            probe = max(islice(group, SAMPLES), key=lambda each: each.retry)
        else:  # a sound tenant may be hidden among broken ones
            newest = islice(reversed(group), SAMPLES)
            probe = min(newest, key=lambda each: profile.resemblance(each.marks))
        self._draw = probe.draw
        return probe
