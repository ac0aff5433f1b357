"""Spans as the body of an OTLP request."""

from collections.abc import Iterable

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.common.v1.common_pb2 import AnyValue
from opentelemetry.proto.trace.v1 import trace_pb2 as otlp
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import SpanLimits

from proxy import __version__
from proxy.policy.signals import NAME
from proxy.telemetry.traces.spans import Span

_SERVER, _CLIENT = otlp.Span.SPAN_KIND_SERVER, otlp.Span.SPAN_KIND_CLIENT
_LOCAL_PARENT = otlp.SPAN_FLAGS_CONTEXT_HAS_IS_REMOTE_MASK
_REMOTE_PARENT = _LOCAL_PARENT | otlp.SPAN_FLAGS_CONTEXT_IS_REMOTE_MASK


class Encoder:
    def __init__(self, resource: Resource, limits: SpanLimits) -> None:
        self._resource = resource
        self._most_attributes = limits.max_span_attributes
        self._longest_value = limits.max_span_attribute_length

    def encode(self, spans: Iterable[Span]) -> bytes:
        """Messages are filled in place: one that is made apart would be copied into its parent."""
        request = ExportTraceServiceRequest()
        group = request.resource_spans.add(schema_url=self._resource.schema_url)
        for key, value in self._resource.attributes.items():
            _put(group.resource.attributes.add(key=key).value, value, None)
        ours = group.scope_spans.add()
        ours.scope.name, ours.scope.version = NAME, __version__
        for span in spans:
            self._fill(ours.spans.add(), span)
        return bytes(request.SerializeToString())

    def _fill(self, message: otlp.Span, span: Span) -> None:
        message.trace_id, message.span_id = span.trace_id.to_bytes(16), span.id.to_bytes(8)
        if span.parent_id:
            message.parent_span_id = span.parent_id.to_bytes(8)
        message.name, message.kind = _valid(span.name), _SERVER if span.is_server else _CLIENT
        message.flags = _REMOTE_PARENT if span.is_server and span.parent_id else _LOCAL_PARENT
        message.start_time_unix_nano, message.end_time_unix_nano = span.started_at, span.ended_at
        if span.attributes["error.type"]:
            message.status.code = otlp.Status.STATUS_CODE_ERROR
        present = [each for each in span.attributes.items() if each[1]]
        kept, add = present[: self._most_attributes], message.attributes.add
        message.dropped_attributes_count = len(present) - len(kept)
        for key, value in kept:
            _put(add(key=key).value, value, self._longest_value)


def _put(message: AnyValue, value: object, longest: int | None) -> None:
    if isinstance(value, str):
        message.string_value = _valid(value[:longest])
    elif isinstance(value, bool):
        message.bool_value = value
    elif isinstance(value, int):
        message.int_value = value
    elif isinstance(value, float):
        message.double_value = value
    elif isinstance(value, Iterable):  # as a resource detector may give
        for each in value:
            _put(message.array_value.values.add(), each, longest)


def _valid(text: str) -> str:
    """One byte that was not UTF-8 would lose the whole batch."""
    return text if text.isascii() else text.encode(errors="replace").decode()
