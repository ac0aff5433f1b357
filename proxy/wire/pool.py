"""The real connections to one upstream address."""

import asyncio
import ssl
from functools import cached_property, partial
from typing import TYPE_CHECKING

from proxy.engine.attempt import Attempt
from proxy.engine.lag import lag_of
from proxy.engine.upstream.connections import Connections
from proxy.engine.upstream.replica import Place
from proxy.message.quota import Quotas
from proxy.policy.outcome import Fault
from proxy.policy.settings import Upstream, Url
from proxy.wire.batching import batcher_of
from proxy.wire.http1.connection import Connection, Shared
from proxy.wire.http1.heads import HeadReader
from proxy.wire.net.channel import Channel
from proxy.wire.net.dialling import Dialer, DialError
from proxy.wire.net.tls import EITHER_VERSION
from proxy.wire.outbound import Outbound
from proxy.wire.shortage import Shortage
from proxy.wire.url_rewriting import UrlRewriter

if TYPE_CHECKING:
    from proxy.wire.http2.pool import Pool as Http2Pool


class Probe(Channel):
    def data_received(self, data: bytes) -> None:
        """An HTTP/2 server speaks first, which is no fault here."""


class Pool(Connections):
    """Those that speak HTTP/2 are among `open`, but never `idle`: `_http2` chooses among them."""

    def __init__(
        self,
        upstream: Upstream,
        context: ssl.SSLContext | None,
        quotas: Quotas,
        url: Url,
        place: Place,
        dialer: Dialer | None = None,
    ) -> None:
        super().__init__(upstream, url.nearby)
        outbound = Outbound(upstream, url)
        rewriter = UrlRewriter(upstream, outbound.preserves_host) if upstream.rewrite_urls else None
        self._shared = Shared(
            quotas,
            HeadReader(quotas),
            outbound,
            rewriter,
            batcher_of(self.loop),
            lag_of(self.loop),
            Shortage(self),
        )
        self._new_connection = partial(Connection, self, self._shared)
        self._dialer = dialer or Dialer(url, place, upstream.tls.server_name, context)
        self.contact = self._dialer.contact
        self._dialling: set[asyncio.Task[None]] = set()
        self._upstream = upstream
        self._only_calls = upstream.protocol != "http2"

    def send(self, attempt: Attempt) -> None:
        if (self._only_calls and attempt.request.call is None) or not self._is_http2(attempt):
            Connections.send(self, attempt)
        else:
            self._http2.send(attempt)

    def is_ready(self, attempt: Attempt) -> bool:
        if self._is_http2(attempt):
            return self._http2.is_ready(attempt)
        return super().is_ready(attempt)

    def dial_and_send(self, attempt: Attempt) -> None:
        attempt.track_lag(self._shared.lag)
        task = asyncio.create_task(self._dial_and_send(attempt))
        self._dialling.add(task)
        task.add_done_callback(self._dialling.discard)
        attempt.abort = task.cancel

    async def probe(self, timeout: float) -> Fault | None:
        # It is not kept: an idle connection would tie up a worker of a pre-forking server.
        # A gRPC server refuses a handshake that does not offer HTTP/2.
        probe = partial(Probe, self._shared.quotas.memory)
        try:
            (await self._dialer.dial(probe, timeout, EITHER_VERSION)).transport.abort()
        except DialError as error:
            return error.fault
        return None

    def _is_http2(self, attempt: Attempt) -> bool:
        """What only HTTP/1 can carry goes that way, whatever `protocol` says."""
        request = attempt.request
        if not self._upstream.uses_http2(request.call is not None) or request.upgrade:
            return False
        if request.call is None and attempt.login is not None:
            return False
        body = request.body
        return body is None or body.length is not None or "transfer-encoding" not in request.headers

    @cached_property
    def _http2(self) -> "Http2Pool":
        from proxy.wire.http2.pool import Pool as Http2Pool

        shared = self._shared
        return Http2Pool(self, self._dialer, shared.quotas, shared.outbound, shared.rewriter)

    async def _dial_and_send(self, attempt: Attempt) -> None:
        timeout = attempt.timeout.connect or attempt.timeout.idle
        began = self.loop.time()
        try:
            connection = await self._dialer.dial(self._new_connection, timeout)
        except DialError as error:
            attempt.abort = None
            if error.fault is Fault.EXHAUSTED:
                self._shared.shortage.wait(attempt)
            elif error.fault.kind == "connect" and attempt.take_second_chance():
                self.send(attempt)
            else:
                attempt.fail(error.fault)
            return
        self.connect_time = self.loop.time() - began
        if attempt.ended_at is None:
            self.send_on_new(connection, attempt)
        else:
            connection.abort()
