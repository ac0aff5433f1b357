"""Requests that the proxy answers by itself, with no attempt at the upstream."""

from collections.abc import Callable

from proxy.engine.problems import failed_call, problem, proxy_status
from proxy.engine.record import Record, Repeat, Unanswered, outcome_of
from proxy.engine.route import Route
from proxy.message.heads import Request, Response
from proxy.policy.admission import Refused
from proxy.policy.outcome import Stop

ALLOWED = b"GET, HEAD, POST, PUT, PATCH, DELETE, OPTIONS"  # the standard ones that always pass


class LocalAnswer:
    """A subclass gives `answer`. Whoever makes one runs it, and must close it."""

    repeat: Repeat | None = None
    _response: Response | None = None
    _refused: Refused | None = None
    _gave_up = False

    def __init__(self, route: Route, request: Request) -> None:
        self.route = route
        self.request = request
        self._started_at = route.loop.time()

    async def answer(self) -> Response:
        """Raises `Refused`."""
        raise NotImplementedError

    @property
    def unanswered(self) -> Unanswered | None:
        if self._response is not None:
            return None
        return Unanswered(self.route.name, self.request, self._started_at)

    @property
    def given_up(self) -> bool:
        return self.request.was_given_up(self._started_at)

    def forget_answer(self) -> None:
        """Its caller had left before it."""
        self._gave_up = True

    def start(self, on_end: Callable[[], object]) -> bool:
        return False

    async def run(self) -> Response:
        try:
            response = await self.answer()
        except Refused as refused:
            self._refused = refused
            response = refusal_response(refused, self.route.policy.proxy_status, self.request, 0)
        self._response = response
        return response

    def close(self, stop: Stop | None = None) -> None:
        request, refused, now = self.request, self._refused, self.route.loop.time()
        if request.body is not None:
            request.body.close()
        if self._gave_up:
            stop, self._response = Stop.CALLER_LEFT, None
        stop = stop or (refused.stop if refused else None)
        if self.repeat in (Repeat.DONE, Repeat.UNKNOWN):
            stop = stop or Stop.KEY_USED
        status = self._response.meaning if self._response else 0
        record = Record(
            self.route.name,
            request,
            status,
            outcome_of(status, stop, None, troubled=False),
            self._started_at,
            now,
            now,
            stop=stop,
            error=refused.error if refused else None,
            detail=refused.detail if refused else None,
            outcome_unknown=self.repeat is Repeat.UNKNOWN,
            repeat=self.repeat,
            response_bytes=self._response.size if self._response else 0,
        )
        self.route.observer.follow(request).finished(record)


class Refusal(LocalAnswer):
    """A request that is at fault, and so goes nowhere."""

    def __init__(self, route: Route, request: Request, refused: Refused) -> None:
        super().__init__(route, request)
        self._reason = refused

    async def answer(self) -> Response:
        raise self._reason


def refusal_response(
    refused: Refused, names_proxy: bool, request: Request | None = None, retries: int | None = None
) -> Response:
    if request is not None and request.call is not None:
        response = failed_call(refused.status, refused.detail)
    else:
        response = problem(refused.status, refused.detail, stop=refused.stop)
    if refused.stop is Stop.OVERLOADED:
        response.add((b"Retry-After", b"1"))
    if refused.status == 405:
        response.add((b"Allow", ALLOWED))
    if names_proxy:
        response.add(proxy_status(error=refused.error, retries=retries, stop=refused.stop))
    return response
