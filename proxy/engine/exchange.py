"""One request's life: the attempt loop, and all that the request owns along the way.

Whatever is acquired is recorded on the exchange or on one of its attempts with no `await` in
between, so `close` can free it all, wherever a cancellation lands.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

from proxy.engine import buffering
from proxy.engine.attempt import Attempt
from proxy.engine.conclusion import annotate, conclude
from proxy.engine.message import Broken, Request, Response
from proxy.engine.resume import make_resumable
from proxy.engine.waiter import Waiter
from proxy.policy.classify import classify_fault, classify_response
from proxy.policy.outcome import Failure, Fault, Stop
from proxy.policy.retry import Circumstances, Ledger, Traits, decide
from proxy.policy.settings import Field
from proxy.policy.streaks import prefixes

if TYPE_CHECKING:
    from proxy.engine.route import Route

HALF_CLOSE_WITHIN = 0.25
TIMER_SLACK = 0.002  # uvloop's timers can fire early, and Retry-After is a floor


class Exchange(Waiter):
    # What happened, for the caller's header, the log and the metrics.
    error: str | None = None  # the RFC 9209 type, where the proxy answered
    hedges = 0
    fell_back: str | None = None
    outcome_unknown = False
    trace: object = None  # the observer's own

    last_response: Response | None = None
    understudy: "Exchange | None" = None  # the exchange with a fallback upstream
    turned_away = False
    counted = False  # by the breaker
    _delay = 0.0

    def __init__(self, route: "Route", request: Request) -> None:
        self.route = route
        self.request = request
        self.attempts: list[Attempt] = []
        self.started_at = route.loop.time()
        self.deadline = self.ticket = None
        self.eventful = False
        self.permits = ()
        self.status = 0  # as given to the caller; 0 if it got nothing
        self.stop: Stop | None = None
        self.resuming: Sequence[Field] = ()  # the fields that ask for the rest of a response
        self.on_close: Callable[[], None] | None = None  # frees what a fallback holds

    async def run(self) -> Response:
        route = self.route
        gate = route.gate
        while True:
            if not gate.try_enter(self) and (stop := await self._wait_at_gate()):
                return await conclude(self, stop)
            if route.hedger is None:
                attempt = self.launch()
                await attempt.waiter
                if attempt.response is not None and attempt.response.stream is not None:
                    await buffering.hold(attempt, route.policy.retry)
                self.judge(attempt)
            else:
                attempt = await route.hedger.race(self)
            if attempt.failure is None:
                return self._accept(attempt)
            if stop := await self.back_off(attempt, attempt.failure):
                return await conclude(self, stop)

    def close(self, stop: Stop | None = None) -> None:
        """Call it once. `stop` says what cut the request short, if anything did."""
        for attempt in self.attempts:
            attempt.close()
        if self.route.upstream.sole is None:
            self.route.upstream.note_abandoned(self.attempts)
        if self.permits:
            self.free_permits()
        if self.on_close is not None:
            self.on_close()
        if self.request.body is not None:
            self.request.body.close()
        if stop is not None:
            self.stop = stop
        self.route.observer.finished(self)

    @cached_property
    def ledger(self) -> Ledger:
        request, retry = self.request, self.route.policy.retry
        most = retry.max_retries if request.max_retries is None else request.max_retries
        traits = Traits.of(retry, request.method, request.headers)
        return Ledger(traits, min(most, retry.max_retries))

    @cached_property
    def prefixes(self) -> list[str]:
        request = self.request
        return prefixes(request.path, request.host, request.target.partition("?")[2])

    def launch(self, hedge: bool = False) -> Attempt:
        """Starts an attempt with the permits that the gate has just granted."""
        route, request, permits = self.route, self.request, self.permits
        server = route.upstream.sole
        if server is None:
            server = route.upstream.choose(self.attempts, route.loop.time())
            server.in_flight += 1
            permits += (server,)
        attempt = Attempt(route.loop, request, route.policy.timeout, server, permits)
        self.permits = ()
        self.attempts.append(attempt)
        if self.eventful or self.ticket is not None:
            self._describe(attempt, hedge)
        # Only a read is sure to be sent again: a write may be conditional, or too large to keep.
        if request.method not in route.repeated_reads or request.max_retries == 0:
            attempt.cautious = True
        if request.stamp is not None:
            attempt.fields = (*attempt.fields, *request.stamp(attempt))
        breaker = route.gate.breaker
        if breaker is not None and breaker.wary:
            breaker.streaks.sent(self.prefixes, attempt)
        server.endpoint.send(attempt)
        if self.deadline is not None and attempt.ended_at is None:
            attempt.watch(self.deadline)
        return attempt

    def judge(self, attempt: Attempt) -> None:
        """Sets `attempt.failure`, unless its response is the one to pass on."""
        route, response = self.route, attempt.response
        if response is None:
            attempt.failure = self._failure_from_fault(attempt)
        elif response.status in route.suspect_statuses:
            attempt.failure = classify_response(
                route.policy.retry,
                response.status,
                response.values,
                cache(partial(buffering.searchable_text, response)),
                keyed_resend=self.ledger.traits.keyed and self.ledger.may_have_run,
                wall_time=time.time(),
            )
        if self.eventful and attempt.failure is None and response is not None:
            attempt.failure = self.ledger.refuse_denial(response.status)
        if attempt.failure is not None:
            self.eventful = True
            self.ledger.record(attempt.failure)
        route.gate.report(self, attempt)

    async def back_off(self, attempt: Attempt, failure: Failure) -> Stop | None:
        """Waits until the next attempt is due, or says why there is none."""
        route, waiting = self.route, self.route.quotas.waiting
        if attempt.response is None or attempt.response.stream is None:
            attempt.close()
        verdict = decide(route.policy, self.ledger, failure, route.budget, self._facts(failure))
        if isinstance(verdict, Stop):
            self.last_response = attempt.response or self.last_response
            return verdict
        due = route.loop.time() + verdict + (TIMER_SLACK if failure.floor else 0)
        self._delay = verdict
        waiting.used += 1
        try:
            await self.set_aside(attempt, min(buffering.PROMPTLY, self.time_left() / 2))
            if self.request.body is not None:
                self.request.body.read_ahead()
            await asyncio.sleep(due - route.loop.time())
        finally:
            waiting.used -= 1
        return self._overtaken()

    async def set_aside(self, attempt: Attempt, patience: float) -> None:
        """Ends a failed attempt, and keeps its response in case nothing better comes."""
        response = attempt.response
        if response is not None:
            with contextlib.suppress(Broken):
                await buffering.finish(response, patience)
            response.upload = None
            if buffering.is_small_and_whole(response):
                self.last_response = response
            else:
                response.body = b""
        attempt.close()

    async def _wait_at_gate(self) -> Stop | None:
        stop = await self.route.gate.wait(self) or self._overtaken()
        if stop:
            self.free_permits()
            self.turned_away = self.eventful = True
        return stop

    def _overtaken(self) -> Stop | None:
        """What may have come about during a wait, and rules out another attempt."""
        caller, body = self.request.caller, self.request.body
        if caller is not None and caller.half_closed:
            # A caller that only shuts its sending side does so at once. This one has given up.
            sent_at = max(self.started_at, body.progressed_at if body else 0)
            if self.attempts or caller.closed_at - sent_at > HALF_CLOSE_WITHIN:
                return Stop.CALLER_LEFT
        if body is not None and body.malformed:
            return Stop.REFUSED
        if body is not None and not body.whole:
            return Stop.BODY
        return Stop.DEADLINE if self.time_left() <= 0 else None

    def _failure_from_fault(self, attempt: Attempt) -> Failure:
        assert attempt.fault is not None
        policy, waited = self.route.policy, self.route.loop.time() - attempt.started_at
        failure = classify_fault(policy.retry, attempt.fault, attempt.sent)
        if attempt.fault is Fault.DEADLINE and attempt.sent and policy.timeout.total:
            failure.hung = not self.request.timeout and waited > policy.timeout.total / 2
        return failure

    def _describe(self, attempt: Attempt, hedge: bool) -> None:
        attempt.ticket, self.ticket = self.ticket, None
        attempt.hedge, attempt.delay, self._delay = hedge, self._delay, 0.0
        attempt.retry = self.ledger.retries
        if attempt.retry:
            attempt.fields = ((b"Retry-Attempt", b"%d" % attempt.retry), *self.resuming)

    def _accept(self, attempt: Attempt) -> Response:
        route, response = self.route, attempt.response
        assert response is not None
        if route.budget is not None and response.status < 500:
            if self.eventful and self.ledger.tokens:
                route.budget.pay_back(self.ledger.tokens, route.loop.time())
                self.ledger.tokens = 0
            else:
                route.budget.earn()
        if self.resuming:
            return response
        self.status = response.status
        if response.stream is not None:
            make_resumable(self, attempt, response)
        if route.fallback is not None:
            route.fallback.notice(self, response)
        return annotate(self, response) if self.eventful else response

    def caller_left(self) -> bool:
        return self.request.caller is not None and self.request.caller.half_closed

    def _facts(self, failure: Failure) -> Circumstances:
        route, body = self.route, self.request.body
        breaker = route.gate.breaker
        facts = Circumstances(route.loop.time(), route.random.random(), self.time_left())
        facts.body_whole = body is None or body.whole
        facts.caller_left = self.caller_left()
        facts.room_to_wait = not route.quotas.waiting.full
        if breaker is not None:
            facts.breaker_holds = failure.unreachable and breaker.patience_left(self) > 0
            facts.breaker_time_left = breaker.time_left(self)
        return facts
