"""The choice among the HTTP/2 connections to one address, and the wait for a new one."""

import asyncio
from collections import OrderedDict
from functools import partial

from proxy.engine.attempt import Attempt
from proxy.engine.lag import Timer, lag_of, within
from proxy.engine.upstream.connections import Connections
from proxy.engine.upstream.probes import PATIENT_TIMEOUT
from proxy.message.quota import Quotas
from proxy.policy.outcome import Fault
from proxy.wire.http2.frames import MOST
from proxy.wire.http2.upstream import UpstreamConnection
from proxy.wire.net.dialling import Dialer, DialError
from proxy.wire.net.tls import EITHER_VERSION
from proxy.wire.outbound import Outbound
from proxy.wire.url_rewriting import UrlRewriter

# Behind a TCP balancer another connection may lead to another replica, so a retry shuns those on
# which its request has failed. It opens a new one for that only while there are fewer than this.
ENOUGH_TO_CHOOSE_FROM = 4


class Pool:
    def __init__(
        self,
        owner: Connections,
        dialer: Dialer,
        quotas: Quotas,
        outbound: Outbound,
        rewriter: UrlRewriter | None,
    ) -> None:
        self._owner, self._loop, self._dialer = owner, owner.loop, dialer
        self._new_connection = partial(UpstreamConnection, owner, quotas, outbound, rewriter)
        self._connections: list[UpstreamConnection] = []
        self._waiting: OrderedDict[Attempt, Timer | None] = OrderedDict()
        self._dialling: set[asyncio.Task[None]] = set()
        self._streams_each = MOST  # as the upstream last allowed

    def send(self, attempt: Attempt) -> None:
        """As `Connections.send`."""
        if (connection := self._best(attempt)) is not None:
            connection.send(attempt)
            return
        attempt.track_lag(lag_of(self._loop))
        limit = attempt.timeout.connect or attempt.timeout.idle
        too_slow = partial(attempt.fail, Fault.CONNECT_TIMEOUT)
        self._waiting[attempt] = Timer(self._loop, limit, too_slow) if limit else None
        attempt.abort = partial(self._withdraw, attempt)
        self._dial_as_needed()

    def is_ready(self, attempt: Attempt) -> bool:
        return self._best(attempt) is not None

    def _best(self, attempt: Attempt) -> UpstreamConnection | None:
        """The oldest that has not just failed, so that any others fall idle."""
        now, usable = self._loop.time(), []
        shunned = [x.link for x in attempt.earlier if x.blames_replica] if attempt.earlier else []
        for connection in self._connections:
            if connection.has_room(now):
                if not (connection.failures or connection in shunned):
                    return connection
                usable.append(connection)
        if len(usable) < ENOUGH_TO_CHOOSE_FROM:
            usable = [each for each in usable if each not in shunned]
        return min(usable, key=lambda each: (each in shunned, each.failures), default=None)

    def _dial_as_needed(self) -> None:
        while len(self._waiting) > len(self._dialling) * self._streams_each:
            timeout = next(reversed(self._waiting)).timeout.connect
            self._dialling.add(asyncio.create_task(self._dial(timeout or PATIENT_TIMEOUT)))

    def _withdraw(self, attempt: Attempt) -> None:
        attempt.abort = None
        if (timer := self._waiting.pop(attempt)) is not None:
            timer.cancel()

    async def _dial(self, timeout: float) -> None:
        """It goes on though its attempts leave, or a slow handshake might never get done."""
        began = self._loop.time()
        try:
            async with within(timeout):
                connection = await self._connect()
        except TimeoutError:
            pass  # each attempt has a timer of its own
        except DialError as error:
            self._fail_waiting(error.fault)
        else:
            self._owner.connect_time = self._loop.time() - began
            self._use(connection)
        self._dialling = {each for each in self._dialling if each is not asyncio.current_task()}
        self._dial_as_needed()

    async def _connect(self) -> UpstreamConnection:
        connection = await self._dialer.dial(self._new_connection, None, EITHER_VERSION)
        try:
            tls = connection.transport.get_extra_info("ssl_object")
            if tls is not None and tls.selected_alpn_protocol() != "h2":
                raise DialError(Fault.NOT_HTTP2)
            if fault := await connection.ready:
                raise DialError(fault)
            if not connection.has_room(self._loop.time()):  # it is going away already
                raise DialError(Fault.REFUSED)
        except BaseException:
            connection.abort()
            raise
        return connection

    def _use(self, connection: UpstreamConnection) -> None:
        self._connections = [x for x in self._connections if not x.is_closing()] + [connection]
        self._streams_each = connection.session.most_streams or 1
        while self._waiting and connection.has_room(self._loop.time()):
            self._withdraw(attempt := next(iter(self._waiting)))
            connection.send(attempt)
        if self._owner.retired:
            connection.retire()

    def _fail_waiting(self, fault: Fault) -> None:
        for attempt in list(self._waiting):
            if not (fault.kind == "connect" and attempt.take_second_chance()):
                attempt.fail(fault)
