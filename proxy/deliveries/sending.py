"""One attempt at a stored request, through its route's gate and pool."""

import asyncio
import contextlib
from collections.abc import Callable

from proxy.deliveries.schedule import Result
from proxy.deliveries.signing import signature_fields
from proxy.deliveries.store import Due
from proxy.engine.attempt import Attempt
from proxy.engine.buffering import SMALL
from proxy.engine.exchange import Exchange
from proxy.engine.route import Route
from proxy.message.heads import Response
from proxy.message.stream import Broken
from proxy.policy.outcome import Fault, Stop
from proxy.policy.settings import Deliver, Field
from proxy.policy.signals import retry_after

QUEUES = (Stop.RATE_LIMIT, Stop.OVERLOADED)  # they say nothing about the upstream or the request


class Sending:
    def __init__(
        self, route: Route, deliver: Deliver, due: Due, clock: Callable[[], float]
    ) -> None:
        self._key = deliver.sign_with
        self._due = due
        self._clock = clock
        request = due.parcel.unpack(route.quotas)
        request.max_retries, request.stamp = 0, self._stamp
        self._exchange = Exchange(route, request)
        self._attempts = self._exchange.tries.attempts
        self._loop = route.loop

    @property
    def under_way(self) -> bool:
        """Whether the upstream may have seen it."""
        return any(attempt.sent for attempt in self._attempts)

    async def run(self) -> Result | None:
        """None if one of the route's own queues had no place for it."""
        exchange = self._exchange
        try:
            await exchange.run()
            if self._attempts:
                return await self._result_of(self._attempts[-1])
            record = exchange.record()
            return None if record.stop in QUEUES else Result(self._clock(), 0, error=record.error)
        finally:
            exchange.close()

    async def _result_of(self, attempt: Attempt) -> Result:
        """Read off the attempt, since what the exchange returns may be the proxy's own answer."""
        response, fault, now = attempt.response, attempt.fault, self._clock()
        loop_now = self._loop.time()
        at = now - (loop_now - attempt.started_at)
        duration = (attempt.ended_at or loop_now) - attempt.started_at
        if response is not None and response.status < 300:
            fault = await _see_through(attempt, response)
        if response is None or fault is not None:
            return Result(at, duration, error=(fault or Fault.RESET).label)
        return Result(
            at, duration, response.status, None, retry_after(response.headers.all, now) or 0
        )

    def _stamp(self) -> list[Field]:
        parcel, earlier = self._due.parcel, self._due.progress.attempts
        fields = [(b"Retry-Attempt", b"%d" % earlier)] if earlier else []
        if self._key is not None:
            fields += signature_fields(self._key, parcel.id, self._clock(), parcel.body)
        return fields


async def _see_through(attempt: Attempt, response: Response) -> Fault | None:
    """An upstream may say 2xx before it has read the body, and closing now would cut that short."""
    heard = 0
    try:
        async with asyncio.timeout(attempt.timeout.attempt):
            with contextlib.suppress(Broken):
                while response.stream is not None and (data := await response.stream.read()):
                    heard += len(data)
                    if heard > SMALL and attempt.written_at is not None:
                        break
            if response.upload is not None:
                await asyncio.wait([response.upload])
    except TimeoutError:
        return Fault.STALLED if attempt.written_at is None else None
    return None
