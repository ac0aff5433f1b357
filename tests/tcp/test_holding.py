import asyncio
import socket

import pytest

from proxy.wire.tunnel import End, splice
from tests.support.sockets import HOST, eventually, noise

PING = b"*1\r\n$4\r\nPING\r\n"


async def with_data(server):
    """The next connection that is not a probe's, and its first byte."""
    while not (first := await (peer := await server.accept()).reader.read(1)):
        pass
    return peer, first


async def test_bytes_pass_untouched_and_each_side_closes_by_itself(plain, relay, client):
    server = await plain().start()
    service = await relay(server.url)
    near = await client(service.front, noise(3_000_000))
    near.writer.write_eof()
    far = await server.accept()
    assert await far.reader.read() == noise(3_000_000)
    far.send(noise(2_000_000))
    far.close()
    assert await near.reader.read() == noise(2_000_000)
    await eventually(lambda: not service.counts.open)
    assert len(server.peers) == 1


async def test_a_server_may_speak_and_finish_first(plain, relay, client):
    server = await plain().start()
    near = await client((await relay(server.url)).front)
    far = await server.accept()
    far.send(b"hello")
    far.writer.write_eof()
    assert await near.reader.read() == b"hello"
    near.send(b"bye")
    assert await far.reader.read(3) == b"bye"


async def test_what_a_client_sends_just_before_it_closes_arrives(plain, relay):
    server = await plain().start()
    service = await relay(server.url)
    with socket.create_connection((HOST, service.front)) as sock:
        sock.sendall(b"count 1\n")
    assert await (await server.accept()).reader.read() == b"count 1\n"


async def test_a_side_that_does_not_read_holds_the_other_back(plain, relay, client, monkeypatch):
    paused = asyncio.Event()
    pause = End.pause_writing
    monkeypatch.setattr(End, "pause_writing", lambda end: (pause(end), paused.set()))
    server = await plain().start()
    near = await client((await relay(server.url)).front, bytes(32 << 20))
    far = await server.accept()
    await asyncio.wait_for(paused.wait(), 10)
    for _ in range(500):  # turns of the loop, enough to move it all
        await asyncio.sleep(0)
    assert near.writer.transport.get_write_buffer_size()
    await far.reader.readexactly(32 << 20)


@pytest.mark.parametrize("breaks", [0, 1], ids=["client", "server"])
async def test_a_break_reaches_the_other_side_and_nothing_is_replayed(plain, relay, client, breaks):
    server = await plain().start()
    service = await relay(server.url)
    ends = await client(service.front, b"x"), (await with_data(server))[0]
    ends[breaks].reset()
    with pytest.raises(ConnectionResetError):
        await ends[1 - breaks].reader.read()
    await eventually(lambda: not service.counts.open)
    assert len(server.peers) == 1


async def test_held_clients_send_all_that_they_had_once_the_server_is_up(plain, relay, client):
    service = await relay((server := plain()).url)
    await client(service.front, noise(1_000_000))
    await eventually(lambda: service.counts.waiting)
    assert service.registry.quotas.memory.used < 400_000
    await server.start()
    far, first = await with_data(server)
    assert first + await far.reader.readexactly(999_999) == noise(1_000_000)
    assert service.counts.outcomes["saved"] == 1


async def test_a_held_client_that_leaves_frees_its_place_and_sends_nothing(plain, relay, client):
    service = await relay((server := plain()).url, limits={"waiting": 1})
    leaver = await client(service.front, b"a")
    await eventually(lambda: service.counts.waiting)
    assert await (await client(service.front, b"b")).rest() == b""  # there is no room
    leaver.close()
    await eventually(lambda: service.counts.outcomes["caller_left"])
    await client(service.front, b"c")
    await eventually(lambda: service.counts.waiting)
    await server.start()
    assert (await with_data(server))[1] == b"c"


async def test_a_held_client_that_leaves_behind_unread_data_sends_nothing(
    plain, relay, client, monkeypatch
):
    monkeypatch.setattr("proxy.wire.tcp.side.MOST_EARLY", 1)
    service = await relay((server := plain()).url)
    leaver = await client(service.front, b"a")
    await eventually(lambda: service.counts.waiting and service.registry.quotas.memory.used)
    leaver.send(b"more")
    leaver.close()
    await server.start()
    await eventually(lambda: any(service.counts.outcomes.values()))
    assert service.counts.outcomes["caller_left"] == 1
    assert not any([await each.rest() for each in server.peers])


@pytest.mark.parametrize("url", ["{}", "redis://nowhere", "postgresql://nowhere"])
async def test_after_max_wait_a_client_with_no_server_is_reset(plain, relay, client, url):
    service = await relay(url.format(plain().url), "50ms")
    with pytest.raises(ConnectionResetError):
        await (await client(service.front)).reader.read()
    assert service.counts.outcomes["failed"] == 1


async def test_a_crowd_shares_its_checks_and_probes(plain, relay, client):
    server = await plain().start()
    service = await relay(f"redis://{HOST}:{server.port}")
    for _ in range(50):
        await client(service.front, b"x")
    for answer in (b"-LOADING\r\n", b"-LOADING\r\n", b"+PONG\r\n"):
        check = await server.accept()
        assert await check.reader.readexactly(len(PING)) == PING
        check.send(answer)
    assert await (await server.accept()).reader.read(1) == b"x"
    assert service.counts.outcomes["ok"] == 0


async def test_a_connection_that_the_server_ends_brings_a_new_check(
    plain, relay, client, monkeypatch
):
    monkeypatch.setattr("proxy.wire.tcp.endpoint.READY_FOR", {"redis": 60})
    server = await plain().start()
    service = await relay(f"redis://{HOST}:{server.port}")
    near = await client(service.front, b"a")
    (await server.accept()).send(b"+PONG\r\n")
    far = await server.accept()
    await client(service.front, b"b")
    assert await (await server.accept()).reader.read(1) == b"b"
    assert await far.reader.read(1) == b"a"
    far.close()
    await near.rest()
    await client(service.front, b"c")
    assert await (await server.accept()).reader.readexactly(len(PING)) == PING


@pytest.mark.parametrize("max_wait", ["1m", "off"])
async def test_a_name_leads_to_the_address_that_is_up(plain, relay, client, hosts, max_wait):
    hosts["db"] = [HOST, "127.0.0.2"]
    server = await plain().start("127.0.0.2")
    service = await relay(f"tcp://db:{server.port}", max_wait)
    for _ in range(8):
        await client(service.front, b"x")
        await with_data(server)
    assert service.counts.outcomes["ok"] == 8


async def test_postgresql_keeps_to_one_address_for_its_cancel_requests(
    plain, relay, client, hosts, monkeypatch
):
    monkeypatch.setattr("proxy.wire.tcp.endpoint.READY_FOR", {})
    hosts["db"] = [HOST, "127.0.0.2"]
    server = await (await plain().start()).start("127.0.0.2")
    service = await relay(f"postgresql://db:{server.port}")
    for _ in range(8):
        await client(service.front, bytes(8))
        await server.accept()
    assert len({each.writer.get_extra_info("sockname") for each in server.peers}) == 1


async def test_a_name_that_leads_back_to_the_proxy_makes_no_loop(plain, proxy, client, hosts):
    hosts["db"], port = [HOST], plain().port
    service = await proxy(tcp=[{"listen": port, "upstream": f"tcp://db:{port}"}])
    assert await (await client(port)).rest() == b""
    assert sum(service.tcp.ports()[0].outcomes.values()) <= 2


async def test_both_sides_have_keep_alive_and_no_http_timeout(plain, relay, client, monkeypatch):
    joined = []

    async def note(near, far, idle, on_far_end):
        joined.extend(each.channel.transport.get_extra_info("socket") for each in (near, far))
        assert idle is None
        await splice(near, far, idle, on_far_end)

    monkeypatch.setattr("proxy.wire.tcp.port.splice", note)
    server = await plain().start()
    await client((await relay(server.url, defaults={"timeout": {"idle": "1ms"}})).front, b"x")
    await with_data(server)
    for option in ((socket.SOL_SOCKET, socket.SO_KEEPALIVE), (socket.SOL_TCP, socket.TCP_NODELAY)):
        assert [bool(each.getsockopt(*option)) for each in joined] == [True, True]
