"""One HTTP/2 connection to an upstream, which carries as many attempts as the upstream allows."""

import asyncio

from proxy.engine.attempt import Attempt
from proxy.engine.lag import Timer, lag_of
from proxy.engine.upstream.connections import Connections, Link
from proxy.message.quota import Quotas
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Fault
from proxy.wire.http2.frames import MOST, Violation, settings_frame
from proxy.wire.http2.sending import Sending, SendingConnection
from proxy.wire.net.channel import close_when_flushed
from proxy.wire.net.tls import is_certificate_error
from proxy.wire.net.unread import SURELY_OPEN, has_news, last_words
from proxy.wire.outbound import Outbound
from proxy.wire.url_rewriting import UrlRewriter

# It is closed after so many failures in a row. Fewer come by chance all the time on a busy one.
MOST_FAILURES = 3
SILENCE_CHECKS = 4  # within a limit on silence, so that there is time to ask and to hear back


class UpstreamConnection(Link, SendingConnection):
    def __init__(
        self, pool: Connections, quotas: Quotas, outbound: Outbound, rewriter: UrlRewriter | None
    ) -> None:
        Link.__init__(self, pool)
        SendingConnection.__init__(self, quotas, None)
        self.outbound, self.rewriter, self.sending = outbound, rewriter, set()
        self.failures = 0  # in a row
        # It has no stream until the upstream has spoken, so a close before that harms no request.
        self.ready: asyncio.Future[Fault | None] = self.loop.create_future()
        self._lag = lag_of(self.loop)
        self._worked = self._lost = False
        self._polled_at = self.idle_since = self.heard_at
        self._timer: Timer | None = None
        self._check_every = FOREVER
        self._asked = False  # for a sign of life, and none has come yet
        self._may_ping = True

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.is_closing = transport.is_closing
        self.pool.open.add(self)
        self.flush()

    def has_room(self, now: float) -> bool:
        session = self.session
        if len(session.streams) >= (session.most_streams or 0) or self._is_spent(now):
            return False
        if now - self._polled_at > SURELY_OPEN:
            self._polled_at = now
            if has_news(self.transport, only_a_close=True):
                self.retire()
                return False
        return True

    def is_free(self, now: float) -> bool:
        return self.has_room(now)

    def send(self, attempt: Attempt) -> None:
        self.uses += 1
        attempt.link = self
        attempt.track_lag(self._lag)
        if (attempt.timeout.idle or FOREVER) < SILENCE_CHECKS * self._check_every:
            self._schedule_check(attempt.timeout.idle or FOREVER)
        Sending(self, attempt, self.loop.time()).send()

    def abort(self) -> None:
        if not self._lost:  # asyncio could report the loss a second time
            self.transport.abort()

    def retire(self) -> None:
        self._retires_at = -FOREVER
        self._close_if_done()

    def note_failure(self) -> bool:
        return self.failures >= MOST_FAILURES or not self._worked

    def stream_ended(self, failed: bool | None) -> None:
        if failed is not None:
            self.failures = self.failures + 1 if failed else 0
            self._worked |= not failed
            self._may_ping = True
        if not self.sending:
            self.idle_since = self.heard_at
            self._close_if_done()

    def data_received(self, data: bytes | memoryview) -> None:
        super().data_received(data)
        self._asked = False
        if self.session.most_streams and not self.ready.done():
            self.ready.set_result(None)
            self._schedule_check(self.pool.idle_limit)
        if self.session.peer_is_leaving:
            self.retire()

    def violated(self, violation: Violation) -> None:
        self.session.go_away(0, violation.code, str(violation))
        self.flush()
        self._fail_all(Fault.NOT_HTTP2 if self.session.most_streams is None else Fault.MALFORMED)
        close_when_flushed(self.transport, 1)

    def eof_received(self) -> None:
        """Left to itself, the transport would first wait to write the rest of an upload."""
        self.abort()

    def connection_lost(self, exc: Exception | None) -> None:
        self._lost = True
        self.pool.open.discard(self)
        if exc is not None and self.sending and (data := last_words(self.transport)):
            self.data_received(data)
        super().connection_lost(exc)
        if self._timer is not None:
            self._timer.cancel()
        fault = Fault.RESET if self.ready.done() else Fault.REFUSED
        self._fail_all(Fault.CERTIFICATE if is_certificate_error(exc) else fault)

    def _fail_all(self, fault: Fault) -> None:
        self._retires_at = -FOREVER
        if not self.ready.done():
            self.ready.set_result(fault)
        self.session.streams.clear()  # so that none is reset by itself
        for sending in list(self.sending):
            sending.fail(fault)

    def _is_spent(self, now: float) -> bool:
        if now >= self._retires_at or self.session.last_stream == MOST or self.is_closing():
            return True
        return not self.sending and now - self.idle_since > self.pool.idle_limit

    def _close_if_done(self) -> None:
        if self.sending or self.is_closing() or self.ignores_input:
            return
        if self.pool.retired or self._is_spent(self.loop.time()):
            self.session.go_away(0)
            self.flush()
            close_when_flushed(self.transport, 1)

    def _schedule_check(self, limit: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._check_every = min(self._check_every, limit / SILENCE_CHECKS)
        if self._check_every < FOREVER:
            self._timer = Timer(self.loop, self._check_every, self._check_silence)

    def _check_silence(self) -> None:
        """`timeout.idle`. A quiet stream is not idle for as long as its connection answers."""
        self._schedule_check(FOREVER)
        now, was_asked = self.loop.time(), self._asked
        for sending in list(self.sending):
            limit = sending.attempt.timeout.idle or FOREVER
            silent_since = max(self.heard_at, sending.opened_at)
            if now - silent_since >= limit / 2 and not self._asked:
                self._ask()
            elif now - silent_since >= limit and was_asked:
                self._retires_at = -FOREVER
                sending.fail(Fault.IDLE)
        self._close_if_done()

    def _ask(self) -> None:
        """gRPC servers drop a client that keeps pinging. Empty settings must be answered too."""
        if self._may_ping:
            self.session.ping()
        else:
            self.session.pending.append(settings_frame({}))
        self._asked, self._may_ping = True, False
        self.flush()
