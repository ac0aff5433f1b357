"""Logs, metrics, traces and the admin port.

record -> observer -> tally -> metrics, history -> troubles -> status -> admin
                   -> reasons -> recent -> troubles, status
                   -> request_log -> sink <- logs (every other line)
                   -> traces
"""

import asyncio
import logging
import os
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, cast

from proxy.engine.record import Observer, Unrouted
from proxy.engine.registry import Registry
from proxy.engine.route import Route
from proxy.engine.upstream import Upstream
from proxy.policy import settings
from proxy.telemetry.logs import installed_handler
from proxy.telemetry.observer import RouteObserver
from proxy.telemetry.request_log import RequestLog
from proxy.telemetry.state import ProxyState, TcpCounts
from proxy.telemetry.traces import tracer_for

if TYPE_CHECKING:
    from proxy.telemetry.admin import Admin

log = logging.getLogger(__name__)

SPANS_PATIENCE = 2.0
LOG_PATIENCE = 1.0


class Telemetry(ProxyState):
    def __init__(self, policy: settings.Settings, registry: Registry) -> None:
        self._handler = installed_handler()
        super().__init__(registry, self._handler.sink)
        self._handler.use(self, policy.log)
        self._requests = RequestLog(self.sink, policy.log)
        self._tracer = tracer_for(os.environ)
        self._admin: Admin | None = None
        self._has_admin = policy.admin is not None

    def observer_for(self, route: settings.Route) -> Observer:
        """A route's counts last for as long as its name stays in the policy."""
        recent = self.recent if self._has_admin else None
        make = partial(RouteObserver, route.name, self._requests, recent, self._tracer)
        return self.registry.keep((route.name, "observer"), make)

    def use(
        self,
        policy: settings.Settings,
        routes: Mapping[str, Route],
        upstreams: Mapping[str, Upstream],
    ) -> None:
        twins = {each.upstream.name: each.upstream for each in routes.values() if each.injects}
        self.routes, self.upstreams = routes, {**upstreams, **twins}
        self.observers = {name: cast(RouteObserver, x.observer) for name, x in routes.items()}
        self.deliveries = policy.deliveries
        if self._has_admin:
            self.totals.include(self.observers.values())
        self._handler.use(self, policy.log)
        self._requests.use(policy.log)
        for fault, names in self.injections().items():
            log.warning("injecting faults", extra={"fields": {"inject": fault, "routes": names}})

    def use_tcp(self, ports: Sequence[TcpCounts]) -> None:
        self.tcp = ports

    def refused(self, refusal: Unrouted) -> None:
        self.unrouted[refusal.status] += 1
        if self._has_admin:
            self.recent.add_unrouted(refusal, self.loop.time())
        self._requests.unrouted(refusal)

    def reloaded(self, version: str, needs_restart: list[str]) -> None:
        self.reloads["success"] += 1
        self.policy_version, self.loaded_at = version, time.time()
        self.reload_error, self.needs_restart = None, needs_restart

    def reload_failed(self, error: str) -> None:
        self.reloads["failure"] += 1
        self.reload_error = error

    async def admin_server(self) -> "Admin":
        from proxy.telemetry.admin import admin_for  # with aiohttp, which `admin: off` spares

        self._admin = await admin_for(self)
        return self._admin

    async def close(self) -> None:
        """From here on only errors are logged."""
        if self._admin is not None:
            await self._admin.close()
        tracer, self._tracer = self._tracer, None
        if tracer is not None:
            await asyncio.to_thread(tracer.close, SPANS_PATIENCE)
        self._handler.use(self, None)
        await asyncio.to_thread(self.sink.flush, LOG_PATIENCE)
