import pytest

from tests.support.sockets import deaf, eventually, noise, opened, pool_of, reply, request


def offer(protocol="websocket", method="GET", body=b"", **headers):
    headers = {"Connection": "keep-alive, Upgrade", "Upgrade": protocol, **headers}
    return request(method, "/", body, headers)


def switch(protocol="websocket"):
    fields = f"Upgrade: {protocol}\r\nConnection: Upgrade\r\nSec-WebSocket-Protocol: b\r\n"
    return f"HTTP/1.1 101 Switching Protocols\r\n{fields}\r\n".encode()


async def echo(peer, message):
    await peer.read_body(message)
    peer.send(switch(message.header("upgrade")) + b"hello ")
    while data := await peer.reader.read(1 << 16):
        peer.send(data)
        await peer.writer.drain()
    peer.send(b" bye")
    peer.close()


@pytest.mark.parametrize("protocol", ["websocket", "SPDY/3.1"])
@pytest.mark.parametrize("body", [b"", b"a\r\n\r\nb"])
async def test_after_a_101_all_bytes_pass_both_ways(upstream, proxy, protocol, body):
    up, message = await upstream(503, echo), noise(6 << 20)
    service = await proxy(up, defaults={"retry": {"when": {"body": "overloaded"}}})
    caller = await opened(service.port, offer(protocol, body=body) + b"early ")
    assert (await caller.read_head()).head.startswith(switch(protocol)[:-2])
    caller.send(message)
    caller.writer.write_eof()
    assert await caller.rest() == b"hello early " + message + b" bye"
    assert [(x.header("connection"), x.body) for x in up.requests] == [("Upgrade", body)] * 2


async def test_a_101_that_overtakes_the_body_loses_none_of_it(upstream, proxy):
    async def switches_at_once(peer, message):
        peer.send(switch())
        await deaf(peer, message)

    up = await upstream(switches_at_once)
    caller = await opened((await proxy(up)).port, offer(method="POST", body=b"abcd")[:-2])
    await caller.read_head()
    caller.send(b"cd raw")
    assert await up.peers[0].reader.readexactly(8) == b"abcd raw"


@pytest.mark.parametrize("protocol", ["websocket", "SPDY/3.1"])
async def test_a_declined_upgrade_is_an_ordinary_response(upstream, proxy, protocol):
    service = await proxy(await upstream(reply(403, b"members only"), 200))
    caller = await opened(service.port, offer(protocol) + request())
    assert [(await caller.read()).body for _ in range(2)] == [b"members only", b"ok"]


async def test_the_upstreams_last_words_arrive_and_nothing_is_retried(upstream, proxy):
    async def closes(peer, message):
        peer.send(switch() + b"\x88\x02\x0f\xa1")
        peer.close()

    up = await upstream(closes)
    caller = await opened((await proxy(up)).port, offer(**{"Sec-WebSocket-Protocol": "a, b"}))
    assert await caller.rest() == switch() + b"\x88\x02\x0f\xa1"
    assert [each.header("sec-websocket-protocol") for each in up.requests] == ["a, b"]


@pytest.mark.parametrize("who", ["caller", "upstream"])
async def test_a_reset_at_one_end_closes_the_other(upstream, proxy, who):
    up = await upstream(echo)
    service = await proxy(up)
    caller = await opened(service.port, offer())
    await caller.reader.readuntil(b"hello ")
    (caller if who == "caller" else up.peers[0]).reset()
    pool = pool_of(service)
    await eventually(lambda: not service.server.callers and pool.connections == (0, 0))


async def test_only_silence_ends_a_tunnel(upstream, proxy, clock):
    timeout = {"attempt": "300ms", "total": "300ms", "idle": "300ms"}
    service = await proxy(await upstream(echo), defaults={"timeout": timeout})
    caller = await opened(service.port, offer())
    await caller.reader.readuntil(b"hello ")
    for _ in range(5):
        await clock.skip(0.25)
        caller.send(b".")
        assert await caller.reader.read(1) == b"."
    await clock.skip(0.35)
    assert caller.reader.at_eof()
