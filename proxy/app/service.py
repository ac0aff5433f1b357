"""A running proxy. `run`, the demo and the tests all start this."""

import asyncio
import logging
import os
from collections.abc import Callable
from dataclasses import replace

from proxy import __version__
from proxy.app.runtime import Runtime, SetupError
from proxy.engine.quota import Quotas
from proxy.engine.route import Commons
from proxy.policy.settings import Address, Settings
from proxy.telemetry import Telemetry
from proxy.wire.intake import Destination, Intake
from proxy.wire.server import Server, bound_address, listen

log = logging.getLogger(__name__)


class Service:
    address: Address  # as bound, which matters where the port is 0
    admin_address: Address | None = None

    def __init__(self, settings: Settings) -> None:
        """Raises `SetupError`."""
        self.settings = settings
        self.commons = Commons(Quotas(settings.limits))
        self.telemetry = Telemetry(settings, self.commons)
        self.runtime = Runtime(settings, self.commons, self.telemetry.observer_for)
        self.telemetry.use(settings, self.runtime.routes, self.runtime.upstreams)
        self._listeners: list[asyncio.Server] = []

    async def start(self) -> None:
        """Raises `SetupError`."""
        settings = self.settings
        self.server = Server(self._intake(), self.commons.quotas, self.telemetry.refused)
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

    def apply(self, wanted: Settings) -> list[str]:
        """Switches policy, or raises `SetupError`. Gives the keys that need a restart."""
        old = self.settings
        store = replace(wanted.deliveries, store=old.deliveries.store)
        settings = replace(wanted, listen=old.listen, admin=old.admin, deliveries=store)
        if wanted.listen != old.listen and _credentials(wanted) - _credentials(old):
            raise SetupError("listen has changed and credentials were added: restart to apply both")
        runtime = Runtime(settings, self.commons, self.telemetry.observer_for, self.runtime)
        self.runtime.retire(runtime)
        self.settings, self.runtime = settings, runtime
        self.commons.quotas.apply(settings.limits)
        self.telemetry.use(settings, runtime.routes, runtime.upstreams)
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
        await self.server.drain(grace)
        self.runtime.retire(None)
        for listener in self._listeners[1:]:
            listener.close()
        await self.telemetry.close()

    def _intake(self) -> Intake:
        return Intake(self.settings, [Destination(each) for each in self.runtime.routes.values()])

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


def _credentials(settings: Settings) -> set[str]:
    return {each.name for each in settings.upstreams if each.set_headers or each.tls.cert_file}
