"""Plays a scenario on the real clock: its upstream and its callers, on loopback."""

import asyncio
import contextlib
import itertools
import math
import time
from collections import defaultdict

from bench.options import HEALTH_PATH
from bench.processes import HOST, free_port, replica_hosts
from proxy.lab.calls import Call, draw_calls
from proxy.lab.faults import FaultyUpstream
from proxy.lab.scenario import Scenario

GONE = (OSError, EOFError)

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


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
    def __init__(self, scenario: Scenario, proxied: bool = True) -> None:
        self._proxied = proxied
        self.calls = draw_calls(scenario)
        self.upstream_port = free_port()
        self.hosts = replica_hosts(scenario.replicas.count)
        self.hits: dict[str, list[float]] = {host: [] for host in self.hosts}
        self.health_checks = 0  # since the run began
        self._closures = scenario.closures
        self._replicas = scenario.replicas
        self._upstream = FaultyUpstream(scenario)
        self._began = math.inf  # so no fault has begun
        self._idle_upstream: set[asyncio.StreamWriter] = set()
        self._idle_callers: dict[int, list[Connection]] = defaultdict(list)  # by port

    def now(self) -> float:
        return time.monotonic() - self._began

    async def start_upstream(self) -> None:
        self._server = await asyncio.start_server(
            self._serve, self.hosts, self.upstream_port, backlog=4096
        )

    async def stop_upstream(self) -> None:
        """Stop as a well-behaved app does: refuse, finish what arrives, close what is idle."""
        self._server.close()
        await asyncio.sleep(0.1)
        for writer in list(self._idle_upstream):
            writer.close()

    async def run(self, ports: list[int]) -> None:
        """`ports` has one entry for each sidecar."""
        self._began, self.health_checks = time.monotonic(), 0
        async with asyncio.TaskGroup() as group:
            group.create_task(self._close_port_on_schedule())
            for call in self.calls:
                await asyncio.sleep(call.at - self.now())
                group.create_task(self._call(call, ports[call.sidecar]))
        for idle in self._idle_callers.values():
            for _, writer in idle:
                writer.close()
        self._server.close()

    async def _close_port_on_schedule(self) -> None:
        for closure in self._closures:
            await asyncio.sleep(closure.start - self.now())
            await self.stop_upstream()
            await asyncio.sleep(closure.end - self.now())
            await self.start_upstream()

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer), contextlib.suppress(*GONE, asyncio.CancelledError):
            host = writer.get_extra_info("sockname")[0]
            for use in itertools.count():
                self._idle_upstream.add(writer)
                (_, target, _), headers = await read_head(reader)
                self._idle_upstream.discard(writer)
                await read_body(reader, headers)
                if target == HEALTH_PATH:
                    self.health_checks += 1
                    call = Call(self.now(), "GET", target, number=-self.health_checks)
                else:
                    self.hits[host].append(self.now())
                    call = self.calls[int(headers["x-call"])]
                call.connections += not use
                reply = self._upstream.receive(call, self.now(), self.hosts.index(host))
                await asyncio.sleep(reply.delay)
                if reply.broken == "reset":
                    break
                body = body_for(call.number) if reply.status == 200 else b"unavailable"
                closing = not self._server.is_serving()
                extra = f"Retry-After: {reply.retry_after}\r\n" if reply.retry_after else ""
                extra += "Connection: close\r\n" * closing
                head = f"HTTP/1.1 {reply.status} X\r\nContent-Length: {len(body)}\r\n{extra}\r\n"
                writer.write(head.encode() + (body[:700] if reply.broken else body))
                if reply.broken or closing:
                    break
        self._idle_upstream.discard(writer)

    async def _call(self, call: Call, port: int) -> None:
        idle, number = self._idle_callers[port], call.number
        while idle and idle[-1][0].at_eof():
            idle.pop()[1].close()
        fields = {"Host": "app", **call.headers, "X-Call": number}
        text = f"{call.method} {call.path} HTTP/1.1\r\n"
        text += "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        text += "Content-Length: 2\r\n\r\n{}" if call.method == "POST" else "\r\n"
        # With keep-alive, chance would settle for good which replica a direct caller gets.
        one_use = self._replicas.count > 1 and not self._proxied
        writer, host = None, HOST
        if one_use and self._replicas.behind == "name":
            host = self.hosts[self._upstream.any_replica(call)]
        try:
            async with asyncio.timeout(call.callers.patience):
                reader, writer = idle.pop() if idle else await asyncio.open_connection(host, port)
                writer.write(text.encode())
                first, headers = await read_head(reader)
                call.ok = await read_body(reader, headers) == body_for(number) and first[1] == "200"
            if headers.get("connection", "").lower() != "close" and not one_use:
                idle.append((reader, writer))
                writer = None
        except (*GONE, ValueError):
            pass
        call.latency = self.now() - call.at
        if writer:
            writer.close()
