"""A request on a route with `deduplicate`: it runs, gets the first one's answer, or is refused."""

import asyncio
import contextlib
import hashlib
import re

from proxy.deduplication.keys import Keys
from proxy.deduplication.replies import lost, replay, without_answer
from proxy.deduplication.runs import Run
from proxy.engine.conclusion import UNKNOWN
from proxy.engine.exchange import Exchange
from proxy.engine.local import LocalAnswer
from proxy.engine.record import Repeat
from proxy.engine.route import Route
from proxy.message.body import Body
from proxy.message.heads import Request, Response, go_on
from proxy.message.login import greets
from proxy.message.quota import LEAST_READ, Charge
from proxy.message.stream import Broken
from proxy.policy.admission import Refused
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Fault, Stop
from proxy.policy.retry import is_keyed_write
from proxy.store.answers import Fate, Holder, Ticket
from proxy.store.database import StoreError
from proxy.store.identity import host_name_of, identify
from proxy.store.records import Identity

WAIT_FOR_FIRST = 10.0
FIRST_LOOK, LATEST_LOOK = 0.02, 0.5  # seconds between looks at a write on another proxy

UNSUITED = 400, "This route cannot deduplicate a gRPC call, an upgrade or an NTLM login."
TOO_LARGE = 413, "A keyed write's body may be no larger than limits.replay_body."
NO_ROOM = 503, "There is no room to hold this body."
# It cannot say that the write did not run, since this may be a repeat.
STORE_AWAY = 503, "This Idempotency-Key cannot be looked up just now. Try again with the same one."
KEY_REUSED = 422, "This Idempotency-Key was used for a different request."
STILL_RUNNING = 409, "The first request with this Idempotency-Key is still running."

# An address or a name inside a network. A retry may reach the same app under another of these.
_is_machine = re.compile(r"[^.]*|[0-9.]+|\[.*\]|.*\.(?:svc|cluster\.local|internal)\.?").fullmatch


def open_request(keys: Keys, route: Route, request: Request) -> "KeyedWrite | Exchange":
    if is_keyed_write(request.method, request.headers):
        return KeyedWrite(keys, route, request)
    return Exchange(route, request)


class KeyedWrite(LocalAnswer):
    _run: Run | None = None
    _late = False  # its caller's own time ran out

    def __init__(self, keys: Keys, route: Route, request: Request) -> None:
        super().__init__(route, request)
        self._keys = keys
        self._held = Charge(route.quotas.memory)  # a replay, until it is sent

    async def answer(self) -> Response:
        identity = await self._identify()
        ends_at = self.route.loop.time() + (self.request.timeout or FOREVER)
        outcome = await self._take_or_repeat(identity, ends_at)
        if isinstance(outcome, Response):
            return outcome
        self._run = Run(self._keys, outcome, self.route, self.request)
        try:
            async with asyncio.timeout_at(ends_at if ends_at < FOREVER else None):
                return await self._run.answer
        except TimeoutError:
            self._late, detail = True, "No answer came within Retry-Proxy-Timeout." + UNKNOWN
            about = 504, detail, Fault.DEADLINE.label, Stop.DEADLINE
            return lost(*about, "unknown", self.route.policy.proxy_status)

    def close(self, stop: Stop | None = None) -> None:
        self._held.free()
        if self._run is None:
            super().close(stop)
        else:
            self._run.release(Stop.DEADLINE if self._late else stop, self._gave_up)

    async def _take_or_repeat(self, identity: Identity, ends_at: float) -> Ticket | Response:
        loop, pause, seen = self.route.loop, FIRST_LOOK, None
        gives_up_at = min(ends_at, loop.time() + WAIT_FOR_FIRST)
        while isinstance(holder := await self._take(identity, seen), Holder):
            seen = holder
            if holder.fingerprint != identity.fingerprint:
                self.repeat = Repeat.DIFFERENT
                raise Refused(*KEY_REUSED)
            if holder.fate is Fate.RUNNING:
                await self._wait_for(holder, min(pause, gives_up_at - loop.time()))
                pause = min(2 * pause, LATEST_LOOK)
            elif response := await self._repeat(identity, holder):
                return response
        return holder

    async def _take(self, identity: Identity, seen: Holder | None) -> Ticket | Holder:
        """Once a key is known to be in use, a 503 would wrongly say that nothing ran."""
        wanted = self.route.policy.deduplicate
        assert wanted is not None
        try:
            return await self._keys.take(identity, wanted.keep)
        except StoreError:
            if seen is None:
                raise Refused(*STORE_AWAY) from None
            self.repeat = Repeat.RUNNING
            raise Refused(*STILL_RUNNING) from None

    async def _repeat(self, identity: Identity, holder: Holder) -> Response | None:
        """None if the key has only just expired."""
        if holder.fate is Fate.ANSWERED:
            with contextlib.suppress(StoreError):
                store = self._keys.store
                answer = holder.answer or await store.read_answer(identity.key, holder.ticket)
                if answer is None:
                    return None
                # It comes whole, so callers that read slowly could pile these up without limit.
                if answer.size < LEAST_READ or not self.route.quotas.memory.full:
                    self.repeat = Repeat.REPLAYED
                    self._held.resize(answer.size)
                    return replay(answer)
        self.repeat = Repeat.UNKNOWN if holder.fate is Fate.UNKNOWN else Repeat.DONE
        return without_answer(holder, self.route.policy.proxy_status)

    async def _wait_for(self, holder: Holder, seconds: float) -> None:
        room = self.route.quotas.waiting
        if seconds <= 0 or not room.take(1):
            self.repeat = Repeat.RUNNING
            raise Refused(*STILL_RUNNING)
        try:
            await self._keys.wait_for(holder, seconds)
        finally:
            room.give_back(1)

    async def _identify(self) -> Identity:
        request = self.request
        # NTLM's further steps need the caller's own connection, and a run has none.
        if request.upgrade or request.call is not None or greets(request.headers):
            raise Refused(*UNSUITED)
        if request.body is None or request.body.inline is not None:
            digest = hashlib.sha256((request.body and request.body.inline) or b"").digest()
        else:
            digest = await self._read(request.body)
        host = host_name_of(request)
        identity = identify(self.route.name, "" if _is_machine(host) else host, request, digest)
        assert identity is not None
        return identity

    async def _read(self, body: Body) -> bytes:
        """Gives its digest. All of it is recorded, so a caller that leaves cannot cut it short."""
        route, digest, size = self.route, hashlib.sha256(), 0
        idle, most = route.policy.timeout.idle, route.quotas.limits.replay_body
        if (body.length or 0) > most:
            raise Refused(*TOO_LARGE)
        if self.request.caller is not None:
            self.request.caller.send_interim(go_on())  # only if it asked
        try:
            async with asyncio.timeout(idle) as silence, contextlib.aclosing(body.chunks()) as all:
                async for chunk in all:
                    digest.update(chunk)
                    size += len(chunk)
                    if not body.whole:
                        raise Refused(*(TOO_LARGE if size > most else NO_ROOM))
                    silence.reschedule(route.loop.time() + idle if idle else None)
        except (Broken, TimeoutError) as error:
            fault = error.fault if isinstance(error, Broken) else Fault.CALLER_STALLED
            raise Refused(fault.status, fault.detail) from None
        return digest.digest()
