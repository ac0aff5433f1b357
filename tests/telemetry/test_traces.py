import sys

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from proxy.engine.exchange import Exchange
from proxy.lab.model import make_request
from proxy.telemetry.traces import tracer_for
from tests.support.sockets import ask

TRACE_ID, PARENT_ID = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
CONTEXT = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-01", "tracestate": "vendor=1"}


async def exported(service, collector):
    await service.telemetry.close()
    batches = [ExportTraceServiceRequest.FromString(each.body) for each in collector.requests]
    groups = [group for batch in batches for group in batch.resource_spans]
    assert all(attributes(each.resource)["service.name"] == "retry-proxy" for each in groups)
    return [span for group in groups for scope in group.scope_spans for span in scope.spans]


def attributes(holder):
    return {x.key: getattr(x.value, x.value.WhichOneof("value")) for x in holder.attributes}


async def test_a_retried_request_is_a_span_with_a_child_for_each_attempt(
    upstream, proxy, collector
):
    backend = await upstream(503, "reset", 200)
    service = await proxy(backend, defaults={"backoff": {"base": "4ms", "jitter": "none"}})
    await ask(service.port, headers=CONTEXT)
    *children, root = await exported(service, collector)

    assert (root.name, root.parent_span_id.hex()) == ("GET default", PARENT_ID)
    assert attributes(root)["retry_proxy.outcome"] == "saved"
    assert {(x.trace_id.hex(), x.parent_span_id) for x in children} == {(TRACE_ID, root.span_id)}
    keys = ("http.request.resend_count", "retry_proxy.cause", "retry_proxy.delay", "error.type")
    assert [tuple(map(attributes(each).get, keys)) for each in children] == [
        (None, None, None, "503"),
        (1, "503", 0.004, "reset"),
        (2, "reset", 0.008, None),
    ]
    times = [time for x in children for time in (x.start_time_unix_nano, x.end_time_unix_nano)]
    times = [root.start_time_unix_nano, *times, root.end_time_unix_nano]
    assert times == sorted(times)
    assert [(x.header("traceparent"), x.header("tracestate")) for x in backend.requests] == [
        (f"00-{TRACE_ID}-{each.span_id.hex()}-01", "vendor=1") for each in children
    ]


async def test_a_trace_begun_here_is_named_in_the_log(upstream, proxy, collector, written):
    service = await proxy(await upstream(503))
    await ask(service.port, "POST")
    _, root = await exported(service, collector)
    assert attributes(root)["retry_proxy.stop"] == "not_repeatable"
    assert root.status.code == root.status.STATUS_CODE_ERROR
    assert written.entries("request")[0]["trace_id"] == root.trace_id.hex()


async def test_a_request_that_the_caller_did_not_sample_is_not_exported(upstream, proxy, collector):
    backend = await upstream()
    service = await proxy(backend)
    await ask(service.port, headers={"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-00"})
    assert await exported(service, collector) == []
    assert backend.requests[0].header("traceparent").split("-")[1::2] == [TRACE_ID, "00"]


@pytest.mark.parametrize(
    ("step", "server_error", "client_error"),
    [
        (429, None, "429"),
        (404, None, "404"),
        (500, "500", "500"),
        ("reset", "connection_terminated", "reset"),
    ],
)
async def test_a_4xx_is_an_error_only_for_the_client_span(
    upstream, proxy, collector, step, server_error, client_error
):
    service = await proxy(await upstream(step))
    await ask(service.port, "POST")
    *_, child, root = await exported(service, collector)
    for span, error in ((root, server_error), (child, client_error)):
        assert attributes(span).get("error.type") == error
        assert (span.status.code == span.status.STATUS_CODE_ERROR) == bool(error)


@pytest.mark.parametrize(
    ("base", "target", "shown"),
    [("", "/a/b", "/a/b"), ("", "/a?k=v", "/a?REDACTED"), ("/T0/hook", "/a", "/REDACTED/a")],
)
async def test_a_client_span_has_a_redacted_url(upstream, proxy, collector, base, target, shown):
    backend = await upstream()
    service = await proxy(backend.url + base)
    await ask(service.port, "GET", target)
    child, root = await exported(service, collector)
    assert attributes(child)["url.full"] == backend.url + shown
    assert attributes(root)["client.address"] == "127.0.0.1"


@pytest.mark.parametrize("parent", [None, "nonsense", f"00-{'0' * 32}-{PARENT_ID}-01"])
async def test_tracestate_goes_with_an_invalid_traceparent(upstream, proxy, collector, parent):
    backend = await upstream()
    headers = {"tracestate": "vendor=1"} | ({"traceparent": parent} if parent else {})
    await ask((await proxy(backend)).port, headers=headers)
    assert backend.requests[0].header("tracestate") is None
    assert backend.requests[0].header("traceparent") not in (None, parent)


async def test_another_stamp_is_kept_and_handed_back(upstream, proxy, collector):
    backend, request = await upstream(), make_request("GET", "/")
    request.stamp = sign = lambda: [(b"Signature", b"s")]
    exchange = Exchange((await proxy(backend)).runtime.routes["default"], request)
    await exchange.run()
    exchange.close()
    assert backend.requests[0].header("signature") == "s"
    assert backend.requests[0].header("traceparent")
    assert request.stamp is sign


async def test_without_the_variables_trace_headers_pass_untouched(upstream, proxy):
    backend = await upstream(503, 200)
    await ask((await proxy(backend)).port, headers=CONTEXT)
    assert [each.header("traceparent") for each in backend.requests] == [CONTEXT["traceparent"]] * 2


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ({"OTEL_SDK_DISABLED": "true"}, None),
        ({"OTEL_TRACES_EXPORTER": "none"}, None),
        ({"OTEL_TRACES_EXPORTER": "zipkin"}, "must be otlp"),
        ({"OTEL_EXPORTER_OTLP_PROTOCOL": "grpc"}, "must be http/protobuf"),
        ({}, "install retry-proxy[otel]"),
    ],
)
def test_traces_that_cannot_work_cost_one_warning(more, reason, caplog, monkeypatch):
    monkeypatch.setitem(sys.modules, "proxy.telemetry.traces.tracer", None)
    assert tracer_for({"OTEL_EXPORTER_OTLP_ENDPOINT": "unused", **more}) is None
    assert [reason in each.fields["reason"] for each in caplog.records] == [True] * bool(reason)
