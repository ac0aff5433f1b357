"""What OpenTelemetry's conventions for HTTP ask of a proxy's spans."""

import pytest

from proxy.engine.record import attempt_records
from tests.support.sockets import HOST, ask, eventually, opened, request
from tests.telemetry.test_traces import attributes, exported


async def test_each_span_is_its_own_attempts_and_resends_are_counted_across_upstreams(
    upstream, proxy, collector, monkeypatch
):
    def all_at_one_moment(*arguments):
        return tuple(each._replace(started_at=0) for each in attempt_records(*arguments))

    monkeypatch.setattr("proxy.engine.exchange.attempt_records", all_at_one_moment)
    backend, spare = await upstream(503, 200), await upstream(502)
    defaults = {"fallback": {"upstream": "spare", "after": 1}}
    service = await proxy(backend, upstreams={"spare": spare.url}, defaults=defaults)
    await ask(service.port)
    *children, _ = await exported(service, collector)
    by_id = {each.span_id.hex(): attributes(each) for each in children}
    sent = [backend.requests[0], *spare.requests, backend.requests[1]]
    spans = [by_id[each.header("traceparent").split("-")[2]] for each in sent]
    ports = [backend.port, *[spare.port] * len(spare.requests), backend.port]
    assert [(x["server.address"], x["server.port"]) for x in spans] == [(HOST, x) for x in ports]
    assert [x.get("http.request.resend_count") for x in spans] == [None, *range(1, len(sent))]


@pytest.mark.parametrize(
    ("headers", "parties"),
    [
        ({"Host": "shop:81"}, ("shop", 81, HOST)),
        ({"Host": "[::1]"}, ("::1", 80, HOST)),
        ({"Host": "u:hush@shop", "X-Forwarded-For": "hush"}, (None, None, HOST)),
        (
            {"Forwarded": "for=192.0.2.7;host=shop.example;proto=https"},
            ("shop.example", 443, "192.0.2.7"),
        ),
    ],
)
async def test_a_server_span_names_the_first_client_and_whom_it_asked_for(
    upstream, proxy, collector, headers, parties
):
    service = await proxy(await upstream(), trusted_proxies=[HOST])
    await ask(service.port, "GET", "/\xe9?hush", headers=headers)
    child, root = map(attributes, await exported(service, collector))
    assert tuple(map(root.get, ("server.address", "server.port", "client.address"))) == parties
    assert (root["network.peer.address"], root["url.query"]) == (HOST, "REDACTED")
    assert child["url.full"].endswith("/%E9?REDACTED")


@pytest.mark.parametrize(
    ("known", "method", "name"), [("", "_OTHER", "HTTP"), ("GET, PURGE", "PURGE", "PURGE")]
)
async def test_a_method_is_other_unless_it_is_known(
    upstream, proxy, collector, monkeypatch, known, method, name
):
    monkeypatch.setenv("OTEL_INSTRUMENTATION_HTTP_KNOWN_METHODS", known)
    service = await proxy(await upstream())
    await ask(service.port, "PURGE")
    spans = await exported(service, collector)
    assert [each.name for each in spans] == [name, f"{name} default"]
    for each in map(attributes, spans):
        assert each["http.request.method"] == method
        assert each.get("http.request.method_original") == (None if known else "PURGE")


async def test_a_caller_that_gives_up_is_an_error_but_its_cancelled_attempt_is_not(
    upstream, proxy, collector
):
    service = await proxy(backend := await upstream("hang"))
    caller = await opened(service.port, request())
    await eventually(lambda: backend.requests)
    caller.close()
    await eventually(lambda: not service.server.callers)
    child, root = await exported(service, collector)
    assert [attributes(each).get("error.type") for each in (child, root)] == [None, "caller_left"]
    assert root.status.code == root.status.STATUS_CODE_ERROR
    assert "http.response.status_code" not in attributes(root)
