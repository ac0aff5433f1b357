"""Follows a request: joins or begins its trace, and gives each attempt a `traceparent`."""

import asyncio
import time
from collections.abc import Callable, Sequence

from opentelemetry.context import Context
from opentelemetry.sdk.resources import OTELResourceDetector, Resource
from opentelemetry.sdk.trace import SpanLimits, TracerProvider
from opentelemetry.sdk.trace.sampling import Decision
from opentelemetry.trace import SpanKind, get_current_span
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from proxy import __version__
from proxy.engine.record import Observer, Record
from proxy.message.heads import Request
from proxy.policy.admission import STANDARD_METHODS
from proxy.policy.settings import Field
from proxy.policy.signals import NAME
from proxy.telemetry.traces.encoding import Encoder
from proxy.telemetry.traces.exporter import Exporter
from proxy.telemetry.traces.spans import Ids, spans_of
from proxy.telemetry.traces.variables import Variables

OnFinish = Callable[[Record, str], None]  # takes the record and its trace's id

SAMPLED, RANDOM_ID = 1, 2  # the flags of a traceparent

_W3C = TraceContextTextMapPropagator()
_NO_PARENT = Context()
_SAMPLE = Decision.RECORD_AND_SAMPLE


class Tracer:
    def __init__(self, variables: Variables) -> None:
        methods = variables.text("OTEL_INSTRUMENTATION_HTTP_KNOWN_METHODS")
        self._known_methods = methods.replace(",", " ").split() or STANDARD_METHODS
        ours = Resource.create({"service.name": NAME, "service.version": __version__})
        resource = ours.merge(OTELResourceDetector().detect())
        # Only a provider makes the sampler that OTEL_TRACES_SAMPLER names.
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self.sampler, self.new_ids = provider.sampler, provider.id_generator
        self._clock = asyncio.get_running_loop().time
        self._exporter = Exporter(variables, Encoder(resource, SpanLimits()))

    def begin(self, route: str, request: Request, on_finish: OnFinish) -> "Trace":
        return Trace(self, route, request, on_finish)

    def export(self, record: Record, ids: Ids) -> None:
        epoch = time.time_ns() - int(self._clock() * 1e9)
        self._exporter.add(spans_of(record, ids, epoch, self._known_methods))

    def close(self, patience: float) -> None:
        self._exporter.close(patience)


class Trace(Observer):
    """Observes one request, and hands its record on."""

    traces = True

    def __init__(self, tracer: Tracer, route: str, request: Request, on_finish: OnFinish) -> None:
        self._tracer = tracer
        self._on_finish = on_finish
        if context := _callers_context(request):
            parent = get_current_span(context).get_span_context()
            trace_id, parent_id, flags = parent.trace_id, parent.span_id, int(parent.trace_flags)
        else:
            trace_id, parent_id, flags = tracer.new_ids.generate_trace_id(), 0, RANDOM_ID
        # Asked once: each of the standard samplers says the same for a span and for its children.
        verdict = tracer.sampler.should_sample(context, trace_id, route, SpanKind.SERVER)
        self._flags = flags & RANDOM_ID | SAMPLED * (verdict.decision is _SAMPLE)
        self._ids = Ids(trace_id, parent_id, tracer.new_ids.generate_span_id(), {})
        self._other_stamp, request.stamp = request.stamp, self._stamp

    def finished(self, record: Record) -> None:
        record.request.stamp = self._other_stamp
        if self._flags & SAMPLED:
            self._tracer.export(record, self._ids)
        self._on_finish(record, f"{self._ids.trace:032x}")

    def _stamp(self) -> Sequence[Field]:
        span_id = self._tracer.new_ids.generate_span_id()
        traceparent = b"00-%032x-%016x-%02x" % (self._ids.trace, span_id, self._flags)
        self._ids.attempts[traceparent] = span_id
        others = self._other_stamp() if self._other_stamp else ()
        return (*others, (b"traceparent", traceparent))


def _callers_context(request: Request) -> Context:
    """Without `tracestate`, which is free text, and so is passed on but never exported."""
    context = _NO_PARENT
    if traceparent := request.headers.joined("traceparent"):
        context = _W3C.extract({"traceparent": traceparent}, _NO_PARENT)
    if not context and "tracestate" in request.headers:  # it is about a trace that ends here
        request.headers = request.headers.without([b"tracestate"])
    return context
