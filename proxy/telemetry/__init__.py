"""Logs, metrics, traces and the admin port."""

from collections.abc import Mapping

from aiohttp import web

from proxy.engine.route import Commons, Observer, Route
from proxy.engine.upstream import Upstream
from proxy.policy import settings


class Telemetry:
    ready = False
    policy_version: str | None = None

    def __init__(self, policy: settings.Settings, commons: Commons) -> None: ...

    def observer_for(self, route: settings.Route) -> Observer:
        return Observer()

    def use(
        self,
        policy: settings.Settings,
        routes: Mapping[str, Route],
        upstreams: Mapping[str, Upstream],
    ) -> None: ...

    def refused(self, status: int, detail: str) -> None: ...

    def reloaded(self, version: str, needs_restart: list[str]) -> None: ...

    def reload_failed(self, error: str) -> None: ...

    async def admin_server(self) -> web.Server:
        async def health(request: web.BaseRequest) -> web.Response:
            return web.Response(status=200 if self.ready or request.path == "/healthz" else 503)

        return web.Server(health)

    async def close(self) -> None: ...
