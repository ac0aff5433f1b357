"""Finding a forward proxy, and asking it for a tunnel with CONNECT (RFC 9110, section 9.3.6)."""

import asyncio
import re
import socket
from base64 import b64encode

from proxy.engine.upstream.names import Name
from proxy.policy.outcome import Fault
from proxy.policy.settings import KIB, Address, Proxy
from proxy.wire.net.names import SystemResolver, is_name

LONGEST_ANSWER = 32 * KIB

_STATUS = re.compile(rb"HTTP/1\.[01] ([1-5][0-9][0-9])[ \r\n]")
_END_OF_HEAD = re.compile(rb"\n\r?\n")


class NoTunnel(Exception):
    def __init__(self, fault: Fault) -> None:
        self.fault = fault


class ForwardProxy:
    """The way to one upstream. Whoever uses it limits the time."""

    def __init__(self, proxy: Proxy, target: Address) -> None:
        self._address = proxy.address
        self._name = Name(SystemResolver(proxy.address), lambda _: None)
        self._request = f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n".encode()
        if proxy.login:
            self._request += b"Proxy-Authorization: Basic %b\r\n" % b64encode(proxy.login)

    async def addresses(self) -> list[Address]:
        """The resolver's last answer. Only the first is waited for. Raises `NoTunnel`."""
        if not is_name(self._address):
            return [self._address]
        looked_up, resolver = asyncio.Event(), self._name.resolver
        withdraw = self._name.after_lookup(looked_up.set)
        try:
            if not resolver.places:
                await looked_up.wait()
        finally:
            withdraw()
        if not resolver.places:
            raise NoTunnel(Fault.PROXY_UNREACHABLE)
        return [address for place in resolver.places for address in place]

    async def open_tunnel(self, sock: socket.socket) -> None:
        """Makes a connection to the proxy lead to the upstream, or raises `NoTunnel`."""
        try:
            await asyncio.get_running_loop().sock_sendall(sock, self._request + b"\r\n")
            status, rest = await _read_answer(sock)
        except OSError:
            raise NoTunnel(Fault.PROXY_FAILED) from None
        if status in (401, 407):  # tinyproxy answers a wrong password with 401
            raise NoTunnel(Fault.PROXY_LOGIN)
        if status >= 500 or status in (408, 429):
            raise NoTunnel(Fault.PROXY_FAILED)
        if status >= 300:
            raise NoTunnel(Fault.PROXY_DENIED)
        if rest:  # in TLS the client speaks first, so this is not from the upstream
            raise NoTunnel(Fault.PROXY_MALFORMED)


async def _read_answer(sock: socket.socket) -> tuple[int, bytes]:
    """The final status, and what came behind its head. No field matters, not even a length."""
    data, room = b"", LONGEST_ANSWER
    while True:
        end, status = _END_OF_HEAD.search(data), _STATUS.match(data)
        if end and status:
            if int(status[1]) >= 200:
                return int(status[1]), data[end.end() :]
            data = data[end.end() :]
        elif not room or (not status and (b"\n" in data or not b"HTTP/".startswith(data[:5]))):
            raise NoTunnel(Fault.PROXY_MALFORMED)
        elif piece := await asyncio.get_running_loop().sock_recv(sock, room):
            data, room = data + piece, room - len(piece)
        else:
            raise NoTunnel(Fault.PROXY_FAILED)
