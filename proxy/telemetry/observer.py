"""Hands each of a route's requests to its counters, the recent list, the log and the tracer."""

from typing import TYPE_CHECKING

from proxy.engine.attempt import Attempt
from proxy.engine.record import Observer, Record
from proxy.message.heads import Request
from proxy.telemetry.history import History
from proxy.telemetry.recent import Recent
from proxy.telemetry.request_log import RequestLog
from proxy.telemetry.tally import Tally

if TYPE_CHECKING:
    from proxy.telemetry.traces.tracer import Tracer


class RouteObserver(Observer):
    def __init__(
        self, route: str, log: RequestLog, recent: Recent | None, tracer: "Tracer | None"
    ) -> None:
        self.tally = Tally()
        self.history = History(self.tally)
        self.traces = tracer is not None
        self._route = route
        self._log = log
        self._recent = recent
        self._tracer = tracer

    def follow(self, request: Request) -> Observer:
        if self._tracer is None:
            return self
        return self._tracer.begin(self._route, request, self._tell)

    def plain(self, attempt: Attempt, status: int, seconds: float) -> None:
        self.tally.by_status_class[status // 100] += 1
        self.tally.durations.add(seconds)
        if status >= 400 and self._recent is not None:
            self._recent.add_plain(self._route, attempt, status, seconds)
        if self._log.wants_plain:
            self._log.plain(self._route, attempt, status, seconds)

    def finished(self, record: Record) -> None:
        self._tell(record, None)

    def _tell(self, record: Record, trace_id: str | None) -> None:
        self.tally.add(record)
        notable = record.notable
        if self._recent is not None and (notable or record.status >= 400) and not record.background:
            self._recent.add(record)
        if notable or self._log.wants_plain:
            self._log.in_full(record, trace_id)
