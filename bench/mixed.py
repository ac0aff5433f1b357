"""The soak's traffic: every kind of caller, an unreliable upstream, and a check of each answer."""

import asyncio
import contextlib
import itertools
import random
from collections import Counter, deque
from dataclasses import dataclass

from bench.h2_peer import Peer, Stream
from bench.processes import HOST, free_port
from bench.streamer import chunk
from bench.traffic import GONE, read_body, read_head

Reader, Writer = asyncio.StreamReader, asyncio.StreamWriter

ROUTES = {"api": 1, "hedged": 1, "limited": 1}
DELIVERED = "delivered"  # the route with `deliver`
DEDUPLICATED = "once-sqlite", "once-postgresql"
MOST_STORED = 300_000  # of an answer; the largest size would not be kept
SIZES = {0: 10, 1_000: 74, 50_000: 10, 300_000: 5, 3_000_000: 1}
HABITS = {"plain": 84, "chunked": 5, "leaves": 4, "reads-slowly": 2, "writes-slowly": 3, "talks": 2}
FAULTS = {"none": 893, "503": 80, "reset": 10, "cut": 15, "stall": 2}
STALL = 1.5
PATIENCE = 60
PIECES = 8
KEPT_CONNECTIONS = 32
HTTP2_CONNECTION_ENDS = 0.01  # the chance at each call
RECENT_STREAMS = 100


def content(seed: str, size: int) -> bytes:
    """Never repeats, so a piece out of place shows."""
    return random.Random(seed).randbytes(size)


def pieces_of(data: bytes) -> list[bytes]:
    step = len(data) // PIECES + 1
    return [data[at : at + step] for at in range(0, len(data), step)]


def draw(source: random.Random, weights: dict):
    return source.choices(list(weights), list(weights.values()))[0]


@dataclass
class Order:
    """What one caller sends and expects. The target holds all that the upstream must know."""

    number: int
    method: str = "GET"
    route: str = "api"
    upload: int = 0
    download: int = 1000
    habit: str = "plain"
    http2: bool = False  # from the caller

    @property
    def target(self) -> str:
        return f"/{self.route}/{self.number}/{self.upload}/{self.download}/{self.habit}"

    @classmethod
    def parse(cls, method: str, target: str) -> "Order":
        _, route, number, upload, download, habit = target.split("/")
        return cls(int(number), method, route, int(upload), int(download), habit)

    def request_fields(self) -> dict[str, str]:
        fields = {"idempotency-key": str(self.number)} if self.route in DEDUPLICATED else {}
        if self.habit == "talks":
            return {"connection": "upgrade", "upgrade": "echo"}
        return fields if self.method == "GET" else fields | self.framing(self.upload)

    def framing(self, size: int) -> dict[str, str]:
        """HTTP/2 needs no field where HTTP/1 has chunks."""
        return {} if self.habit == "chunked" else {"content-length": str(size)}

    def request_body(self) -> bytes:
        return content(f"up {self.number}", self.upload)

    def response_body(self) -> bytes:
        return content(f"down {self.number}", self.download)


class Upstream:
    """Replicas, each on a port of its own, which speak HTTP/1.1 and HTTP/2."""

    def __init__(self, wrong: list[str], replicas: int = 1) -> None:
        self.ports = [free_port() for _ in range(replicas)]
        self.port = self.ports[0]
        self.faulty = False  # at random
        self.sick: dict[int, str] = {}  # the fault that a port gives every request
        self.cut: set[int] = set()  # the calls that may break off
        self.delivered: set[int] = set()
        self.requests: Counter[tuple[int, str]] = Counter()  # by port and protocol
        self._wrong = wrong
        self._posted: set[int] = set()
        self._random = random.Random(1)
        self._servers: dict[int, asyncio.Server] = {}
        self._serving: dict[Writer, deque[int]] = {}  # the calls that may be on each connection

    async def start(self) -> None:
        """Starts the replicas that are not running."""
        for port in set(self.ports) - self._servers.keys():
            self._servers[port] = await asyncio.start_server(self._serve, HOST, port, backlog=4096)

    def crash(self, *ports: int) -> None:
        """These replicas, or all."""
        for port in ports or list(self._servers):
            self._servers.pop(port).close()
        for writer, numbers in self._serving.items():
            if _port_of(writer) not in self._servers:
                self.cut.update(numbers)
                writer.transport.abort()

    async def _serve(self, reader: Reader, writer: Writer) -> None:
        self._serving[writer] = deque(maxlen=1)
        with contextlib.closing(writer), contextlib.suppress(*GONE, asyncio.CancelledError):
            while await self._answer(reader, writer):
                await writer.drain()
        del self._serving[writer]

    async def _answer(self, reader: Reader, writer: Writer) -> bool:
        (method, target, _), headers = await read_head(reader)
        if method == "PRI":
            self._serving[writer] = deque(maxlen=RECENT_STREAMS)
            async with asyncio.TaskGroup() as streams:
                await Peer(
                    reader, writer, lambda new: streams.create_task(self._answer_2(new, writer))
                ).run()
            return False
        order = self._receive(method, target, writer, "HTTP/1")
        fault = await self._fault_for(order, await read_body(reader, headers), writer)
        if fault == "reset" or writer.is_closing():  # uvloop would raise on a write
            return False
        if order.habit == "talks" and fault != "503":
            writer.write(b"HTTP/1.1 101 X\r\nConnection: upgrade\r\nUpgrade: echo\r\n\r\n")
            while data := await reader.read(1 << 16):
                writer.write(data)
            return False
        status, fields, body = _response(order, fault, headers.get("range"))
        response = b"".join(_in_http1(f"HTTP/1.1 {status} X", fields, body))
        writer.write(self._cut(order, response) if fault == "cut" else response)
        return fault != "cut"

    async def _answer_2(self, stream: Stream, writer: Writer) -> None:
        with contextlib.closing(stream), contextlib.suppress(*GONE):
            headers = await stream.read_head()
            order = self._receive(headers[":method"], headers[":path"], writer, "HTTP/2")
            fault = await self._fault_for(order, await stream.read_body(), writer)
            if fault == "reset":
                return
            status, fields, body = _response(order, fault, headers.get("range"))
            stream.send_head({":status": status, **fields})
            await stream.send(self._cut(order, body) if fault == "cut" else body)
            if fault != "cut":
                stream.end()

    def _receive(self, method: str, target: str, writer: Writer, protocol: str) -> Order:
        order = Order.parse(method, target)
        self._serving[writer].append(order.number)
        self.requests[_port_of(writer), protocol] += 1
        if method == "POST" and order.route != DELIVERED:
            if order.number in self._posted:
                self._wrong.append(f"the upstream got POST {target} twice")
            self._posted.add(order.number)
        return order

    async def _fault_for(self, order: Order, body: bytes, writer: Writer) -> str:
        if body != order.request_body():
            self._wrong.append(f"the upstream got an altered body for {order.target}")
        fault = self.sick.get(_port_of(writer)) or (
            draw(self._random, FAULTS) if self.faulty else "none"
        )
        if order.route == DELIVERED and fault not in ("503", "reset"):
            self.delivered.add(order.number)
        if fault == "stall":
            await asyncio.sleep(STALL)
        return fault

    def _cut(self, order: Order, data: bytes) -> bytes:
        self.cut.add(order.number)
        return data[: self._random.randrange(len(data) or 1)]


def _port_of(writer: Writer) -> int:
    return writer.get_extra_info("sockname")[1]


def _response(order: Order, fault: str, wanted: str | None) -> tuple[str, dict[str, str], bytes]:
    """`wanted` is the request's Range."""
    if fault == "503":
        return "503", {"content-length": "10"}, b"%010d" % order.number
    body, status, fields = order.response_body(), "200", {"etag": f'"{order.number}"'}
    if wanted:
        start = int(wanted.removeprefix("bytes=").partition("-")[0])
        fields["content-range"] = f"bytes {start}-{len(body) - 1}/{len(body)}"
        body, status = body[start:], "206"
    return status, fields | order.framing(len(body)), body


def _in_http1(first_line: str, fields: dict[str, str], body: bytes | None) -> list[bytes]:
    """The head, and the body in pieces."""
    pieces = pieces_of(body or b"")
    if body is not None and "content-length" not in fields:
        fields = fields | {"transfer-encoding": "chunked"}
        pieces = list(map(chunk, [*pieces, b""]))
    lines = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
    return [f"{first_line}\r\n{lines}\r\n".encode(), *pieces]


class Callers:
    """`outcomes` counts how calls ended; `wrong` lists what no fault can excuse."""

    def __init__(self, port: int, upstream: Upstream, wrong: list[str]) -> None:
        self.outcomes: Counter[str] = Counter()
        self.accepted: set[int] = set()  # the deliveries that got a 202
        self.routes = ROUTES
        self.http2_share = 0.0
        self._port = port
        self._upstream = upstream
        self._wrong = wrong
        self._random = random.Random(2)
        self._numbers = itertools.count()
        self._idle: list[tuple[Reader, Writer]] = []
        self._peers: dict[Peer, asyncio.Task[None]] = {}  # the last takes new calls

    def order(self, **parts) -> Order:
        return Order(next(self._numbers), **parts)

    def any_order(self, habits: dict[str, int]) -> Order:
        source = self._random
        route, download = draw(source, self.routes), draw(source, SIZES)
        if route in (DELIVERED, *DEDUPLICATED):
            method, habit = "POST", draw(source, habits | {"talks": 0})
            download = min(download, MOST_STORED)
        else:
            habit = draw(source, habits)
            method = "GET" if habit == "talks" else draw(source, {"GET": 6, "PUT": 2, "POST": 2})
        upload = 0 if method == "GET" else draw(source, SIZES)
        http2 = habit != "talks" and source.random() < self.http2_share
        return Order(next(self._numbers), method, route, upload, download, habit, http2)

    async def keep_calling(self, rate: float, until: asyncio.Event, habits=HABITS) -> None:
        loop = asyncio.get_running_loop()
        at = loop.time()
        async with asyncio.TaskGroup() as calls:
            while not until.is_set():
                calls.create_task(self._call_and_repeat(self.any_order(habits)))
                self.hang_up(but=KEPT_CONNECTIONS)
                at += self._random.expovariate(rate)
                await asyncio.sleep(at - loop.time())
        self.hang_up()

    def hang_up(self, but: int = 0) -> None:
        while len(self._idle) > but:
            self._idle.pop(0)[1].close()
        for peer in list(self._peers)[: -1 if but else None]:
            if not peer.streams:
                self._peers.pop(peer).cancel()

    async def _call_and_repeat(self, order: Order) -> None:
        first = await self.call(order)
        if order.route in DEDUPLICATED:
            again = await self.call(order)
            if first == "right" and again not in ("right", "left"):
                self._fault(order, f"the right answer, but its repeat ended as {again}")

    async def call(self, order: Order, *, fresh: bool = False) -> str:
        leaves = order.habit == "leaves"
        try:
            async with asyncio.timeout(self._random.expovariate(200) if leaves else PATIENCE):
                outcome = await (self._call_2(order) if order.http2 else self._call(order, fresh))
        except TimeoutError:
            outcome = "left" if leaves else self._fault(order, "no answer")
        except ConnectionRefusedError:
            outcome = "refused"
        except GONE:
            excused = order.number in self._upstream.cut
            outcome = "broken off" if excused else self._fault(order, "a broken connection")
        self.outcomes[outcome] += 1
        return outcome

    async def _call(self, order: Order, fresh: bool) -> str:
        while self._idle and self._idle[-1][0].at_eof():
            self._idle.pop()[1].close()
        reuse = self._idle and not fresh
        reader, writer = (
            self._idle.pop() if reuse else await asyncio.open_connection(HOST, self._port)
        )
        with contextlib.ExitStack() as unless_kept:
            unless_kept.callback(writer.close)
            await _send(order, writer)
            (_, status, _), headers = await read_head(reader)
            if status == "101":
                writer.write(order.response_body())
                return self._judge(order, "200", headers, await reader.readexactly(order.download))
            await self._dawdle(order)
            outcome = self._judge(order, status, headers, await read_body(reader, headers))
            if outcome == "right" and headers.get("connection", "").lower() != "close":
                self._idle.append((reader, writer))
                unless_kept.pop_all()
            return outcome

    async def _call_2(self, order: Order) -> str:
        peer = next(reversed(self._peers), None)
        if not peer or peer.writer.is_closing() or self._random.random() < HTTP2_CONNECTION_ENDS:
            peer = Peer(*await asyncio.open_connection(HOST, self._port))
            self._peers[peer] = asyncio.create_task(peer.run())
        head = {":method": order.method, ":scheme": "http", ":authority": "app"}
        stream = peer.open({**head, ":path": order.target, **order.request_fields()})
        with contextlib.closing(stream):
            for piece in pieces_of(order.request_body()):
                await stream.send(piece)
                if order.habit == "writes-slowly":
                    await asyncio.sleep(0.1)
            stream.end()
            headers = await stream.read_head()
            await self._dawdle(order)
            return self._judge(order, headers[":status"], headers, await stream.read_body())

    async def _dawdle(self, order: Order) -> None:
        if order.habit == "reads-slowly":
            await asyncio.sleep(self._random.uniform(0.2, 3))

    def _judge(self, order: Order, status: str, headers: dict[str, str], body: bytes) -> str:
        if order.route == DELIVERED and status == "202":
            self.accepted.add(order.number)
            return "right"
        if order.route != DELIVERED and (status, body) == ("200", order.response_body()):
            return "right"
        is_problem = headers.get("content-type") == "application/problem+json"
        if status in ("502", "503", "504") and (is_problem or body == b"%010d" % order.number):
            return "failed POST" if order.method == "POST" else "failed"
        return self._fault(order, f"a {status} with {len(body)} unexpected bytes")

    def _fault(self, order: Order, what: str) -> str:
        self._wrong.append(f"{order.method} {order.target} got {what}")
        return "wrong"


async def _send(order: Order, writer: Writer) -> None:
    first_line = f"{order.method} {order.target} HTTP/1.1"
    body = None if order.method == "GET" else order.request_body()
    head, *pieces = _in_http1(first_line, {"host": "app", **order.request_fields()}, body)
    if order.habit != "writes-slowly":
        writer.write(b"".join([head, *pieces]))
        return
    for piece in [head[:10], head[10:], *pieces]:
        if not writer.is_closing():  # an answer may have come early
            writer.write(piece)
            await asyncio.sleep(0.1)
