"""TCP keep-alive, so that a NAT remembers a silent connection and a dead one is noticed."""

import contextlib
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


def keep_alive(sock: socket.socket | None) -> None:
    """What a listening socket accepts inherits it. It does nothing to a Unix socket."""
    if sock is None or sock.family not in (socket.AF_INET, socket.AF_INET6):
        return
    with contextlib.suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _OPTIONS:
            sock.setsockopt(socket.IPPROTO_TCP, option, value)
