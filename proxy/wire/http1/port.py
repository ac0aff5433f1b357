"""What only HTTP/1 needs of the data port."""

from collections import OrderedDict
from collections.abc import Callable

from proxy.message.quota import Quotas
from proxy.wire import port
from proxy.wire.http1.heads import HeadReader
from proxy.wire.net.channel import Channel
from proxy.wire.routing import RouteTable

# A head cannot be passed on in parts. A small one is always read, and a larger one only once there
# is room for all of it, or heads that are half read could fill the memory for good.
ALWAYS_ROOM_FOR = 64  # large heads, so that bodies can never shut them out
MOST_IN_LINE = 4096


class Port(port.Port):
    def __init__(self, routes: RouteTable, quotas: Quotas, on_refusal: port.OnRefusal) -> None:
        super().__init__(routes, quotas, on_refusal)
        self.turned_away: set[Channel] = set()  # the connections that are past the limit
        self.large_heads = LargeHeads(quotas)
        self.heads = HeadReader(quotas)

    def switch_to_http2(self, former: Channel, scheme: str, peer: str | None, data: bytes) -> None:
        """Takes over the connection. `data` is all that has come on it."""
        raise NotImplementedError


class LargeHeads:
    """The line for room. Whoever is let in takes `limits.header_size` of memory at once."""

    def __init__(self, quotas: Quotas) -> None:
        self._quotas = quotas
        self._admitted: set[object] = set()
        self._line: OrderedDict[object, Callable[[], None]] = OrderedDict()

    def join(self, caller: object, let_in: Callable[[], None]) -> bool:
        """False if the line is full. `let_in` may be called at once."""
        if len(self._line) >= MOST_IN_LINE:
            return False
        self._line[caller] = let_in
        self.advance()
        return True

    def leave(self, caller: object) -> None:
        """Its request has ended, or it has."""
        self._line.pop(caller, None)
        self._admitted.discard(caller)
        self.advance()

    def advance(self) -> None:
        memory, size = self._quotas.memory, self._quotas.limits.header_size
        while self._line:
            if memory.used + size > memory.limit and len(self._admitted) >= ALWAYS_ROOM_FOR:
                return
            caller, let_in = self._line.popitem(last=False)
            self._admitted.add(caller)
            let_in()
