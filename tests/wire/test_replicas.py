"""Names, replicas and their connections, through real sockets."""

import asyncio
import socket
import threading
from dataclasses import replace

import pytest

from proxy.policy.settings import Address
from proxy.telemetry.metrics import render
from proxy.telemetry.troubles import troubles
from proxy.wire.net.names import addresses_of, places_of
from tests.support.sockets import ask, eventually, opened, pool_of, reply, request

ONE, TWO = "127.0.0.2", "127.0.0.3"


@pytest.fixture(autouse=True)
def quick_lookups(monkeypatch):
    for name in ("LOOK_UP_EVERY", "HURRIED"):
        monkeypatch.setattr(f"proxy.engine.upstream.names.{name}", 0.01)


@pytest.fixture
async def pair(upstream, hosts):
    """Two replicas behind the name `app`."""

    async def start(first, second):
        try:
            one = await upstream(first, host=ONE)
        except OSError:
            pytest.skip("this machine has only one loopback address")
        hosts["app"] = [ONE, TWO]
        return f"http://app:{one.port}", one, await upstream(second, host=TWO, port=one.port)

    return start


async def troubles_of(service):
    return [each.text for each in await troubles(service.telemetry, {}, with_paths=True)]


def live(service):
    return service.runtime.upstreams["default"]


def addresses(service):
    return {each.address.host for each in live(service).replicas}


async def test_a_retry_leaves_the_connection_that_failed(upstream, proxy):
    async def by_connection(peer, message):
        peer.send(reply(503 if peer is up.peers[0] and len(up.requests) > 1 else 200))

    up = await upstream(by_connection)
    service = await proxy(up)
    assert [(await ask(service.port)).status for _ in range(5)] == [200] * 5
    assert (len(up.requests), len(up.peers)) == (6, 2)


async def test_a_connection_that_keeps_failing_is_closed(upstream, proxy):
    up = await upstream(200, 503, 503, 200)
    service = await proxy(up)
    assert [(await ask(service.port, "POST")).status for _ in range(4)] == [200, 503, 503, 200]
    await eventually(up.peers[0].writer.is_closing)


async def test_ten_dead_connections_cost_one_retry(upstream, proxy):
    async def dead_if_old(peer, message):
        peer.reset() if peer in up.peers[:10] else peer.send(reply())

    up = await upstream(*[b""] * 10, dead_if_old)
    service = await proxy(up)
    callers = asyncio.gather(*(ask(service.port) for _ in range(10)))
    await eventually(lambda: len(up.requests) == 10)
    for peer in up.peers:
        peer.send(reply())
    await callers
    response = await ask(service.port)
    assert (response.status, response.header("proxy-status")) == (200, "retry-proxy; retries=1")


async def test_a_pooled_connection_serves_while_no_new_one_can_be_made(upstream, proxy):
    up = await upstream(200, b"", 200)
    service = await proxy(up)
    await ask(service.port)
    up.stop_listening()
    first = await opened(service.port, request())
    await eventually(lambda: len(up.requests) == 2)
    second = await opened(service.port, request())
    await eventually(lambda: live(service).sole.down)
    up.peers[0].send(reply())
    answers = [await first.read(), await second.read(), await ask(service.port)]
    assert [each.status for each in answers] == [200] * 3


async def test_a_close_while_idle_takes_back_what_was_learnt(upstream, proxy):
    up = await upstream()
    service = await proxy(up)
    await ask(service.port)
    pool_of(service).outlasted(1000)
    assert pool_of(service).cautious_idle == 15
    up.peers[0].close()
    await eventually(lambda: pool_of(service).cautious_idle < 15)


async def test_upstream_connections_have_keep_alive(upstream, proxy):
    service = await proxy(await upstream())
    await ask(service.port)
    (connection,) = pool_of(service).idle
    sock = connection.transport.get_extra_info("socket")
    assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    if hasattr(socket, "TCP_KEEPIDLE"):
        assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) < 60


async def test_a_removed_address_finishes_its_request_and_gets_no_more(pair, proxy, hosts):
    url, one, two = await pair(b"", 200)
    hosts["app"] = [ONE]
    service = await proxy(url)
    caller = await opened(service.port, request("POST"))
    await eventually(lambda: one.requests)
    hosts["app"] = [TWO]
    await eventually(lambda: addresses(service) == {TWO})
    one.peers[0].send(reply())
    assert [(await caller.read()).status, (await ask(service.port)).status] == [200, 200]
    await eventually(one.peers[0].writer.is_closing)
    assert len(two.requests) == 1


async def test_a_name_that_does_not_resolve_yet_is_waited_for(upstream, proxy, hosts):
    service = await proxy(f"http://app:{(await upstream()).port}")
    caller = await opened(service.port, request("POST"))
    await eventually(lambda: service.registry.quotas.waiting.used)
    hosts["app"] = ["127.0.0.1"]
    assert (await caller.read()).status == 200


async def test_a_names_last_answer_outlives_a_reload(pair, proxy, hosts):
    url, *_ = await pair(200, 200)
    service = await proxy(url)
    await ask(service.port)
    del hosts["app"]
    changed = replace(service.settings.upstreams[0], max_connections=7)
    service.apply(replace(service.settings, upstreams=(changed,)))
    await eventually(lambda: any(each.failing for each in live(service).names.values()))
    assert (await ask(service.port)).status == 200
    assert "Lookups of the name app fail." in await troubles_of(service)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
async def test_localhost_finds_the_family_that_listens(upstream, proxy, host):
    try:
        up = await upstream(host=host)
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    service = await proxy(f"http://localhost:{up.port}", defaults={"retry": "off"})
    response = await ask(service.port, "POST")
    assert (response.status, response.header("proxy-status")) == (200, None)


def test_the_families_of_a_name_are_paired():
    a, b, six = (Address(each, 80) for each in (ONE, TWO, "::1"))
    assert places_of(["::1", TWO, ONE, ONE], 80) == [(a, six), (b, six)]
    assert places_of(["::1"], 80) == [(six,)]


async def test_a_lookup_that_hangs_holds_up_no_other(monkeypatch):
    released = threading.Event()

    def getaddrinfo(host, *_, **__):
        if host == "slow":
            released.wait(10)
            raise socket.gaierror(socket.EAI_AGAIN, "no answer")
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (ONE, 0))]

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    slow = asyncio.gather(*(addresses_of("slow") for _ in range(40)))
    assert await addresses_of("quick") == [ONE]
    assert not slow.done()
    released.set()
    assert await slow == [[]] * 40


async def test_metrics_status_and_the_log_name_the_address_left_out(pair, proxy, caplog):
    url, one, _ = await pair(503, 200)
    service = await proxy(url)
    for _ in range(500):
        assert (await ask(service.port)).status == 200
        if any(map(live(service).why_left_out, live(service).replicas)):
            break
    sick = f"{ONE}:{one.port}"
    metrics = b"".join(render(service.telemetry)).decode()
    labels = f'{{address="{sick}",upstream="default"}}'
    assert f"retry_upstream_left_out{labels} 1.0" in metrics
    assert f"retry_upstream_address_failures_total{labels} {len(one.requests)}.0" in metrics
    assert f"Upstream default: address {sick} is left out (503)." in await troubles_of(service)
    said = {each.getMessage(): each.fields for each in caplog.records if hasattr(each, "fields")}
    assert said["upstream address left out"]["address"] == sick


async def test_a_health_check_is_a_get_behind_the_urls_path(pair, proxy):
    url, one, two = await pair(404, 200)
    check = {"path": "/health", "every": "10ms"}
    service = await proxy({"url": f"{url}/v1", "health_check": check})
    await eventually(lambda: any(map(live(service).why_left_out, live(service).replicas)))
    assert [(await ask(service.port, "POST")).status for _ in range(10)] == [200] * 10
    assert all(each.head.startswith(b"GET /v1/health HTTP/1.1") for each in one.requests)
    assert two.requests[0].header("host") == url.removeprefix("http://")
