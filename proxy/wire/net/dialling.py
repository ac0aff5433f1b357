"""Opening a connection to one upstream address: TCP and TLS."""

import asyncio
import socket
import ssl
from collections.abc import Callable
from typing import TypeVar

from proxy.engine.lag import within
from proxy.engine.upstream.replica import Place
from proxy.policy.outcome import Fault
from proxy.policy.settings import Url
from proxy.wire.net.keepalive import keep_alive
from proxy.wire.net.proxies import ForwardProxy, NoTunnel
from proxy.wire.net.sockets import clarified, connect_first, fault_of
from proxy.wire.net.tls import is_certificate_error

P = TypeVar("P", bound=asyncio.Protocol)


class DialError(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class Dialer:
    def __init__(
        self, url: Url, place: Place, server_name: str | None, context: ssl.SSLContext | None
    ) -> None:
        self._place = list(place)  # the one that last connected is first
        self._context = context if url.secure else None
        self._server_name = (server_name or url.address.host) if url.secure else None
        self._proxy = ForwardProxy(url.proxy, url.address) if url.proxy else None
        self._loop = asyncio.get_running_loop()

    async def dial(self, protocol: Callable[[], P], timeout: float | None) -> P:
        try:
            async with within(timeout):
                transport, connection = await self._connect(protocol)
        except (OSError, UnicodeError) as error:
            raise DialError(_fault(error)) from None
        except NoTunnel as error:
            raise DialError(error.fault) from None
        # Dialling a closed local port can, rarely, connect a socket to itself.
        info = transport.get_extra_info
        if transport.is_closing() or info("sockname") == info("peername"):
            transport.abort()
            raise DialError(Fault.REFUSED)
        keep_alive(transport)
        return connection

    async def _connect(self, protocol: Callable[[], P]) -> tuple[asyncio.Transport, P]:
        loop, address = self._loop, self._place[0]
        context, name = self._context, self._server_name
        if address.socket_path:
            return await loop.create_unix_connection(protocol, address.socket_path)
        if self._proxy is not None:
            sock = await _tunnel_through(self._proxy)
            return await loop.create_connection(
                protocol, sock=sock, ssl=context, server_hostname=name
            )
        if len(self._place) == 1:
            try:
                return await loop.create_connection(
                    protocol, address.host, address.port, ssl=context, server_hostname=name
                )
            except OSError as error:
                raise clarified(error, address) from None
        first, sock = await connect_first(self._place)
        self._place.sort(key=lambda each: each != first)
        return await loop.create_connection(protocol, sock=sock, ssl=context, server_hostname=name)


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
