"""What has reached a socket, but not yet its protocol."""

import asyncio
import contextlib
import os
import select

from proxy.wire.net.tls import decrypt

MOST_SALVAGED = 64 * 1024  # a refusal is small

# A close shows as POLLRDHUP on Linux. Elsewhere it is POLLHUP, which is always reported.
_CLOSE = getattr(select, "POLLRDHUP", 0)


def has_news(transport: asyncio.Transport, only_a_close: bool) -> bool:
    """Whether the peer has closed or sent something, which the event loop has yet to see."""
    poll = select.poll()
    events = _CLOSE if only_a_close else _CLOSE | select.POLLIN
    poll.register(transport.get_extra_info("socket").fileno(), events)
    return bool(poll.poll(0))


class Salvage:
    """A failed write closes a transport, though the refusal that explains it may be unread.

    Under TLS the socket is gone before the protocol hears of it, so this holds a copy. That keeps
    the connection open, so it must be closed.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._session = transport.get_extra_info("ssl_object")
        self._file = transport.get_extra_info("socket").fileno()
        if self._session is not None:
            try:
                self._file = os.dup(self._file)
            except OSError:
                self._file, self._session = -1, None

    def read(self) -> bytes:
        """Only from within `connection_lost`."""
        data = b""
        with contextlib.suppress(OSError):
            data = os.read(self._file, MOST_SALVAGED)
        return data if self._session is None else decrypt(self._session, data)

    def close(self) -> None:
        if self._session is not None:
            os.close(self._file)
        self._file, self._session = -1, None
