"""Plays a scenario over loopback twice at once: straight to an upstream, and through the proxy."""

import asyncio
import contextlib
from collections.abc import Callable
from dataclasses import replace

import aiohttp
from aiohttp import web

from proxy.lab.calls import Call, draw_calls
from proxy.lab.faults import FaultyUpstream
from proxy.lab.presets import PRESETS, Preset
from proxy.lab.server import FREE_PORT, DemoServer, proxy_before, respond
from proxy.policy.settings import Address

ACTS = (
    replace(PRESETS["flaky"], rate=100, seconds=2.5, share=0.2),
    replace(PRESETS["blip"], rate=100, seconds=3, start=0.5, length=2),
    replace(PRESETS["restart"], rate=100, seconds=3, start=0.5, length=2),
)
QUIET = b"log: {level: error, requests: off}"
CALL_HEADER = "X-Demo-Call"


class Side:
    """One set of callers, with an upstream to itself so that the sides cannot affect each other."""

    def __init__(self, preset: Preset) -> None:
        scenario = preset.scenario()
        self.calls = draw_calls(scenario)
        self.finished: list[Call] = []
        self.upstream = DemoServer(self._serve)
        self._preset = preset
        self._faults = FaultyUpstream(scenario)
        self._clock = asyncio.get_running_loop().time
        self._began = self._clock()

    async def run(self, address: Address, on_answer: Callable[[], object]) -> None:
        # aiohttp resends a request by itself when a reused connection fails, so none is reused.
        connector = aiohttp.TCPConnector(limit=0, force_close=True)
        timeout = aiohttp.ClientTimeout(self._preset.patience)
        self._began = self._clock()
        async with (
            aiohttp.ClientSession(
                f"http://{address}", connector=connector, timeout=timeout
            ) as http,
            asyncio.TaskGroup() as group,
        ):
            if self._preset.closed:
                group.create_task(self._restart())
            for number, call in enumerate(self.calls):
                await asyncio.sleep(call.at - self._now())
                task = group.create_task(self._call(http, number))
                task.add_done_callback(lambda _: on_answer())

    def _now(self) -> float:
        return self._clock() - self._began

    async def _restart(self) -> None:
        await asyncio.sleep(self._preset.start)
        await self.upstream.restart(self._preset.end - self._preset.start)

    async def _serve(self, request: web.BaseRequest) -> web.Response:
        if CALL_HEADER not in request.headers:
            return web.Response(status=404)
        call = self.calls[int(request.headers[CALL_HEADER])]
        return await respond(self._faults.receive(call, self._now()))

    async def _call(self, http: aiohttp.ClientSession, number: int) -> None:
        call, began = self.calls[number], self._now()
        body = {"order": number} if call.method == "POST" else None
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            headers = {CALL_HEADER: str(number)}
            async with http.request(call.method, call.path, headers=headers, json=body) as response:
                await response.read()
                call.ok = response.ok
        call.latency = self._now() - began
        self.finished.append(call)


async def play(preset: Preset, on_answer: Callable[[Side, Side], object]) -> tuple[Side, Side]:
    """The direct side comes first, then the proxied one."""
    direct, proxied = Side(preset), Side(preset)
    async with (
        direct.upstream,
        proxied.upstream,
        proxy_before(proxied.upstream, str(FREE_PORT), "off", QUIET) as proxy,
        asyncio.TaskGroup() as group,
    ):
        for side, address in ((direct, direct.upstream.address), (proxied, proxy.address)):
            group.create_task(side.run(address, lambda: on_answer(direct, proxied)))
    return direct, proxied
