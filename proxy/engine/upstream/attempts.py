"""An upstream as the attempt loop sees it: where an attempt goes, and what its end tells us."""

import asyncio
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import cast

from proxy.engine.attempt import Attempt
from proxy.engine.gate.slots import Slots
from proxy.engine.lag import Timer
from proxy.engine.upstream.addresses import Addresses, ResolverFor
from proxy.engine.upstream.checks import keep_checking
from proxy.engine.upstream.connections import Connections, Link
from proxy.engine.upstream.probes import PROBE_TIMEOUT, pause
from proxy.engine.upstream.replica import Place, Replica
from proxy.message.heads import Request
from proxy.message.login import Login, logs_in
from proxy.policy import settings
from proxy.policy.outcome import Fault, Line

# Where callers give up before any timeout, a silent address never fails by itself. These are the
# waits for a connection, and for an answer, that count against it all the same.
SLOW_CONNECT = 0.2
SLOW_ANSWER = 1.0
# A connect that takes this much longer than twice the usual gives way to another address.
MOVE_ON_AFTER = 0.25  # RFC 8305


class Upstream(Addresses[Connections]):
    is_twin = False  # `inject` has made it, and it shares the real one's `connections`

    def __init__(
        self,
        upstream: settings.Upstream,
        endpoint_for: Callable[[settings.Url, Place], Connections],
        random: Random,
        resolver_for: ResolverFor = lambda _: None,
    ) -> None:
        super().__init__(upstream.name, upstream.urls, endpoint_for, random, resolver_for)
        self.settings = upstream
        self.connections = Slots(Line.CONNECTIONS, upstream.max_connections)
        self._checker: asyncio.Task[None] | None = None

    def start(self) -> None:
        super().start()
        if check := self.settings.health_check:
            self._checker = asyncio.create_task(keep_checking(check, self, self.random))

    def retire(self) -> None:
        if self._checker is not None:
            self._checker.cancel()
        super().retire()

    def send(self, attempt: Attempt, may_wait: bool = True) -> None:
        """To the best address. Where there is a `sole` one, the caller can do this itself."""
        replica = self.assign_best(attempt)
        if not replica.unresolved:
            replica.endpoint.send(attempt)
            if attempt.link is None and self.sole is None:
                usual = max(each.endpoint.connect_time for each in self.replicas)
                Timer(self._loop, MOVE_ON_AFTER + 2 * usual, partial(self._move_on, attempt))
        elif may_wait:
            self._send_after_lookup(attempt, replica.url)
        else:
            attempt.fail(Fault.DNS)

    def assign_best(self, attempt: Attempt) -> Replica[Connections]:
        replica = self.choose(
            _tried(attempt.earlier), attempt.cautious, lambda each: each.is_ready(attempt)
        )
        _assign(attempt, replica)
        return replica

    def login_for(self, request: Request) -> Login | None:
        logins = {} if request.caller is None else request.caller.logins
        if self.name not in logins and logs_in(request.headers):
            logins[self.name] = Login()
        return logins.get(self.name)

    def send_logged_in(self, attempt: Attempt, login: Login) -> None:
        """On its own connection while that lasts, even if the address is left out or removed."""
        if kept := login.take(self):
            link, replica = cast(tuple[Link, Replica[Connections]], kept)
            starts_again = attempt.earlier and logs_in(attempt.request.headers)
            if not (starts_again or link.is_closing()):
                _assign(attempt, replica)
                link.send(attempt)
                return
            link.abort()
        self.send(attempt)

    def report(self, attempt: Attempt, may_mark_down: bool) -> None:
        """Takes in an attempt that has been judged."""
        replica, fault = _replica(attempt), attempt.fault
        if replica.unresolved:
            return
        if not attempt.blames_replica:
            if attempt.response is not None:
                self.succeeded(replica, attempt.started_at)
            return
        if isinstance(link := attempt.link, Link) and attempt.login is None:
            replica.endpoint.blame(link)
            if link.uses > 1 and fault in (Fault.RESET, Fault.TIMEOUT):  # it may have died idle
                replica.endpoint.did_not_outlast(attempt.started_at - link.idle_since)
                for each in self.replicas:  # what drops idle connections may lie before them all
                    each.endpoint.doubt(link.idle_since)
        if attempt.met_idle_close:
            return
        if not (fault and fault.kind == "connect" and may_mark_down):
            self.failed(replica, attempt.started_at, attempt.result)
            return
        replica.count_failure(attempt.result)
        if fault is Fault.CONNECT_TIMEOUT and (attempt.timeout.connect or 0) < PROBE_TIMEOUT:
            self.probe(replica)  # one route's impatience says little about the others' chances
        else:
            self.unreachable(replica, fault)

    def note_abandoned(self, attempts: Sequence[Attempt]) -> None:
        for attempt in attempts:
            replica, ended = _replica(attempt), (attempt.ended_at or 0) - attempt.lag
            given_up = attempt.response is None and attempt.fault in (None, Fault.DEADLINE)
            if not given_up or attempt.blames_replica or replica.unresolved:
                continue
            if not attempt.sent and ended - attempt.started_at >= SLOW_CONNECT:
                self.probe(replica)
            elif attempt.written_at is not None and ended - attempt.written_at >= SLOW_ANSWER:
                self.failed(replica, attempt.started_at, attempt.result)

    def has_other_address(self, attempts: Sequence[Attempt]) -> bool:
        """Whether the name of the last attempt's URL has an address that is yet to be tried."""
        return self.has_untried(attempts[-1].url, _tried(attempts))

    def pause_before_connect(self, attempts: Sequence[Attempt]) -> float:
        """The breaker does the waiting only if the whole upstream is down."""
        *earlier, last = attempts
        again = any(each.target is last.target and not each.sent for each in earlier)
        return pause(self.random, quick=False) if again and self.down_since is None else 0

    def _move_on(self, attempt: Attempt) -> None:
        """Only once, so that a handshake that is slow everywhere does get done."""
        slow = _replica(attempt)
        if attempt.link is not None or attempt.ended_at is not None:
            return
        tried = [*_tried(attempt.earlier), slow]
        if not any(self.has_untried(url, tried) for url in self.settings.urls):
            return
        self.probe(slow)
        other = self.choose(tried)
        if not (other in tried or other.unresolved):
            attempt.recall()
            _assign(attempt, other)
            other.endpoint.send(attempt)

    def _send_after_lookup(self, attempt: Attempt, url: settings.Url) -> None:
        def go_on() -> None:
            if attempt.ended_at is None:
                attempt.abort = None
                stop_waiting()
                self.send(attempt, may_wait=False)

        def stop_waiting() -> None:
            withdraw()
            if timer is not None:
                timer.cancel()

        timeout = attempt.timeout.connect or attempt.timeout.idle
        timer = Timer(self._loop, timeout, partial(attempt.fail, Fault.DNS)) if timeout else None
        withdraw = self.names[url].after_lookup(go_on)
        attempt.abort = stop_waiting


def _assign(attempt: Attempt, replica: Replica[Connections]) -> None:
    replica.take(attempt.started_at)
    attempt.send_to(replica)


def _replica(attempt: Attempt) -> Replica[Connections]:
    return cast(Replica[Connections], attempt.target)


def _tried(attempts: Sequence[Attempt]) -> list[Replica[Connections]]:
    return [_replica(each) for each in attempts]
