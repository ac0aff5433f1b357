"""Judging a request's attempts, and telling the breaker, the rate and the addresses of each."""

import asyncio
import time
from typing import cast

from proxy.engine import buffering
from proxy.engine.attempt import Attempt, Deadline
from proxy.engine.gate.pacer import Pacer
from proxy.engine.gate.shared_pacer import SharedPacers
from proxy.engine.route import Route
from proxy.message.heads import Request, Response
from proxy.message.login import Login, works_once
from proxy.message.stream import Broken
from proxy.policy.breaker.streaks import Streaks
from proxy.policy.breaker.visit import Sent, Visit
from proxy.policy.classify import classify_fault, classify_response, ending_of, needs_body
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Ending, Failure, Fault, Line
from proxy.policy.retry import Ledger, Traits
from proxy.policy.signals import is_replay

# A gRPC stream tells how it went only at its end. Counting each head as a success would hide an
# outage, and waiting for the end would hide a recovery, so one that lasts this long has worked.
SOUND_AFTER = 1.0


class OpenCall:
    """A call as the breaker follows it. Its request may never end, so it counts once begun."""

    def __init__(self, attempt: Attempt) -> None:
        self._attempt, self.started_at = attempt, attempt.started_at

    @property
    def written_at(self) -> float | None:
        return self._attempt.written_at or (self.started_at if self._attempt.sent else None)

    @property
    def ended_at(self) -> float | None:
        return self._attempt.ended_at


class Judge:
    """The half of `AttemptLoop` that looks back."""

    __slots__ = (
        *("route", "request", "started_at", "attempts", "eventful", "held", "held_by", "own_pacer"),
        *("_login", "_deadline", "_open_call", "_lasting", "_ledger", "_visit"),
    )

    # `AttemptLoop` sets these.
    route: Route
    request: Request
    started_at: float
    attempts: list[Attempt]
    eventful: bool  # something failed, waited or was hedged
    held: float  # seconds spent at the gate
    held_by: Line | None  # the last that it waited in
    own_pacer: Pacer | None  # of its credential or tenant
    _login: Login | None
    _deadline: Deadline | None
    _open_call: Attempt | None  # its status is still to come
    _lasting: asyncio.TimerHandle | None  # until that has counted as a success
    _ledger: Ledger | None  # these two are made when first needed
    _visit: Visit | None

    @property
    def ledger(self) -> Ledger:
        if self._ledger is None:
            request, retry = self.request, self.route.policy.retry
            most = retry.max_retries if request.max_retries is None else request.max_retries
            if self._login is not None and works_once(request.headers):
                most = 0
            traits = Traits.of(retry, request.method, request.headers)
            traits.idempotent &= not request.runs_once
            self._ledger = Ledger(traits, min(most, retry.max_retries))
        return self._ledger

    @property
    def visit(self) -> Visit:
        if self._visit is None:
            request, ledger, breaker = self.request, self.ledger, self.route.gate.breaker
            self._visit = Visit(
                breaker.marks_of(request) if breaker else {},
                request.path,
                self.started_at,
                self._deadline.at if self._deadline else FOREVER,
                ledger.max_retries,
                repeatable=ledger.traits.repeatable,
                stretch=self.route.policy.backoff.stretch,
            )
        return self._visit

    @property
    def troubled(self) -> bool:
        """Whether an attempt failed, or the breaker held the request."""
        if any(each.failure for each in self.attempts):
            return True
        return bool(self.held and self.route.gate.breaker) and self.visit.troubled_since < FOREVER

    async def examine(self, attempt: Attempt) -> None:
        response, text = attempt.response, None
        if response is not None and response.status != 101:  # what follows that is no body
            try:
                text = await self._hold(attempt, response)
            except Broken as broken:
                attempt.broke_off(broken.fault)
        self._judge(attempt, text)

    async def _hold(self, attempt: Attempt, response: Response) -> str | None:
        """A response that breaks off meanwhile is a failed attempt. Gives any text to search."""
        route, memory = self.route, self.route.quotas.memory
        if response.stream is not None and response.length is None and not response.body:
            ledger = self.ledger
            if ledger.traits.repeatable and (ledger.max_retries or route.fallback):
                await buffering.hold_for_first_byte(attempt)
        is_suspect = response.status in route.suspect or response.grpc_status in route.suspect_calls
        if is_suspect and needs_body(route.policy, response.status, response.headers.all):
            return await buffering.text_to_judge(attempt, self._deadline, memory)
        if response.length is not None and response.length <= buffering.SMALL:
            await buffering.finish(attempt, buffering.BRIEFLY, memory)
        return None

    def _judge(self, attempt: Attempt, text: str | None = None) -> None:
        """Gives the attempt its failure, if it has one, and tells all who learn from attempts."""
        route, response, failure = self.route, attempt.response, None
        if response is None:
            assert attempt.fault is not None
            failure = self._failure_from_fault(attempt, attempt.fault)
        elif response.status in route.suspect or response.grpc_status in route.suspect_calls:
            failure = self._failure_from_response(response, text)
        if response is not None and (failure or self.eventful) and self._is_replay(response):
            self.ledger.settle()
            if failure is not None:
                return  # each retry would get the same, and it is no news of the upstream
        if self.eventful and failure is None and response is not None:
            failure = self.ledger.refuse_denial(response.status)
        if failure is not None:
            self.eventful = True
            self.ledger.record(failure)
            attempt.judged(failure)
        elif response is not None and response.stream and self.request.call is not None:
            self._open_call = attempt
            self._lasting = route.loop.call_later(SOUND_AFTER, self._call_has_lasted, attempt)
            return
        self._tell_all(attempt, failure)

    def _is_replay(self, response: Response) -> bool:
        return self.ledger.traits.keyed and is_replay(response.headers.all)

    def _call_has_lasted(self, attempt: Attempt) -> None:
        self._lasting = None
        self._tell_all(attempt, None)

    def _judge_end_of_call(self, attempt: Attempt, broke_off: bool) -> None:
        """It is too late for a retry, but not too late to count."""
        response, lasting, failure = attempt.response, self._lasting, None
        assert response is not None
        response.note_grpc_status()
        if broke_off:
            failure = self._failure_from_fault(attempt, Fault.CUT_SHORT)
        elif response.grpc_status in self.route.suspect_calls:
            failure = self._failure_from_response(response, None)
        if lasting is not None:
            lasting.cancel()
        if failure is not None:
            self.eventful = True
            attempt.judged(failure)
        if failure is not None or lasting is not None:
            self._tell_all(attempt, failure)

    def _tell_all(self, attempt: Attempt, failure: Failure | None) -> None:
        route, response = self.route, attempt.response
        if response is None or failure or response.status >= 500 or route.upstream.sole is None:
            route.upstream.report(attempt, may_mark_down=not route.settings.passthrough)
        gate = route.gate
        if gate.breaker is not None:
            if failure is not None or attempt.retry or gate.breaker.machine.watching:
                self._tell_breaker(attempt, ending_of(failure))
            elif attempt.ended_at is not None:
                usual = gate.breaker.machine.usual
                excused = attempt.excused(usual.value) if attempt.lag else 0
                usual.add(attempt.started_at + excused, attempt.ended_at)
        if gate.pacers is not None and response is not None and attempt.ended_at is not None:
            if attempt.faked and isinstance(gate.pacers, SharedPacers):
                return
            if response.meaning == 429 or (failure and failure.too_many):
                # Past this the callers are not held, and each may as well hear it for itself.
                wait = failure.floor if failure else 0
                wait = wait if wait <= route.policy.retry.max_retry_after else 0
                gate.pacers.refused(self.own_pacer, wait, attempt.ended_at)
            else:
                gate.pacers.succeeded(self.own_pacer, attempt.started_at, attempt.ended_at)

    def _tell_of_launch(self, streaks: Streaks, attempt: Attempt) -> None:
        followed = attempt if self.request.call is None else cast(Sent, OpenCall(attempt))
        streaks.sent(self.visit.marks, followed)

    def _tell_breaker(self, attempt: Attempt, ending: Ending) -> None:
        if (breaker := self.route.gate.breaker) is None:
            return
        timing = attempt.timing(breaker.machine.usual.value)
        if self.request.call is not None and ending is Ending.FAILED:
            # A quiet stream that breaks after an hour does not show that failures take so long.
            timing.started_at = max(timing.started_at, self.route.loop.time() - SOUND_AFTER)
        breaker.ended(self.visit, timing, ending)

    def _failure_from_response(self, response: Response, text: str | None) -> Failure | None:
        is_call = self.request.call is not None
        return classify_response(
            self.route.policy.retry,
            response.status,
            response.metadata if is_call else response.headers.all,
            text,
            keyed_resend=self.ledger.traits.keyed and self.ledger.may_have_run,
            wall_time=time.time(),
            grpc_status=response.grpc_status,
            failover=self.route.policy.failover_conditions,
        )

    def _failure_from_fault(self, attempt: Attempt, fault: Fault) -> Failure:
        policy, waited = self.route.policy, self.route.loop.time() - attempt.started_at
        total = None if self.request.timeout else policy.timeout.total
        hung = attempt.sent and total is not None and waited - attempt.lag > total / 2
        again = any(each.failure and each.failure.free for each in attempt.earlier)
        failure = classify_fault(policy.retry, fault, attempt.sent, hung, again)
        failure.idle_close = attempt.met_idle_close
        return failure
