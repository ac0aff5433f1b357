"""Both ends of the proxy over raw sockets, since HTTP libraries hide what matters here."""

import asyncio
import contextlib
import json
import random
import socket
import struct
from dataclasses import dataclass, field

HOST = "127.0.0.1"


@dataclass
class Message:
    head: bytes
    body: bytes = b""
    trailers: bytes = b""

    @property
    def first_line(self):
        return self.head.partition(b"\r\n")[0]

    @property
    def status(self):
        return int(self.first_line.split()[1])

    @property
    def target(self):
        return self.first_line.split()[1].decode("latin-1")

    @property
    def fields(self):
        lines = self.head.decode("latin-1").split("\r\n")[1:-2]
        return [(name, value.strip()) for name, _, value in (x.partition(":") for x in lines)]

    def header(self, name):
        values = [value for key, value in self.fields if key.lower() == name.lower()]
        return ", ".join(values) if values else None

    def json(self):
        return json.loads(self.body)


@dataclass(eq=False)
class Peer:
    """One connection, from either end."""

    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter

    def send(self, data):
        if not self.writer.is_closing():  # or uvloop would raise
            self.writer.write(data)

    async def read_head(self):
        return Message(await self.reader.readuntil(b"\r\n\r\n"))

    async def read_body(self, message):
        if "chunked" in (message.header("transfer-encoding") or ""):
            pieces = []
            while size := int(await self.reader.readuntil(b"\r\n"), 16):
                pieces.append((await self.reader.readexactly(size + 2))[:-2])
            while (line := await self.reader.readuntil(b"\r\n")) != b"\r\n":
                message.trailers += line
            message.body = b"".join(pieces)
        else:
            message.body = await self.reader.readexactly(int(message.header("content-length") or 0))
        return message

    async def read(self):
        return await self.read_body(await self.read_head())

    async def rest(self):
        """All that comes until the connection ends, by a close or by a reset."""
        pieces = []
        with contextlib.suppress(ConnectionError):
            while piece := await self.reader.read(1 << 20):
                pieces.append(piece)
        return b"".join(pieces)

    async def trickle(self, pieces, pause=0.002):
        for piece in pieces:
            self.send(piece)
            await asyncio.sleep(pause)

    def close(self):
        self.writer.close()

    def reset(self):
        sock = self.writer.get_extra_info("socket")
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.writer.transport.abort()


def _message(first_line, headers, body, sized):
    headers = {**headers, "Content-Length": len(body)} if sized else headers
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    return f"{first_line}\r\n{lines}\r\n".encode("latin-1") + body


def reply(status=200, body=b"ok", headers=None):
    return _message(f"HTTP/1.1 {status} X", headers or {}, body, sized=True)


def request(method="GET", target="/", body=b"", headers=None):
    headers = {"Host": "app", **(headers or {})}
    return _message(f"{method} {target} HTTP/1.1", headers, body, sized=bool(body))


def chunks(*pieces, trailers=b""):
    return b"".join(b"%x\r\n%b\r\n" % (len(x), x) for x in pieces) + b"0\r\n%b\r\n" % trailers


def chunked_request(method, *pieces, target="/", trailers=b""):
    head = request(method, target, headers={"Transfer-Encoding": "chunked"})
    return head + chunks(*pieces, trailers=trailers)


def chunked_head(status=200, headers=None):
    headers = {**(headers or {}), "Transfer-Encoding": "chunked"}
    return _message(f"HTTP/1.1 {status} X", headers, b"", sized=False)


def noise(size):
    """Bytes in which any loss, repeat or swap shows."""
    return random.Random(size).randbytes(size)


def then_close(data, after=0):
    """A step that answers with `data`, and closes."""

    async def step(peer, message):
        await peer.read_body(message)
        peer.send(data)
        await asyncio.sleep(after)
        peer.close()

    return step


def at_once(data):
    """A step that answers before it reads the body, and then throws the body away."""

    async def step(peer, message):
        peer.send(data)
        await peer.rest()

    return step


async def deaf(peer, message):
    """A step that neither reads nor answers."""
    await asyncio.Future()


@dataclass
class Upstream:
    """Takes one step of its script for each request; the last step repeats.

    A step is a status, raw bytes, "close", "reset", "hang", or `async step(peer, message)`, which
    is called once the head is in and reads the body itself.
    """

    script: list
    port: int = 0
    ssl: object = None
    host: str = HOST
    path: str | None = None  # of a Unix socket, instead of host and port
    requests: list = field(default_factory=list)
    peers: list = field(default_factory=list)
    _tasks: set = field(default_factory=set)

    @property
    def url(self):
        host = f"[{self.host}]" if ":" in self.host else self.host
        scheme = "https" if self.ssl else "http"
        return f"unix:{self.path}" if self.path else f"{scheme}://{host}:{self.port}"

    async def start(self):
        options = {"ssl": self.ssl, "limit": 1 << 20, "backlog": 1024}
        if self.path:
            self._server = await asyncio.start_unix_server(self.serve, self.path, **options)
        else:
            self._server = await asyncio.start_server(self.serve, self.host, self.port, **options)
            self.port = self._server.sockets[0].getsockname()[1]
        return self

    def stop_listening(self):
        self._server.close()

    async def stop(self):
        self.stop_listening()
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks)
        for peer in self.peers if self.ssl is None else ():
            if peer.writer.transport.get_write_buffer_size():  # a close would wait for ever
                peer.writer.transport.abort()

    async def serve(self, reader, writer):
        peer = Peer(reader, writer)
        self.peers.append(peer)
        self._tasks.add(asyncio.current_task())
        gone = (OSError, EOFError, asyncio.CancelledError)
        with contextlib.closing(writer), contextlib.suppress(*gone):
            while not writer.is_closing():
                message = await peer.read_head()
                step = self.script[min(len(self.requests), len(self.script) - 1)]
                self.requests.append(message)
                await self._take(step, peer, message)

    async def _take(self, step, peer, message):
        if callable(step):
            await step(peer, message)
            return
        await peer.read_body(message)
        if step == "hang":
            await peer.reader.read()
        elif step in ("close", "reset"):
            getattr(peer, step)()
        else:
            peer.send(reply(step) if isinstance(step, int) else step)


async def connect(port, host=HOST):
    return Peer(*await asyncio.open_connection(host, port, limit=1 << 20))


async def opened(port, data):
    peer = await connect(port)
    peer.send(data)
    return peer


async def ask_raw(port, data):
    with contextlib.closing(await opened(port, data)) as peer:
        return await peer.read()


async def ask(port, *args, **kwargs):
    """One request on a connection of its own; the arguments are those of `request`."""
    return await ask_raw(port, request(*args, **kwargs))


def pool_of(service):
    return service.runtime.upstreams["default"].replicas[0].endpoint


async def eventually(condition, within=10):
    async with asyncio.timeout(within):
        while not condition():
            await asyncio.sleep(0.001)


@contextlib.contextmanager
def closed_port():
    """It refuses connections, and no other test can take it, but an `Upstream` may listen on it."""
    with socket.socket() as sock:
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        sock.bind((HOST, 0))
        yield sock.getsockname()[1]
