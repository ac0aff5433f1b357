"""When the next attempt may go, at a fixed rate or at one learnt from 429s."""

from bisect import bisect
from collections import deque

from proxy.policy.durations import FOREVER

TICK = 0.001  # uvloop's clock and timers move in these steps
# Timers are coarse, so a turn that was missed by this much is made up for.
SLACK = 0.02
ROUNDING = 1e-9  # ten gaps of 0.1 s must make a whole second

# A cut is small, since the rate that drew a 429 is seldom far over the limit. The first one may be
# deeper, but a burst of refusals must not throttle a route.
CUT, DEEPEST_CUT = 0.85, 0.5
GROWTH = 0.01  # for each success
MOST_GROWTH = 0.05  # which is 5% a second, or it would outrun a limit that refuses once a window
DOUBLES_IN = 30.0  # without a 429, so that a low rate recovers in time
LEAST_RATE = 0.05  # one in 20 s, or nothing would show that the limit has gone
LIFTS_AT = 4  # times what is being sent, where it limits nobody and is no longer being tested
# A 429 adds one to the evidence and any other answer takes STRAY_WEIGHT from it, so it takes a
# quarter of the answers to add up to a limit. A tenth does so by chance once in a million.
STRAY_WEIGHT = 1 / 3
ENOUGH_EVIDENCE = 7.0
REMEMBERED = 256  # times of sending, which give the rate to within a few percent


class Rate:
    def __init__(self, per_second: float | None) -> None:
        self.per_second = per_second  # None while there is no limit
        self.next_turn = float("-inf")

    @property
    def in_question(self) -> bool:
        """Whether it has been refused of late."""
        return False

    def has_turn(self, now: float) -> bool:
        return now >= self.next_turn - ROUNDING

    def take(self, now: float) -> bool:
        if not self.has_turn(now):
            return False
        if self.per_second is not None:
            gap = 1 / self.per_second
            if now - self.next_turn > SLACK:
                # No timer can space turns within a tick. Without the slack, callers would queue
                # for the next tick under a rate that they are nowhere near.
                self.next_turn = now - SLACK if gap < TICK else now
            self.next_turn += gap
        return True

    def least_wait(self, ahead: int, now: float) -> float:
        """For a caller that has this many ahead of it."""
        return self.next_turn - now + (ahead / self.per_second if self.per_second else 0)

    def succeeded(self, sent: float, now: float) -> None:
        """A fixed rate learns nothing."""

    def refused(self, wait: float, now: float) -> None:
        """`wait` is what the upstream asked for."""


class AdaptiveRate(Rate):
    def __init__(self, most: float | None = None) -> None:
        """`most` is the rate while none is learnt."""
        super().__init__(most)
        self._most = most
        self._sent: deque[float] = deque(maxlen=REMEMBERED)
        self._refused: deque[float] = deque(maxlen=REMEMBERED)
        self._evidence = 0.0
        self._refused_in_a_row = 0
        self._cut_at = float("-inf")
        self._grown_at = FOREVER
        self._may_cut = True
        self._surely_refused = 0.0  # the rate after the last cut that rested on enough evidence

    @property
    def in_question(self) -> bool:
        return self._evidence > 0 or self.per_second != self._most

    def take(self, now: float) -> bool:
        taken = super().take(now) if self.per_second else self.has_turn(now)
        if taken:
            self._sent.append(now)
        return taken

    def least_wait(self, ahead: int, now: float) -> float:
        # The rate may yet grow.
        return super().least_wait(0, now) + (ahead / self._most if self._most else 0)

    def succeeded(self, sent: float, now: float) -> None:
        self._refused_in_a_row = 0
        if self.in_question:
            self._evidence = max(0, self._evidence - STRAY_WEIGHT)
            self._may_cut |= sent >= self._cut_at
            self._grow(now)

    def refused(self, wait: float, now: float) -> None:
        self._evidence = min(ENOUGH_EVIDENCE, self._evidence + 1)
        self._refused.append(now)
        self._refused_in_a_row = min(REMEMBERED, self._refused_in_a_row + 1)
        is_limit = self.per_second != self._most or self._evidence == ENOUGH_EVIDENCE
        if is_limit and self._may_cut and self._sent:
            self._cut(now)
        # The more callers a pause would hold, the surer it must be that this is no stray 429.
        if wait and 2**self._refused_in_a_row >= _since(self._sent, now - wait):
            self.next_turn = max(self.next_turn, now + wait)

    def heard(
        self, answered: int, refused: int, wait: float, lag: float, since: float, now: float
    ) -> bool:
        """Of a fleet's attempts, evenly mixed, each sent `lag` earlier. True if all must wait."""
        self.next_turn = -FOREVER
        count, since = answered + refused, max(since, self._sent[-1] if self._sent else since)
        for left in reversed(range(min(count, REMEMBERED))):
            at = now - (now - since) * left / count
            self._sent.append(at)
            if left * refused % count < refused:
                self.refused(0 if left else wait, at)
            else:
                self.succeeded(at - lag, at)
        return self.next_turn > now

    def _cut(self, now: float) -> None:
        sending = min(self.sending(now), self.per_second or FOREVER)
        # The first cut goes straight to the share that is accepted.
        refused = _since(self._refused, self._sent[0]) / len(self._sent)
        share = min(CUT, max(DEEPEST_CUT, 1 - refused)) if self.per_second == self._most else CUT
        self.per_second = min(self._most or FOREVER, max(LEAST_RATE, share * sending))
        self._cut_at = self._grown_at = now
        self._may_cut = False
        if self._evidence == ENOUGH_EVIDENCE:
            self._surely_refused = self.per_second
        elif self.per_second < self._surely_refused / 4:
            self._lift()  # a few 429s whatever the rate are not about the rate

    def _grow(self, now: float) -> None:
        if self.per_second is None or self.per_second == self._most:
            return
        self.per_second += min(MOST_GROWTH, GROWTH * self.per_second)
        self.per_second *= 2 ** min(1, max(0, now - self._grown_at) / DOUBLES_IN)
        self._grown_at = now
        unused = self._sent and self.per_second > LIFTS_AT * self.sending(now)
        if (unused and not self._evidence) or self.per_second > (self._most or FOREVER):
            self._lift()

    def _lift(self) -> None:
        self.per_second, self._may_cut = self._most, True

    def sending(self, now: float) -> float:
        """The rate of late, or over the last second if a burst makes that higher."""
        overall = len(self._sent) / max(0.05, now - self._sent[0])
        return max(overall, _since(self._sent, now - 1))


def _since(times: deque[float], moment: float) -> int:
    return len(times) - bisect(times, moment)
