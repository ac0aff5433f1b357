"""Legitimate loads that could fill the memory, and single inputs that could stall everybody.

Each takes `times`, by which its size is multiplied. It has the route `/flood` and an upstream to
itself, while a bystander in another process calls another upstream through the same proxy.
"""

import asyncio
import contextlib
import multiprocessing
import socket
import threading
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from multiprocessing.connection import Connection
from typing import Any

import brotli

from bench.mixed import Reader, Writer
from bench.processes import HOST, free_port
from bench.rig import Rig
from bench.traffic import GONE, read_body, read_head
from proxy.wire.http2 import frames
from proxy.wire.http2.compression import encode

MIB = 1 << 20
MOST_MIB = {1: 200, 10: 256}  # by `times`. At ten, the connections themselves take half of that.
LONGEST_STALL = 0.1
BATCH = 100
PATIENT = {"breaker": {"max_wait": "10m"}}
GET = b"GET /flood HTTP/1.1\r\nHost: app\r\n"
UPGRADE = b"Connection: Upgrade\r\nUpgrade: websocket\r\n"
HEADS = {
    "tiny-headers": (150, b"".join(b"%x: 1\r\n" % (n % 256) for n in range(7500))),
    "most-headers": (150, b"".join(b"%x: %b\r\n" % (n, b"v" * 50) for n in range(990))),
    "cookies": (3000, b"Cookie: %b\r\n" % (b"c" * 60_000)),
}


def answer(body: bytes = b"ok", status: int = 200, lines: bytes = b"") -> bytes:
    return b"HTTP/1.1 %d X\r\n%bContent-Length: %d\r\n\r\n%b" % (status, lines, len(body), body)


class Flood:
    def __init__(self, rig: Rig, times: int) -> None:
        self.rig, self.port, self._most_mib = rig, free_port(), MOST_MIB[times]
        self.answer = answer()
        self.stall = 0.0  # the bystander's longest wait, once it has ended
        self._writers: set[Writer] = set()
        self._server: asyncio.Server | None = None

    async def listen(self) -> None:
        self._server = await asyncio.start_server(self._serve, HOST, self.port, backlog=4096)

    async def call(self, *parts: bytes, reads: bool = True, stays: bool = False) -> str:
        """Gives the status. A caller that `stays`, or never `reads`, is connected to the end."""
        try:
            reader, writer = await asyncio.open_connection(HOST, self.rig.port)
            self._writers.add(writer)
            if not reads:
                writer.transport.pause_reading()
            for part in parts:
                writer.write(part)
            if not reads:
                return "unread"
            first, headers = await read_head(reader)
            await read_body(reader, headers)
        except GONE as error:
            return type(error).__name__
        if not stays or headers.get("connection") == "close":
            writer.transport.abort()
        return first[1]

    async def crowd(self, count: int, *parts: bytes, **how: bool) -> "asyncio.Future[list[str]]":
        calls = []
        for number in range(1, count + 1):
            calls.append(asyncio.create_task(self.call(*parts, **how)))
            if number % BATCH == 0:
                await asyncio.sleep(0.03)
        return asyncio.gather(*calls)

    def judge(self, statuses: list[str], *allowed: str, single_input: bool = False) -> str:
        peak, counts = self.rig.proxy.memory_mib(peak=True), Counter(statuses)
        self.rig.expect(counts.keys() <= {*allowed}, f"callers got {dict(counts)}")
        self.rig.expect(peak < self._most_mib, f"memory peaked at {peak:.0f} MiB")
        self.rig.expect(not single_input or self.stall < LONGEST_STALL, "it stalled a bystander")
        got = ", ".join(f"{count:,} {status}" for status, count in counts.most_common())
        return f"{peak:.0f} MiB; a bystander waited {1000 * self.stall:.0f} ms at most; {got}"

    def close(self) -> None:
        if self._server is not None:
            self._server.close()
        for writer in self._writers:
            writer.transport.abort()

    async def _serve(self, reader: Reader, writer: Writer) -> None:
        self._writers.add(writer)
        with contextlib.closing(writer), contextlib.suppress(*GONE):
            while True:
                _, headers = await read_head(reader)
                left = int(headers.get("content-length", 0))
                while left and (piece := await reader.read(left)):
                    left -= len(piece)
                while "transfer-encoding" in headers and not _is_last(await reader.read(MIB)):
                    pass
                if not writer.is_closing():  # or uvloop would raise
                    writer.write(self.answer)


def _is_last(piece: bytes) -> bool:
    return not piece or piece.endswith(b"0\r\n\r\n")


def stand_by(proxy_port: int, own_port: int, pipe: Connection) -> None:
    """Calls until it is told to stop, and then tells its longest wait."""

    def serve(connection: socket.socket) -> None:
        while connection.recv(MIB):
            connection.sendall(answer())

    def accept(server: socket.socket) -> None:
        while True:
            threading.Thread(target=serve, args=server.accept()[:1], daemon=True).start()

    server = socket.create_server((HOST, own_port))
    threading.Thread(target=accept, args=[server], daemon=True).start()
    with socket.create_connection((HOST, proxy_port)) as caller:
        pipe.send("connected")
        longest = 0.0
        while not pipe.poll(0.005):
            began = time.monotonic()
            caller.sendall(b"GET /bystander HTTP/1.1\r\nHost: app\r\n\r\n")
            if not caller.recv(MIB).startswith(b"HTTP/1.1 200"):
                began -= 1000
            longest = max(longest, time.monotonic() - began)
    pipe.send(longest)


@contextlib.asynccontextmanager
async def flooding(
    rig: Rig, times: int, *routes: dict[str, Any], **keys: Any
) -> AsyncIterator[Flood]:
    """`keys` are those of the flood's route, and `routes` stand before it."""
    flood, own_port = Flood(rig, times), free_port()
    await rig.extend(
        {"flood": f"http://{HOST}:{flood.port}", "bystander": f"http://{HOST}:{own_port}"},
        {"match": {"prefix": "/bystander"}, "upstream": "bystander"},
        *routes,
        {"match": {"prefix": "/flood"}, "upstream": "flood", **keys},
    )
    context = multiprocessing.get_context("spawn")
    pipe, other_end = context.Pipe()
    context.Process(target=stand_by, args=(rig.port, own_port, other_end), daemon=True).start()
    await asyncio.to_thread(pipe.recv)
    try:
        yield flood
    finally:
        pipe.send("stop")
        flood.stall = await asyncio.to_thread(pipe.recv)
        flood.close()


async def uploads(rig: Rig, times: int) -> str:
    """1,000 callers upload 2 MiB each while the upstream is down."""
    head = b"PUT /flood HTTP/1.1\r\nHost: app\r\nContent-Length: %d\r\n\r\n" % (2 * MIB)
    async with flooding(rig, times, **PATIENT) as flood:
        calls = await flood.crowd(1000 * times, head, bytes(2 * MIB))
        await asyncio.sleep(5)
        await flood.listen()
        statuses = await calls
    return flood.judge(statuses, "200")


async def unread(rig: Rig, times: int, lines: bytes) -> str:
    """700 callers stop reading 4 MiB, of a download or of a WebSocket."""
    async with flooding(rig, times) as flood:
        switching = b"HTTP/1.1 101 X\r\n%b\r\n%b" % (lines, bytes(4 * MIB))
        flood.answer = switching if lines else answer(bytes(4 * MIB))
        await flood.listen()
        statuses = await (await flood.crowd(700 * times, GET + lines + b"\r\n", reads=False))
        await asyncio.sleep(8)
    return flood.judge(statuses, "unread")


async def large_heads(rig: Rig, times: int, kind: str) -> str:
    """They are held while the upstream is down, and stay connected after their answers."""
    count, lines = HEADS[kind]
    async with flooding(rig, times, **PATIENT) as flood:
        calls = await flood.crowd(count * times, GET + lines + b"\r\n", stays=True)
        await asyncio.sleep(3)
        await flood.listen()
        statuses = await calls
    expected = ["431"] if kind == "tiny-headers" else ["200"] if times == 1 else ["200", "503"]
    return flood.judge(statuses, *expected)


async def stale(rig: Rig, times: int) -> str:
    """One stale response of 3 MiB goes to 150 callers, who do not read it."""
    async with flooding(rig, times, fallback={"stale": "5m"}, retry="off", breaker="off") as flood:
        flood.answer = answer(bytes(3 * MIB))
        await flood.listen()
        await flood.call(GET + b"\r\n")
        flood.answer = answer(status=503)
        await flood.crowd(150 * times, GET + b"\r\n", reads=False)
        await asyncio.sleep(3)
        statuses = [await flood.call(GET + b"\r\n")]
    return flood.judge(statuses, "200")


async def scrapes(rig: Rig, times: int) -> str:
    """Two scrapes at once, and a status page, of 10,000 routes that have all been used."""
    paths = [f"/r{number}" for number in range(10_000)]
    routes = ({"match": {"prefix": path}, "upstream": "flood"} for path in paths)
    async with flooding(rig, times, *routes) as flood:
        await flood.listen()
        for path in paths:
            await flood.call(GET.replace(b"/flood", path.encode()) + b"\r\n")
        sizes = await asyncio.gather(*map(rig.admin_size, ["/metrics"] * 2 * times + ["/status"]))
    return flood.judge(["whole" if size > MIB else "short" for size in sizes], "whole")


async def slow_regex(rig: Rig, times: int) -> str:
    """Paths of 6 kB on which a backtracking search takes seconds."""
    route = {"match": {"regex": r"/.*/.*\.json$"}, "upstream": "flood"}
    async with flooding(rig, times, route) as flood:
        await flood.listen()
        requests = [GET.replace(b" H", b"/" * 6000 * times + x + b" H") for x in (b"", b".jsonx")]
        statuses = [await flood.call(each + b"\r\n") for each in requests * 5]
    return flood.judge(statuses, "200", single_input=True)


async def brotli_answers(rig: Rig, times: int) -> str:
    """100 answers at once under `when.body`, each of a few bytes that expand to 32 MiB."""
    async with flooding(rig, times, retry={"when": {"body": "overloaded"}}) as flood:
        body = brotli.compress(bytes(32 * MIB), quality=5, lgwin=24)
        flood.answer = answer(body, lines=b"Content-Encoding: br\r\n")
        await flood.listen()
        statuses = await (await flood.crowd(100 * times, GET + b"\r\n"))
    return flood.judge(statuses, "200", single_input=True)


async def pipelined(rig: Rig, times: int) -> str:
    """30,000 requests in one go on one connection, which each fail at once."""
    count, statuses = 30_000 * times, []
    async with flooding(rig, times, breaker={"max_wait": 0}) as flood:
        reader, writer = await asyncio.open_connection(HOST, rig.port)
        writer.write((GET + b"\r\n") * count)
        for _ in range(count):
            first, headers = await read_head(reader)
            statuses.append(first[1])
            await read_body(reader, headers)
        writer.close()
    return flood.judge(statuses, "502", "503", single_input=True)


async def odd_chunks(rig: Rig, times: int) -> str:
    """Chunked bodies of 10 MiB: of letters, of blank lines, and in chunks of one byte."""
    head, size = (
        b"POST /flood HTTP/1.1\r\nHost: app\r\nTransfer-Encoding: chunked\r\n\r\n",
        10 * MIB,
    )
    plain = [b"%x\r\n%b\r\n" % (size, each * (size // 4)) for each in (b"abcd", b"\r\n\r\n")]
    statuses, costs = [], []
    async with flooding(rig, times) as flood:
        await flood.listen()
        for body in (*plain, b"1;\r\na\r\n" * (size // 7)):
            before = rig.proxy.cpu_seconds()
            statuses.append(await flood.call(head, *[body] * times, b"0\r\n\r\n"))
            costs.append(f"{rig.proxy.cpu_seconds() - before:.2f}")
    return f"{flood.judge(statuses, '200', single_input=True)}; {', '.join(costs)} s of CPU"


def streams(count: int, fields: bytes = b"", then: Callable[[int], bytes] | None = None) -> bytes:
    """An HTTP/2 connection's first bytes. `then` gives frames to follow each request."""
    head = encode(b":method: GET\r\n:scheme: http\r\n:path: /flood\r\n:authority: app") + fields
    requests = (
        frames.head_frames(number, head, frames.END_STREAM) + (then(number) if then else b"")
        for number in range(1, 2 * count, 2)
    )
    return frames.PREFACE + frames.settings_frame({}) + b"".join(requests)


async def unread_streams(rig: Rig, times: int) -> str:
    """700 HTTP/2 streams, 100 on each connection, grant no window for 4 MiB."""
    async with flooding(rig, times) as flood:
        flood.answer = answer(bytes(4 * MIB))
        await flood.listen()
        statuses = await (await flood.crowd(7 * times, streams(100), reads=False))
        await asyncio.sleep(8)
    return flood.judge(statuses, "unread")


async def frame_floods(rig: Rig, times: int) -> str:
    """100,000 rapid resets, PINGs, SETTINGS, CONTINUATIONs and HPACK bombs."""
    count, start = 100_000 * times, streams(0)
    bomb = b"\x40\x01x\x7f\xa1\x1e" + b"v" * 4000 + b"\xbe" * 900
    floods = [
        streams(count, then=lambda number: frames.word_frame(frames.RST_STREAM, number, 8)),
        start + frames.frame(frames.PING, 0, 0, bytes(8)) * count,
        start + frames.settings_frame({}) * count,
        start
        + frames.frame(frames.HEADERS, 0, 1)
        + frames.frame(frames.CONTINUATION, 0, 1) * count,
        streams(count // 50, bomb),
    ]
    statuses = []
    async with flooding(rig, times) as flood:
        await flood.listen()
        for data in floods:
            reader, writer = await asyncio.open_connection(HOST, rig.port)
            writer.write(data)
            statuses.append("sent away" if b"\0\0\0\x0b" in await reader.read() else "closed")
            writer.transport.abort()
    return flood.judge(statuses, "sent away", single_input=True)


Part = Callable[..., Awaitable[str]]
FLOODS: dict[str, tuple[Part, dict[str, Any]]] = {
    "uploads": (uploads, {}),
    "unread-downloads": (unread, {"lines": b""}),
    "unread-websockets": (unread, {"lines": UPGRADE}),
    **{kind: (large_heads, {"kind": kind}) for kind in HEADS},
    "stale": (stale, {}),
    "scrapes": (scrapes, {}),
    "slow-regex": (slow_regex, {}),
    "brotli": (brotli_answers, {}),
    "pipelined": (pipelined, {}),
    "odd-chunks": (odd_chunks, {}),
    "unread-streams": (unread_streams, {}),
    "frame-floods": (frame_floods, {}),
}
