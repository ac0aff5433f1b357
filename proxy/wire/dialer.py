"""Opening a connection to one upstream address: lookup, TCP and TLS."""

import asyncio
import errno
import socket
import ssl
from collections.abc import Callable, Sequence
from ipaddress import ip_address
from typing import TypeVar

from aiohappyeyeballs import AddrInfoType, start_connection

from proxy.policy.outcome import Fault
from proxy.policy.settings import Url
from proxy.wire.net.tls import is_certificate_error

P = TypeVar("P", bound=asyncio.Protocol)

LOOKUP_LASTS = 1.0  # only so that a burst of new connections makes one lookup
NEXT_ADDRESS_AFTER = 0.25  # RFC 8305

_OUR_OWN_SHORTAGE = {errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM}
_UNROUTABLE = {errno.ENETUNREACH, errno.EHOSTUNREACH}


class DialError(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class Dialer:
    def __init__(self, url: Url, server_name: str | None, context: ssl.SSLContext | None) -> None:
        self._address = url.address
        self._context = context if url.secure else None
        self._server_name = (server_name or url.address.host) if url.secure else None
        self._loop = asyncio.get_running_loop()
        self._lookup: asyncio.Future[Sequence[AddrInfoType]] | None = None
        self._looked_up_at = 0.0
        try:
            self._numeric = bool(ip_address(url.address.host))
        except ValueError:
            self._numeric = False

    async def dial(self, protocol: Callable[[], P], timeout: float | None) -> P:
        try:
            async with asyncio.timeout(timeout):
                transport, connection = await self._connect(protocol)
        except (OSError, UnicodeError) as error:
            if self._lookup is not None and self._lookup.done():
                self._lookup = None
            raise DialError(_fault(error)) from None
        # Dialling a closed local port can, rarely, connect a socket to itself.
        info = transport.get_extra_info
        if transport.is_closing() or info("sockname") == info("peername"):
            transport.abort()
            raise DialError(Fault.REFUSED)
        return connection

    async def _connect(self, protocol: Callable[[], P]) -> tuple[asyncio.Transport, P]:
        loop, address = self._loop, self._address
        context, name = self._context, self._server_name
        if address.socket_path:
            return await loop.create_unix_connection(protocol, address.socket_path)
        if self._numeric:
            return await loop.create_connection(
                protocol, address.host, address.port, ssl=context, server_hostname=name
            )
        # uvloop's create_connection cannot race several addresses.
        sock = await start_connection(
            await self._resolve(), happy_eyeballs_delay=NEXT_ADDRESS_AFTER, interleave=1
        )
        return await loop.create_connection(protocol, sock=sock, ssl=context, server_hostname=name)

    def _resolve(self) -> "asyncio.Future[Sequence[AddrInfoType]]":
        now, lookup = self._loop.time(), self._lookup
        if lookup is None or (lookup.done() and now - self._looked_up_at > LOOKUP_LASTS):
            lookup = self._lookup = asyncio.create_task(self._look_up())
            lookup.add_done_callback(lambda done: done.cancelled() or done.exception())
            self._looked_up_at = now
        return asyncio.shield(lookup)

    async def _look_up(self) -> Sequence[AddrInfoType]:
        address = self._address
        return await self._loop.getaddrinfo(address.host, address.port, type=socket.SOCK_STREAM)


def _fault(error: OSError | UnicodeError) -> Fault:
    if isinstance(error, socket.gaierror | UnicodeError):
        return Fault.DNS
    if isinstance(error, ssl.SSLError):
        return Fault.CERTIFICATE if is_certificate_error(error) else Fault.TLS
    if isinstance(error, TimeoutError):
        return Fault.CONNECT_TIMEOUT
    if error.errno in _OUR_OWN_SHORTAGE:
        return Fault.EXHAUSTED
    return Fault.UNROUTABLE if error.errno in _UNROUTABLE else Fault.REFUSED
