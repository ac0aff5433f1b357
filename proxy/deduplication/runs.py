"""The one time that a keyed write runs. It is a task of its own, so that it outlives its caller."""

import asyncio
import contextlib
import logging
from copy import copy

from proxy.deduplication.keys import Keys
from proxy.deduplication.replies import answer_of
from proxy.engine.exchange import Exchange
from proxy.engine.route import Route
from proxy.message.events import events_in, is_binary_stream
from proxy.message.heads import Request, Response
from proxy.message.quota import Charge
from proxy.message.stream import Broken
from proxy.policy.outcome import Stop
from proxy.policy.settings import MIB
from proxy.store.answers import Fate, KeyResult, Ticket

log = logging.getLogger(__name__)

LARGEST_ANSWER = MIB
# An app may stop its work when a stream is closed, but a stream may also never end.
READ_ON_FOR = 60.0


class Run:
    """It owns the request's body. Whoever awaits `answer` must call `release` afterwards."""

    def __init__(self, keys: Keys, ticket: Ticket, route: Route, request: Request) -> None:
        request = copy(request)
        request.caller, request.timeout, request.runs_once = None, None, True
        self._keys, self._ticket, self._memory = keys, ticket, route.quotas.memory
        self._exchange = Exchange(route, request)
        self._held = Charge(self._memory)
        self._released = asyncio.Event()
        self._stop: Stop | None = None
        self._gave_up = False
        self.answer: asyncio.Future[Response] = route.loop.create_future()
        keys.detach(self._run())

    def release(self, stop: Stop | None, gave_up: bool) -> None:
        self._stop = Stop.CALLER_LEFT if gave_up else self._stop or stop
        self._gave_up = gave_up or (self.answer.cancelled() and self._stop is Stop.CALLER_LEFT)
        self._released.set()

    async def _run(self) -> None:
        try:
            response = await self._answer_and_record()
            if not self.answer.done():
                self.answer.set_result(response)
            await self._released.wait()
            if response.stream is not None or response.upload is not None:
                await _read_to_end(response)
        except Exception as error:
            if self.answer.done():
                log.exception("internal error")
            else:
                self.answer.set_exception(error)
        finally:
            self._held.free()
            if self._gave_up:
                self._exchange.forget_answer()
            self._exchange.close(self._stop)

    async def _answer_and_record(self) -> Response:
        result = None
        try:
            response = await self._exchange.run()
            if fate := self._fate_without_answer(response):
                result = KeyResult(self._ticket, fate)
                return response
            is_whole = await self._read_whole(response)
            result = KeyResult(self._ticket, Fate.ANSWERED, answer_of(response))
            result = result if is_whole else result.without_answer()
            return response
        except Broken as broken:
            return self._exchange.replace_answer(broken.fault, Stop.NOT_REPEATABLE)
        finally:
            await self._keys.record(result or self._cut_short())

    def _cut_short(self) -> KeyResult:
        self._exchange.halt()
        return KeyResult(self._ticket, Fate.UNKNOWN if self._exchange.may_have_run else Fate.UNSENT)

    def _fate_without_answer(self, response: Response) -> Fate | None:
        if not self._exchange.may_have_run:
            return Fate.UNSENT
        conclusion = self._exchange.conclusion
        return Fate.UNKNOWN if conclusion and conclusion.outcome_unknown else None

    async def _read_whole(self, response: Response) -> bool:
        """False for what is too large, and for events, which must not be held back."""
        kind = response.headers.joined("content-type").lower()
        if response.stream is None:
            return len(response.body) <= LARGEST_ANSWER
        if events_in(kind) or is_binary_stream(kind) or (response.length or 0) > LARGEST_ANSWER:
            return False
        body = bytearray(response.body)
        while len(body) <= LARGEST_ANSWER and not self._memory.full:
            if not (piece := await response.stream.read()):
                response.stream = None
                break
            body += piece
            self._held.resize(len(body))
        response.body = bytes(body)
        return response.stream is None


async def _read_to_end(response: Response) -> None:
    """What the caller has not waited for. An app may answer first, and then read the body."""
    with contextlib.suppress(Broken, TimeoutError):
        async with asyncio.timeout(READ_ON_FOR):
            while response.stream is not None and await response.stream.read():
                pass
    if response.upload is not None:
        await asyncio.wait([response.upload])
