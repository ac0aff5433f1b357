"""An attempt at an event, straight to its endpoint's URL."""

from proxy import __version__
from proxy.config.deliveries import parse_exact_url
from proxy.config.values import parse_signing_key
from proxy.deliveries.sending import Sending, result_of, secrets_in
from proxy.engine.attempt import any_end
from proxy.message.headers import Headers, encode
from proxy.message.heads import Request
from proxy.store.records import Claimed, Endpoint, Result
from proxy.store.store import Store
from proxy.wire.url_client import UrlClient

USER_AGENT = b"User-Agent", f"retry-proxy/{__version__}".encode()


class ToEndpoint(Sending):
    def __init__(
        self,
        store: Store,
        client: UrlClient,
        claimed: Claimed,
        endpoint: Endpoint,
        more_keys: tuple[bytes, ...] = (),
    ) -> None:
        keys = (*map(parse_signing_key, endpoint.secrets), *more_keys)
        super().__init__(store, client.quotas, claimed, keys)
        self._client, self._endpoint = client, endpoint

    async def _send(self, request: Request) -> Result:
        origin, request.target = parse_exact_url(self._endpoint.url)
        own = [(encode(name), encode(value)) for name, value in self._endpoint.headers.items()]
        length = b"Content-Length", b"%d" % self._claimed.parcel.size
        usual = Headers.of([(b"Host", encode(origin.authority)), USER_AGENT, length])
        request.headers = Headers(usual.packed + request.headers.packed)
        request.host = origin.authority
        attempt = self._client.send(origin, request, [*own, *self._stamp()])
        self._attempts = [attempt]
        try:
            await any_end(self._attempts)
            in_query = secrets_in(request.target.partition("?")[2])
            return await result_of(attempt, [*(value for _, value in own), *in_query])
        finally:
            attempt.close()
            if request.body is not None:
                request.body.close()
