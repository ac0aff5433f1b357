"""A rate that is a whole fleet's. Turns are booked at its server, and taken here."""

import math
from collections import deque

from proxy.policy.bookings import BATCH, COUNTS_FOR, HORIZON, Booking, Grant, Totals, is_new_rate
from proxy.policy.durations import FOREVER
from proxy.policy.leader import Leader
from proxy.policy.rate import ROUNDING, AdaptiveRate, Rate

LAPSES = 0.15  # a turn that is this late is lost, or late turns would add up to a burst
SHARE_OVER = 5.0  # the seconds over which a proxy's share of the traffic is averaged


class Fading:
    """A count of what happened within about the last `span` seconds."""

    def __init__(self, span: float) -> None:
        self._span, self._count, self._counted_at = span, 0.0, 0.0

    def add(self, more: float, now: float) -> float:
        self._count = self._count * math.exp(min(0, self._counted_at - now) / self._span) + more
        self._counted_at = now
        return self._count


class SharedRate(Rate):
    def __init__(self, stated: float | None, longest_wait: float, member: int) -> None:
        super().__init__(stated)
        self._stated, self._longest_wait, self._member = stated, longest_wait, member
        self._totals: Totals | None = None
        self._known: Totals | None = None  # when the booking under way was sent
        self._leader: Leader | None = None  # while it is this proxy
        self._may_lead = True
        self._turns: deque[float] = deque()
        self._taken: deque[float] = deque()  # the last, and all within the last batch's time
        self._answered = self._refused = 0  # still to be reported
        self._waits_until = self._latency = self._round_trip = 0.0
        self._booked_at = self._paused_until = -FOREVER
        self._books_at = -FOREVER  # after a booking that got no turns
        self.counts_until = -FOREVER  # answers are reported for a while after a refusal
        self._untold = Fading(1)  # answers while all is well
        self._own, self._all = Fading(SHARE_OVER), Fading(SHARE_OVER)

    def has_turn(self, now: float) -> bool:
        self._review(now)
        return bool(self._turns or not self.per_second) and now >= self.next_turn - ROUNDING

    def lacks_turns(self, now: float) -> bool:
        """Whether only a booking stands between a caller and its turn."""
        return not self.has_turn(now) and now >= self.next_turn

    def take(self, now: float) -> bool:
        if not self.has_turn(now):
            return False
        if self.per_second:
            self._turns.popleft()
            self._taken.append(now)
        return True

    @property
    def is_running_low(self) -> bool:
        """A quick test that is true whenever a booking ahead may be due."""
        return 2 * len(self._turns) < len(self._taken) and self.per_second is not None

    def least_wait(self, ahead: int, now: float) -> float:
        return max(0, self.next_turn - now) + (ahead / self._stated if self._stated else 0)

    def succeeded(self, sent: float, now: float) -> None:
        self._latency = now - sent
        if self.per_second or now < self.counts_until:
            self._answered += 1
        else:
            self._untold.add(1, now)

    def refused(self, wait: float, now: float) -> None:
        self._refused += 1
        self._waits_until = max(self._waits_until, now + wait)

    def reports_at(self, now: float) -> float:
        """When a booking is due even if no turn is wanted."""
        if self._refused or self._has_verdict(now):
            return now
        if self._answered and now < self.counts_until:
            return self._booked_at + BATCH
        return self._leader.looks_at(self._booked_at, now) if self._leader else FOREVER

    def booking(self, waiting: int, now: float) -> Booking | None:
        """Only one at a time. `granted` must follow, unless the fleet is lost."""
        turns = self._wanted(waiting, now)
        if not turns and now < self.reports_at(now):
            return None
        self._known = self._totals
        news = self._answered, self._refused, max(0, self._waits_until - now), self._latency
        self._own.add(self._answered + self._refused, now)
        self._answered, self._refused, self._booked_at = 0, 0, now
        verdict = *self._verdict(now), self._longest_wait
        return Booking(self._member, turns, self._stated or 0, *news, *verdict)

    def granted(self, booking: Booking, grant: Grant, draw: float, now: float) -> None:
        self._round_trip += (now - self._booked_at - self._round_trip) / 4
        if self._known and grant.totals.serial <= self._known.serial:
            self._totals = None  # the server has gone back, as to a snapshot
        self.heard(totals := grant.totals, now)
        if totals.leader == self._member and self._leader is None and self._may_lead:
            self._leader = Leader(totals, booking.refused, now)
            self._leader.hear(totals, min(totals.wait, self._longest_wait), now)
        rate, latest = self._stated or totals.learnt, self._totals or totals
        if booking.turns and rate and latest.edition == totals.edition:
            first = now + min(grant.first_in, HORIZON + max(BATCH, 1 / rate))
            self._turns.extend(first + n / rate for n in range(min(grant.turns, booking.turns)))
            self._books_at = now if grant.turns else first - HORIZON * (1 - draw / 2)
        self._review(now)

    def heard(self, totals: Totals, now: float) -> None:
        last = self._totals if self._totals and self._totals.born == totals.born else None
        if last and totals.serial <= last.serial:
            return
        self._totals, self.per_second = totals, self._stated or totals.learnt or None
        if last is None or totals.edition != last.edition:
            self._turns.clear()
            self._books_at = -FOREVER
        if last is not None:
            self._all.add(totals.answered + totals.refused - last.answered - last.refused, now)
        if totals.refused > (last.refused if last else 0):
            self.counts_until = now + COUNTS_FOR
            self._answered += round(self._untold.add(0, now))
            self._untold = Fading(1)
        if totals.pause:
            self._paused_until = now + min(totals.pause, self._longest_wait)
        if last is None or totals.leader != self._member:
            self._leader = None
        elif self._leader is not None:
            self._leader.hear(totals, min(totals.wait, self._longest_wait), now)
        self._review(now)

    def resign(self) -> None:
        """After a reload the server takes its successor for the same member."""
        self._leader, self._may_lead = None, False

    def alone(self, size: int, now: float) -> Rate:
        """Its last known share. `now` is when the fleet was lost.

        A share of a stated rate is lowered by 429s, since it is only a guess: a proxy that has
        never heard from the fleet takes the whole.
        """
        share = min(1, (self._own.add(0, now) + 1) / (self._all.add(0, now) + size))
        rate = AdaptiveRate(self._stated and self._stated * share)
        rate.per_second = self.per_second and self.per_second * share
        spaced = self._taken[-1] + 1 / rate.per_second if self._taken and rate.per_second else 0
        rate.next_turn = max(self._paused_until, spaced)
        self._turns.clear()
        self._answered, self._refused, self._leader = 0, 0, None
        return rate

    def _verdict(self, now: float) -> tuple[float, float]:
        if self._leader is None:
            return -1, 0
        learnt = 0 if self._stated else self._leader.per_second(now)
        return learnt, max(0, self._leader.paused_until - now)

    def _has_verdict(self, now: float) -> bool:
        """One that cannot wait for its next look."""
        if self._leader is None or self._totals is None:
            return False
        learnt, pause = self._verdict(now)
        known = self._paused_until - now
        is_longer = pause > (known + 2 * BATCH if known > 0 else self._round_trip + 0.01)
        return is_longer or is_new_rate(self._totals.learnt, learnt)

    def _wanted(self, waiting: int, now: float) -> int:
        """A busy route books ahead, for as many as it has just taken."""
        self._review(now)
        if not self.per_second or now < max(self._books_at, self._paused_until):
            return 0
        span, in_hand = BATCH + 2 * self._round_trip, len(self._turns)
        while len(self._taken) > 1 and self._taken[0] < now - span:
            self._taken.popleft()
        most, expected = max(1, int(span * self.per_second)), max(0, len(self._taken) - 2)
        if 2 * in_hand > most or (waiting <= in_hand and 2 * in_hand >= expected):
            return 0
        return min(most, max(waiting - in_hand, expected))

    def _review(self, now: float) -> None:
        """Drops the turns that have lapsed, and works out `next_turn`."""
        turns, paused_until = self._turns, self._paused_until
        while turns and (turns[0] < paused_until or turns[0] < now - LAPSES - self._round_trip):
            turns.popleft()
        if not self.per_second:
            self.next_turn = paused_until
        else:
            self.next_turn = turns[0] if turns else max(paused_until, self._books_at)
