"""Hands each of a route's requests to its counters, the log and the tracer."""

from typing import TYPE_CHECKING

from proxy.engine.exchange import Exchange
from proxy.engine.route import Observer
from proxy.telemetry.history import History
from proxy.telemetry.request_log import RequestLog
from proxy.telemetry.story import Story
from proxy.telemetry.tally import Tally

if TYPE_CHECKING:
    from proxy.telemetry.spans import Tracer


class RouteObserver(Observer):
    def __init__(self, log: RequestLog, tracer: "Tracer | None") -> None:
        self.tally = Tally()
        self.history = History(self.tally)
        self.traces = tracer is not None
        self._log = log
        self._tracer = tracer

    def started(self, exchange: Exchange) -> None:
        if self._tracer is not None:
            self._tracer.begin(exchange)

    def finished(self, exchange: Exchange) -> None:
        status, body = exchange.status, exchange.request.body
        notable = (
            exchange.eventful
            or exchange.stop is not None
            or status >= 500
            or (body is not None and body.not_kept)
        )
        if notable or self.traces or exchange.route.policy.deliver is not None:
            self._tell_in_full(exchange, bool(notable))
            return
        tally = self.tally
        seconds = (exchange.attempts[0].ended_at or exchange.started_at) - exchange.started_at
        tally.plain += 1
        tally.by_status_class[status // 100] += 1
        tally.durations.add(seconds)
        if self._log.wants_plain:
            self._log.plain(exchange, seconds)

    def _tell_in_full(self, exchange: Exchange, notable: bool) -> None:
        story = Story.of(exchange)
        self.tally.add(exchange, story)
        if self._tracer is not None:
            self._tracer.end(exchange, story)
        if notable or self._log.wants_plain:
            self._log.in_full(exchange, story)
