"""A TCP service's port. Each client waits for the server, and is then joined to it."""

import asyncio
import logging
from collections.abc import Callable

from proxy.message.quota import Memory, Quotas
from proxy.policy.settings import Address, Log, TcpService
from proxy.wire.net.channel import close_when_flushed, reset, reset_on_close
from proxy.wire.tcp.hold import Hold, Outcome
from proxy.wire.tcp.side import Side
from proxy.wire.tcp.upstream import TcpUpstream
from proxy.wire.tunnel import splice

log = logging.getLogger(__name__)


class TcpPort:
    def __init__(self, listen: Address, quotas: Quotas, relays: set[asyncio.Task[None]]) -> None:
        """`relays` gets a task for each connection. To cancel one resets both of its ends."""
        self.listen = listen
        self.outcomes: dict[str, int] = dict.fromkeys(Outcome, 0)
        self.held_seconds = 0.0
        self.open = 0
        self._holds: set[Hold] = set()
        self._quotas = quotas
        self._relays = relays
        self._loop = asyncio.get_running_loop()

    def use(self, service: TcpService, upstream: TcpUpstream, logs: Log) -> None:
        """For connections from now on."""
        self._service, self.upstream, self._logs = service, upstream, logs

    @property
    def waiting(self) -> int:
        return sum(each.is_held for each in self._holds)

    def __call__(self) -> Side:
        return _Client(self._quotas.memory, self._loop, self._accept)

    def _accept(self, client: Side) -> None:
        def ended(relay: asyncio.Task[None]) -> None:
            self._relays.discard(relay)
            reset(client.transport)  # unless it has closed in order

        relay = self._loop.create_task(self._relay(client))
        self._relays.add(relay)
        relay.add_done_callback(ended)

    async def _relay(self, client: Side) -> None:
        upstream = self.upstream
        hold = Hold(client, self._service, upstream, self._quotas.waiting)
        self._holds.add(hold)
        try:
            connected = await hold.connect()
        finally:
            self._holds.remove(hold)
        self._report(hold, upstream.name)
        if connected is not None:
            server, endpoint = connected
            self.open += 1
            try:
                await _join(client, server, endpoint.doubt)
            finally:
                self.open -= 1
                reset(server.transport)

    def _report(self, hold: Hold, upstream: str) -> None:
        self.outcomes[hold.outcome] += 1
        self.held_seconds += hold.seconds
        if hold.outcome is Outcome.OK or self._logs.requests == "off":
            return
        fields = {
            "listen": str(self.listen),
            "upstream": upstream,
            "outcome": str(hold.outcome),
            "held_ms": round(1000 * hold.seconds),
            **{key: str(x) for key, x in (("stop", hold.stop), ("error", hold.error)) if x},
        }
        level = logging.WARNING if hold.error else logging.INFO
        log.log(level, "tcp connection", extra={"fields": fields})


class _Client(Side):
    __slots__ = ("_accept",)

    def __init__(
        self, memory: Memory, loop: asyncio.AbstractEventLoop, accept: Callable[[Side], None]
    ) -> None:
        super().__init__(memory, loop)
        self._accept = accept

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._accept(self)


async def _join(client: Side, server: Side, on_server_end: Callable[[], object]) -> None:
    await splice(client.hand_over(), server.hand_over(), None, on_server_end)
    for side in (client, server):
        if client.broken or server.broken:  # or half of a stream could pass for all of it
            reset_on_close(side.transport)
        close_when_flushed(side.transport, None)
    await client.closed
    await server.closed
