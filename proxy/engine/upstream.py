"""An upstream's addresses: which to use next, and which accept no connection."""

import asyncio
import logging
from collections.abc import Sequence
from random import Random

from proxy.engine.attempt import Attempt, Endpoint
from proxy.engine.gate.breaker import Watcher
from proxy.engine.gate.slots import Slots
from proxy.policy import settings
from proxy.policy.outcome import Fault

log = logging.getLogger(__name__)

PROBE_EVERY = (0.15, 0.3)
PROBE_NEARBY_EVERY = (0.02, 0.05)  # a refusal next door costs next to nothing
MOST_PROBES = 4
FAILURES_WEIGH_FOR = 1.0
SLOW_CONNECT = 0.2


class Server:
    """One address and its health."""

    def __init__(self, url: settings.Url, endpoint: Endpoint) -> None:
        self.url = url
        self.endpoint = endpoint
        self.in_flight = 0
        self.down: Fault | None = None
        self.prober: asyncio.Task[None] | None = None
        self._failures = 0
        self._noted_at = 0.0

    def note(self, failed: bool, now: float) -> None:
        self._failures, self._noted_at = self._failures + 1 if failed else 0, now

    def load(self, now: float) -> int:
        """Recent failures count, or an address that fails at once would look the least busy."""
        return self.in_flight + (self._failures if now - self._noted_at < FAILURES_WEIGH_FOR else 0)

    def take(self) -> None:
        self.in_flight += 1

    def free(self) -> None:
        self.in_flight -= 1


class Upstream:
    def __init__(
        self, upstream: settings.Upstream, endpoints: Sequence[Endpoint], random: Random
    ) -> None:
        self.settings = upstream
        self.servers = [Server(*pair) for pair in zip(upstream.urls, endpoints, strict=True)]
        self.sole = self.servers[0] if len(self.servers) == 1 else None
        self.connections = Slots(upstream.max_connections)
        self.down_since: float | None = None  # set while no address accepts a connection
        self._by_url = {server.url: server for server in self.servers}
        self._watchers: dict[Watcher, None] = {}  # an ordered set, each told once
        self._random = random
        self._retired = False

    def take_server(self, earlier: Sequence[Attempt], now: float) -> Server:
        """It is the permit, too."""
        server = self._choose(earlier, now)
        server.take()
        return server

    def report(self, attempt: Attempt, may_mark_down: bool) -> None:
        server, failure = self._by_url[attempt.url], attempt.failure
        if failure is not None and failure.fault and failure.unreachable and may_mark_down:
            self._unreachable(server, failure.fault)
        server.note(failure is not None and failure.blames_upstream, attempt.started_at)

    def tell_when_up(self, watcher: Watcher) -> None:
        self._watchers[watcher] = None

    def _choose(self, earlier: Sequence[Attempt], now: float) -> Server:
        """The less busy of two, among those that are up and, if possible, not yet tried."""
        up = [server for server in self.servers if not server.down] or self.servers
        if earlier:
            tried = [self._by_url[attempt.url] for attempt in earlier]
            up = (
                [server for server in up if server not in tried]
                or [server for server in up if server is not tried[-1]]
                or up
            )
        if len(up) == 1:
            return up[0]
        one, other = self._random.sample(up, 2)
        return one if one.load(now) <= other.load(now) else other

    def _unreachable(self, server: Server, fault: Fault) -> None:
        if server.down:
            return
        server.down = fault
        server.prober = asyncio.create_task(self._watch(server))
        if all(each.down for each in self.servers):
            self.down_since = asyncio.get_running_loop().time()
        log.warning("upstream address down", extra=self._about(server, error=fault.label))

    def note_abandoned(self, attempts: Sequence[Attempt]) -> None:
        """If callers give up before `timeout.connect`, a silent address never fails by itself."""
        for attempt in attempts:
            slow = (attempt.ended_at or 0) - attempt.started_at >= SLOW_CONNECT
            others = (each for each in self.servers if each.url is not attempt.url)
            given_up = not attempt.sent and attempt.fault in (None, Fault.DEADLINE)
            if slow and given_up and not all(each.down for each in others):
                self._unreachable(self._by_url[attempt.url], Fault.CONNECT_TIMEOUT)

    def retire(self) -> None:
        """Requests under way may go on using it, but nothing is kept up for new ones."""
        self._retired = True
        for server in self.servers:
            server.endpoint.retire()

    @property
    def _awaited(self) -> bool:
        return any(each.waiting for each in self._watchers)

    async def _watch(self, server: Server) -> None:
        """Probes overlap, so one that hangs does not delay the news of a recovery."""
        probes: set[asyncio.Task[None]] = set()
        try:
            while True:
                quick = self._awaited and server.endpoint.nearby and server.down is Fault.REFUSED
                await asyncio.sleep(
                    self._random.uniform(*(PROBE_NEARBY_EVERY if quick else PROBE_EVERY))
                )
                if self._retired and not self._awaited:
                    break
                if len(probes) < MOST_PROBES:
                    probe = asyncio.create_task(self._probe(server))
                    probes.add(probe)
                    probe.add_done_callback(probes.discard)
            self._recover(server)
        finally:
            for probe in probes:
                probe.cancel()

    async def _probe(self, server: Server) -> None:
        fault = await server.endpoint.probe()
        if not server.down or fault is Fault.EXHAUSTED:
            return
        if fault and fault.kind == "connect":
            server.down = fault
        else:
            log.info("upstream address up", extra=self._about(server))
            self._recover(server)

    def _recover(self, server: Server) -> None:
        if server.prober is not None:
            server.prober.cancel()
        server.down = server.prober = self.down_since = None
        watchers, self._watchers = self._watchers, {}
        for watcher in watchers:
            watcher.reachable()

    def _about(self, server: Server, **more: str) -> dict[str, object]:
        address = str(server.url.address)
        return {"fields": {"upstream": self.settings.name, "address": address, **more}}
