"""A span for each request and a child for each attempt, named by the HTTP semantic conventions."""

import threading
import time
from collections.abc import Sequence

from opentelemetry.context import Context
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace import Tracer as SpanMaker
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from proxy import __version__
from proxy.engine.attempt import Attempt
from proxy.engine.exchange import Exchange
from proxy.policy.settings import Field
from proxy.policy.signals import NAME
from proxy.telemetry.story import LONGEST_PATH, Outcome, Story, result_of

_W3C = TraceContextTextMapPropagator()


class Tracer:
    def __init__(self) -> None:
        ours = Resource.create({"service.name": NAME, "service.version": __version__})
        resource = ours.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
        self._maker = self._provider.get_tracer(NAME, __version__)

    def begin(self, exchange: Exchange) -> "Trace":
        trace = exchange.trace = Trace(self._maker, exchange)
        return trace

    def end(self, exchange: Exchange, story: Story) -> None:
        # A request that the proxy answers by itself was never begun.
        trace = exchange.trace if isinstance(exchange.trace, Trace) else self.begin(exchange)
        trace.end(exchange, story)

    def close(self, patience: float) -> None:
        """The SDK would keep trying a dead collector for longer than a shutdown may take."""
        closing = threading.Thread(target=self._provider.shutdown, daemon=True)
        closing.start()
        closing.join(patience)


class Trace:
    def __init__(self, maker: SpanMaker, exchange: Exchange) -> None:
        request = exchange.request
        self._maker = maker
        self._epoch = time.time_ns() - int(exchange.route.loop.time() * 1e9)
        # Not tracestate: it is free text from the caller, and would be exported with each span.
        parent = _W3C.extract({"traceparent": request.headers.get("traceparent", "")}, Context())
        self._span = maker.start_span(
            f"{request.method} {exchange.route.name}",
            parent,
            SpanKind.SERVER,
            {
                "http.request.method": request.method,
                "url.scheme": "http",
                "url.path": request.path[:LONGEST_PATH].encode(errors="replace").decode(),
                "retry_proxy.route": exchange.route.name,
            },
            start_time=self._at(exchange.started_at),
        )
        self._children: dict[Attempt, Span] = {}
        self._other_stamp, request.stamp = request.stamp, self._stamp

    def __str__(self) -> str:
        return f"{self._span.get_span_context().trace_id:032x}"

    def end(self, exchange: Exchange, story: Story) -> None:
        exchange.request.stamp = self._other_stamp
        if not self._span.is_recording():
            return
        for attempt, child in self._children.items():
            _describe(child, attempt, story)
            child.end(self._at(attempt.ended_at or attempt.started_at))
        span = self._span
        _set_present(
            span,
            {
                "http.response.status_code": exchange.status,
                "retry_proxy.outcome": story.outcome.value,
                "retry_proxy.retries": len(story.causes),
                "retry_proxy.stop": exchange.stop and exchange.stop.value,
                "retry_proxy.held": exchange.held,
                "retry_proxy.fallback": exchange.fell_back,
                "retry_proxy.may_have_run": exchange.outcome_unknown,
            },
        )
        if story.outcome is Outcome.FAILED:
            _fail(span, exchange.error or str(exchange.status))
        span.end(self._at(exchange.route.loop.time()))

    def _stamp(self, attempt: Attempt) -> Sequence[Field]:
        child = self._children[attempt] = self._maker.start_span(
            attempt.request.method,
            set_span_in_context(self._span),
            SpanKind.CLIENT,
            start_time=self._at(attempt.started_at),
        )
        carrier: dict[str, str] = {}
        _W3C.inject(carrier, set_span_in_context(child))
        others = self._other_stamp(attempt) if self._other_stamp else ()
        return (*others, (b"traceparent", carrier["traceparent"].encode()))

    def _at(self, loop_time: float) -> int:
        return self._epoch + int(loop_time * 1e9)


def _describe(span: Span, attempt: Attempt, story: Story) -> None:
    address, response = attempt.server.url.address, attempt.response
    _set_present(
        span,
        {
            "http.request.method": attempt.request.method,
            "server.address": address.socket_path or address.host,
            "server.port": address.port,
            "http.response.status_code": response.status if response else None,
            "http.request.resend_count": attempt.retry,
            "retry_proxy.cause": story.causes.get(attempt),
            "retry_proxy.delay": attempt.delay,
            "retry_proxy.result": result_of(attempt),
        },
    )
    if attempt.failure or attempt.fault or (response and response.status >= 400):
        _fail(span, result_of(attempt))


def _set_present(span: Span, attributes: dict[str, str | float | None]) -> None:
    span.set_attributes({key: value for key, value in attributes.items() if value})


def _fail(span: Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(StatusCode.ERROR)
