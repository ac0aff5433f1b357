"""One client's wait for a connection to the server."""

import asyncio
from enum import StrEnum, auto

from proxy.message.quota import Quota
from proxy.policy.settings import Address, TcpService
from proxy.wire.net.channel import reset
from proxy.wire.net.dialling import DialError
from proxy.wire.net.unread import has_news
from proxy.wire.tcp.readiness import is_cancel_request
from proxy.wire.tcp.side import Side
from proxy.wire.tcp.upstream import Connected, TcpUpstream


class Outcome(StrEnum):
    OK = auto()
    SAVED = auto()  # held until the server was ready
    UNREADY = auto()  # passed to a server that was not ready, to get its error
    FAILED = auto()
    CALLER_LEFT = auto()


class Hold:
    def __init__(
        self, client: Side, service: TcpService, upstream: TcpUpstream, waiting: Quota
    ) -> None:
        self.outcome = Outcome.FAILED
        self.stop: str | None = None  # what ended the wait, if the server did not
        self.error: str | None = None
        self.seconds = 0.0
        self.is_held = False  # now, with a place in `waiting`
        self._client = client
        self._service = service
        self._upstream = upstream
        self._waiting = waiting
        self._clock = asyncio.get_running_loop().time
        self._met_fault = False
        self._cancels = False
        self._limit: asyncio.Timeout | None = None  # set during the wait

    async def connect(self) -> Connected | None:
        began = self._clock()
        try:
            connected = await self._connect()
        except DialError as error:
            self.error = error.fault.name.lower()
            return None
        finally:
            self.seconds = self._clock() - began if self._met_fault else 0
        if self._has_left:
            if connected is not None:
                reset(connected[0].transport)
            self.outcome, self.stop = Outcome.CALLER_LEFT, None
            return None
        if connected is not None:
            self.outcome = Outcome.SAVED if self._met_fault else Outcome.OK
            if self.stop and (unready := connected[1].unready):
                self.outcome, self.error = Outcome.UNREADY, unready
        return connected

    @property
    def _has_left(self) -> bool:
        """A held client that has closed may send its write again, so this copy must be dropped.

        A half-close looks the same. So a client that was never held is passed on in any case.
        """
        if not self._met_fault:
            return False
        transport = self._client.transport
        if self._client.ended.done() or transport.is_closing():
            return True
        return has_news(transport, only_a_close=True)  # behind more than we were willing to read

    async def _connect(self) -> Connected | None:
        own = self._client.transport.get_extra_info("sockname")
        if isinstance(own, tuple) and self._upstream.is_at(Address(*own[:2])):
            self.error = "loop"  # the upstream's name leads back here
            return None
        if self._service.max_wait and (connected := await self._wait()):
            return connected
        return None if self._has_left else await self._upstream.connect_now(self._cancels)

    async def _wait(self) -> Connected | None:
        try:
            async with asyncio.timeout(self._service.max_wait) as self._limit:
                url, client = self._service.upstream, self._client
                self._cancels = await is_cancel_request(url, client.first_bytes)
                if self._cancels:  # a server that is shutting down still runs its query
                    return None
                return await self._upstream.connect_when_ready(self._on_hold)
        except TimeoutError:
            self.stop = self.stop or "max_wait"
            return None
        finally:
            self._waiting.give_back(self.is_held)
            self._limit, self.is_held = None, False

    def _on_hold(self) -> None:
        if self._met_fault:
            return
        self._met_fault = True
        self.is_held = self._waiting.take(1)
        if self.is_held:
            self._client.ended.add_done_callback(self._end_wait)
        else:
            self.stop = "overloaded"
            self._end_wait()

    def _end_wait(self, _: object = None) -> None:
        if self._limit is not None and not self._limit.expired():
            self._limit.reschedule(self._clock())
