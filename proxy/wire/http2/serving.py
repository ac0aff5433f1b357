"""One caller's stream: a request in, through the engine, and its response out.

As in HTTP/1, a request that gets a whole answer at its first attempt needs no task.
"""

import asyncio
import logging
from collections.abc import Coroutine

from proxy.engine.conclusion import end_of_broken_call
from proxy.engine.exchange import Exchange
from proxy.engine.local import LocalAnswer
from proxy.engine.problems import problem
from proxy.message.body import Body
from proxy.message.grpc import call_in
from proxy.message.heads import Request, Response, go_on
from proxy.message.login import Login, greets
from proxy.message.quota import LEAST_READ, Charge
from proxy.message.stream import Broken
from proxy.policy.admission import Refused
from proxy.policy.outcome import Stop
from proxy.wire import unread_heads
from proxy.wire.http2.connection import Connection, Inflow, Transfer
from proxy.wire.http2.floods import RAPID
from proxy.wire.http2.frames import Code, Malformed, TooLarge
from proxy.wire.http2.heads import read_request, response_lines
from proxy.wire.port import CONTINUE_AFTER, NO_ROOM, TOO_MANY, Port

log = logging.getLogger(__name__)

# A stream's first window cannot be taken back, so enough stalled uploads would pass any limit.
# New uploads are refused once the memory in use is this many times the limit.
OVERDRAWN = 2
NO_WINDOW = 503, "limits.buffer_memory has no room for another upload."
TRANSFER_CODED = 502, "The upstream's response has a transfer coding, which HTTP/2 cannot carry."


class ServingConnection(Connection):
    """What a stream needs of its `CallerConnection`."""

    port: Port
    scheme: str
    peer: str | None
    serving: set["Served"]


class Served:
    __slots__ = (
        *("stream", "half_closed", "closed_at", "logins", "_caller", "_opened_at", "_request"),
        *("_length", "exchange", "_task", "_idle", "_answering", "_expects_100", "_timer"),
        "_charge",
    )

    def __init__(self, caller: ServingConnection, number: int) -> None:
        self.stream = Transfer(caller, number, caller.heard_at, self)
        self.half_closed, self.closed_at = False, 0.0  # only once it has left
        self.logins: dict[str, Login] = {}  # its own, as one connection may carry many users
        self._caller, self._opened_at = caller, caller.heard_at
        self._request: Request | None = None
        self.exchange: Exchange | LocalAnswer | None = None
        self._task: asyncio.Task[None] | None = None
        self._idle: float | None = caller.port.routes.head_timeout
        self._answering = self._expects_100 = False
        self._timer: asyncio.TimerHandle | None = None
        self._charge: Charge | None = None  # only for a large head
        caller.serving.add(self)
        caller.port.streams += 1

    def read_head(self, packed: bytes) -> None:
        try:
            self._request, length, notable = read_request(packed)
        except Malformed as error:
            error.head = packed
            raise
        self.stream.has_head, self.stream.left = True, length
        # Trailers that are announced must have chunks to follow in HTTP/1.
        self._length = None if b"trailer" in notable else length
        self._expects_100 = notable.get(b"expect", b"").lower() == b"100-continue"

    def advance(self) -> None:
        if self.stream.error is not None:
            self._broke(self.stream.error)
        elif self.exchange is not None or self._task is not None:
            if self._request is not None:
                self._request.trailers = self.stream.trailers
            self.stream.feed()
            if self.stream.inflow is None:
                self.stream.arrived.clear()  # it has been refused
        elif self._request is not None:
            try:
                self._begin(self._request)
            except Refused as refused:
                self._answer(self._caller.port.refusal(refused, self._caller.peer, self._request))
            except Exception:
                self._crash()

    def send_interim(self, response: Response) -> None:
        if response.status == 100:
            if not self._expects_100:
                return
            self._expects_100 = False
        if not (self._answering or self.stream.sent_end or self._caller.blocked):
            self.stream.send_fields(response_lines(response), False)
            self._caller.flush_soon()

    def while_blocked(self) -> asyncio.Timeout:
        return asyncio.timeout(self._idle)

    def abandon(self, code: Code = Code.CANCEL, stop: Stop = Stop.CALLER_LEFT) -> None:
        """Resets the stream. What it holds is freed once its task, if any, has unwound."""
        self.stream.close(code)
        self._caller.flush_soon()
        task, again, self.half_closed = self._task, self.half_closed, True
        if task is None:
            self._finish(stop)
        elif not again:
            task.cancel()
            task.add_done_callback(lambda _: self._finish(stop))

    def _begin(self, request: Request) -> None:
        caller, port, packed = self._caller, self._caller.port, request.headers.packed
        request.caller, request.peer, request.scheme = self, caller.peer, caller.scheme
        destination = port.routes.find(request, packed)
        if port.streams > port.quotas.limits.connections:
            raise Refused(*TOO_MANY, "connection_limit_reached")
        if caller.memory.used > OVERDRAWN * caller.memory.limit and not self.stream.ended:
            raise Refused(*NO_WINDOW)
        if len(packed) >= LEAST_READ:
            if caller.memory.full:
                raise Refused(*NO_ROOM)
            self._charge = Charge(caller.memory, len(packed))
        if request.call is None and greets(request.headers):
            self.abandon(Code.HTTP_1_1_REQUIRED)  # NTLM needs a connection to itself
            return
        self._attach_body(request)
        self._idle = destination.route.policy.timeout.idle
        self.exchange = exchange = port.routes.open(request, destination)
        if self._expects_100 and not self.stream.ended:
            self._timer = port.loop.call_later(CONTINUE_AFTER, self.send_interim, go_on())
        if self.stream.inflow is not None or not exchange.start(self._on_attempt_end):
            self._run(self._serve(exchange))

    def _attach_body(self, request: Request) -> None:
        quotas, request.trailers = self._caller.port.quotas, self.stream.trailers
        if not self.stream.ended:
            self.stream.inflow = Inflow(self.stream)
            request.body = Body(self.stream.inflow, self._length, quotas)
            self.stream.feed()
        elif self.stream.trailers.packed:
            request.body = Body.of(self.stream.take(), None, quotas)
        elif self.stream.arrived:
            request.body = Body.of(self.stream.take(), self._length, quotas)
        elif self.stream.left is None and request.method in ("POST", "PUT", "PATCH"):
            request.headers = request.headers.plus([(b"content-length", b"0")])  # or it may get 411

    def _on_attempt_end(self) -> None:
        self._caller.batcher.step(self._attempt_ended)

    def _attempt_ended(self) -> None:
        if not isinstance(exchange := self.exchange, Exchange):
            return  # the caller has left
        try:
            if (response := exchange.answer_at_once()) is None:
                self._run(self._serve(exchange))
            else:
                self._answer(response)
        except Exception:
            self._crash()

    def _answer(self, response: Response) -> None:
        if self._send_whole(response := self._fitted(response)):
            self._finish(None)
        else:
            self._run(self._serve(response))

    def _run(self, serving: Coroutine[None, None, None]) -> None:
        self._task = self._caller.loop.create_task(serving)

    async def _serve(self, source: Exchange | LocalAnswer | Response) -> None:
        stop, code = None, Code.NO_ERROR
        try:
            response = source if isinstance(source, Response) else self._fitted(await source.run())
            if not self._send_whole(response):
                await self._relay(response)
            if response.upload is not None:
                await asyncio.wait([response.upload])
        except Broken as broken:
            stop, code = Stop.BROKEN_OFF, self._tell_of_break(broken)
        except TimeoutError:
            stop, code = Stop.CALLER_LEFT, Code.CANCEL
        except Exception:
            log.exception("internal error")
            code = Code.INTERNAL_ERROR
        self._finish(stop, code)

    def _fitted(self, response: Response) -> Response:
        if self._request is not None and self._request.method == "HEAD":
            response.body = b""
        elif response.length is None and not response.grpc_status and response.transfer_coded:
            return problem(*TRANSFER_CODED)
        return response

    def _send_whole(self, response: Response) -> bool:
        body, trailers = response.body, response.trailers.packed
        if response.stream is not None or self._caller.blocked or not self.stream.fits(body):
            return False
        self.stream.send_fields(response_lines(response), not (body or trailers))
        if body or trailers:
            self.stream.send_last(body, trailers)
        else:
            self._caller.flush_soon()
        return True

    async def _relay(self, response: Response) -> None:
        self._answering = True
        while self._caller.blocked:  # or heads could pile up for a caller that reads nothing
            await self.stream.wait_for_room()
        if self._send_whole(response):
            return
        self.stream.send_fields(response_lines(response), False)
        self._caller.flush_soon()
        data, response.body = response.body, b""
        response.relayed = len(data)
        held = Charge(self._caller.memory, len(data))  # later pieces are counted by their source
        try:
            await self.stream.write(data)
        finally:
            held.free()
        while response.stream is not None and (data := await response.stream.read()):
            response.relayed += len(data)
            await self.stream.write(data)
            data = b""  # or it would stay for as long as the stream is silent
        self.stream.send_last(b"", response.trailers.packed)

    def _tell_of_break(self, broken: Broken) -> Code:
        """To a gRPC client, a reset would be an INTERNAL error with no message."""
        exchange = self.exchange
        if not isinstance(exchange, Exchange) or exchange.tries.request.call is None:
            return Code.INTERNAL_ERROR
        self.stream.send_last(b"", end_of_broken_call(exchange.tries, broken.fault).packed)
        return Code.NO_ERROR

    def _broke(self, error: int | Malformed) -> None:
        if isinstance(error, Malformed):
            self._refuse(error)
            return
        self.abandon()
        if self._caller.heard_at - self._opened_at < RAPID:
            self._caller.session.count_rapid_reset()

    def _refuse(self, error: Malformed) -> None:
        """The reset is what the protocol asks for, and the answer before it says why."""
        status, detail = 400, f"The request is malformed: {error}."
        if isinstance(error, TooLarge):
            status, detail = 431, f"The request's head is larger than {error}."
        if (request := self._request) is not None and request.method == "POST":
            request.call = call_in(request.headers.packed.lower(), request.headers, 0)
        request = request or unread_heads.of_http2(error.head)
        response = self._caller.port.refusal(Refused(status, detail), self._caller.peer, request)
        if self.exchange is None and self._task is None and self.stream.fits(response.body):
            self.stream.send_fields(response_lines(response), False)
            self.stream.send_data(response.body, isinstance(error, TooLarge))
        self.abandon(Code.NO_ERROR if self.stream.sent_end else error.code, Stop.REFUSED)

    def _crash(self) -> None:
        log.exception("internal error")
        self.abandon(Code.INTERNAL_ERROR)

    def _finish(self, stop: Stop | None, code: Code = Code.NO_ERROR) -> None:
        """Frees all that it holds. A caller that is still sending is told to stop."""
        caller, request, exchange = self._caller, self._request, self.exchange
        if self not in caller.serving:
            return
        caller.serving.remove(self)
        caller.port.streams -= 1
        self._request = self.exchange = self._task = None
        self.stream.close(code)
        caller.flush_soon()
        if exchange is not None:
            exchange.close(stop)
        if request is not None:
            request.caller = None  # which refers back to it
        if self.stream.inflow is not None:
            self.stream.inflow.free()
        if self._charge is not None:
            self._charge.free()
        if self._timer is not None:
            self._timer.cancel()
        while self.logins:
            self.logins.popitem()[1].close()
