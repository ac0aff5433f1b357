"""TCP keep-alive, so that a NAT remembers a silent connection and a dead one is noticed."""

import asyncio
import socket

FIRST_AFTER = 30  # seconds of silence; the most forgetful balancers allow 60
THEN_EVERY = 10
GIVE_UP_AFTER = 6  # unanswered ones, so a gap of under a minute breaks nothing

_TUNING = {
    "TCP_KEEPIDLE": FIRST_AFTER,
    "TCP_KEEPALIVE": FIRST_AFTER,  # its name on macOS
    "TCP_KEEPINTVL": THEN_EVERY,
    "TCP_KEEPCNT": GIVE_UP_AFTER,
}
_OPTIONS = [(getattr(socket, name), x) for name, x in _TUNING.items() if hasattr(socket, name)]


def keep_alive(sock: socket.SocketType) -> None:
    """The connections that a listening socket accepts inherit it."""
    try:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _OPTIONS:
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
    except OSError:
        pass  # the connection works without it


def keep_transport_alive(transport: asyncio.BaseTransport) -> None:
    """uvloop's stand-in for a socket would build a real one for each option."""
    sock = socket.SocketType(fileno=transport.get_extra_info("socket").fileno())
    try:
        keep_alive(sock)
    finally:
        sock.detach()
