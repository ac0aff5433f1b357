"""An upstream address with no socket, so that the real engine can run on a virtual clock."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from proxy.engine.attempt import Attempt
from proxy.engine.upstream.connections import Connections, Link
from proxy.engine.upstream.replica import Place
from proxy.message.headers import Headers
from proxy.message.heads import Request
from proxy.policy.outcome import Fault
from proxy.policy.settings import Upstream


def make_request(method: str, path: str, headers: dict[str, str] | None = None) -> Request:
    packed = Headers.of_text(headers or {})
    request = Request(method, path, packed, packed.get("host"))
    request.path = path.partition("?")[0]
    return request


USUAL = Upstream("model", ())


class ModelServer(NamedTuple):
    """`receive` gets each attempt that arrives, and ends it, later, with `answer` or `fail`."""

    receive: Callable[[Attempt], object]
    listening: Callable[[], bool] = lambda: True


class ModelEndpoint(Connections):
    """Connecting takes no time. With several servers, it is a TCP balancer before them."""

    def __init__(
        self,
        *servers: ModelServer,
        balance: Callable[[Attempt], int] = lambda _: 0,
        upstream: Upstream = USUAL,
        nearby: bool = True,
    ) -> None:
        super().__init__(upstream, nearby)
        self._servers = servers
        self._balance = balance

    def dial_and_send(self, attempt: Attempt) -> None:
        server = self._servers[self._balance(attempt)]
        if server.listening():
            self.send_on_new(ModelLink(self, server), attempt)
        else:
            self.loop.call_soon(attempt.fail, Fault.REFUSED)

    async def probe(self, timeout: float) -> Fault | None:
        return None if any(each.listening() for each in self._servers) else Fault.REFUSED


@dataclass
class ModelResolver:
    places: Sequence[Place]

    async def look_up(self) -> bool:
        return True


class ModelLink(Link):
    """Each attempt holds it as a permit, which is how it learns of that attempt's end."""

    _attempt: Attempt

    def __init__(self, pool: Connections, server: ModelServer) -> None:
        super().__init__(pool)
        self._receive = server.receive
        self.is_closing = lambda: self not in pool.open or not server.listening()
        pool.open.add(self)

    def send(self, attempt: Attempt) -> None:
        self.uses += 1
        self._attempt = attempt
        attempt.sent, attempt.link = True, self
        attempt.hold(self)
        attempt.written()
        self._receive(attempt)

    def free(self) -> None:
        answered = self._attempt.response is not None and not self.is_closing()
        if not (answered and self.rest(self.pool.loop.time(), self.pool.idle_limit)):
            self.abort()

    def abort(self) -> None:
        self.pool.idle.pop(self, None)
        self.pool.open.discard(self)
