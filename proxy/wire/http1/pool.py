"""The real connections to one upstream address."""

import asyncio
import ssl
from functools import partial

from proxy.engine.attempt import Attempt
from proxy.engine.lag import lag_of
from proxy.engine.upstream.connections import Connections
from proxy.engine.upstream.replica import Place
from proxy.message.quota import Quotas
from proxy.policy.outcome import Fault
from proxy.policy.settings import Upstream, Url
from proxy.wire.http1.connection import Connection, Shared
from proxy.wire.http1.heads import HeadReader
from proxy.wire.links import LinkRewriter
from proxy.wire.net.dialling import Dialer, DialError
from proxy.wire.outbound import Outbound
from proxy.wire.outbox import outbox_of
from proxy.wire.shortage import Shortage


class Pool(Connections):
    def __init__(
        self,
        upstream: Upstream,
        context: ssl.SSLContext | None,
        quotas: Quotas,
        url: Url,
        place: Place,
    ) -> None:
        super().__init__(upstream, url.nearby)
        outbound = Outbound(upstream, url)
        links = LinkRewriter(upstream, outbound.preserves_host) if upstream.rewrite_urls else None
        self._shared = Shared(
            quotas,
            HeadReader(quotas),
            outbound,
            links,
            outbox_of(self.loop),
            lag_of(self.loop),
            Shortage(self),
        )
        self._new_connection = partial(Connection, self, self._shared)
        self._dialer = Dialer(url, place, upstream.tls.server_name, context)
        self._dialling: set[asyncio.Task[None]] = set()

    def dial_and_send(self, attempt: Attempt) -> None:
        attempt.mind(self._shared.lag)
        task = asyncio.create_task(self._dial_and_send(attempt))
        self._dialling.add(task)
        task.add_done_callback(self._dialling.discard)
        attempt.abort = task.cancel

    async def probe(self, timeout: float) -> Fault | None:
        # It is not kept: an idle connection would tie up a worker of a pre-forking server.
        try:
            (await self._dialer.dial(self._new_connection, timeout)).abort()
        except DialError as error:
            return error.fault
        return None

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
