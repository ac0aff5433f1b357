"""Both ends of a trial: a scripted upstream and open-loop callers, on loopback."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass, field

from bench.processes import HOST, free_port

GONE = (OSError, EOFError)


@dataclass
class Call:
    """One caller's request and what became of it. Times are seconds into the trial."""

    at: float
    method: str = "GET"
    path: str = "/items"
    hits: list[float] = field(default_factory=list)
    ok: bool = False
    latency: float = 0.0


@dataclass
class Reply:
    status: int = 200
    headers: str = ""
    cut_short: bool = False


def body_for(number: int) -> bytes:
    return b"%08d" % number * 256


async def read_head(reader: asyncio.StreamReader) -> tuple[list[str], dict[str, str]]:
    first, *lines = (await reader.readuntil(b"\r\n\r\n")).decode("latin-1").split("\r\n")
    fields = (line.partition(":") for line in lines if line)
    return first.split(" ", 2), {name.lower(): value.strip() for name, _, value in fields}


async def read_body(reader: asyncio.StreamReader, headers: dict[str, str]) -> bytes:
    if "transfer-encoding" not in headers:
        return await reader.readexactly(int(headers.get("content-length", 0)))
    body = b""
    while size := int(await reader.readuntil(b"\r\n"), 16):
        body += (await reader.readexactly(size + 2))[:-2]
    await reader.readuntil(b"\r\n")
    return body


class Trial:
    """Sends `calls` on schedule, and serves them upstream through `answer`."""

    def __init__(self, calls: Iterable[Call], answer: Callable[[Call, float], Awaitable[Reply]]):
        self.calls = list(calls)
        self.upstream_port = free_port()
        self._answer = answer
        self._began = time.monotonic()
        self._idle_upstream: set[asyncio.StreamWriter] = set()
        self._idle_callers: list[tuple[asyncio.StreamReader, asyncio.StreamWriter]] = []

    def now(self) -> float:
        return time.monotonic() - self._began

    async def start_upstream(self) -> None:
        self._server = await asyncio.start_server(
            self._serve, HOST, self.upstream_port, backlog=4096
        )

    async def stop_upstream(self) -> None:
        """Stop as a well-behaved app does: refuse, finish what arrives, close what is idle."""
        self._server.close()
        await asyncio.sleep(0.1)
        for writer in list(self._idle_upstream):
            writer.close()

    async def run(self, port: int, patience: float) -> None:
        self._began = time.monotonic()
        async with asyncio.TaskGroup() as group:
            for number, call in enumerate(self.calls):
                await asyncio.sleep(call.at - self.now())
                group.create_task(self._call(port, number, patience))
        for _, writer in self._idle_callers:
            writer.close()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(*GONE, asyncio.CancelledError):
            while True:
                self._idle_upstream.add(writer)
                _, headers = await read_head(reader)
                self._idle_upstream.discard(writer)
                await read_body(reader, headers)
                number = int(headers["x-call"])
                self.calls[number].hits.append(self.now())
                reply = await self._answer(self.calls[number], self.now())
                body = body_for(number) if reply.status == 200 else b"unavailable"
                closing = not self._server.is_serving()
                extra = reply.headers + "Connection: close\r\n" * closing
                head = f"HTTP/1.1 {reply.status} X\r\nContent-Length: {len(body)}\r\n{extra}\r\n"
                writer.write(head.encode() + (body[:700] if reply.cut_short else body))
                if reply.cut_short or closing:
                    break
        self._idle_upstream.discard(writer)

    async def _call(self, port: int, number: int, patience: float) -> None:
        call = self.calls[number]
        while self._idle_callers and self._idle_callers[-1][0].at_eof():
            self._idle_callers.pop()[1].close()
        body = "Content-Length: 2\r\n\r\n{}" if call.method == "POST" else "\r\n"
        text = f"{call.method} {call.path} HTTP/1.1\r\nHost: app\r\nX-Call: {number}\r\n{body}"
        writer = None
        try:
            async with asyncio.timeout(patience):
                reader, writer = (
                    self._idle_callers.pop()
                    if self._idle_callers
                    else await asyncio.open_connection(HOST, port)
                )
                writer.write(text.encode())
                first, headers = await read_head(reader)
                call.ok = await read_body(reader, headers) == body_for(number) and first[1] == "200"
            if headers.get("connection", "").lower() != "close":
                self._idle_callers.append((reader, writer))
                writer = None
        except (*GONE, ValueError):
            pass
        call.latency = self.now() - call.at
        if writer:
            writer.close()
