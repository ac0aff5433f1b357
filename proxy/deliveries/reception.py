"""Taking a delivery in, from a route or from the API: its body is read whole, and then stored."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import nullcontext

from proxy.deliveries.lanes import Lanes
from proxy.deliveries.parcels import parcel_of
from proxy.deliveries.reports import Reports
from proxy.message.heads import Request
from proxy.message.quota import Quota
from proxy.policy.admission import Refused
from proxy.policy.outcome import Fault
from proxy.policy.settings import MIB
from proxy.store.database import StoreError
from proxy.store.identity import host_name_of, identify
from proxy.store.records import Addition, Declined, LaneId
from proxy.store.store import Store

LARGEST_BODY = 10 * MIB
LARGE, LARGE_SHARE = MIB, 0.75  # large bodies leave some of the memory to small ones

TOO_LARGE = 413, "A delivery's body may be no larger than 10 MiB."
NO_MEMORY = 503, "Too many bodies are being received at once."
UNUSABLE = 503, "The delivery store cannot be used just now."
DECLINED = {
    Declined.KEY_REUSED: (422, "This Idempotency-Key was used for a different request."),
    Declined.MAX_SIZE: (503, "The delivery store has reached deliveries.max_size."),
    Declined.DISK_FULL: (503, "The delivery store's disk is full."),
    Declined.NO_ENDPOINT: (404, "There is no such endpoint."),
    Declined.DISABLED: (409, "The endpoint has answered 410, and is disabled until the next PUT."),
    Declined.NO_DELIVERY: (404, "There is no such delivery."),
    Declined.NO_REQUEST: (409, "It was delivered, and a route's request is not kept after that."),
}


class Reception:
    def __init__(self, store: Store, lanes: Lanes, reports: Reports) -> None:
        self.memory = Quota(0)  # for the bodies that are being taken in
        self._store, self._lanes, self._reports = store, lanes, reports
        self._loop = asyncio.get_running_loop()

    async def accept(
        self, lane: LaneId, request: Request, chunks: AsyncIterator[bytes], idle: float | None
    ) -> str:
        """Gives its id once it is stored. Raises `Refused`.

        `idle` is how long the body may pause. One that has come whole needs no such limit.
        """
        body = bytearray()
        try:
            await self._read(chunks, body, idle)
            identity = identify(lane.route, lane.endpoint or host_name_of(request), request, body)
            outcome = await self._store.add(Addition(lane, parcel_of(request, body), identity))
        except StoreError as error:
            raise self._refusal(*UNUSABLE, error) from None
        finally:
            self.memory.give_back(len(body))
        if isinstance(outcome, Declined):
            raise self._refusal(*DECLINED[outcome])
        self._lanes.due(lane)
        return outcome

    def _refusal(self, status: int, detail: str, cause: StoreError | None = None) -> Refused:
        if status == 503:
            self._reports.refuse(detail, cause)
        return Refused(status, detail)

    async def _read(
        self, chunks: AsyncIterator[bytes], body: bytearray, idle: float | None
    ) -> None:
        try:
            async with asyncio.timeout(idle) if idle else nullcontext() as silence:
                async for chunk in chunks:
                    check_size(size := len(body) + len(chunk))
                    if not self.memory.take(len(chunk), LARGE_SHARE if size > LARGE else 1):
                        raise Refused(*NO_MEMORY)
                    body += chunk
                    if silence and idle:
                        silence.reschedule(self._loop.time() + idle)
        except TimeoutError:
            raise Refused(Fault.CALLER_STALLED.status, Fault.CALLER_STALLED.detail) from None


def check_size(size: int | None) -> None:
    if size is not None and size > LARGEST_BODY:
        raise Refused(*TOO_LARGE)
