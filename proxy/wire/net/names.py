"""Asking the system's resolver for a name's addresses."""

import asyncio
import contextlib
import socket
import threading
from collections.abc import Sequence
from ipaddress import ip_address
from itertools import cycle

from proxy.engine.upstream.replica import Place
from proxy.policy.settings import Address


def is_name(address: Address) -> bool:
    try:
        ip_address(address.host)
    except ValueError:
        return not address.socket_path
    return False


class SystemResolver:
    def __init__(self, name: Address) -> None:
        self._name = name
        self.places: Sequence[Place] = ()

    async def look_up(self) -> bool:
        hosts = await addresses_of(self._name.host)
        if hosts:
            self.places = places_of(hosts, self._name.port)
        return bool(hosts)


def places_of(hosts: Sequence[str], port: int) -> list[Place]:
    """The two families of a dual-stack name are two ways to the same replicas, not more of them.

    Often only one listens or has a route, as with `localhost`, and that is no fault.
    """
    addresses = [Address(host, port) for host in sorted(set(hosts))]
    v4 = [each for each in addresses if ":" not in each.host]
    v6 = [each for each in addresses if ":" in each.host]
    return list(zip(v4, cycle(v6))) or [(each,) for each in addresses]


async def addresses_of(host: str) -> list[str]:
    """Empty if the lookup fails.

    It has a thread of its own: in the loop's shared pool, a slow resolver would hold up other
    names, the disk and the exit.
    """
    loop = asyncio.get_running_loop()
    answer: asyncio.Future[list[str]] = loop.create_future()

    def tell(hosts: list[str]) -> None:
        if not answer.done():
            answer.set_result(hosts)

    def ask() -> None:
        hosts = _ask_system(host)
        with contextlib.suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(tell, hosts)

    try:
        threading.Thread(target=ask, name="lookup", daemon=True).start()
    except RuntimeError:  # no more threads are allowed
        return []
    return await answer


def _ask_system(host: str) -> list[str]:
    try:
        found = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    # A link-local IPv6 address needs its interface.
    return [f"{at[0]}%{at[3]}" if len(at) == 4 and at[3] else str(at[0]) for *_, at in found]
