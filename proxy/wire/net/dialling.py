"""Opening a connection to one upstream address: TCP and TLS."""

import asyncio
import socket
import ssl
from collections.abc import Callable, Sequence
from typing import TypeVar

from proxy.engine.lag import within
from proxy.engine.upstream.replica import Contact, Place
from proxy.policy.outcome import Fault
from proxy.policy.settings import Url
from proxy.wire.net.channel import Channel
from proxy.wire.net.encrypted import Encrypted
from proxy.wire.net.keepalive import keep_transport_alive
from proxy.wire.net.proxies import ForwardProxy, NoTunnel
from proxy.wire.net.sockets import clarified, connect_first, fault_of
from proxy.wire.net.tls import ONLY_HTTP1, is_certificate_error, is_for

P = TypeVar("P", bound=asyncio.BaseProtocol)


class DialError(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class Dialer:
    def __init__(
        self, url: Url, place: Place, server_name: str | None, context: ssl.SSLContext | None
    ) -> None:
        self.contact = Contact()
        self._place = list(place)  # the one that last connected is first
        self._context = context if url.secure else None
        # A last dot is for the resolver and an IPv6 zone for the kernel, not for the server.
        self._server_name = (server_name or url.address.host).removesuffix(".").partition("%")[0]
        self._proxy = ForwardProxy(url.proxy, url.address) if url.proxy else None
        self._loop = asyncio.get_running_loop()

    async def dial(
        self, protocol: Callable[[], P], timeout: float | None, offer: Sequence[str] = ONLY_HTTP1
    ) -> P:
        """`offer` is for ALPN."""
        try:
            connection = await self._dial(protocol, timeout, offer)
        except DialError as error:
            self.contact.note(error.fault, self._loop.time())
            raise
        self.contact.note(None, self._loop.time())
        return connection

    async def _dial(
        self, protocol: Callable[[], P], timeout: float | None, offer: Sequence[str]
    ) -> P:
        try:
            async with within(timeout):
                if self._context is None:
                    transport, connection = await self._connect(protocol)
                else:
                    transport, connection = await self._connect_securely(protocol, offer)
        except (OSError, UnicodeError) as error:
            raise DialError(_fault(error)) from None
        except NoTunnel as error:
            raise DialError(error.fault) from None
        # Dialling a closed local port can, rarely, connect a socket to itself.
        info = transport.get_extra_info
        if transport.is_closing() or info("sockname") == info("peername"):
            transport.abort()
            raise DialError(Fault.REFUSED)
        if not self._place[0].socket_path:
            keep_transport_alive(transport)
        return connection

    async def _connect(self, protocol: Callable[[], P]) -> tuple[asyncio.Transport, P]:
        loop, address = self._loop, self._place[0]
        if address.socket_path:
            return await loop.create_unix_connection(protocol, address.socket_path)
        if self._proxy is not None:
            return await loop.create_connection(protocol, sock=await _tunnel_through(self._proxy))
        if len(self._place) == 1:
            try:
                return await loop.create_connection(protocol, address.host, address.port)
            except OSError as error:
                raise clarified(error, address) from None
        first, sock = await connect_first(self._place)
        self._place.sort(key=lambda each: each != first)
        return await loop.create_connection(protocol, sock=sock)

    async def _connect_securely(
        self, protocol: Callable[[], P], offer: Sequence[str]
    ) -> tuple[asyncio.Transport, P]:
        name, context, inner = self._server_name, self._context, protocol()
        assert context is not None and isinstance(inner, Channel)
        handshake: asyncio.Future[OSError | None] = self._loop.create_future()

        def on_handshake(tls: Encrypted, error: OSError | None) -> None:
            if error is None and not is_for(name, tls.session.getpeercert() or {}):
                error = ssl.SSLCertVerificationError("the certificate is for another name")
                tls.abort()
            if not handshake.done():
                handshake.set_result(error)

        context.set_alpn_protocols(offer)  # it is shared, and each new session takes a copy
        encrypted = Encrypted(inner, context, name, on_handshake)
        await self._connect(lambda: encrypted)
        try:
            if error := await handshake:
                raise error
        except BaseException:
            encrypted.abort()
            raise
        return inner.transport, inner


async def _tunnel_through(proxy: ForwardProxy) -> socket.socket:
    try:
        _, sock = await connect_first(await proxy.addresses())
    except OSError as error:
        if fault_of(error) is Fault.EXHAUSTED:
            raise
        raise NoTunnel(Fault.PROXY_UNREACHABLE) from None
    try:
        await proxy.open_tunnel(sock)
    except BaseException:
        sock.close()
        raise
    return sock


def _fault(error: OSError | UnicodeError) -> Fault:
    if isinstance(error, socket.gaierror | UnicodeError):
        return Fault.DNS
    if isinstance(error, ssl.SSLError):
        return Fault.CERTIFICATE if is_certificate_error(error) else Fault.TLS
    if isinstance(error, TimeoutError):
        return Fault.CONNECT_TIMEOUT
    return fault_of(error)
