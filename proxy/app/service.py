"""A running proxy. `run`, the demo and the tests all start this."""

import asyncio
import logging
import os
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from proxy import __version__
from proxy.app.runtime import Runtime, SetupError
from proxy.config.credentials import may_lend_more
from proxy.engine.registry import Registry
from proxy.policy.settings import Address, Settings
from proxy.telemetry import Telemetry
from proxy.wire.intake import Destination, Intake
from proxy.wire.server import Server, bound_address, listen

if TYPE_CHECKING:
    from proxy.deliveries.dispatcher import Dispatcher

log = logging.getLogger(__name__)


class Service:
    address: Address  # as bound, which matters where the port is 0
    admin_address: Address | None = None
    dispatcher: "Dispatcher | None" = None  # from the first policy with `deliver` until the end

    def __init__(self, settings: Settings) -> None:
        """Raises `SetupError`."""
        self.settings = settings = _fitted(settings)
        self.registry = Registry(settings.limits)
        self.telemetry = Telemetry(settings, self.registry)
        self.runtime = Runtime(settings, self.registry, self.telemetry.observer_for)
        self.registry.commit()
        self.telemetry.use(settings, self.runtime.routes, self.runtime.upstreams)
        self._listeners: list[asyncio.Server] = []

    async def start(self) -> None:
        """Raises `SetupError`."""
        settings = self.settings
        self._open_store(settings)
        self._use_dispatcher()
        self.server = Server(self._intake(), self.registry.quotas, self.telemetry.refused)
        try:
            self.address = await self._listen("listen", self.server, settings.listen)
            if settings.admin is not None:
                admin = await self.telemetry.admin_server()
                self.admin_address = await self._listen("admin", admin, settings.admin)
        except SetupError:
            await self.stop(delay=0, grace=0)
            raise
        self.telemetry.ready = True
        about = {"listen": str(self.address), "admin": str(self.admin_address or "off")}
        log.info("ready", extra={"fields": {**about, "version": __version__}})
        store = settings.deliveries.store
        if self.dispatcher is None and store is not None and os.path.exists(store):
            log.warning("no route delivers from the store", extra={"fields": {"store": store}})

    def apply(self, wanted: Settings) -> list[str]:
        """Switches policy, or raises `SetupError`. Gives the keys that need a restart."""
        old = self.settings
        store = wanted.deliveries
        if self.dispatcher is not None:
            store = replace(store, store=old.deliveries.store)
        settings = _fitted(replace(wanted, listen=old.listen, admin=old.admin, deliveries=store))
        if wanted.listen != old.listen and may_lend_more(old, settings):
            raise SetupError(
                "listen has changed along with upstreams or routes, and the old address would "
                "lend out this policy's credentials: restart to apply both"
            )
        runtime = Runtime(settings, self.registry, self.telemetry.observer_for)
        self._open_store(settings)  # the last step that can fail
        self.registry.commit()
        self.settings, self.runtime = settings, runtime
        self.telemetry.use(settings, runtime.routes, runtime.upstreams)
        self._use_dispatcher()
        self.server.use(self._intake())
        unchanged = {
            "listen": wanted.listen == old.listen,
            "admin": wanted.admin == old.admin,
            "deliveries.store": wanted.deliveries == store,
        }
        return [key for key, same in unchanged.items() if not same]

    async def stop(self, delay: float, grace: float) -> None:
        """Unready at once, but serving for `delay`; then requests get `grace` to finish."""
        self.telemetry.ready = False
        self.server.draining = True
        await asyncio.sleep(delay)
        for listener in self._listeners[:1]:
            listener.close()
        if self.dispatcher is None:
            await self.server.drain(grace)
        else:
            await asyncio.gather(self.server.drain(grace), self.dispatcher.stop_sending(grace))
            await self.dispatcher.close()
        self.registry.close()
        for listener in self._listeners[1:]:
            listener.close()
        await self.telemetry.close()

    def _intake(self) -> Intake:
        dispatcher = self.dispatcher
        destinations = [
            Destination(route, dispatcher.opener(route) if dispatcher else None)
            for route in self.runtime.routes.values()
        ]
        return Intake(self.settings, destinations)

    def _open_store(self, settings: Settings) -> None:
        if self.dispatcher is not None or not _delivers(settings):
            return
        from proxy.deliveries.dispatcher import Dispatcher
        from proxy.deliveries.file import StoreError

        try:
            self.dispatcher = Dispatcher(settings.deliveries)
        except StoreError as error:
            raise SetupError(str(error)) from None
        self.telemetry.deliveries = self.dispatcher.backlogs

    def _use_dispatcher(self) -> None:
        if self.dispatcher is not None:
            settings = self.settings
            self.dispatcher.use(settings.deliveries, settings.limits, self.runtime.routes.values())

    async def _listen(
        self, key: str, factory: Callable[[], asyncio.Protocol], address: Address
    ) -> Address:
        try:
            self._listeners.append(await listen(factory, address))
        except OSError as error:
            known = error.errno is not None and error.errno > 0
            cause = os.strerror(error.errno or 0) if known else error.strerror or str(error)
            raise SetupError(
                f"cannot listen on {address}: {cause}; choose another address with --{key}"
            ) from None
        return bound_address(self._listeners[-1])


def _delivers(settings: Settings) -> bool:
    return any(route.policy.deliver for route in settings.routes)


def _fitted(settings: Settings) -> Settings:
    if not _delivers(settings):
        return settings
    from proxy.deliveries.schedule import fit_for_delivery

    return replace(settings, routes=tuple(map(fit_for_delivery, settings.routes)))
