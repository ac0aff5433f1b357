"""One address of a TCP service: connecting to it, and knowing whether it is ready."""

import asyncio
import logging
from collections.abc import Callable
from typing import cast

from proxy.engine.upstream.probes import PROBE_TIMEOUT
from proxy.engine.upstream.replica import Place
from proxy.policy import settings
from proxy.policy.budget import Budget
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Fault
from proxy.wire.net.dialling import Dialer, DialError
from proxy.wire.tcp import readiness
from proxy.wire.tcp.readiness import Streams, Verdict

log = logging.getLogger(__name__)

# How long "ready" holds, which caps what checks cost a busy server. A restart may leave no other
# sign, so this is less than the quickest: 16 ms for an empty PostgreSQL, and 7 ms for Redis.
# A plain port has no check but the client's own connect.
READY_FOR = {"postgresql": 0.015, "redis": 0.005, "rediss": 0.005}
# A server may log each check that it denies, so such checks are rationed.
DENIED_CHECKS = settings.Budget(0, 0.1, 5)
# PostgreSQL logs each "not yet" too, and a recovery can take hours with no client waiting.
UNAWAITED_EVERY = 5.0
# What `Addresses` is told of a server that is not ready. A refusal would be probed far more often.
NOT_READY = Fault.CONNECT_TIMEOUT


class Endpoint:
    def __init__(
        self, service: settings.TcpUrl, awaited: Callable[[], bool], url: settings.Url, place: Place
    ) -> None:
        self.nearby = url.nearby
        self.dialer = Dialer(url, place, None, None)
        self.contact = self.dialer.contact
        self._service = service
        self._awaited = awaited
        self._clock = asyncio.get_running_loop().time
        self._verdict: Verdict | None = None  # of the last check, if that connected
        self._checked_at = -FOREVER
        self._doubted = False  # the next client needs a check, however recent the last
        self._denials = Budget(DENIED_CHECKS, self._clock())
        self._shared: asyncio.Task[Fault | None] | None = None
        self._open = 0

    @property
    def unready(self) -> Verdict | None:
        return self._verdict if self._verdict and not self._verdict.lets_in else None

    @property
    def connections(self) -> tuple[int, int]:
        return self._open, 0

    def count_open(self, change: int) -> None:
        self._open += change

    def serves(self, now: float) -> bool:
        return False  # no connection is ever shared

    def retire(self) -> None:
        pass  # nor kept

    def doubt(self) -> None:
        """The server has ended or refused a connection, which is how a restart begins."""
        self._doubted = True

    async def confirm(self) -> Fault | None:
        """None if a client may connect now. Those who ask together share one check."""
        if self._shared is None or self._shared.done():
            if not self._needs_check():
                return None
            self._shared = asyncio.create_task(self._check(PROBE_TIMEOUT))
        return await asyncio.shield(self._shared)

    async def probe(self, timeout: float) -> Fault | None:
        recent = self._clock() - self._checked_at < UNAWAITED_EVERY
        if self._verdict is Verdict.REJECTING and recent and not self._awaited():
            return NOT_READY
        return await self._check(timeout)

    def _needs_check(self) -> bool:
        now, ready_for = self._clock(), READY_FOR.get(self._service.scheme)
        if ready_for is None:
            return False
        if self._doubted:
            return True
        if now - self._checked_at < ready_for:
            return False
        return self._verdict is not Verdict.DENIED or self._denials.take(now)

    async def _check(self, timeout: float) -> Fault | None:
        connected = False

        async def connect() -> Streams:
            nonlocal connected
            streams = (await self.dialer.dial(_StreamProtocol, None)).streams
            connected = True
            return streams

        try:
            async with asyncio.timeout(timeout):
                self._note(await readiness.check(self._service, connect))
        except DialError as error:
            self._note(None)
            return error.fault
        except TimeoutError:
            self._note(Verdict.SILENT if connected else None)
            return Fault.CONNECT_TIMEOUT
        return NOT_READY if self.unready else None

    def _note(self, verdict: Verdict | None) -> None:
        if verdict is Verdict.DENIED and self._verdict is not verdict:
            log.warning("tcp check denied", extra={"fields": {"upstream": str(self._service)}})
        self._verdict, self._checked_at = verdict, self._clock()
        self._doubted = verdict is None or not verdict.lets_in


class _StreamProtocol(asyncio.StreamReaderProtocol):
    """What `asyncio.open_connection` gives, for a connection that a `Dialer` makes."""

    def __init__(self) -> None:
        self._incoming = asyncio.StreamReader()
        super().__init__(self._incoming)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._outgoing = cast(asyncio.Transport, transport)

    @property
    def streams(self) -> Streams:
        loop = asyncio.get_running_loop()
        return self._incoming, asyncio.StreamWriter(self._outgoing, self, self._incoming, loop)
