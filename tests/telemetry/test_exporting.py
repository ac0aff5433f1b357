"""The OTEL_* variables, and what becomes of spans on their way to the collector."""

import gzip
import ssl
import zlib

import pytest
import trustme
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.deduplication.support import Held
from tests.support.sockets import HOST, ask, closed_port, eventually, reply
from tests.telemetry.test_traces import PARENT_ID, TRACE_ID, attributes, exported


@pytest.fixture
def otel(monkeypatch, collector):
    def use(**variables):
        for name, value in variables.items():
            monkeypatch.setenv(f"OTEL_{name}", str(value))

    monkeypatch.setattr("proxy.telemetry.traces.exporter.FIRST_BACKOFF", 0.001)
    return use


@pytest.fixture
def traced(upstream, proxy):
    async def start(requests=1):
        service = await proxy(await upstream())
        for _ in range(requests):
            await ask(service.port)
        return service

    return start


def group_in(body):
    [group] = ExportTraceServiceRequest.FromString(body).resource_spans
    return group


def sizes(collector):
    return [len(group_in(each.body).scope_spans[0].spans) for each in collector.requests]


def warnings(caplog, message):
    return [each.fields for each in caplog.records if each.msg == message]


async def test_the_variables_for_traces_beat_the_shared_ones(otel, traced, collector):
    otel(
        EXPORTER_OTLP_TRACES_ENDPOINT=f"{collector.url}/own",
        EXPORTER_OTLP_HEADERS="x-shared=1",
        EXPORTER_OTLP_TRACES_HEADERS="Authorization=Basic%20YQ==,x-team=a b",
    )
    await (await traced()).telemetry.close()
    [sent] = collector.requests
    assert sent.head.startswith(b"POST /own ")
    names = "authorization", "x-team", "x-shared", "content-type"
    assert [*map(sent.header, names)] == ["Basic YQ==", "a b", None, "application/x-protobuf"]


async def test_the_shared_endpoint_gets_the_path_for_traces(otel, traced, collector):
    otel(EXPORTER_OTLP_ENDPOINT=f"{collector.url}/base/")
    await (await traced()).telemetry.close()
    assert collector.requests[0].head.startswith(b"POST /base/v1/traces ")


@pytest.mark.parametrize(
    ("name", "undo"), [("gzip", gzip.decompress), ("deflate", zlib.decompress)]
)
async def test_a_batch_is_compressed_as_asked(otel, traced, collector, name, undo):
    otel(EXPORTER_OTLP_COMPRESSION=name)
    await (await traced()).telemetry.close()
    [sent] = collector.requests
    assert sent.header("content-encoding") == name
    assert len(group_in(undo(sent.body)).scope_spans[0].spans) == 2


async def test_the_resource_has_what_variables_and_detectors_give(otel, traced, collector):
    otel(SERVICE_NAME="shop", RESOURCE_ATTRIBUTES="zone=\udce9")
    otel(EXPERIMENTAL_RESOURCE_DETECTORS="process")
    await (await traced()).telemetry.close()
    group = group_in(collector.requests[0].body)
    found = attributes(group.resource)
    assert (found["service.name"], found["zone"]) == ("shop", "?")
    assert found["process.pid"] > 0
    assert group.scope_spans[0].scope.name == "retry-proxy"


@pytest.mark.parametrize(
    ("sampler", "ratio", "theirs", "ours"),
    [
        ("parentbased_always_on", "", None, "03"),
        ("always_off", "", "01", "00"),
        ("always_on", "", "02", "03"),
        ("traceidratio", 0, "01", "00"),
        ("parentbased_traceidratio", 0, "01", "01"),
        ("parentbased_traceidratio", 0, None, "02"),
    ],
)
async def test_the_sampler_decides_and_the_upstream_is_told(
    otel, upstream, proxy, collector, sampler, ratio, theirs, ours
):
    otel(TRACES_SAMPLER=sampler, TRACES_SAMPLER_ARG=ratio)
    service = await proxy(backend := await upstream())
    parent = {"traceparent": f"00-{TRACE_ID}-{PARENT_ID}-{theirs}"} if theirs else {}
    await ask(service.port, headers=parent)
    assert backend.requests[0].header("traceparent")[-2:] == ours
    assert len(await exported(service, collector)) == 2 * (int(ours) & 1)


async def test_attributes_keep_to_their_limits(otel, traced, collector):
    otel(SPAN_ATTRIBUTE_COUNT_LIMIT=2, ATTRIBUTE_VALUE_LENGTH_LIMIT=2)
    child, _ = await exported(await traced(), collector)
    assert attributes(child) == {"http.request.method": "GE", "url.full": "ht"}
    assert child.dropped_attributes_count == 4


async def test_text_that_is_not_utf8_loses_no_span(upstream, proxy, collector):
    service = await proxy(await upstream(), trusted_proxies=[HOST])
    await ask(service.port, headers={"X-Forwarded-For": "fe80::1%\xe9"})
    _, root = await exported(service, collector)
    assert attributes(root)["client.address"] == "fe80::1%?"


async def test_full_batches_go_at_once_and_the_rest_at_the_end(otel, traced, collector):
    otel(BSP_MAX_EXPORT_BATCH_SIZE=4, BSP_SCHEDULE_DELAY=600_000)
    service = await traced(5)
    await eventually(lambda: len(collector.requests) == 2)
    await service.telemetry.close()
    assert sizes(collector) == [4, 4, 2]


@pytest.mark.parametrize("delay", [0, 1])
async def test_a_batch_that_is_not_full_goes_after_the_delay(otel, traced, collector, delay):
    otel(BSP_SCHEDULE_DELAY=delay)
    await traced()
    await eventually(lambda: collector.requests and collector.requests[0].body)
    assert sizes(collector) == [2]


async def test_a_slow_collector_costs_spans_and_no_more_memory(otel, traced, collector, caplog):
    otel(BSP_MAX_EXPORT_BATCH_SIZE=2, BSP_MAX_QUEUE_SIZE=4)
    collector.script[:] = [slow := Held(reply()), 200]
    service = await traced()
    await slow.arrived.wait()
    assert [(await ask(service.port)).status for _ in range(5)] == [200] * 5
    slow.go.set()
    await service.telemetry.close()
    assert sizes(collector) == [2, 2, 2]
    assert warnings(caplog, "spans dropped") == [{"count": 6, "reason": "queue"}]


@pytest.mark.parametrize("failure", [429, 502, 503, 504, "reset"])
async def test_a_batch_is_sent_again_after_a_transient_failure(otel, traced, collector, failure):
    otel(BSP_MAX_EXPORT_BATCH_SIZE=2)
    collector.script[:] = [failure, failure, 200]
    service = await traced()
    await eventually(lambda: len(collector.requests) == 3)
    await service.telemetry.close()
    assert sizes(collector) == [2, 2, 2]


@pytest.mark.parametrize(
    ("step", "timeout", "error"),
    [
        (400, 10, "400"),
        (307, 10, "307"),
        (reply(503, headers={"Retry-After": "60"}), 10, "503"),
        ("hang", 0.05, "ReadTimeout"),
    ],
    ids=["refused", "redirected", "long wait", "hang"],
)
async def test_a_batch_that_cannot_arrive_in_time_is_dropped_and_the_log_says_so(
    otel, traced, collector, caplog, step, timeout, error
):
    otel(BSP_MAX_EXPORT_BATCH_SIZE=2, EXPORTER_OTLP_TIMEOUT=timeout)
    collector.script[:] = [step]
    await traced()
    await eventually(lambda: warnings(caplog, "spans dropped") and collector.requests)
    assert warnings(caplog, "spans dropped") == [
        {"count": 2, "reason": "collector", "error": error}
    ]
    assert len(collector.requests) == 1


async def test_at_the_end_a_collector_that_is_down_is_not_waited_for(otel, traced, caplog):
    with closed_port() as port:
        otel(EXPORTER_OTLP_ENDPOINT=f"http://{HOST}:{port}")
        await (await traced()).telemetry.close()
    assert [each["error"] for each in warnings(caplog, "spans dropped")] == ["ConnectionError"]


@pytest.mark.parametrize("trusted", [True, False])
async def test_the_collector_and_the_proxy_check_each_others_certificates(
    otel, traced, upstream, tmp_path, trusted
):
    ca, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert(HOST).configure_cert(context)
    ca.configure_trust(context)
    context.verify_mode, own = ssl.CERT_REQUIRED, ca.issue_cert("proxy")
    files = {"CLIENT_CERTIFICATE": own.cert_chain_pems[0], "CLIENT_KEY": own.private_key_pem}
    for name, pem in (files | ({"CERTIFICATE": ca.cert_pem} if trusted else {})).items():
        pem.write_to_path(tmp_path / name)
        otel(**{f"EXPORTER_OTLP_{name}": tmp_path / name})
    secure = await upstream(ssl=context)
    otel(EXPORTER_OTLP_ENDPOINT=secure.url)
    assert len(await exported(await traced(), secure)) == 2 * trusted


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("BSP_MAX_QUEUE_SIZE", "0"),
        ("BSP_SCHEDULE_DELAY", "inf"),
        ("EXPORTER_OTLP_TRACES_TIMEOUT", "10s"),
        ("EXPORTER_OTLP_COMPRESSION", "zip"),
    ],
)
async def test_a_bad_value_costs_a_warning_and_no_span(
    otel, traced, collector, caplog, name, value
):
    otel(**{name: value})
    assert len(await exported(await traced(), collector)) == 2
    assert warnings(caplog, "trace setting ignored") == [{"variable": f"OTEL_{name}"}]
