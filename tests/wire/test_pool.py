import asyncio

import pytest

from tests.support.sockets import (
    Peer,
    ask,
    connect,
    eventually,
    pool_of,
    reply,
    request,
    then_close,
)


@pytest.mark.parametrize("method", ["GET", "POST"])
async def test_a_connection_that_was_closed_while_idle_is_not_used(upstream, proxy, method):
    service = await proxy(await upstream(then_close(reply(), after=0.01)))
    await ask(service.port)
    await eventually(lambda: pool_of(service).connections == (0, 0))
    response = await ask(service.port, method)
    assert (response.status, response.header("proxy-status")) == (200, None)


@pytest.mark.parametrize(("method", "status", "copies"), [("GET", 200, 2), ("POST", 502, 1)])
async def test_a_close_that_crosses_the_request_is_a_reset(upstream, proxy, method, status, copies):
    up = await upstream(200, "close", 200)
    service = await proxy(up)
    await ask(service.port)
    assert ((await ask(service.port, method)).status, len(up.requests) - 1) == (status, copies)


async def test_a_connection_is_given_up_before_the_upstreams_hint(upstream, proxy):
    up = await upstream(reply(headers={"Keep-Alive": "timeout=1, max=9"}))
    service = await proxy(up)
    await ask(service.port)
    await asyncio.sleep(0.6)
    await ask(service.port)
    assert len(up.peers) == 2


@pytest.mark.parametrize(("method", "connections"), [("GET", 1), ("POST", 2)])
async def test_a_write_avoids_a_connection_that_has_sat_idle(
    upstream, proxy, monkeypatch, method, connections
):
    monkeypatch.setattr("proxy.engine.upstream.connections.CAUTIOUS_IDLE_NEARBY", 0.01)
    up = await upstream()
    service = await proxy(up)
    await ask(service.port)
    await asyncio.sleep(0.03)
    await ask(service.port, method)
    assert len(up.peers) == connections


async def test_an_unused_connection_is_closed_after_pool_idle(upstream, proxy):
    up = await upstream()
    await ask((await proxy({"url": up.url, "pool_idle": "30ms"})).port)
    await eventually(up.peers[0].reader.at_eof)


@pytest.mark.parametrize("method", ["GET", "HEAD"])
@pytest.mark.parametrize("together", [True, False])
async def test_a_stray_response_never_reaches_the_next_request(upstream, proxy, method, together):
    stray = reply(body=b"stray")
    up = await upstream(reply(body=b"") + stray * together, 200)
    service = await proxy(up)
    await ask(service.port, method)
    if not together:
        up.peers[0].send(stray)
    await eventually(up.peers[0].writer.is_closing)
    assert (await ask(service.port)).body == b"ok"


async def test_callers_past_max_connections_wait_their_turn(upstream, proxy):
    up = await upstream(b"", b"", 200)
    service = await proxy({"url": up.url, "max_connections": 2})
    callers = asyncio.gather(*(ask(service.port, "POST") for _ in range(6)))
    await eventually(lambda: service.registry.quotas.waiting.used == 4 and len(up.requests) == 2)
    for peer in up.peers:
        peer.send(reply())
    assert [each.status for each in await callers] == [200] * 6
    assert len(up.peers) == 2


async def test_a_retry_prefers_another_url(upstream, proxy):
    bad, good = await upstream(503), await upstream(200)
    service = await proxy([bad.url, good.url], defaults={"retry": {"max_retries": 1}})
    assert [(await ask(service.port)).status for _ in range(10)] == [200] * 10


async def test_both_sides_can_be_unix_sockets(upstream, proxy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("s")  # a socket's path must be short
    up = await upstream(503, 200, path=f"{folder}/up")
    await proxy(up, listen=f"unix:{folder}/in")
    caller = Peer(*await asyncio.open_unix_connection(f"{folder}/in"))
    caller.send(request())
    assert (await caller.read()).status == 200
    assert (up.requests[1].header("host"), up.requests[1].header("x-forwarded-for")) == (
        "app",
        None,
    )


async def test_both_sides_can_be_ipv6(upstream, proxy):
    try:
        up = await upstream(host="::1")
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    service = await proxy({"url": up.url, "host_header": "rewrite"}, listen="[::1]:0")
    caller = await connect(service.port, "::1")
    caller.send(request())
    assert (await caller.read()).status == 200
    assert up.requests[0].header("host") == f"[::1]:{up.port}"
    assert up.requests[0].header("x-forwarded-for") == "::1"


async def test_a_204_that_announces_a_body_ends_its_connection(upstream, proxy):
    up = await upstream(b"HTTP/1.1 204 X\r\nContent-Length: 2\r\n\r\n", 200)
    service = await proxy(up)
    caller = await connect(service.port)
    caller.send(request() * 2)
    assert [(await caller.read_head()).status for _ in range(2)] == [204, 200]
    assert len(up.peers) == 2


async def test_a_body_that_turns_out_malformed_while_it_waits_is_not_sent(upstream, proxy):
    up = await upstream("hang")
    service = await proxy(up, defaults={"bulkhead": {"max_in_flight": 1}})
    first, second = await connect(service.port), await connect(service.port)
    first.send(request())
    await eventually(lambda: up.requests)
    second.send(request("POST", headers={"Transfer-Encoding": "chunked"}))
    await eventually(lambda: service.registry.quotas.waiting.used)
    second.send(b"not a size\r\n")
    await eventually(lambda: any(each.ignores_input for each in service.server.callers))
    first.close()
    response = await second.read()
    assert (response.status, "outcome" in response.json(), len(up.requests)) == (400, False, 1)


async def test_idle_connections_that_all_die_at_once_are_no_outage(upstream, proxy, monkeypatch):
    """As when a server closes them in one sweep, or a NAT has forgotten them."""
    monkeypatch.setattr("proxy.engine.upstream.connections.CAUTIOUS_IDLE_NEARBY", 0)
    together = asyncio.Barrier(30)

    async def answer(peer, message):
        await together.wait()
        peer.send(reply())

    async def reset(peer, message):
        await together.wait()
        peer.reset()

    up = await upstream(*[answer] * 30, *[reset] * 30, 200)
    service = await proxy(up, defaults={"budget": {"burst": 1}})
    for _ in range(2):
        responses = await asyncio.gather(*(ask(service.port) for _ in range(30)))
        assert {each.status for each in responses} == {200}
    route = next(iter(service.runtime.routes.values()))
    assert (len(up.requests), route.gate.breaker.machine.streaks.openings) == (90, 0)
