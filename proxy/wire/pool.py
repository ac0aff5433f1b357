"""The connections to one upstream address. Nothing here ever sends a request twice."""

import asyncio
import ssl
from functools import partial

from proxy.engine.attempt import Attempt
from proxy.engine.quota import Quotas
from proxy.policy.outcome import Fault
from proxy.policy.settings import Timeout, Upstream, Url
from proxy.wire.connection import Connection, PoolState
from proxy.wire.dialer import Dialer, DialError
from proxy.wire.links import LinkRewriter
from proxy.wire.outbound import HeadWriter

# A request that cannot be repeated must not meet a connection that the upstream is just closing.
# gunicorn closes idle ones after 2 s, and uvicorn after 5 s.
CAUTIOUS_IDLE_NEARBY = 1.0
CAUTIOUS_IDLE = 4.0


class Pool:
    def __init__(
        self, upstream: Upstream, url: Url, context: ssl.SSLContext | None, quotas: Quotas
    ) -> None:
        self.nearby = url.nearby
        writer = HeadWriter(upstream, url)
        links = LinkRewriter(upstream, writer.preserves_host) if upstream.rewrite_urls else None
        self._state = PoolState(upstream, quotas, links)
        self.idle = self._state.idle
        self._cautious_idle = CAUTIOUS_IDLE_NEARBY if url.nearby else CAUTIOUS_IDLE
        self._new_connection = partial(Connection, self._state)
        self._head = writer.head
        self._dialer = Dialer(url, upstream.tls.server_name, context)
        self._connect_timeout = Timeout().connect
        self._dialling: set[asyncio.Task[None]] = set()

    @property
    def connections(self) -> tuple[int, int]:
        return self._state.open, len(self.idle)

    def send(self, attempt: Attempt) -> None:
        now = attempt.started_at
        while self.idle:
            connection, _ = self.idle.popitem()
            if attempt.cautious and now - connection.active_at >= self._cautious_idle:
                connection.abort()
                break  # the others have been idle for longer still
            if now < connection.expires_at and not connection.transport.is_closing():
                connection.send(attempt, self._head(attempt))
                return
            connection.abort()
        task = asyncio.create_task(self._dial_and_send(attempt))
        self._dialling.add(task)
        task.add_done_callback(self._dialling.discard)
        attempt.abort = task.cancel

    async def probe(self) -> Fault | None:
        # It is not kept: an idle connection would tie up a worker of a pre-forking server.
        try:
            (await self._dialer.dial(self._new_connection, self._connect_timeout)).abort()
        except DialError as error:
            return error.fault
        return None

    def retire(self) -> None:
        self._state.retired = True
        for connection in list(self.idle):
            connection.abort()

    async def _dial_and_send(self, attempt: Attempt) -> None:
        timeout = attempt.timeout.connect or attempt.timeout.idle
        self._connect_timeout = attempt.timeout.connect or Timeout().connect
        try:
            connection = await self._dialer.dial(self._new_connection, timeout)
        except DialError as error:
            attempt.abort = None
            attempt.fail(error.fault)
            return
        if attempt.ended_at is None:
            connection.send(attempt, self._head(attempt))
        else:
            connection.abort()
