"""The callers of the overhead cases: wrk, h2load, and for endless streams a client of our own."""

import asyncio
import re
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import uvloop

from bench.processes import HOST, BenchError, program, scratch_folder
from bench.streamer import CALLER_FRAME, ECHO_FRAME, WEBSOCKET_KEY

USUAL_HEADERS = [
    "Host: app",
    "User-Agent: python-requests/2.32",
    "Accept: */*",
    "Accept-Encoding: gzip, deflate",
    "Authorization: Bearer abcdefghijklmnopqrstuvwxyz0123456789",
    "traceparent: 00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01",
]
CALL_HEADERS = ["content-type: application/grpc", "te: trailers", "grpc-accept-encoding: gzip"]


@dataclass
class Work:
    units: float
    seconds: float
    median_us: float | None = None


Driver = Callable[[int, int], Work]  # port, seconds


def head(method: str, target: str, *headers: str) -> bytes:
    return "\r\n".join([f"{method} {target} HTTP/1.1", *USUAL_HEADERS, *headers, "", ""]).encode()


@dataclass(frozen=True)
class Wrk:
    requests: Callable[[], Sequence[bytes]]  # made late, as some are large
    connections: int = 64
    units_each: float = 1
    bytes_per_unit: int | None = None  # counts what arrived, since few large answers complete
    may_fail: float = 0
    scheme: str = "http"

    def __call__(self, port: int, seconds: int) -> Work:
        requests = self.requests()
        with scratch_folder() as folder:
            (folder / "requests").write_bytes(b"".join(requests))
            command = [
                *(program("wrk") or []),
                *("-t1", f"-c{self.connections}", f"-d{seconds}s", "--timeout", "30s"),
                *("-s", Path(__file__).with_name("requests.lua"), f"{self.scheme}://{HOST}:{port}"),
                *("--", folder / "requests", str(len(requests))),
            ]
            ran = subprocess.run(command, capture_output=True, text=True)
        if ran.returncode:
            raise BenchError(f"wrk failed: {ran.stderr.strip()}")
        done, failed, received, micros, median = map(float, ran.stdout.splitlines()[-1].split())
        if failed > self.may_fail * done:
            raise BenchError(f"{failed:.0f} errors in {done:.0f} requests")
        units = received / self.bytes_per_unit if self.bytes_per_unit else done * self.units_each
        return Work(units, micros / 1e6, median)


@dataclass(frozen=True)
class H2load:
    """h2load cannot vary a header, so each call has a query of its own, which no table holds."""

    target: str
    upload: int = 0
    call: bool = True
    connections: int = 8
    streams: int = 16

    def __call__(self, port: int, seconds: int) -> Work:
        if not (h2load := program("h2load")):
            raise BenchError("it needs h2load and nghttpd")
        headers = [*USUAL_HEADERS[4:], *(CALL_HEADERS if self.call else ())]
        with scratch_folder() as folder:
            urls = (f"http://{HOST}:{port}{self.target}?id={n * 7919:016x}" for n in range(10_000))
            (folder / "urls").write_text("\n".join(urls))
            (folder / "body").write_bytes(b"u" * self.upload)
            command = [
                *(*h2load, f"-c{self.connections}", f"-m{self.streams}", f"-D{seconds}"),
                *("-i", folder / "urls", *(f"-H{each}" for each in headers)),
                *(("-d", folder / "body") if self.upload else ()),
            ]
            output = subprocess.run(command, capture_output=True, text=True).stdout
        counts = re.search(r"(\d+) succeeded, (\d+) failed", output)
        if counts is None or int(counts[2]):
            raise BenchError(f"h2load: {counts[0] if counts else output[-200:]}")
        return Work(int(counts[1]), seconds)


class Subscriber(asyncio.Protocol):
    """Counts the events of one stream."""

    opening = head("GET", "/events")
    units = 0

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.transport = transport
        transport.write(self.opening)

    def data_received(self, data: bytes) -> None:
        self.units += data.count(b"data: ")


class Chatter(Subscriber):
    """Sends a WebSocket message whenever the last has come back."""

    opening = head(
        "GET",
        "/socket",
        "Connection: Upgrade",
        "Upgrade: websocket",
        "Sec-WebSocket-Version: 13",
        f"Sec-WebSocket-Key: {WEBSOCKET_KEY.decode()}",
    )
    _arrived = b""

    def data_received(self, data: bytes) -> None:
        arrived = self._arrived + data
        if arrived == ECHO_FRAME:
            self.units += 1
        elif not (arrived.startswith(b"HTTP/1.1 101") and arrived.endswith(b"\r\n\r\n")):
            self._arrived = arrived
            return
        self._arrived = b""
        self.transport.write(CALLER_FRAME)


@dataclass(frozen=True)
class Streams:
    kind: type[Subscriber]
    connections: int

    def __call__(self, port: int, seconds: int) -> Work:
        return uvloop.run(self._run(port, seconds))

    async def _run(self, port: int, seconds: int) -> Work:
        connect, began = asyncio.get_running_loop().create_connection, time.monotonic()
        streams = [(await connect(self.kind, HOST, port))[1] for _ in range(self.connections)]
        await asyncio.sleep(seconds)
        for stream in streams:
            stream.transport.close()
        if silent := sum(not stream.units for stream in streams):
            raise BenchError(f"{silent} of {len(streams)} streams carried nothing")
        return Work(sum(stream.units for stream in streams), time.monotonic() - began)
