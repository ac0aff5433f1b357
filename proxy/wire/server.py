"""The data port: it accepts callers, ends connections that have gone quiet, and drains."""

import asyncio
import ssl
from typing import TYPE_CHECKING, cast

from proxy.engine.record import Unanswered, Unrouted
from proxy.message.quota import Quotas
from proxy.policy.admission import Refused
from proxy.policy.durations import FOREVER
from proxy.wire.http1.answers import whole
from proxy.wire.http1.caller import CallerConnection
from proxy.wire.http1.port import Port
from proxy.wire.net.channel import Channel, close_when_flushed, peer_of, reset
from proxy.wire.net.encrypted import Encrypted
from proxy.wire.port import KEEP_ALIVE, LAST_CALL, NO_ROOM, OnRefusal
from proxy.wire.routing import RouteTable

if TYPE_CHECKING:
    from proxy.wire.http2.caller import CallerConnection as Http2Caller

SWEEP = 1.0
TOO_SLOW = 408, "The request's head did not arrive in time."
NOT_TLS = 400, "This port speaks TLS, not plain HTTP: use an https:// URL."


class Server(Port):
    def __init__(self, routes: RouteTable, quotas: Quotas, on_refusal: OnRefusal) -> None:
        super().__init__(routes, quotas, on_refusal)
        self.tls: ssl.SSLContext | None = None  # for connections from now on
        self._sweeper = self.loop.call_later(SWEEP, self._sweep)

    def __call__(self) -> Channel:
        if self.tls is None:
            return CallerConnection(self, "http")
        return Encrypted(CallerConnection(self, "https"), self.tls, None, self._on_handshake)

    @property
    def callers(self) -> list[CallerConnection]:
        """Those that speak HTTP/1, as each does at first."""
        return [each for each in self.connections if isinstance(each, CallerConnection)]

    def unanswered(self) -> list[Unanswered]:
        """Looking for them when asked costs a request nothing."""
        exchanges = [each.exchange for each in self.callers]
        exchanges += (served.exchange for each in self._http2_callers for served in each.serving)
        return [found for each in exchanges if each and (found := each.unanswered)]

    def switch_to_http2(self, former: Channel, scheme: str, peer: str | None, data: bytes) -> None:
        from proxy.wire.http2.caller import CallerConnection as Http2Caller

        if not former.transport.is_closing():
            self.connections.discard(former)
            Http2Caller(self, scheme, peer).take_over(former.transport, data)

    async def drain(self, grace: float) -> None:
        """Lets requests finish, uploads included."""
        self.draining = True
        self._sweeper.cancel()
        began = self.loop.time()
        await asyncio.sleep(0.01)  # for connections that were accepted but not yet set up
        while self.connections and (waited := self.loop.time() - began) < grace:
            self.large_heads.advance()
            self._sweep_http2()
            for caller in self.callers if waited >= LAST_CALL else ():
                if caller.wants_input and not caller.unread:
                    close_when_flushed(caller.transport, caller.idle)
            await asyncio.sleep(0.02)
        for connection in list(self.connections):
            reset(connection.transport)
        while self.connections:
            await asyncio.sleep(0.001)

    def _on_handshake(self, connection: Encrypted, error: OSError | None) -> None:
        """A caller that only connects and leaves, as a probe does, is not worth a line."""
        if not isinstance(error, ssl.SSLError):
            return
        peer = peer_of(connection.transport)
        if error.reason != "HTTP_REQUEST":
            cause = getattr(error, "verify_message", None) or error.reason or "unknown"
            detail = f"The TLS handshake failed: {cause.lower().replace('_', ' ')}."
            self.on_refusal(Unrouted(400, detail, peer))
            return
        response = self.refusal(Refused(*NOT_TLS), peer, None)
        connection.transport.write(whole(response, keep_alive=False, is_1_1=True))

    def _sweep(self) -> None:
        self._sweeper = self.loop.call_later(SWEEP, self._sweep)
        self.large_heads.advance()
        self._sweep_http2()
        for caller in self.callers:
            if caller.head is not None or caller.ending:
                continue
            caller.quiet_for += SWEEP
            caller.head_pending_for += SWEEP if caller.unread and caller.wants_input else 0
            if caller.quiet_for > self._patience_with(caller):
                reset(caller.transport)
            elif caller.head_pending_for > self.routes.head_timeout:
                caller.refuse(Refused(*NO_ROOM) if caller.in_line else Refused(*TOO_SLOW))
            elif caller.quiet_for > KEEP_ALIVE:
                close_when_flushed(caller.transport, caller.idle)

    def _sweep_http2(self) -> None:
        for each in self._http2_callers:
            each.sweep()

    @property
    def _http2_callers(self) -> list["Http2Caller"]:
        others = (x for x in self.connections if not isinstance(x, CallerConnection))
        return [cast("Http2Caller", each) for each in others]

    def _patience_with(self, caller: CallerConnection) -> float:
        """For one that cannot be told why it is dropped."""
        transport: object = caller.transport
        if isinstance(transport, Encrypted) and transport.shaking_hands:
            return self.routes.head_timeout
        return (caller.idle or KEEP_ALIVE) if caller.blocked else FOREVER
