"""An upstream that reads whole uploads, sends events and echoes on WebSockets, very cheaply."""

import asyncio
import base64
import hashlib
import sys

import httptools
import uvloop

from bench.processes import HOST, raise_file_limit

EVENT = b"data: " + b"e" * 56 + b"\n\n"
EVENT_EVERY = 0.02
BURST = 1000

MESSAGE = b"m" * 64
CALLER_FRAME = bytes([0x82, 0x80 | len(MESSAGE), 0, 0, 0, 0]) + MESSAGE  # masked with zeros
ECHO_FRAME = bytes([0x82, len(MESSAGE)]) + MESSAGE
WEBSOCKET_KEY = b"dGhlIHNhbXBsZSBub25jZQ=="

_ACCEPT = hashlib.sha1(WEBSOCKET_KEY + b"258EAFA5-E914-47DA-95CA-C5AB0DC85B11").digest()
_SWITCHED = (
    b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n"
    b"Sec-WebSocket-Accept: %b\r\n\r\n" % base64.b64encode(_ACCEPT)
)
_STREAM = (
    b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nX-Accel-Buffering: no\r\n"
    b"Transfer-Encoding: chunked\r\n\r\n"
)


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data)


_ANSWERS = {
    b"/upload": b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nok",
    b"/burst": _STREAM + chunk(EVENT) * BURST + chunk(b""),
    b"/events": _STREAM,
    b"/socket": _SWITCHED,
}


class Connection(asyncio.Protocol):
    def __init__(self, subscribers: set[asyncio.Transport]) -> None:
        self._subscribers = subscribers
        self._parser = httptools.HttpRequestParser(self)
        self._target = b""
        self._upgraded = False
        self._unechoed = 0

    def connection_made(self, transport: asyncio.Transport) -> None:
        self._transport = transport

    def connection_lost(self, error: Exception | None) -> None:
        self._subscribers.discard(self._transport)

    def data_received(self, data: bytes) -> None:
        if self._upgraded:
            whole, self._unechoed = divmod(self._unechoed + len(data), len(CALLER_FRAME))
            self._transport.write(ECHO_FRAME * whole)
            return
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade:
            self._upgraded = True

    def on_url(self, piece: bytes) -> None:
        self._target += piece

    def on_message_complete(self) -> None:
        self._transport.write(_ANSWERS[self._target])
        if self._target == b"/events":
            self._subscribers.add(self._transport)
        self._target = b""


async def serve(port: int) -> None:
    loop, subscribers = asyncio.get_running_loop(), set()
    await loop.create_server(lambda: Connection(subscribers), HOST, port, backlog=4096)
    while True:
        await asyncio.sleep(EVENT_EVERY - loop.time() % EVENT_EVERY + 0.001)
        for transport in subscribers:
            if not transport.is_closing():
                transport.write(chunk(EVENT))


if __name__ == "__main__":
    raise_file_limit()
    uvloop.run(serve(int(sys.argv[1])))
