"""Sending to URLs that are known only at run time, and that may come from strangers."""

import asyncio
import ssl
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TypeVar

from proxy.engine.attempt import Attempt
from proxy.engine.lag import within
from proxy.engine.upstream.replica import Replica
from proxy.message.heads import Request
from proxy.message.quota import Quotas
from proxy.policy.networks import may_dial
from proxy.policy.no_proxy import is_excepted
from proxy.policy.outcome import Fault
from proxy.policy.settings import Address, Endpoints, Field, Timeout, Tls, Upstream, Url
from proxy.wire.net import names
from proxy.wire.net.dialling import Dialer, DialError
from proxy.wire.net.tls import ONLY_HTTP1, client_context
from proxy.wire.pool import Pool

P = TypeVar("P", bound=asyncio.BaseProtocol)

MOST_ORIGINS = 128  # whose connections are kept for a next request
LONGEST_CONNECT = 10.0
_AS_WRITTEN = Upstream("", (), "preserve", forwarded_headers=False, pool_idle=5, protocol="http1")


class UrlClient:
    def __init__(self, settings: Endpoints, quotas: Quotas, guarded: bool) -> None:
        """If `guarded`, it dials only public addresses and `allow_networks`."""
        self.quotas = quotas
        self._settings, self._guarded = settings, guarded
        self._loop = asyncio.get_running_loop()
        self._timeout = Timeout(min(LONGEST_CONNECT, settings.timeout), settings.timeout)
        self._origins: OrderedDict[Url, Replica[Pool]] = OrderedDict()

    def send(self, origin: Url, request: Request, fields: Sequence[Field]) -> Attempt:
        """Starts one attempt, which the caller must close."""
        if (replica := self._origins.get(origin)) is None:
            context, place = self._context if origin.secure else None, (origin.address,)
            dialer = _CheckingDialer(origin, self._settings, self._guarded, context)
            pool = Pool(_AS_WRITTEN, context, self.quotas, origin, place, dialer)
            replica = self._origins[origin] = Replica(origin, place, pool)
            if len(self._origins) > MOST_ORIGINS:
                self._origins.popitem(last=False)[1].endpoint.retire()
        self._origins.move_to_end(origin)
        attempt = Attempt(self._loop, request, self._timeout, replica, (), cautious=True)
        attempt.add_fields(fields)
        replica.endpoint.send(attempt)
        return attempt

    @cached_property
    def _context(self) -> ssl.SSLContext:
        return client_context(Tls())


class _CheckingDialer(Dialer):
    """It looks the name up for each connection, and dials only addresses that it has judged.

    A forward proxy is given such an address too, as its own lookup might find another.
    """

    def __init__(
        self, origin: Url, settings: Endpoints, guarded: bool, context: ssl.SSLContext | None
    ) -> None:
        super().__init__(origin, (), None, context)
        self._origin, self._settings, self._guarded = origin, settings, guarded

    async def dial(
        self, protocol: Callable[[], P], timeout: float | None, offer: Sequence[str] = ONLY_HTTP1
    ) -> P:
        try:
            async with within(timeout):
                *firsts, last = await self._ways()
                for dialer in firsts:
                    try:
                        return await dialer.dial(protocol, timeout and timeout / 2, offer)
                    except DialError:
                        continue
                return await last.dial(protocol, None, offer)
        except TimeoutError:
            raise DialError(Fault.CONNECT_TIMEOUT) from None

    async def _ways(self) -> list[Dialer]:
        origin, settings, name = self._origin, self._settings, self._origin.address
        hosts = await names.addresses_of(name.host) if names.is_name(name) else [name.host]
        if not hosts:
            raise DialError(Fault.DNS)
        if self._guarded:
            hosts = [each for each in hosts if may_dial(each, settings.allow_networks)]
        if not hosts:
            raise DialError(Fault.PROHIBITED)
        place = tuple(Address(each, name.port) for each in hosts)
        excepted = is_excepted(name.host.removesuffix("."), settings.no_proxy)
        if settings.proxy is None or not origin.secure or excepted:
            return [Dialer(origin, place, None, self._context)]
        # NO_PROXY covers the addresses too: to the proxy, loopback would be its own machine.
        proxies = (None if is_excepted(x, settings.no_proxy) else settings.proxy for x in hosts)
        urls = (replace(origin, address=x, proxy=y) for x, y in zip(place, proxies, strict=True))
        return [Dialer(url, (url.address,), name.host, self._context) for url in urls]
