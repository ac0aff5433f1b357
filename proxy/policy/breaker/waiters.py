"""The callers who wait for one streak to end: when one of them goes to look, and which."""

import math
from collections import OrderedDict
from enum import Enum, auto
from itertools import islice

from proxy.policy.backoff import stretched
from proxy.policy.breaker.latency import GRACE
from proxy.policy.breaker.marks import REPEATS
from proxy.policy.breaker.peers import Peers
from proxy.policy.breaker.streaks import SAMPLES, Streak
from proxy.policy.breaker.visit import Visit
from proxy.policy.durations import FOREVER

# Probes come every sqrt(PROBE_COST * age / callers waiting) seconds. That is the cheapest pace if a
# failed probe is as bad as a few seconds of one caller's time, and an outage is likely to last
# about as long again. A fixed pace floods in a quiet fleet, or is slow on a busy route.
PROBE_COST = 6.0
# The longest that a request which has not failed waits for a probe to be sent. It is what such a
# caller can lose after a recovery, and an outage then gets about three probes a second.
LONGEST_GAP = 0.35


class Rank(Enum):
    """How good a probe a caller is, the best first."""

    RETRY = auto()  # and not its last
    UNTRIED = auto()  # it can be retried if it fails
    ONLY_TRY = auto()  # from here on, a failed probe is a failed caller
    LAST_RETRY = auto()
    EARLY = auto()  # a stretched retry whose time has not come


_NEW = {Rank.UNTRIED, Rank.ONLY_TRY}


class Waiters:
    def __init__(self, streak: Streak, peers: Peers) -> None:
        self.streak, self._peers = streak, peers
        self._groups: dict[Rank, OrderedDict[Visit, None]] = {}
        self.ranks: dict[Visit, Rank] = {}

    def add(self, visit: Visit, now: float) -> float:
        """Gives the time at which its retry comes due, and it is to be added again."""
        if visit in self.ranks:
            self.remove(visit)
        streak, since, due = self.streak, visit.troubled_since, now
        is_last = visit.retry == visit.max_retries
        # A crowd has retries to spare for probes. A lone caller must make its own last.
        if visit.retry and visit.stretch and (is_last or streak.requests < REPEATS):
            span, total = min(streak.max_wait, streak.horizon - since), visit.deadline - since
            due = since + stretched(visit.retry, visit.max_retries, visit.draw, span, total)
        if visit.retry:
            rank = Rank.EARLY if now < due else Rank.LAST_RETRY if is_last else Rank.RETRY
        else:
            rank = Rank.UNTRIED if visit.repeatable or now >= streak.horizon else Rank.ONLY_TRY
        self.ranks[visit] = rank
        self._groups.setdefault(rank, OrderedDict())[visit] = None
        return due if now < due else FOREVER

    def remove(self, visit: Visit) -> None:
        rank = self.ranks.pop(visit)
        del self._groups[rank][visit]
        if not self._groups[rank]:
            del self._groups[rank]

    def next_probe_at(self) -> float:
        """In a fleet, the proxies with the best probes are the likeliest to go first."""
        streak, peers, present = self.streak, self._peers, self._groups.keys()
        if not streak.shared or peers.size < 2:
            return self._due_at(len(self.ranks))
        rivals = streak.requests if Rank.RETRY in present else peers.size
        is_harmless = present & {Rank.RETRY, Rank.UNTRIED} or streak.requests == 1
        gives_way = (
            0 if is_harmless or streak.looked_at >= streak.horizon else peers.longest_stagger
        )
        due = self._due_at(max(len(self.ranks), peers.size))
        at = due + peers.stagger(rivals, streak.looked_at)
        return at + gives_way if due < streak.horizon else at

    def _due_at(self, waiting: int) -> float:
        streak, present = self.streak, self._groups.keys()
        looked_at, horizon = streak.looked_at, streak.horizon
        since = max(streak.began, horizon - streak.max_wait - GRACE)  # an old failure is no outage
        age = max(0, looked_at - since) if streak.requests > 1 or streak.opening else 0
        gap = math.sqrt(PROBE_COST * age / waiting)
        soon = looked_at + min(gap, LONGEST_GAP)
        if looked_at >= horizon or present == {Rank.EARLY}:
            return soon if looked_at >= horizon else horizon
        return min(horizon, soon if present & _NEW else looked_at + gap)

    def choose_probe(self) -> Visit:
        rank = next(each for each in Rank if each in self._groups)
        if Rank.LAST_RETRY in self._groups and not self._groups.keys() & _NEW:
            rank = Rank.LAST_RETRY  # it is due, and nobody is coming who could go in its place
        # The most retried of the newest, as some upstreams fail each request at first.
        return max(islice(reversed(self._groups[rank]), SAMPLES), key=lambda each: each.retry)
