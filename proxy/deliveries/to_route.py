"""An attempt at a route's delivery, through that route's gate and pool."""

import time

from proxy.deliveries.sending import Sending, result_of, secrets_in
from proxy.engine.exchange import Exchange
from proxy.engine.route import Route
from proxy.message.heads import Request
from proxy.policy.outcome import Stop
from proxy.store.records import Claimed, Result
from proxy.store.store import Store

QUEUES = (Stop.RATE_LIMIT, Stop.OVERLOADED)  # they say nothing about the upstream or the request


class ToRoute(Sending):
    def __init__(self, store: Store, route: Route, claimed: Claimed) -> None:
        assert route.policy.deliver is not None
        super().__init__(store, route.quotas, claimed, route.policy.deliver.sign_with)
        self._route = route

    async def _send(self, request: Request) -> Result | None:
        request.max_retries, request.stamp = 0, self._stamp
        exchange = Exchange(self._route, request)
        self._attempts = exchange.tries.attempts
        try:
            await exchange.run()
            # What the exchange returns may be the proxy's own answer, so the attempt is asked.
            if self._attempts:
                return await result_of(self._attempts[-1], self._secrets())
            record = exchange.record()
            return None if record.stop in QUEUES else Result(time.time(), 0, error=record.error)
        finally:
            exchange.close()

    def _secrets(self) -> list[bytes]:
        upstream = self._route.upstream.settings
        in_queries = (secret for url in upstream.urls for secret in secrets_in(url.query))
        return [*(value for _, value in upstream.set_headers), *in_queries]
