"""The ports of the `tcp` services, through reloads and the drain."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import ExitStack

from proxy.app.listeners import claim
from proxy.message.quota import Quotas
from proxy.policy.settings import Address, Settings, TcpUrl
from proxy.wire.net.listening import Listener
from proxy.wire.tcp.port import TcpPort
from proxy.wire.tcp.upstream import TcpUpstream

# A port lasts for as long as its `listen` does. The number tells apart those that ask for port 0.
Key = tuple[Address, int]


class TcpPorts:
    def __init__(self, quotas: Quotas) -> None:
        self._quotas = quotas
        self._open: dict[Key, tuple[Listener, TcpPort]] = {}
        self._relays: set[asyncio.Task[None]] = set()  # those of removed services too

    def ports(self) -> list[TcpPort]:
        return [port for _, port in self._open.values()]

    def prepare(
        self, policy: Settings, upstreams: Mapping[TcpUrl, TcpUpstream], undo: ExitStack
    ) -> Callable[[], None]:
        """Claims the new addresses, or raises `SetupError`. Gives the step that switches over."""
        wanted: dict[Key, tuple[Listener, TcpPort]] = {}
        for index, service in enumerate(policy.tcp):
            key = service.listen, sum(address == service.listen for address, _ in wanted)
            if key in self._open:
                wanted[key] = self._open[key]
            else:
                listener = claim(service.listen, f"tcp[{index}].listen", undo)
                wanted[key] = listener, TcpPort(listener.address, self._quotas, self._relays)

        def commit() -> None:
            for key in self._open.keys() - wanted.keys():
                self._open[key][0].close()
            for service, (key, (listener, port)) in zip(policy.tcp, wanted.items(), strict=True):
                port.use(service, upstreams[service.upstream], policy.log)
                if key not in self._open:
                    listener.serve(port)
            self._open = wanted

        return commit

    async def drain(self, grace: float) -> None:
        """A quiet connection may be in a transaction, so it gets as long as a busy one."""
        for listener, _ in self._open.values():
            listener.close()
        await asyncio.sleep(0.01)  # for connections that were accepted but not yet set up
        if self._relays:
            _, unfinished = await asyncio.wait(self._relays, timeout=grace)
            for relay in unfinished:
                relay.cancel()
            await asyncio.gather(*unfinished, return_exceptions=True)
