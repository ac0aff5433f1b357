"""The data port: it ends connections that have gone quiet, and drains."""

import asyncio
from collections.abc import Callable
from typing import cast

from proxy.engine.quota import Quotas
from proxy.policy.admission import Refused
from proxy.policy.settings import Address
from proxy.wire.caller import CallerConnection
from proxy.wire.intake import Intake
from proxy.wire.net.listening import Listener
from proxy.wire.port import Port

SWEEP = 1.0
KEEP_ALIVE = 3600.0  # longer than callers keep theirs, so that they never race our close
LAST_CALL = 0.5  # a request may be on its way over a connection that looks idle


async def listen(factory: Callable[[], asyncio.Protocol], address: Address) -> Listener:
    """Raises OSError."""
    listener = Listener(address)
    listener.serve(factory)
    return listener


def bound_address(listener: Listener) -> Address:
    return listener.address


class Server(Port):
    def __init__(
        self, intake: Intake, quotas: Quotas, on_refusal: Callable[[int, str], None]
    ) -> None:
        super().__init__(intake, quotas, on_refusal)
        self._sweeper = self._loop.call_later(SWEEP, self._sweep)

    def __call__(self) -> CallerConnection:
        return CallerConnection(self, self._loop)

    @property
    def callers(self) -> list[CallerConnection]:
        return cast(list[CallerConnection], self.connections)

    async def drain(self, grace: float) -> None:
        """Lets requests finish, uploads included, which aiohttp's own shutdown would stall."""
        self.draining = True
        self._sweeper.cancel()
        began = self._loop.time()
        await asyncio.sleep(0.01)  # for connections that were accepted but not yet set up
        while self.callers and (waited := self._loop.time() - began) < grace:
            for caller in self.callers if waited >= LAST_CALL else ():
                if caller.between_requests and not caller.partial_head:
                    caller.close()
            await asyncio.sleep(0.02)
        for caller in self.callers:
            caller.reset()
        while self.callers:
            await asyncio.sleep(0.001)

    def _sweep(self) -> None:
        self._sweeper = self._loop.call_later(SWEEP, self._sweep)
        for caller in self.callers:
            if caller.between_requests:
                caller.quiet_for += SWEEP
                caller.head_pending_for += SWEEP if caller.partial_head else 0
                if caller.head_pending_for > self.intake.head_timeout:
                    caller.refuse(Refused(408, "The request's head did not arrive in time."))
                elif caller.quiet_for > KEEP_ALIVE:
                    caller.close()
