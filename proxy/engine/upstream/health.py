"""Whether one address fails while others succeed, and for how long to leave it out.

Failures are weighed against those of the other addresses. A fixed number in a row would be reached
by chance all the time on a busy, flaky upstream, and would crowd its load onto one replica.
"""

import math
from collections.abc import Sequence
from statistics import median_low

from proxy.policy.durations import FOREVER

# Suspicion is the log, in bits, of the odds that an address is sick and not just unlucky. This much
# takes three failures where the others have none, and about ten where they fail a quarter.
ENOUGH = 13
# A busy address has that much bad luck now and then, but works it off at once. So suspicion must
# have lasted this many seconds, or else be beyond all luck.
LASTING = 1.0
CERTAIN = 30
# The others are never taken to fail less than this, or a single failure would be proof.
LEAST_SHARE = 0.02
# The share of failures is an average over about this many attempts.
SHARE_OVER = 32
# So many failures in a row, and an address is no reason to do without another.
FAILING = 3
# Seconds left out. The first is about a restart; the longest is how late a recovery may be noticed.
FIRST_ABSENCE, LONGEST_ABSENCE = 5.0, 60.0
# A request that cannot be repeated waits this share longer, so that one that can takes the risk.
CAUTIOUS_EXTRA = 0.5


class Health:
    def __init__(self) -> None:
        self.left_out = False
        self.absence = 0.0  # the length of the latest
        self._left_out_at = -FOREVER
        self._trial_at = -FOREVER
        self._share = 0.0
        self._in_a_row = 0
        self._suspicion = 0.0
        self._suspected_since = 0.0
        self._working_since = FOREVER  # its first success after its last failure
        self._succeeded_at = -FOREVER

    @property
    def failing(self) -> bool:
        return self._in_a_row >= FAILING

    def trial_is_due(self, now: float, cautious: bool) -> bool:
        return now >= self._trial_at + cautious * CAUTIOUS_EXTRA * self.absence

    def start_trial(self, now: float) -> None:
        """One request at a time, so that an address that fails slowly gets no more of them."""
        self._trial_at = now + self.absence

    def succeeded(self, sent: float, now: float) -> bool:
        """Gives whether this brings it back."""
        self._share -= self._share / SHARE_OVER
        self._in_a_row = 0
        self._suspicion = max(0.0, self._suspicion - 1)
        self._working_since, self._succeeded_at = min(self._working_since, now), now
        if back := self.left_out and sent > self._left_out_at:
            self.bring_back(now)
        return back

    def failed(self, sent: float, now: float, others: Sequence["Health"]) -> bool:
        """Gives whether this starts an absence. `others` are the other addresses in use."""
        self._share += (1 - self._share) / SHARE_OVER
        self._in_a_row += 1
        self._working_since = FOREVER
        if not others or sent <= self._left_out_at:  # an earlier attempt is no news
            return False
        if not self._suspicion:
            self._suspected_since = sent
        # Sick is taken to mean failing half of the attempts that would succeed elsewhere.
        usual = max(LEAST_SHARE, median_low(each._share for each in others))
        self._suspicion = min(CERTAIN, self._suspicion + math.log2((1 + usual) / (2 * usual)))
        others_worked = any(each._worked(self._suspected_since, sent) for each in others)
        needed = ENOUGH if now - self._suspected_since >= LASTING else CERTAIN
        if not (self.left_out or (self._suspicion >= needed and others_worked)):
            return False
        relapse = self.left_out or now - self._trial_at < LONGEST_ABSENCE
        self.absence = min(LONGEST_ABSENCE, 2 * self.absence) if relapse else FIRST_ABSENCE
        self.left_out, self._left_out_at, self._trial_at = True, now, now + self.absence
        return True

    def bring_back(self, now: float) -> None:
        self.left_out, self._trial_at, self._suspicion = False, now, 0.0

    def _worked(self, since: float, by: float) -> bool:
        """At the start and the end of an outage, one address is merely ahead of another."""
        return not self._suspicion and self._succeeded_at >= since and self._working_since <= by
