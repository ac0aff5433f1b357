"""One forwarded request's life: its attempts, a fallback, the caller's answer and the record."""

import uuid
from collections.abc import Callable, Sequence

from proxy.engine.attempt import Attempt
from proxy.engine.attempt_loop import AttemptLoop
from proxy.engine.conclusion import UNKNOWN, Conclusion, conclude, with_proxy_status
from proxy.engine.failover import Failover, Spare, may_fall_back
from proxy.engine.fallback import Stale
from proxy.engine.problems import problem
from proxy.engine.record import Record, Unanswered, attempt_records, outcome_of
from proxy.engine.resume import make_resumable
from proxy.engine.route import Route
from proxy.message.heads import Request, Response
from proxy.policy.caching import may_have_changed
from proxy.policy.classify import knows_unprocessed
from proxy.policy.outcome import Fault, Reach, Stop
from proxy.policy.retry import READS, lacks_key


class Exchange:
    """Whoever makes one runs it, and must close it."""

    __slots__ = (
        *("tries", "conclusion", "_answer", "_answered_at"),
        *("_observer", "_failover", "_on_close", "_gave_up"),
    )

    def __init__(self, route: Route, request: Request) -> None:
        if route.makes_keys and lacks_key(route.policy.retry, request.method, request.headers):
            key = (b"Idempotency-Key", str(uuid.uuid4()).encode())
            request.headers = request.headers.overridden([key])
        self.tries = AttemptLoop(route, request)
        self.conclusion: Conclusion | None = None  # unless it simply worked, or its caller left
        self._failover: Failover | None = None
        self._on_close: Callable[[], None] | None = None
        self._gave_up = False
        self._answer: Response | None = None  # as given to the caller
        self._answered_at: float | None = None
        self._observer = observer = route.observer
        if request.body is not None and request.body.inline is None and not self._may_resend():
            request.body.read_only_once()
        if observer.traces:
            self._observer = observer.follow(request)

    def start(self, on_end: Callable[[], object]) -> bool:
        """Optional, and spares a request that simply works a task.

        If it gives True, wait for `on_end` and then try `answer_at_once`. Otherwise `run`.
        """
        return self.tries.start(on_end)

    def answer_at_once(self) -> Response | None:
        attempt = self.tries.accept_first()
        return None if attempt is None else self._pass_on(attempt)

    async def run(self) -> Response:
        if self.tries.route.fallback:
            return await self._run_with_fallback()
        attempt = await self.tries.run()
        if isinstance(attempt, Attempt):
            return self._pass_on(attempt)
        return self._concluded(conclude(self.tries, attempt))

    def close(self, stop: Stop | None = None) -> None:
        """Call it once. `stop` says what cut the request short, if anything did."""
        tries, observer = self.tries, self._observer
        route, request = tries.route, tries.request
        tries.close(stop)
        if route.fallback is not None:
            self._close_fallback(stop)
        if stop is not None and (self._gave_up or (self._answer is None and self.given_up)):
            stop, self._answer = Stop.CALLER_LEFT, None
            if request.caller is not None:
                self._answered_at = max(tries.started_at, request.caller.closed_at)
        body, status = request.body, self._answer.meaning if self._answer else 0
        if body is not None:
            body.close()
        if route.stale.in_use:
            self._forget_what_it_changed()
        notable = tries.eventful or stop or status >= 500 or (body is not None and body.not_kept)
        if notable or observer.traces or request.caller is None or not self._answered_at:
            observer.finished(self.record(stop))
        else:
            observer.plain(tries.attempts[0], status, self._answered_at - tries.started_at)

    @property
    def unanswered(self) -> Unanswered | None:
        tries = self.tries
        if self._answer is not None:
            return None
        about = tries.started_at, tries.attempts, tries.held_by
        return Unanswered(tries.route.name, tries.request, *about)

    @property
    def given_up(self) -> bool:
        return self.tries.request.was_given_up(self.tries.started_at)

    def forget_answer(self) -> None:
        """Its caller had left before it. Then close with a `stop`."""
        self._gave_up = True

    @property
    def may_have_run(self) -> bool:
        """Here or at a fallback. False is final only after `run` has returned, or `halt`."""
        return any(
            each.sent and not (each.failure and each.failure.reach is Reach.UNPROCESSED)
            for tries in self._all_tries()
            for each in tries.attempts
            if not each.faked
        )

    def halt(self) -> None:
        """After `run` was cut short. An attempt that is still connecting would yet be sent."""
        for tries in self._all_tries():
            tries.end_attempts()

    def replace_answer(self, fault: Fault, stop: Stop) -> Response:
        """For a write whose response broke off before any of it was passed on."""
        status = 504 if fault.status == 504 else 502
        response = problem(status, fault.detail + UNKNOWN, stop=stop, outcome="unknown")
        return self._concluded(Conclusion(response, stop, error=fault.label, outcome_unknown=True))

    def record(self, stop: Stop | None = None) -> Record:
        tries, conclusion = self.tries, self.conclusion
        route, now = tries.route, tries.route.loop.time()
        stop = stop or (conclusion.stop if conclusion else None)
        fallback = conclusion.fallback if conclusion else None
        request, answer = tries.request, self._answer
        status, last = answer.meaning if answer else 0, tries.attempts[-1:]
        if not stop and any(each.failure and each.response is answer for each in last):
            stop = Stop.BROKEN_OFF  # by a status that came too late for a retry
        chosen = route.upstream.sole is None or bool(route.upstream.names)
        return Record(
            route.name,
            request,
            status,
            outcome_of(status, stop, fallback, tries.troubled),
            tries.started_at,
            now if self._answered_at is None else self._answered_at,
            now,
            body_not_kept=request.body.not_kept if request.body else None,
            background=route.policy.deliver is not None,
            stop=stop,
            error=conclusion.error if conclusion else None,
            outcome_unknown=conclusion is not None and conclusion.outcome_unknown,
            grpc_status=answer.grpc_status if answer else None,
            held=tries.held,
            held_by=tries.held_by,
            response_bytes=answer.size if answer else 0,
            presumed_gone=conclusion is not None and conclusion.stop is Stop.CALLER_LEFT,
            fallback=fallback,
            attempts=attempt_records(tries.attempts, chosen),
            fallback_attempts=tuple(x for spare in self._spares for x in spare.record().attempts),
        )

    def _close_fallback(self, stop: Stop | None) -> None:
        for spare in self._spares:
            spare.close(stop)
        if self._on_close is not None:
            self._on_close()

    @property
    def _spares(self) -> Sequence[Spare]:
        return self._failover.spares if self._failover else ()

    def _all_tries(self) -> list[AttemptLoop]:
        return [self.tries, *(spare.tries for spare in self._spares)]

    def _pass_on(self, attempt: Attempt) -> Response:
        tries, response = self.tries, attempt.response
        assert response is not None
        self._answer, self._answered_at = response, attempt.ended_at
        if response.stream is not None:
            if tries.request.body is not None and tries.request.method != "GET":
                tries.request.body.stop_keeping()
            if tries.route.stale.in_use:  # the caller can act on the head, long before the end
                self._forget_what_it_changed()
            make_resumable(tries.request, attempt, response, tries.resume)
        fallback = tries.route.fallback
        if fallback is not None and isinstance(fallback, Stale):
            copying = fallback.offer(tries.request, response, attempt.started_at)
            self._on_close = copying.free if copying else None
        if not (tries.eventful or tries.route.injects):
            return response
        tries.eventful = True
        return self._concluded(Conclusion.of(response, tries))

    async def _run_with_fallback(self) -> Response:
        tries = self.tries
        failover = self._failover = Failover(tries, Exchange)
        attempt = await tries.run(failover)
        if isinstance(attempt, Attempt):
            return self._pass_on(attempt)
        if failover.conclusion is None and may_fall_back(tries, attempt):
            await failover.ask(attempt)
        return self._concluded(failover.conclusion or conclude(tries, attempt))

    def _concluded(self, conclusion: Conclusion) -> Response:
        self.conclusion, self._answer = conclusion, conclusion.response
        if self._answered_at is None:
            self._answered_at = self.tries.route.loop.time()
        return with_proxy_status(conclusion, self.tries)

    def _forget_what_it_changed(self) -> None:
        route, request = self.tries.route, self.tries.request
        for attempt in self.tries.attempts if request.method not in READS else ():
            response = attempt.response
            if attempt.sent and (response is None or may_have_changed(response.status)):
                route.stale.changed(route.upstream.settings, request, response)

    def _may_resend(self) -> bool:
        route, ledger = self.tries.route, self.tries.ledger
        if route.upstream.settings.uses_http2(self.tries.request.call is not None):
            return True  # on proof that it did not run
        if not (ledger.traits.repeatable or knows_unprocessed(route.policy)):
            return False
        return ledger.max_retries > 0 or isinstance(route.fallback, tuple)
