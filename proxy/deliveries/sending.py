"""One attempt at a claimed delivery: what is the same for routes and for endpoints."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence

from proxy.deliveries.parcels import StoredBody, is_damaged, request_of
from proxy.deliveries.signing import Signatures
from proxy.engine.attempt import Attempt
from proxy.engine.buffering import SMALL
from proxy.message.headers import encode
from proxy.message.heads import Request, Response
from proxy.message.quota import Quotas
from proxy.message.stream import Broken
from proxy.message.text import text_of
from proxy.policy.outcome import Fault
from proxy.policy.settings import KIB, MIB, Field
from proxy.policy.signals import retry_after
from proxy.store.records import Claimed, Result
from proxy.store.store import Store

# In SQLite, an attempt's row that passes 1,002 bytes takes a further page of 4 KiB.
ANSWER_KEPT = 900
ANSWER_READ = 4 * KIB  # more than is kept, as it may be compressed or have secrets to hide
SIGNED_AT_ONCE = MIB  # SQLite walks through a body from its start to find each piece
ANSWER_PATIENCE = 1.0  # for the text of a refusal
SHORTEST_SECRET = 8  # a shorter value would be found in any text


class Sending(ABC):
    damaged = False

    def __init__(
        self, store: Store, quotas: Quotas, claimed: Claimed, keys: Sequence[bytes]
    ) -> None:
        self._store, self._quotas, self._claimed, self._keys = store, quotas, claimed, keys
        self._attempts: Sequence[Attempt] = ()
        self._signatures: Signatures | None = None

    @property
    def under_way(self) -> bool:
        """Whether the receiver may have seen it."""
        return any(attempt.sent for attempt in self._attempts)

    async def run(self) -> Result | None:
        """None if it has not had its chance, which says nothing about the receiver."""
        parcel = self._claimed.parcel
        if is_damaged(parcel):
            self.damaged = True
            return None
        if parcel.body is not None:
            return await self._send(request_of(parcel, None, self._quotas))
        pieces = StoredBody(self._store, self._claimed, self._quotas)
        result = None
        with contextlib.suppress(Broken):
            if self._keys:  # the signature goes before the body, which is therefore read twice
                self._signatures = Signatures(self._keys, parcel.id, time.time())
                while piece := await pieces.read_piece(SIGNED_AT_ONCE):
                    self._signatures.update(piece)
                pieces = StoredBody(self._store, self._claimed, self._quotas)
            result = await self._send(request_of(parcel, pieces, self._quotas))
        self.damaged = pieces.damaged
        return None if pieces.damaged or pieces.unreadable else result

    @abstractmethod
    async def _send(self, request: Request) -> Result | None: ...

    def _stamp(self) -> list[Field]:
        parcel, earlier = self._claimed.parcel, self._claimed.progress.attempts
        signatures = self._signatures
        if self._keys and parcel.body is not None:
            signatures = Signatures(self._keys, parcel.id, time.time())
            signatures.update(parcel.body)
        fields = [(b"Retry-Attempt", b"%d" % earlier)] if earlier else []
        return fields + (signatures.fields() if signatures else [])


def secrets_in(query: str) -> list[bytes]:
    """Any parameter of a URL may be a token."""
    pairs = filter(None, query.split("&"))
    return [encode(part) for pair in pairs for part in (pair, pair.partition("=")[2])]


async def result_of(attempt: Attempt, secrets: Iterable[bytes]) -> Result:
    """A status stands, whatever becomes of its body. `secrets` are hidden if it echoes them."""
    response, now, loop_now = attempt.response or attempt.broken, time.time(), attempt.loop.time()
    at = now - (loop_now - attempt.started_at)
    duration = (attempt.ended_at or loop_now) - attempt.started_at
    if response is None:
        return Result(at, duration, error=(attempt.fault or Fault.RESET).label)
    if (response.stream or response.upload) and not await _read_to_end(attempt, response):
        return Result(at, duration, error=Fault.STALLED.label)
    answer = (await text_of(response) or "")[:SMALL].encode()
    for secret in secrets:
        for part in (secret, *secret.split()):
            if len(part) >= SHORTEST_SECRET:
                answer = answer.replace(part, b"(hidden)")
    answer = answer[:ANSWER_KEPT].decode(errors="ignore").encode()
    wait = retry_after(response.headers.all, now) if response.status >= 300 else None
    return Result(at, duration, response.status, None, wait or 0, answer)


async def _read_to_end(attempt: Attempt, response: Response) -> bool:
    """A receiver may say 2xx before it has read the body, and closing now would cut that short.

    False if it then stops reading.
    """
    accepted, heard = 200 <= response.status < 300, len(response.body)
    try:
        async with asyncio.timeout(attempt.timeout.attempt if accepted else ANSWER_PATIENCE):
            with contextlib.suppress(Broken):
                while response.stream is not None and (data := await response.stream.read()):
                    response.body += data[: max(0, ANSWER_READ - heard)]
                    heard += len(data)
                    if heard > SMALL and (attempt.written_at is not None or not accepted):
                        break
            if response.upload is not None and accepted:
                await asyncio.wait([response.upload])
    except TimeoutError:
        return attempt.written_at is not None or not accepted
    return True
