"""What all the callers' connections to the data port share."""

import asyncio
from collections import OrderedDict
from collections.abc import Callable

from proxy.message.quota import Quotas
from proxy.wire.http1.heads import HeadReader
from proxy.wire.intake import Intake
from proxy.wire.net.channel import Channel
from proxy.wire.outbox import outbox_of

# A head cannot be passed on in parts. A small one is always read, and a larger one only once there
# is room for all of it, or heads that are half read could fill the memory for good.
ALWAYS_ROOM_FOR = 64  # large heads, so that bodies can never shut them out
MOST_IN_LINE = 4096


class Port:
    def __init__(
        self, intake: Intake, quotas: Quotas, on_refusal: Callable[[int, str], None]
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.quotas = quotas
        self.outbox = outbox_of(self.loop)
        self.on_refusal = on_refusal
        self.connections: set[Channel] = set()
        self.turned_away: set[Channel] = set()  # those of them that are past the limit
        self.large_heads = LargeHeads(quotas)
        self.draining = False  # every response says `Connection: close`
        self.intake = intake  # a reload replaces it, for requests from then on
        self.heads = HeadReader(quotas)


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
