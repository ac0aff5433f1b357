"""Asking a route's fallback: early while retries are left, and again once they have stopped."""

from collections.abc import Callable
from typing import Protocol

from proxy.engine.attempt_loop import AttemptLoop
from proxy.engine.conclusion import Conclusion
from proxy.engine.record import Record
from proxy.engine.route import Route
from proxy.message.heads import Request, Response
from proxy.policy.outcome import Failure, Stop
from proxy.policy.retry import fails_over


class Spare(Protocol):
    """The same request, at a fallback upstream."""

    tries: AttemptLoop
    conclusion: Conclusion | None

    async def run(self) -> Response: ...

    def close(self, stop: Stop | None = None) -> None: ...

    def record(self, stop: Stop | None = None) -> Record: ...


class Failover:
    def __init__(self, tries: AttemptLoop, open: Callable[[Route, Request], Spare]) -> None:
        self.spares: list[Spare] = []
        self.conclusion: Conclusion | None = None  # once a fallback has had the last word
        self._tries, self._open = tries, open
        self._asked_after: tuple[int, float] | None = None  # attempts, and seconds at the gate
        self.hurries = bool(tries.route.policy.fallback and tries.route.policy.fallback.after)

    def is_due(self, failure: Failure) -> bool:
        route, attempts = self._tries.route, self._tries.attempts
        if failure.unreachable and route.upstream.has_other_address(attempts):
            return False
        failed = sum(each.failure is not None and not each.failure.free for each in attempts)
        return fails_over(route.policy, failure, failed)

    async def ask(self, stop: Stop) -> bool:
        """Whether there is a conclusion now. If not, the route's own upstream may be tried on."""
        tries, fallback = self._tries, self._tries.route.fallback
        if self._asked_after == (progress := (len(tries.attempts), tries.held)):
            return False  # it has only just failed
        self._asked_after = progress
        if isinstance(fallback, tuple):
            for route in fallback:
                if self.conclusion is None and tries.ledger.may_go_elsewhere:
                    await self._ask_upstream(route, stop)
        elif fallback is not None and not tries.ledger.write_may_have_run:
            response = fallback.answer(tries.request)
            if response is not None:
                self.conclusion = Conclusion.of(response, tries, stop, fallback.kind)
        if self.conclusion is not None:
            tries.end_attempts()
        return self.conclusion is not None

    async def _ask_upstream(self, route: Route, stop: Stop) -> None:
        tries = self._tries
        if not await tries.free_request_body():
            return
        self.spares.append(spare := self._open(route, tries.request))
        spare.tries.ledger.merge(tries.ledger)
        spare.tries.eventful |= tries.ledger.write_may_have_run
        response = await spare.run()
        theirs, ledger = spare.conclusion, spare.tries.ledger
        unknown = theirs is not None and theirs.outcome_unknown
        body = tries.request.body
        is_all_there_is = not tries.attempts and body is not None and not body.whole
        # If the write may have run there, our own failure would wrongly say that it did not.
        if theirs is None or theirs.stop is None or is_all_there_is or not ledger.may_go_elsewhere:
            self.conclusion = Conclusion(response, stop, "upstream", outcome_unknown=unknown)
        else:
            tries.ledger.merge(ledger)
            spare.tries.end_attempts()


def may_fall_back(tries: AttemptLoop, stop: Stop) -> bool:
    """Once retrying has stopped."""
    if stop is Stop.NOT_TRANSIENT and tries.attempts[-1].response:
        return False  # `unless` asked for this response to go through
    return stop not in (Stop.REFUSED, Stop.CALLER_LEFT)
