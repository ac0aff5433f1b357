"""An upstream address with no socket, so that the real engine can run on a virtual clock."""

import asyncio
from collections.abc import Callable

from multidict import CIMultiDict

from proxy.engine.attempt import Attempt
from proxy.engine.message import Request, encode
from proxy.policy.outcome import Fault


def make_request(method: str, path: str, headers: dict[str, str] | None = None) -> Request:
    fields = [(encode(name), encode(value)) for name, value in (headers or {}).items()]
    request = Request(method, path, path.partition("?")[0], fields, CIMultiDict(headers or {}))
    request.host = request.headers.get("host")
    return request


class ModelEndpoint:
    """`receive` gets each attempt that arrives, and ends it, later, with `answer` or `fail`."""

    nearby = True
    connections = (0, 0)

    def __init__(
        self, receive: Callable[[Attempt], object], listening: Callable[[], bool] = lambda: True
    ) -> None:
        self._receive = receive
        self._listening = listening

    def send(self, attempt: Attempt) -> None:
        if not self._listening():
            asyncio.get_running_loop().call_soon(attempt.fail, Fault.REFUSED)
            return
        attempt.sent = True
        attempt.written()
        self._receive(attempt)

    async def probe(self) -> Fault | None:
        return None if self._listening() else Fault.REFUSED

    def retire(self) -> None:
        """It keeps no connections."""
