"""The choice among the connections to one address, for the real pool and the simulator alike.

Behind a TCP balancer each connection leads to one replica, so a failure counts against its
connection. A retry takes another, one that has just failed is the last choice, and one that keeps
failing is closed. Nothing here ever sends a request twice.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import islice

from proxy.engine.attempt import Attempt
from proxy.engine.upstream.replica import Contact
from proxy.policy import settings
from proxy.policy.budget import Budget
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Fault

# A request that cannot be repeated must not meet a connection that the upstream is just closing.
# gunicorn closes idle ones after 2 s, and uvicorn after 5 s.
CAUTIOUS_IDLE_NEARBY = 1.0
CAUTIOUS_IDLE = 4.0
# Each new connection is a handshake, and behind a balancer a new chance to meet a sick replica. So
# that limit follows what the upstream is seen to allow, with a margin, and short of any NAT's.
SAFE_SHARE = 0.8
LONGEST_CAUTIOUS_IDLE = 15.0
# A server that takes one connection at a time answers no retry while the failed one is open. So
# that is closed if the retry takes this long, beside which a later handshake is little.
MAKE_WAY_AFTER = 1.0
# How many failing connections may be closed. In an outage, or on a path that always fails, every
# connection fails, and closing each would add a handshake to every attempt. The ratio is for each
# failure, and the burst covers two requests' retries.
CLOSINGS = settings.Budget(ratio=0.1, min_per_second=0.2, burst=12)
# The choice is among this many of the latest, so that it costs no more in a large pool.
LOOK_AT = 16
# A busy connection that was last free this long ago is one that a request could wait for.
SOON_FREE = 1.0


class Link(ABC):
    """One connection, as far as the choice goes."""

    is_closing: Callable[[], bool]

    def __init__(self, pool: "Connections") -> None:
        self.pool = pool
        self.uses = 0
        self.failed_use = 0  # so a first use that fails is the second failure in a row
        self.idle_since = -FOREVER
        self.expires_at = FOREVER
        self.fresh_until = -FOREVER  # for requests that cannot be repeated
        self._retires_at = pool.loop.time() + pool.max_age
        self._woken_after = 0.0

    @abstractmethod
    def send(self, attempt: Attempt) -> None:
        """Adds one to `uses`, and then is as `Connections.send`."""

    @abstractmethod
    def abort(self) -> None:
        """Closes it, and takes it out of `pool.idle`."""

    def rest(self, now: float, most: float, read_late_by: float = 0) -> bool:
        """Puts it in the pool for up to `most` seconds. False if it is to be closed instead."""
        pool = self.pool
        if pool.retired or now >= self._retires_at:
            return False
        if self._woken_after:
            pool.outlasted(self._woken_after)
            self._woken_after = 0.0
        self.idle_since = now
        # Every request comes this way, and `min` is slow.
        ends, fresh = now + most, now - read_late_by + pool.cautious_idle
        self.expires_at = ends = ends if ends < self._retires_at else self._retires_at
        self.fresh_until = fresh if fresh < ends else ends
        pool.idle[self] = None
        return True

    def wake(self, attempt: Attempt) -> None:
        """Takes it from the pool. An answer will show that it can be idle for so long."""
        del self.pool.idle[self]
        self._woken_after = attempt.started_at - self.idle_since
        attempt.stale_link = self if attempt.started_at >= self.fresh_until else None

    def retire(self) -> None:
        """Closes it once it is idle."""
        self._retires_at = -FOREVER
        if self in self.pool.idle:
            self.abort()

    def is_free(self, now: float) -> bool:
        """Whether it could take a request now, or soon."""
        return self in self.pool.idle or now - self.idle_since < SOON_FREE

    def note_failure(self) -> bool:
        """Gives whether its last use failed too."""
        again, self.failed_use = self.uses - self.failed_use <= 1, self.uses
        return again

    def doubt(self) -> None:
        """It may be dead, so no retry or write is to take it."""
        self.fresh_until = -FOREVER

    @property
    def doubted(self) -> bool:
        return self.fresh_until < self.idle_since


class Connections(ABC):
    def __init__(self, upstream: settings.Upstream, nearby: bool) -> None:
        self.loop = asyncio.get_running_loop()
        self.nearby = nearby
        self.contact = Contact()
        self.open: set[Link] = set()
        self.idle: dict[Link, None] = {}  # the most recently used is last
        self.retired = False
        self.connect_time = 0.0  # of the latest connect that worked, with any TLS
        self.idle_limit = upstream.pool_idle or FOREVER
        self.max_age = upstream.max_connection_age or FOREVER
        self.cautious_idle = CAUTIOUS_IDLE_NEARBY if nearby else CAUTIOUS_IDLE
        self._least_cautious_idle = self.cautious_idle
        self._closings = Budget(CLOSINGS, self.loop.time())

    @abstractmethod
    def dial_and_send(self, attempt: Attempt) -> None:
        """As `send`, through `send_on_new` once it has connected."""

    @abstractmethod
    async def probe(self, timeout: float) -> Fault | None: ...

    @property
    def connections(self) -> tuple[int, int]:
        return len(self.open), len(self.idle)

    def send(self, attempt: Attempt) -> None:
        """Starts the attempt and returns; it is reported on later, through its methods.

        Its `sent` and `link` are set with the first byte, `written` follows the last, and `answer`
        or `fail` ends it. Its `abort` is set for as long as there is something to stop.
        """
        idle, now = self.idle, attempt.started_at
        if idle and not attempt.earlier:  # the usual case, in which `_best` would agree
            link, _ = idle.popitem()
            if now < link.fresh_until and link.failed_use != link.uses and not link.is_closing():
                link.send(attempt)
                return
            idle[link] = None
        while idle and not _alive(link := next(reversed(idle)), now):
            link.abort()
        if (best := self._best(attempt)) is not None:
            best.wake(attempt)
            best.send(attempt)
            return
        self.dial_and_send(attempt)

    def send_on_new(self, link: Link, attempt: Attempt) -> None:
        """It takes the place of one that is too old, so the pool does not grow."""
        now = attempt.started_at
        if stale := next((each for each in self.idle if now >= each.fresh_until), None):
            # A close from before the dial would have been read by now, even after a pause.
            if not (stale.doubted or stale.is_closing()):
                self.outlasted(now - stale.idle_since)
            stale.abort()
        if attempt.earlier and self.idle:
            patience = min(MAKE_WAY_AFTER, (attempt.timeout.attempt or FOREVER) / 2)
            self.loop.call_later(patience, self._make_way, attempt)
        link.send(attempt)

    def send_on_any(self, attempt: Attempt) -> bool:
        """With no new connection to be had, an old one is the smaller risk. False with none."""
        now = self.loop.time()
        if link := next((each for each in reversed(self.idle) if _alive(each, now)), None):
            link.wake(attempt)
            link.send(attempt)
        return link is not None

    def is_ready(self, attempt: Attempt) -> bool:
        """Whether `send` would need no new connection."""
        return self._best(attempt) is not None

    def serves(self, now: float) -> bool:
        return any(_alive(each, now) and each.is_free(now) for each in self.open)

    def blame(self, link: Link) -> None:
        self._closings.earn()
        if link.note_failure() and not link.is_closing() and self._closings.take(self.loop.time()):
            link.retire()

    def outlasted(self, seconds: float) -> None:
        """A connection was still open after being idle for so long."""
        safe = min(LONGEST_CAUTIOUS_IDLE, SAFE_SHARE * seconds)
        self.cautious_idle = max(self.cautious_idle, safe)

    def did_not_outlast(self, seconds: float) -> None:
        safe = max(self._least_cautious_idle, SAFE_SHARE * seconds)
        self.cautious_idle = min(self.cautious_idle, safe)

    def doubt(self, idle_since: float) -> None:
        """A connection that had been idle since then was dead, so any as old may be."""
        for link in self.idle:
            if link.idle_since > idle_since:
                break
            link.doubt()

    def retire(self) -> None:
        self.retired = True
        for link in list(self.open):
            link.retire()

    def _make_way(self, retry: Attempt) -> None:
        if retry.ended_at is None:
            for each in retry.earlier:
                if isinstance(link := each.link, Link) and link in self.idle:
                    link.abort()

    def _best(self, attempt: Attempt) -> Link | None:
        """The latest that worked, or else the one whose failure is longest ago."""
        now, earlier, last_resort = attempt.started_at, attempt.earlier, None
        # One that could not dial takes an old connection, as in `send_on_any`.
        choosy = attempt.cautious and not any(map(self._could_not_dial, earlier))
        used = [each.link for each in earlier] if earlier else ()
        for link in islice(reversed(self.idle), LOOK_AT):
            if not _alive(link, now) or (choosy and now >= link.fresh_until):
                continue
            # Only a first attempt that can be repeated may find out whether it is dead.
            if earlier and link.doubted:
                continue
            if link.failed_use != link.uses:
                if link not in used:
                    return link
                if not any(each.link is link and each.blames_replica for each in earlier):
                    return link
            elif link not in used:
                last_resort = link
        return last_resort

    def _could_not_dial(self, attempt: Attempt) -> bool:
        return attempt.target.endpoint is self and attempt.fault is not None and not attempt.sent


def _alive(link: Link, now: float) -> bool:
    return now < link.expires_at and not link.is_closing()
