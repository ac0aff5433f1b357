"""What stands in for the upstream once retrying has stopped."""

from typing import TYPE_CHECKING

from proxy.engine import buffering, stale
from proxy.engine.message import Response
from proxy.engine.problems import own_response
from proxy.policy.settings import FixedFallback

if TYPE_CHECKING:
    from proxy.engine.exchange import Exchange
    from proxy.engine.route import Route


class Fallback:
    kind: str  # as `Proxy-Status` names it

    async def answer(self, exchange: "Exchange") -> Response | None:
        """None if it has nothing better than the failure."""
        raise NotImplementedError

    def notice(self, exchange: "Exchange", response: Response) -> None:
        """Sees each response that is passed on."""


class Fixed(Fallback):
    kind = "fixed"

    def __init__(self, fixed: FixedFallback) -> None:
        self._fixed = fixed

    async def answer(self, exchange: "Exchange") -> Response:
        return own_response(self._fixed.status, self._fixed.headers, self._fixed.body)


class OtherUpstream(Fallback):
    kind = "upstream"

    def __init__(self, route: "Route") -> None:
        self._route = route

    async def answer(self, exchange: "Exchange") -> Response | None:
        request = exchange.request
        if request.body is not None:
            for attempt in exchange.attempts:
                if request.body.whole and attempt.abort is not None:
                    # It may still be reading the body, which has room for one reader.
                    if attempt.response is exchange.last_response:
                        exchange.last_response = None
                    await exchange.set_aside(attempt, buffering.PROMPTLY)
            if not request.body.whole:
                return None
        understudy = exchange.understudy = self._route.open(request)
        exchange.on_close = understudy.close
        response = await understudy.run()
        if understudy.stop is None:
            return response
        # If the write may have run there, our own failure would wrongly say that it did not.
        exchange.outcome_unknown = understudy.outcome_unknown
        return response if understudy.ledger.write_may_have_run else None


class Stale(Fallback):
    kind = "stale"

    def __init__(self, store: stale.StaleStore, scope: str, max_age: float) -> None:
        self._store = store
        self._scope = scope
        self._max_age = max_age

    async def answer(self, exchange: "Exchange") -> Response | None:
        key = stale.key_for(self._scope, exchange.request)
        return self._store.get(key, exchange.request, self._max_age) if key else None

    def notice(self, exchange: "Exchange", response: Response) -> None:
        if key := stale.key_for(self._scope, exchange.request):
            self._store.offer(key, exchange.request, response)
            if isinstance(response.stream, stale.Copying):
                exchange.on_close = response.stream.free
