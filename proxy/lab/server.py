"""The demo's upstream: an HTTP server that can go away and come back at the same address."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager

from aiohttp import web

from proxy.app.runtime import SetupError
from proxy.app.service import Service
from proxy.config import Overrides, parse_policy
from proxy.lab.faults import Reply
from proxy.policy.settings import Address
from proxy.wire.net.listening import Listener

FREE_PORT = Address("127.0.0.1", 0)
DRAIN = 0.1

Handler = Callable[[web.BaseRequest], Awaitable[web.Response]]


async def respond(reply: Reply) -> web.Response:
    await asyncio.sleep(reply.delay)
    return web.Response(status=reply.status, text="ok\n" if reply.status == 200 else "failed\n")


class DemoServer:
    def __init__(self, handler: Handler, address: Address = FREE_PORT) -> None:
        self.address = address
        self._handler = handler

    async def __aenter__(self) -> "DemoServer":
        await self._start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._stop(drain=0)

    async def restart(self, seconds: float) -> None:
        await asyncio.gather(self._stop(min(DRAIN, seconds)), asyncio.sleep(seconds))
        await self._start()

    async def _start(self) -> None:
        self._server = web.Server(self._handle, access_log=None)
        try:
            self._listener = Listener(self.address)
        except OSError as error:
            raise SetupError(f"cannot listen on {self.address}: {error.strerror}") from None
        self._listener.serve(self._server)
        self.address = self._listener.address
        self._stopping = False

    async def _stop(self, drain: float) -> None:
        """As a well-behaved service stops: it answers what is already on its way."""
        self._stopping = True
        self._listener.close()
        await asyncio.sleep(drain)
        self._server.pre_shutdown()
        await self._server.shutdown(DRAIN)

    async def _handle(self, request: web.BaseRequest) -> web.Response:
        response = await self._handler(request)
        if self._stopping:
            response.force_close()
        return response


@asynccontextmanager
async def proxy_before(
    upstream: DemoServer, listen: str, admin: str, policy: bytes | None = None
) -> AsyncIterator[Service]:
    """The real proxy, started as `run` would start it."""
    overrides = Overrides(f"http://{upstream.address}", listen, admin)
    service = Service(parse_policy(policy, overrides=overrides))
    await service.start()
    try:
        yield service
    finally:
        await service.stop(delay=0, grace=0)
