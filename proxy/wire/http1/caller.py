"""A caller's connection: one request after another.

A request that gets a whole answer at its first attempt takes two steps of the batcher, `next_step`
and `_attempt_ended`. Any other is handed to a task, `_serve`.
"""

import asyncio
import logging
import re

from proxy.engine.exchange import Exchange
from proxy.engine.local import LocalAnswer
from proxy.message.heads import Response, go_on
from proxy.message.login import Login
from proxy.message.quota import LEAST_READ
from proxy.message.stream import Broken
from proxy.policy.admission import Refused
from proxy.policy.outcome import Fault, Stop
from proxy.wire import unread_heads
from proxy.wire.http1.answers import begin, interim, relay, whole
from proxy.wire.http1.port import Port
from proxy.wire.http1.reading import CallerReader
from proxy.wire.http1.requests import RequestHead
from proxy.wire.net.channel import FLUSH_LIMIT, close_when_flushed, peer_of, reset, shut_sending
from proxy.wire.net.unread import has_refused_writes
from proxy.wire.port import CONTINUE_AFTER, LINGER, TOO_MANY
from proxy.wire.tunnel import Upgraded

log = logging.getLogger(__name__)

HTTP2 = b"PRI * HTTP/2.0\r\n\r\n"  # how it starts, with or without TLS
_SAYS_CLOSE = re.compile(rb"\nconnection:[ \t]*+close", re.IGNORECASE)


class CallerConnection(CallerReader):
    __slots__ = (
        *("closed_at", "ending", "logins", "quiet_for", "head_pending_for", "idle", "head"),
        *("_scheme", "_peer", "exchange", "_task", "_answered", "_relaying", "_timer", "_used"),
    )

    def __init__(self, port: Port, scheme: str) -> None:
        super().__init__(port)
        self.closed_at = 0.0
        self.ending = False  # it takes no more requests
        self.logins: dict[str, Login] = {}
        self.quiet_for = 0.0  # since its last request, as the server's sweep counts it
        self.head_pending_for = 0.0
        self.idle: float | None = FLUSH_LIMIT  # the last route's
        self.head: RequestHead | None = None  # the present request's
        self._scheme = scheme
        self._used = False
        self.exchange: Exchange | LocalAnswer | None = None
        self._task: asyncio.Task[None] | None = None
        self._answered = False  # the caller has its response, and only its upload is still going
        self._relaying = False  # a head has gone out, and its body is still going
        self._timer: asyncio.TimerHandle | None = None  # for its 100, or the end of lingering

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._peer, port = peer_of(transport), self.port
        port.connections.add(self)
        if len(port.connections) - len(port.turned_away) > port.quotas.limits.connections:
            port.turned_away.add(self)
            self.refuse(Refused(*TOO_MANY, "connection_limit_reached"))

    def eof_received(self) -> bool:
        """A half-close looks like a close. It is believed of a caller that has said it would send
        no more, or whose request we have not even read.
        """
        if self.half_closed:
            return True
        if (head := self.head) is None:
            wanted = bool(self.unread.strip(b"\r\n")) and not self.wants_input
        else:
            wanted = self._answered or not head.keep_alive or bool(_SAYS_CLOSE.search(self.unread))
        self.half_closed, self.closed_at = wanted and self.upload is None, self.port.loop.time()
        if not self.half_closed:
            if self._relaying and head is not None and not head.is_1_1:
                reset(self.transport)  # or part of a body could pass for all of it
            close_when_flushed(self.transport, self.idle)
            self._abandon()
        return True

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.port.connections.discard(self)
        self.port.turned_away.discard(self)
        self._abandon()

    def resume_writing(self) -> None:
        super().resume_writing()
        if self.head is None and not self.ending:
            self.port.batcher.step(self.next_step)

    def send_interim(self, response: Response) -> None:
        if response.status == 100:
            if self._timer is None:
                return
            self._stop_timer()
        # An attempt that resumes a response may bring one too.
        if self.head is not None and self.head.is_1_1 and not self._relaying:
            self.write(interim(response))

    def refuse(self, refusal: Refused) -> None:
        """It ends the connection."""
        response = self._refusal(refusal)
        self.stop_reading()
        self._write_whole(response)

    def next_step(self) -> None:
        if self.head is not None or self.ending or self.blocked:
            return
        try:
            self.head = head = self.read_head()
            if head is not None:
                self._begin(head)
            elif self.half_closed:
                self._close()
        except Refused as refusal:
            if not (self._used or self.half_closed) and self.unread.startswith(HTTP2):
                self.ending = True
                self.port.switch_to_http2(self, self._scheme, self._peer, self.take_unread())
                return
            if self.head is None or refusal.status != 404:
                self.refuse(refusal)
            else:
                self._write_whole(self._refusal(refusal))
        except Exception:
            self._crash()

    def _begin(self, head: RequestHead) -> None:
        request, routes = head.request, self.port.routes
        self.quiet_for, self.head_pending_for, self._used = 0, 0, True
        if self.half_closed and self.upload is not None:
            raise Refused(Fault.BAD_BODY.status, Fault.BAD_BODY.detail)
        request.caller, request.peer, request.scheme = self, self._peer, self._scheme
        destination = routes.find(request, head.sent)
        head.sent, self.idle = b"", destination.route.policy.timeout.idle
        self.exchange = exchange = routes.open(request, destination)
        if self.upload is not None and head.expects_100:
            self._timer = self.port.loop.call_later(CONTINUE_AFTER, self.send_interim, go_on())
        if self._pipe is not None or not exchange.start(self._on_attempt_end):
            self._task = self.port.loop.create_task(self._serve(exchange, head))

    def _on_attempt_end(self) -> None:
        self.port.batcher.step(self._attempt_ended)

    def _attempt_ended(self) -> None:
        exchange, head = self.exchange, self.head
        if not isinstance(exchange, Exchange) or head is None:
            return  # the caller has left
        try:
            # Only `_serve` looks at whether an answer is taken.
            response = None if self.half_closed else exchange.answer_at_once()
            if response is None:
                self._task = self.port.loop.create_task(self._serve(exchange, head))
            else:
                self._write_whole(response)
        except Exception:
            self._crash()

    async def _serve(self, exchange: Exchange | LocalAnswer, head: RequestHead) -> None:
        try:
            response = await exchange.run()
            if self._needs_one_write(response):
                self._write_whole(response)
                return
            keep_alive, stop = await self._answer(exchange, response, head)
        except Broken:
            keep_alive, stop = False, Stop.BROKEN_OFF
        except TimeoutError:
            reset(self.transport)
            return
        except Exception:
            self._crash()
            return
        self._task = None
        self._end_request(stop)
        if keep_alive:
            self._go_on()
        else:
            self._close()

    def _needs_one_write(self, response: Response) -> bool:
        if self.half_closed or self._pipe is not None or response.stream or response.upload:
            return False
        return len(response.body) <= self.memory.read_size()

    async def _answer(
        self, exchange: Exchange | LocalAnswer, response: Response, head: RequestHead
    ) -> tuple[bool, Stop | None]:
        """Gives whether the connection can take another request, and what cut this one short."""
        # A caller that is still waiting for its 100 will send no body.
        unasked = self._timer is not None and self.upload is not None and not self.upload.started
        keep_alive = self._may_keep_alive(
            response, bool(response.upload and self.logins) and not unasked
        )
        self._stop_timer()
        self._relaying = True
        if isinstance(response.stream, Upgraded):
            await self._tunnel(response, response.stream)
            return False, None
        if head.request.method == "HEAD":
            response.body = b""
        rest = begin(self, response, keep_alive, head.is_1_1)
        if gave_up := self.half_closed and (exchange.given_up or self._is_gone()):
            exchange.forget_answer()
        if rest is not None and (response.upload is not None or not self._is_gone()):
            await relay(self, response, rest, head.is_1_1, self.idle)
        gone = self._is_gone()
        self._relaying = False
        if response.upload is not None and not unasked:  # which shows only when the response ends
            self._answered = True
            await asyncio.wait([response.upload])
            self._answered = False
        stop = Stop.CALLER_LEFT if gave_up or gone else None
        return keep_alive and self.upload is None and not (self.ignores_input or gone), stop

    async def _tunnel(self, response: Response, upgraded: Upgraded) -> None:
        self.write(interim(response))
        async with asyncio.timeout(self.idle):
            await self.drain()
        if response.upload is not None:
            await asyncio.wait([response.upload])
        try:
            await upgraded.splice(self, self.take_unread(), self.half_closed, self.idle)
        finally:
            close_when_flushed(self.transport, self.idle)

    def _is_gone(self) -> bool:
        """Only a write tells a close from a half-close."""
        return self.half_closed and has_refused_writes(self.transport)

    def _may_keep_alive(self, response: Response, despite_upload: bool = False) -> bool:
        """A login needs its connection, so there the rest of an upload is waited for."""
        head = self.head
        if head is None or not head.keep_alive or self.port.draining or self.ignores_input:
            return False
        ends_by_closing = response.length is None and not head.is_1_1
        return (self.upload is None or despite_upload) and not ends_by_closing

    def _refusal(self, refusal: Refused) -> Response:
        request = self.head.request if self.head else unread_heads.of_http1(self.unread)
        return self.port.refusal(refusal, self._peer, request)

    def _write_whole(self, response: Response) -> None:
        head, keep_alive = self.head, self._may_keep_alive(response)
        if head is not None and head.request.method == "HEAD":
            response.body = b""
        data = whole(response, keep_alive, head is None or head.is_1_1)
        self._end_request(None)
        write = self.write if keep_alive else self._write_last
        if len(data) < LEAST_READ:
            self.port.batcher.post(write, data)
        else:
            write(data)  # at once, since the batcher's memory is not counted
        if keep_alive:
            self._go_on()
        else:
            self.ending = True

    def _write_last(self, data: bytes) -> None:
        self.write(data)
        self._close()

    def _go_on(self) -> None:
        if self.unread or self.half_closed:
            self.port.batcher.step(self.next_step)
        else:
            self.wants_input = True

    def _end_request(self, stop: Stop | None) -> None:
        head, exchange = self.head, self.exchange
        self.head = self.exchange = self._task = None
        if exchange is not None:
            exchange.close(stop)
        elif head is not None and head.request.body is not None:
            head.request.body.close()
        self.forget_request()

    def _close(self) -> None:
        """Closing with input unread sends a reset, which can destroy the response on its way."""
        unread = (self.ignores_input or self.unread) and not self.half_closed
        self.ending, self.wants_input = True, False
        if not unread or self.transport.is_closing():
            close_when_flushed(self.transport, self.idle)
            return
        self.stop_reading()
        self._stop_timer()
        shut_sending(self.transport)
        self.resume_reading()
        self._timer = self.port.loop.call_later(
            LINGER, close_when_flushed, self.transport, self.idle
        )

    def _abandon(self) -> None:
        """Frees all that the connection holds. A task must first unwind."""
        self.ending, task = True, self._task
        if task is not None and task.cancel():
            task.add_done_callback(lambda _: self._abandon())
            return
        self._stop_timer()
        self.stop_reading()
        self._end_request(Stop.CALLER_LEFT)
        while self.logins:
            self.logins.popitem()[1].close()

    def _crash(self) -> None:
        log.exception("internal error")
        self.ending = True
        reset(self.transport)

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
