"""The server behind a TCP service, at all of its addresses: getting a connection to it."""

import asyncio
from collections.abc import Callable
from functools import partial
from random import Random

from proxy.engine.upstream.addresses import Addresses
from proxy.engine.upstream.names import Resolver
from proxy.engine.upstream.probes import PATIENT_TIMEOUT, PROBE_TIMEOUT, pause
from proxy.engine.upstream.replica import Replica
from proxy.message.quota import Memory
from proxy.policy.outcome import Fault
from proxy.policy.settings import Address, TcpUrl, Url
from proxy.wire.net.dialling import DialError
from proxy.wire.tcp.endpoint import Endpoint
from proxy.wire.tcp.side import Side

Connected = tuple[Side, Endpoint]


class _Line:
    """The clients that wait for any address to come up."""

    def __init__(self) -> None:
        self.waiting = 0
        self._up = asyncio.Event()

    def reachable(self) -> None:
        self._up.set()
        self._up.clear()

    async def wait(self) -> None:
        self.waiting += 1
        try:
            await self._up.wait()
        finally:
            self.waiting -= 1


class TcpUpstream(Addresses[Endpoint]):
    def __init__(
        self, url: TcpUrl, resolver: Resolver | None, memory: Memory, random: Random
    ) -> None:
        self._line = line = _Line()
        endpoint_for = partial(Endpoint, url, lambda: line.waiting > 0)
        super().__init__(str(url), [Url(url.address)], endpoint_for, random, lambda _: resolver)
        self._new_side = partial(Side, memory, self._loop)
        # A cancel request comes on a new connection, perhaps encrypted, and must find the server
        # that runs its query. So PostgreSQL's connections all go to one address while that works.
        self._keeps_to_one = url.scheme == "postgresql"
        self._usual: Replica[Endpoint] | None = None

    def why_unready(self, replica: Replica[Endpoint]) -> str | None:
        return replica.endpoint.unready

    def is_at(self, address: Address) -> bool:
        return any(address in each.place for each in self.replicas)

    async def connect_when_ready(self, on_hold: Callable[[], object]) -> Connected:
        """Until it is cancelled. `on_hold` is called before each wait that a fault causes."""
        timeout = PROBE_TIMEOUT  # then the probes take over, which notice a recovery sooner
        while True:
            if self.down_since is not None:
                on_hold()
                self.tell_when_up(self._line)
                await self._line.wait()
                timeout = PATIENT_TIMEOUT  # its handshake may always be slow
            elif (replica := self._next()).unresolved:
                await self._first_lookup()
            else:
                try:
                    if fault := await replica.endpoint.confirm():
                        raise DialError(fault)
                    return await self._dial(replica, timeout)
                except DialError as error:
                    self._failed(replica, error.fault)
                    if error.fault is Fault.EXHAUSTED:
                        on_hold()
                        await asyncio.sleep(pause(self.random, quick=False))

    async def connect_now(self, cancels: bool) -> Connected:
        """To any address that accepts, ready or not. Raises `DialError`."""
        if self.replicas[0].unresolved and not self.replicas[0].down:
            await self._first_lookup()
        first, fault = self._usual if cancels else self._next(), Fault.DNS
        resolved = (each for each in self.replicas if not each.unresolved)
        for replica in sorted(resolved, key=lambda each: (_unreachable(each), each is not first)):
            is_last = _unreachable(replica)  # those after it are no likelier
            patient = self.sole is not None and not is_last
            try:
                return await self._dial(replica, PATIENT_TIMEOUT if patient else PROBE_TIMEOUT)
            except DialError as error:
                self._failed(replica, fault := error.fault)
            if is_last:
                break
        raise DialError(fault)

    def _next(self) -> Replica[Endpoint]:
        if not self._keeps_to_one:
            return self.choose()
        if self._usual is None or self._usual.down or self._usual not in self.replicas:
            self._usual = self.choose()
        return self._usual

    async def _dial(self, replica: Replica[Endpoint], timeout: float) -> Connected:
        endpoint = replica.endpoint
        replica.take(self._loop.time())
        try:
            side = await endpoint.dialer.dial(self._new_side, timeout)
        except BaseException:
            replica.free()
            raise

        def closed(_: object) -> None:
            replica.free()
            endpoint.count_open(-1)

        endpoint.count_open(1)
        side.closed.add_done_callback(closed)
        return side, endpoint

    def _failed(self, replica: Replica[Endpoint], fault: Fault) -> None:
        if fault is not Fault.EXHAUSTED:  # which says nothing about the server
            replica.count_failure(replica.endpoint.unready or fault.name.lower())
            replica.endpoint.doubt()
            self.unreachable(replica, fault)

    async def _first_lookup(self) -> None:
        (name,), ended = self.names.values(), asyncio.Event()
        withdraw = name.after_lookup(ended.set)
        try:
            await ended.wait()
        finally:
            withdraw()


def _unreachable(replica: Replica[Endpoint]) -> bool:
    return replica.down is not None and not replica.endpoint.unready
