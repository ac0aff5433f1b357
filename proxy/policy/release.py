"""How fast held callers follow once the breaker closes.

New callers pass as they would with no proxy, and the backlog fills the room that is left under a
limit on attempts in flight. The limit grows until the upstream objects, which it does in one of two
ways: it sheds load above some concurrency (a wall), or it queues and its answers slow down.
"""

FIRST_LIMIT = 10.0
LEAST_LIMIT = 2.0
BELOW_WALL = 0.9
USELESS_CUTS = 3
LARGEST_STEP = 6  # so that running into a wall does not look like an outage
STALL = 0.02
MOST_PATIENCE = 0.25
LASTS = 2  # times as long as the breaker held its callers, at most
BRIEF = 0.4
SHORTEST = 0.25


class Schedule:
    """The slowest that a backlog may shrink. Holding it any longer does more harm than good."""

    def __init__(self, backlog: int, ends_at: float, now: float) -> None:
        self._per_second = backlog / (ends_at - now)
        self._ends_at = ends_at

    def behind(self, backlog: int, now: float) -> bool:
        return backlog - 1 >= self._per_second * (self._ends_at - now)


class Release:
    def __init__(self, now: float, attempt_timeout: float | None) -> None:
        self.limit = FIRST_LIMIT
        self.in_flight = 0
        self.after_timeouts = False
        self._attempt_timeout = attempt_timeout
        self._latency = 0.0  # a moving average
        self._best_latency = float("inf")
        self._answers = 0
        self._answered_at = now
        self._backlog_moved_at = now
        self._wall: int | None = None
        self._cut_at = now
        self._useless_cuts = 0
        self._ends_at = now

    def patience(self, now: float) -> float:
        """How long a new caller waits for room before it goes regardless."""
        if self.congested(now):
            return float("inf")
        return 0.0 if self._wall is None else min(MOST_PATIENCE, 0.05 + 1.5 * self._latency)

    def congested(self, now: float) -> bool:
        if now - self._answered_at > 0.1 + 2 * self._latency:
            return False
        return self._slow or (self.after_timeouts and self._queueing)

    @property
    def has_room(self) -> bool:
        return self.in_flight < self.limit

    @property
    def exploring(self) -> bool:
        return self._wall is None

    def schedule(self, backlog: int, held_for: float, now: float) -> Schedule:
        """A brief opening is a false alarm more often than not, and earns no time."""
        self._ends_at = max(self._ends_at, now + SHORTEST) + LASTS * max(0, held_for - BRIEF)
        return Schedule(backlog, self._ends_at, now)

    def backlog_moved(self, now: float) -> None:
        self._backlog_moved_at = now

    def unstall(self, now: float) -> None:
        """Long polls, slow answers or new callers can fill the limit; the backlog must move."""
        moved = self._backlog_moved_at
        if self.after_timeouts and self._answers:
            moved = max(moved, self._answered_at + 2 * self._latency)
        if self._wall is None and now - moved >= STALL and not self.congested(now):
            level = max(self.limit, self.in_flight)
            self.limit = level + min(level / 4, LARGEST_STEP)

    def succeeded(self, latency: float, now: float) -> None:
        self._answers += 1
        self._answered_at = now
        self._latency += (latency - self._latency) / min(self._answers, 10)
        self._best_latency = min(self._best_latency, self._latency)
        if self._slow:
            self.limit = max(LEAST_LIMIT, min(self.limit, self.in_flight + 1) - 1)
            if self.limit == LEAST_LIMIT:
                self._best_latency = self._latency  # so few cannot be the cause
        elif self._wall is not None:
            self.limit += 0.5 / self.limit
        elif self.limit < 2 * (self.in_flight + 1):
            self.limit += 0.25 if self.congested(now) else 1

    def failed(self, sent: float, level: int, now: float) -> None:
        """`level` is how many were in flight when the failed attempt was sent."""
        if self._useless_cuts >= USELESS_CUTS:
            return
        if self._wall is None or sent >= self._cut_at:
            self._cut_at = now
            self._useless_cuts += self._wall is not None and level < 0.95 * self._wall
        if self._useless_cuts >= USELESS_CUTS:
            self._wall = None  # it fails whatever the load, so holding back gains nothing
        else:
            self._wall = self.in_flight
            self.limit = max(LEAST_LIMIT, BELOW_WALL * self.in_flight)

    @property
    def _queueing(self) -> bool:
        return self._latency > 2 * self._best_latency + 0.05

    @property
    def _slow(self) -> bool:
        if self._attempt_timeout is None:
            return False
        return self._latency > (self._best_latency + self._attempt_timeout) / 2
