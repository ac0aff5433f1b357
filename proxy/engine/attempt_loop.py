"""The attempt loop: through the gate, one try, a verdict, a wait, and again.

Whatever is acquired is recorded on an attempt with no `await` in between, so `close` can free it
all, wherever a cancellation lands.
"""

import asyncio
from collections.abc import Callable, Sequence
from typing import Protocol

from proxy.engine import buffering, hedger
from proxy.engine.attempt import Attempt, Deadline, any_end
from proxy.engine.failed_responses import FailedResponses
from proxy.engine.gate.claim import Claim, Permit
from proxy.engine.judge import Judge
from proxy.engine.route import Route
from proxy.message.heads import Request
from proxy.message.login import logs_in
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Ending, Failure, Fault, Line, Stop
from proxy.policy.retry import LONG_WAIT, Circumstances, decide
from proxy.policy.settings import Field

TIMER_SLACK = 0.002  # uvloop's timers can fire early, and Retry-After is a floor


class EarlyFallback(Protocol):
    """A fallback, as far as it is asked while retries are left."""

    hurries: bool  # it is asked in place of a long wait at the gate

    def is_due(self, failure: Failure) -> bool: ...

    async def ask(self, stop: Stop) -> bool:
        """Gives whether it has answered."""


class AttemptLoop(Judge):
    __slots__ = ("_delay", "_failed", "_hedging", "_resuming", "turned_away")

    def __init__(self, route: Route, request: Request) -> None:
        self.route = route
        self.request = request
        self.started_at = route.loop.time()
        self.attempts = []
        self.eventful = False
        self.turned_away = False  # it was the gate that stopped it
        self.held = self._delay = 0.0
        self.held_by = self._login = self._open_call = self._lasting = None
        self._ledger = self._visit = self._deadline = None
        self._failed: FailedResponses | None = None
        self._resuming: Sequence[Field] = ()  # the fields that ask for the rest of a response
        logged_in = request.caller is not None and request.caller.logins
        if logged_in or (request.may_log_in and logs_in(request.headers)):
            self._login = route.upstream.login_for(request)
        self._hedging = (
            route.hedging if route.hedging and hedger.suits(request, self._login) else None
        )
        self.own_pacer = route.gate.pacers.own(request) if route.gate.pacers else None
        total, call = route.policy.timeout.total, request.call
        if total or request.timeout or (call is not None and call.ends_at < FOREVER):
            seconds = min(total or FOREVER, request.timeout or FOREVER)
            self._deadline = Deadline(request, self.started_at, seconds)

    def start(self, on_end: Callable[[], object]) -> bool:
        """Sends the first attempt, unless that takes a wait. True if `on_end` will be called."""
        if (permits := self.route.gate.try_enter(self.own_pacer)) is None:
            return False
        attempt = self._launch(permits)
        attempt.on_end = on_end
        return attempt.ended_at is None

    def accept_first(self) -> Attempt | None:
        """After `on_end`, if it has a whole response that needs no look. Otherwise `run`."""
        route, attempt = self.route, self.attempts[0]
        response = attempt.response
        if response is None or response.stream or response.status in route.suspect:
            return None
        if response.grpc_status in route.suspect_calls or response.upload:
            return None
        self._tell_all(attempt, None)
        if self._hedging is not None:
            hedger.learn(self._hedging, attempt, attempt)
        return self._accepted(attempt)

    async def run(self, early: EarlyFallback | None = None) -> Attempt | Stop:
        """Gives the attempt whose response is to be passed on, or why there is none."""
        attempt = self.attempts[0] if self.attempts and not self.eventful else None  # from `start`
        while True:
            if attempt is None:
                sent = await self._enter_and_launch(early is not None and early.hurries)
                if early and early.hurries and sent in (Stop.BREAKER, Stop.RATE_LIMIT):
                    if stop := await self._ask(early):
                        return self._stopped(stop)
                    early, self.turned_away = None, False
                    continue
                if isinstance(sent, Stop):
                    return self._stopped(sent)
                await any_end([attempt := sent])
            if self._hedging is not None:
                attempt = await hedger.race(attempt, self._hedging, self)
            else:
                await self.examine(attempt)
            if attempt.failure is None:
                return self._accepted(attempt)
            if attempt.response is None or attempt.response.stream is None:
                attempt.close()
            if early and not self._caller_left() and early.is_due(attempt.failure):
                if stop := await self._ask(early):
                    self.failed.take_final(attempt)
                    return self._stopped(stop)
                early = None
            if stop := await self._back_off(attempt, attempt.failure):
                return self._stopped(stop)
            attempt = None

    async def resume(self, broken: Attempt, fault: Fault, rest: Sequence[Field]) -> Attempt | Stop:
        """Goes on after a response has broken off, with `rest` on each further attempt."""
        self._resuming, self._deadline = rest, None  # that ran only up to the response's head
        broken.broke_off(fault)
        self._judge(broken)
        broken.close()
        assert broken.failure is not None
        stop = await self._back_off(broken, broken.failure)
        return self._stopped(stop) if stop else await self.run()

    def close(self, stop: Stop | None) -> None:
        if self.attempts and self.attempts[-1].ended_at is None and stop is Stop.CALLER_LEFT:
            self.attempts[-1].give_up()
            self._tell_breaker(self.attempts[-1], Ending.ABANDONED)
        if self._open_call is not None:
            self._judge_end_of_call(self._open_call, broke_off=stop is Stop.BROKEN_OFF)
        self.end_attempts()
        if self._login is not None and self.request.caller is None:
            self._login.close()  # no caller's connection will
        if self._failed is not None:
            self._failed.free()
        if self.route.upstream.sole is None:
            self.route.upstream.note_abandoned(self.attempts)

    @property
    def failed(self) -> FailedResponses:
        if self._failed is None:
            self._failed = FailedResponses(self.route.quotas.memory)
        return self._failed

    def launch_hedge(self) -> Attempt | None:
        ledger = self.ledger
        if self._caller_left() or not ledger.may_hedge():
            return None
        if (permits := self.route.gate.try_enter(self.own_pacer, self.visit)) is None:
            return None
        ledger.book_hedge()
        self.eventful = True
        return self._launch(permits, hedge=True)

    async def drop(self, loser: Attempt, rival: Attempt) -> None:
        if loser.hedge and loser.failure and loser.failure.unreachable and self.route.gate.breaker:
            self.ledger.unbook(rival.retry)  # the upstream has seen nothing
        await self.failed.set_aside(loser, 0)

    async def free_request_body(self) -> bool:
        """Gives whether it is whole. It has room for one reader, and an attempt may be that."""
        if (body := self.request.body) is None:
            return True
        for attempt in self.attempts:
            if body.whole and attempt.abort is not None and attempt.written_at is None:
                await self.failed.set_aside(attempt, buffering.PROMPTLY)
        return body.whole

    def end_attempts(self) -> None:
        """Frees their connections and permits."""
        for attempt in self.attempts:
            attempt.close()

    async def _ask(self, early: EarlyFallback) -> Stop | None:
        """None if retrying can go on. A fallback has a `timeout.total` of its own."""
        began = self.route.loop.time()
        if await early.ask(Stop.FAILOVER):
            return Stop.FAILOVER
        if self._deadline is not None and self.request.timeout is None:
            self._deadline.postpone(self.route.loop.time() - began)
        return self._reason_to_stop()

    async def _enter_and_launch(self, hurried: bool) -> Attempt | Stop:
        breaker = self.route.gate.breaker
        asks = self.eventful and breaker and breaker.machine.may_share_backoff(self.visit)
        if not asks and (permits := self.route.gate.try_enter(self.own_pacer)) is not None:
            return self._launch(permits)
        route, ledger = self.route, self.ledger
        patience = route.policy.retry.max_retry_after - ledger.told_to_wait
        claim = Claim(
            route.loop,
            route.quotas.waiting,
            self._time_left,
            self._on_hold,
            self.visit if route.gate.breaker else None,
            ledger.retries,
            slot_patience=route.policy.timeout.idle or FOREVER,
            rate_patience=min(patience, LONG_WAIT) if hurried else patience,
            hurried=hurried,
        )
        try:
            stop = await route.gate.enter(claim, self.own_pacer) or self._reason_to_stop()
        except BaseException:
            claim.free()
            raise
        finally:
            self.held += claim.held
            self.eventful |= claim.waited
        ledger.waited_for_rate(claim.paced)
        if stop is None:
            return self._launch(claim.permits)
        claim.free()
        self.turned_away = self.eventful = True
        return stop

    def _launch(self, permits: tuple[Permit, ...], hedge: bool = False) -> Attempt:
        route, request, upstream = self.route, self.request, self.route.upstream
        # Only a read is sure to be sent again: a write may be conditional, or too large to keep.
        cautious = request.method not in route.repeated_reads or request.max_retries == 0
        replica = upstream.replicas[0]  # until another is chosen
        timeout, login = route.policy.timeout, self._login
        attempt = Attempt(route.loop, request, timeout, replica, permits, cautious, login)
        if self.eventful:
            attempt.follow(self.attempts)
            if self.ledger.retries:
                attempt.make_retry(self.ledger.retries, hedge, self._delay, self._resuming)
                self._delay = 0.0
        self.attempts.append(attempt)
        attempt.hides_credentials = route.hides_credentials
        if request.stamp is not None:
            attempt.add_fields(request.stamp())
        if (breaker := route.gate.breaker) is not None and breaker.machine.watching:
            self._tell_of_launch(breaker.machine.streaks, attempt)
        if login is not None:
            upstream.send_logged_in(attempt, login)
        elif upstream.sole is None:
            upstream.send(attempt)
        else:
            replica.endpoint.send(attempt)
        if self._deadline is not None and attempt.ended_at is None:
            attempt.watch(self._deadline)
        if self._hedging is not None and self._hedging.after is not None and not hedge:
            attempt.wake_after(self._hedging.after)
        return attempt

    async def _back_off(self, attempt: Attempt, failure: Failure) -> Stop | None:
        """Waits until the next attempt is due, or says why there is none."""
        route, waiting = self.route, self.route.quotas.waiting
        if failure.unreachable and route.upstream.has_other_address(self.attempts):
            return self._reason_to_stop()  # any client tries each address of a name; it is no retry
        verdict = decide(route.policy, self.ledger, failure, route.budget, self._facts())
        if isinstance(verdict, Stop):
            self.failed.take_final(attempt)
            return verdict
        if failure.unreachable and not verdict:
            verdict = min(route.upstream.pause_before_connect(self.attempts), self._time_left())
        due = route.loop.time() + verdict + (TIMER_SLACK if failure.floor else 0)
        self._delay = verdict
        waiting.add(1)
        try:
            await self.failed.set_aside(attempt, min(buffering.PROMPTLY, self._time_left() / 2))
            self._read_ahead()
            await asyncio.sleep(due - route.loop.time())
        finally:
            waiting.give_back(1)
        return self._reason_to_stop()

    def _accepted(self, attempt: Attempt) -> Attempt:
        budget = self.route.budget
        if budget is not None and attempt.response is not None and attempt.response.meaning < 500:
            if self.eventful and (tokens := self.ledger.take_tokens()):
                budget.pay_back(tokens, self.route.loop.time())
            else:
                budget.earn()
        return attempt

    def _stopped(self, stop: Stop) -> Stop:
        self.ledger.unbook(self.attempts[-1].retry if self.attempts else 0)
        return stop

    def _facts(self) -> Circumstances:
        route, body, now = self.route, self.request.body, self.route.loop.time()
        breaker = route.gate.breaker
        return Circumstances(
            now,
            route.random.random(),
            self._time_left(),
            body_whole=body is None or body.whole,
            caller_left=self._caller_left(),
            room_to_wait=not route.quotas.waiting.full,
            outlook=breaker.outlook(self.visit) if breaker else None,
        )

    def _reason_to_stop(self) -> Stop | None:
        """What may have come about during a wait, and rules out another attempt."""
        body = self.request.body
        if self._caller_left() and (self.attempts or self.request.was_given_up(self.started_at)):
            return Stop.CALLER_LEFT
        if body is not None and body.malformed:
            return Stop.REFUSED
        if body is not None and not body.whole:
            return Stop.BODY
        return Stop.DEADLINE if self._time_left() <= 0 else None

    def _caller_left(self) -> bool:
        return self.request.caller is not None and self.request.caller.half_closed

    def _time_left(self) -> float:
        return self._deadline.at - self.route.loop.time() if self._deadline else FOREVER

    def _on_hold(self, line: Line) -> None:
        self.held_by = line
        self._read_ahead()

    def _read_ahead(self) -> None:
        if self.request.body is not None:
            self.request.body.read_ahead()
