"""Connecting a socket to the first of some addresses, and whose fault it is if none answers."""

import asyncio
import errno
import socket
from collections.abc import Iterable
from typing import Any

from proxy.policy.outcome import Fault
from proxy.policy.settings import Address

NEXT_ADDRESS_AFTER = 0.25  # RFC 8305

_OUT_OF_PORTS = {errno.EADDRNOTAVAIL, errno.EADDRINUSE}
_OUT_OF_FILES = {errno.EMFILE, errno.ENFILE, errno.ENOSPC}  # the last is for epoll's watches
_OUR_OWN_SHORTAGE = _OUT_OF_PORTS | _OUT_OF_FILES | {errno.ENOBUFS, errno.ENOMEM}
_UNROUTABLE = {errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EAFNOSUPPORT}
# Of several errors, the first of these is told. With a port to spare, an address might have worked.
_MOST_TELLING = (Fault.EXHAUSTED, Fault.REFUSED, Fault.UNROUTABLE)


def fault_of(error: OSError) -> Fault:
    if error.errno in _OUR_OWN_SHORTAGE:
        return Fault.EXHAUSTED
    return Fault.UNROUTABLE if error.errno in _UNROUTABLE else Fault.REFUSED


def clarified(error: OSError, address: Address) -> OSError:
    """EADDRNOTAVAIL means no free port, but also no address to send from, as where IPv6 is off.

    Only the second stops a UDP socket too. Connecting one sends nothing.
    """
    if error.errno == errno.EADDRNOTAVAIL:
        try:
            family, where = _numeric(address)
            with socket.socket(family, socket.SOCK_DGRAM) as sock:
                sock.connect(where)
        except OSError as second:
            if second.errno == errno.EADDRNOTAVAIL:
                return OSError(errno.ENETUNREACH, error.strerror)
    return error


async def connect_first(addresses: Iterable[Address]) -> tuple[Address, socket.socket]:
    """Each gets a head start on the next. Raises OSError.

    uvloop cannot race addresses, and aiohappyeyeballs drops the errors' numbers when they differ.
    """
    waiting, errors = list(addresses), []
    running: dict[asyncio.Task[socket.socket | OSError], Address] = {}
    try:
        while waiting or running:
            if waiting:
                address = waiting.pop(0)
                running[asyncio.create_task(_connect(address))] = address
            patience = NEXT_ADDRESS_AFTER if waiting else None
            done, _ = await asyncio.wait(
                running, timeout=patience, return_when=asyncio.FIRST_COMPLETED
            )
            for task in done:
                address, result = running.pop(task), task.result()
                if not isinstance(result, OSError):
                    return address, result
                errors.append(result)
    finally:
        for task in running:
            if not task.cancel() and isinstance(spare := task.result(), socket.socket):
                spare.close()
    raise min(errors, key=lambda each: _MOST_TELLING.index(fault_of(each)), default=OSError())


async def _connect(address: Address) -> socket.socket | OSError:
    try:
        family, where = _numeric(address)
        sock = socket.socket(family)
        try:
            sock.setblocking(False)
            await asyncio.get_running_loop().sock_connect(sock, where)
        except BaseException:
            sock.close()
            raise
    except OSError as error:
        return clarified(error, address)
    return sock


def _numeric(address: Address) -> tuple[int, Any]:
    """It asks no resolver, so it does not block."""
    kind, flags = socket.SOCK_STREAM, socket.AI_NUMERICHOST
    family, *_, where = socket.getaddrinfo(address.host, address.port, type=kind, flags=flags)[0]
    return family, where
