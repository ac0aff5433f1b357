"""What all the callers' connections to the data port share."""

from collections.abc import Callable
from typing import Any, NoReturn

from aiohttp import web

from proxy.engine.quota import Quotas
from proxy.wire.intake import Intake
from proxy.wire.outbox import Outbox


def _unused(request: Any) -> NoReturn:
    raise AssertionError("CallerConnection answers requests itself")


class Port(web.Server):
    """Its base class keeps the list of connections, which aiohttp's handlers report to."""

    def __init__(
        self, intake: Intake, quotas: Quotas, on_refusal: Callable[[int, str], None]
    ) -> None:
        super().__init__(_unused, handler_cancellation=True)
        self.quotas = quotas
        self.outbox = Outbox()
        self.on_refusal = on_refusal
        self.draining = False  # every response says `Connection: close`
        self.use(intake)

    def use(self, intake: Intake) -> None:
        """For requests from now on."""
        self.intake = intake
        self.head_limit = intake.settings.limits.header_size
