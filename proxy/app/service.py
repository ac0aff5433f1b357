"""A running proxy. `run`, the demo and the tests all start this."""

import asyncio
import logging
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from proxy import __version__
from proxy.app.listeners import claim
from proxy.app.runtime import Runtime, SetupError
from proxy.config.credentials import may_lend_more
from proxy.engine.registry import Registry
from proxy.engine.route import Route
from proxy.policy import stores
from proxy.policy.settings import Address, Settings
from proxy.telemetry import Telemetry
from proxy.wire.net.listening import Listener
from proxy.wire.routing import Destination, Opener, RouteTable
from proxy.wire.server import Server

if TYPE_CHECKING:
    from proxy.app.stores import Stores
    from proxy.app.tcp import TcpPorts
    from proxy.deliveries.api.app import Api
    from proxy.deliveries.dispatcher import Dispatcher

log = logging.getLogger(__name__)

FLEET_WAIT = 0.5  # at the start, so that the first requests keep to a shared rate


class Service:
    # Each of these is imported and made for the first policy that needs it, and lasts to the end.
    dispatcher: "Dispatcher | None" = None
    stores: "Stores | None" = None
    _api: "Api | None" = None
    tcp: "TcpPorts | None" = None

    def __init__(self, settings: Settings) -> None:
        """Raises `SetupError`."""
        self.settings = settings = _fitted(settings)
        self.registry = Registry(settings.limits)
        self.telemetry = Telemetry(settings, self.registry)
        self.runtime = Runtime(settings, self.registry, self.telemetry.observer_for)
        self.registry.commit()
        self.telemetry.use(settings, self.runtime.routes, self.runtime.upstreams)
        self.telemetry.fleet = self.runtime.fleet
        self._data: Listener | None = None  # from the first policy with an HTTP upstream
        self._admin: Listener | None = None

    @property
    def address(self) -> Address:
        """As bound, which matters where the port is 0."""
        return self._data.address if self._data else self.settings.listen

    @property
    def admin_address(self) -> Address | None:
        return self._admin.address if self._admin else None

    async def start(self) -> None:
        """Raises `SetupError`."""
        settings = self.settings
        self._open_stores(settings)
        self._use_dispatcher()
        self.server = Server(self._route_table(), self.registry.quotas, self.telemetry.refused)
        self.telemetry.unanswered = self.server.unanswered
        self.server.tls = self.runtime.listen_context
        try:
            if self.stores is not None:
                await self.stores.check()
            with ExitStack() as undo:
                open_ports = self._claim_ports(settings, self.runtime, undo)
                if settings.admin is not None:
                    self._admin = claim(settings.admin, "--admin", undo)
                    self._admin.serve(await self.telemetry.admin_server())
                undo.pop_all()
        except SetupError:
            await self.stop(delay=0, grace=0)
            raise
        if (fleet := self.runtime.fleet) is not None:
            with suppress(TimeoutError):
                async with asyncio.timeout(FLEET_WAIT):
                    await fleet.tried.wait()
        open_ports()
        self.telemetry.ready = True
        about: dict[str, object] = {
            "listen": str(self.address) if self._data else "off",
            "admin": str(self.admin_address or "off"),
        }
        if self.tcp is not None:
            about["tcp"] = [str(each.listen) for each in self.tcp.ports()]
        log.info("ready", extra={"fields": {**about, "version": __version__}})
        store = settings.deliveries.store
        if self.dispatcher is None and store and (stores.is_url(store) or os.path.exists(store)):
            fields = {"store": stores.shown(store)}
            log.warning("no route delivers from the store", extra={"fields": fields})

    def apply(self, wanted: Settings) -> list[str]:
        """Switches policy, or raises `SetupError`. Gives the keys that need a restart."""
        old = self.settings
        deliveries = wanted.deliveries
        if self.dispatcher is not None:
            deliveries = replace(deliveries, store=old.deliveries.store)
        listen = old.listen if self._data else wanted.listen
        # An address that stays open until a restart keeps the protection that it was given.
        tls = wanted.listen_tls if wanted.listen == listen else old.listen_tls
        settings = _fitted(
            replace(wanted, listen=listen, listen_tls=tls, admin=old.admin, deliveries=deliveries)
        )
        if wanted.listen != listen and may_lend_more(old, settings):
            raise SetupError(
                "listen has changed along with upstreams or routes, and the old address would "
                "lend out this policy's credentials: restart to apply both"
            )
        runtime = Runtime(settings, self.registry, self.telemetry.observer_for)
        with ExitStack() as undo:
            open_ports = self._claim_ports(settings, runtime, undo)
            self._open_stores(settings)  # the last step that can fail
            undo.pop_all()
        self.registry.commit()
        self.settings, self.runtime = settings, runtime
        self.telemetry.use(settings, runtime.routes, runtime.upstreams)
        self.telemetry.fleet = runtime.fleet
        self._use_dispatcher()
        self.server.routes, self.server.tls = self._route_table(), runtime.listen_context
        if self.stores is not None:
            self.stores.use(settings)
        open_ports()
        unchanged = {
            "listen": wanted.listen == listen,
            "admin": wanted.admin == old.admin,
            "deliveries.store": wanted.deliveries == deliveries,
        }
        return [key for key, same in unchanged.items() if not same]

    async def stop(self, delay: float, grace: float) -> None:
        """Unready at once, but serving for `delay`; then requests get `grace` to finish."""
        self.telemetry.ready = False
        self.server.draining = True
        await asyncio.sleep(delay)
        if self._data is not None:
            self._data.close()
        drains = [self.server.drain(grace)]
        if self.tcp is not None:
            drains.append(self.tcp.drain(grace))
        if self.dispatcher is not None:
            drains.append(self.dispatcher.stop_sending(grace))
        if self._api is not None:
            drains.append(self._api.drain(grace))
        ends_at = asyncio.get_running_loop().time() + grace
        await asyncio.gather(*drains)
        if self.dispatcher is not None:
            await self.dispatcher.close()
        if self.stores is not None:
            await self.stores.close(max(0, ends_at - asyncio.get_running_loop().time()))
        self.registry.close()
        if self.runtime.fleet is not None:
            await self.runtime.fleet.closed()
        if self._admin is not None:
            self._admin.close()
        await self.telemetry.close()

    def _route_table(self) -> RouteTable:
        routes = self.runtime.routes.values()
        return RouteTable(self.settings, [Destination(each, self._opener(each)) for each in routes])

    def _opener(self, route: Route) -> Opener | None:
        if wanted := route.policy.deduplicate:
            return self._stores.deduplicator(wanted.store)
        return self.dispatcher.opener(route) if self.dispatcher else None

    @cached_property
    def _stores(self) -> "Stores":
        from proxy.app.stores import Stores

        self.stores = Stores()
        self.telemetry.keys_work = self.stores.keys_work
        return self.stores

    def _open_stores(self, settings: Settings) -> None:
        for wanted in filter(None, (route.policy.deduplicate for route in settings.routes)):
            self._stores.open(wanted.store)
        deliveries = settings.deliveries
        is_needed = _delivers(settings) or deliveries.endpoints or deliveries.api_token
        if self.dispatcher is None and is_needed and deliveries.store is not None:
            from proxy.deliveries.dispatcher import Dispatcher

            self.dispatcher = Dispatcher(self._stores.open(deliveries.store), self.registry)
            self.telemetry.ask_store = self.dispatcher.status

    def _use_dispatcher(self) -> None:
        if self.dispatcher is None:
            return
        self.dispatcher.use(self.settings.deliveries, self.runtime.routes.values())
        self.telemetry.api = None
        if self.settings.deliveries.api_token:
            from proxy.deliveries.api.app import Api

            self.telemetry.api = self._api = self._api or Api(self.dispatcher)

    def _claim_ports(
        self, settings: Settings, runtime: Runtime, undo: ExitStack
    ) -> Callable[[], None]:
        """Gives the step that puts them to use, which cannot fail."""
        data, tcp = None, self.tcp
        if self._data is None and settings.upstreams:
            data = claim(settings.listen, "--listen", undo)
        if tcp is None and settings.tcp:
            from proxy.app.tcp import TcpPorts

            tcp = TcpPorts(self.registry.quotas)
        switch_tcp = tcp.prepare(settings, runtime.tcp_upstreams, undo) if tcp else None

        def commit() -> None:
            if data is not None:
                self._data = data
                data.serve(self.server)
            if tcp is not None and switch_tcp is not None:
                switch_tcp()
                self.tcp = tcp
                self.telemetry.use_tcp(tcp.ports())

        return commit


def _delivers(settings: Settings) -> bool:
    return any(route.policy.deliver for route in settings.routes)


def _fitted(settings: Settings) -> Settings:
    if not _delivers(settings):
        return settings
    from proxy.deliveries.schedule import fit_for_delivery

    return replace(settings, routes=tuple(map(fit_for_delivery, settings.routes)))
