"""An upstream with the faults of `inject`, which the engine cannot tell from real ones.

It is a twin of the real one, with its own connections and its own view of each address. So a faked
refusal holds this route's callers and is probed, while other routes see nothing of it.
"""

from collections.abc import Callable
from copy import copy
from functools import partial

from proxy.engine.attempt import Attempt
from proxy.engine.gate.claim import Undo
from proxy.engine.lag import Timer
from proxy.engine.problems import Faked, failed_call, problem
from proxy.engine.upstream.attempts import Upstream
from proxy.engine.upstream.connections import Connections
from proxy.engine.upstream.replica import Replica
from proxy.message.headers import NO_HEADERS
from proxy.message.heads import Request, Response
from proxy.message.stream import Broken, Stream
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Fault
from proxy.policy.settings import Field, Inject

FAKED = "This answer is a rehearsal, made by inject. The upstream has not seen the request."
# For the statuses that the proxy never has cause to give a gRPC call itself.
CALL_STATUSES = {
    401: "UNAUTHENTICATED",
    404: "NOT_FOUND",
    409: "ABORTED",
    499: "CANCELLED",
    500: "INTERNAL",
    501: "UNIMPLEMENTED",
}

Step = Callable[[], object]


class Injecting(Upstream):
    is_twin = True

    def __init__(self, real: Upstream, inject: Inject) -> None:
        super().__init__(real.settings, real.endpoint_for, real.random, real.resolver_for)
        self.name = f"{real.name} ({inject})"
        self.connections = real.connections
        self._inject = inject
        self._began = self._loop.time()
        self._kept_waiting: dict[Attempt, Step] = {}  # each with the way to let it go

    def retire(self) -> None:
        super().retire()
        for let_go in self._kept_waiting.values():
            self._loop.call_soon(let_go)

    def send(self, attempt: Attempt, may_wait: bool = True) -> None:
        # An attempt that has waited for a lookup comes a second time.
        if not (may_wait and self._fakes(attempt)):
            super().send(attempt, may_wait)

    async def _probe(self, replica: Replica[Connections], timeout: float) -> Fault | None:
        if self._inject.error == "refused" and self._strikes():
            return Fault.REFUSED
        return await super()._probe(replica, timeout)

    def _review(self) -> None:
        super()._review()
        self.sole = None  # or attempts would go straight to it, and not through `send`

    def _strikes(self) -> bool:
        """Never after a reload has taken `inject` away, so that whoever is still held goes on."""
        age = self._loop.time() - self._began
        return not self._retired and self._inject.strikes(age, self.random.random())

    def _fakes(self, attempt: Attempt) -> bool:
        """True if the attempt is seen to, and must not be sent."""
        inject = self._inject
        if not self._strikes():
            return False
        if inject.status is None and inject.error != "refused":
            attempt.intercept = partial(self._spoil, attempt)
            return False
        replica = self.assign_best(attempt)
        attempt.injected = attempt.faked = True
        if inject.status is None:
            for link in list(replica.endpoint.open):  # they would show that it still serves
                link.retire()
            self._end_after(attempt, inject.delay, partial(attempt.fail, Fault.REFUSED))
        else:
            response = _faked(attempt.request, inject.status, inject.headers)
            attempt.sent = True
            attempt.written()
            self._end_after(attempt, inject.delay, partial(attempt.answer, response))
        return True

    def _spoil(self, attempt: Attempt, response: Response) -> None:
        """The upstream has answered, so it has done whatever it was asked to."""
        attempt.intercept, unspoilt = None, partial(attempt.answer, response)
        if self._retired or attempt.ended_at is not None:
            unspoilt()
            return
        error, delay = self._inject.error, self._inject.delay
        attempt.injected = attempt.withheld = True
        has_body = response.status != 101 and bool(response.body or response.stream)
        if error is None:
            self._end_after(attempt, delay, unspoilt)
        elif error == "timeout":
            self._end_after(attempt, FOREVER, unspoilt)
        elif error == "cut" and has_body:
            self._end_after(attempt, delay, partial(attempt.answer, _cut(response)))
        else:
            self._end_after(attempt, delay, partial(attempt.cut_off, Fault.RESET))

    def _end_after(self, attempt: Attempt, seconds: float, end: Step) -> None:
        """Or once it is retired. The attempt's timeouts run on, but `idle` is a connection's."""
        self._kept_waiting[attempt] = end
        attempt.hold(Undo(partial(self._kept_waiting.__delitem__, attempt)))
        if seconds > (idle := attempt.timeout.idle or FOREVER):
            seconds, end = idle, partial(attempt.cut_off, Fault.IDLE)
        if not seconds:
            attempt.hold(Undo(self._loop.call_soon(end).cancel))
        elif seconds < FOREVER:
            attempt.hold(Undo(Timer(self._loop, seconds, end).cancel))


def _faked(request: Request, status: int, fields: tuple[Field, ...]) -> Faked:
    if request.call is None:
        own = problem(status, FAKED)
    else:
        own = failed_call(status, FAKED, CALL_STATUSES.get(status))
    faked = Faked(own.status, own.reason, own.headers.overridden(fields), own.body)
    faked.length = own.length
    return faked


def _cut(response: Response) -> Response:
    cut = copy(response)
    cut.body, cut.stream, cut.trailers = b"", FirstHalf(response), NO_HEADERS
    cut.grpc_status, cut.meaning = None, cut.status
    return cut


class FirstHalf:
    """Of the body, or of its first piece if its length is not known."""

    def __init__(self, response: Response) -> None:
        self._start = response.body
        self._stream: Stream | None = response.stream
        self._left = None if response.length is None else response.length // 2

    async def read(self) -> bytes:
        data, self._start = self._start, b""
        if not data and self._stream is not None and self._left != 0:
            data = await self._stream.read()
        left = len(data) // 2 if self._left is None else self._left
        data = data[:left]
        self._left = left - len(data)
        if not data:
            raise Broken(Fault.CUT_SHORT)
        return data
