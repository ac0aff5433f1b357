"""What happens at the edges of a connection: its start, its silence and its end."""

import asyncio
import contextlib
import socket

import pytest

from proxy.wire.net.keepalive import FIRST_AFTER
from tests.support.sockets import HOST, ask, connect, eventually, opened, pool_of, reply, request
from tests.wire.test_tls import serving, trusting  # noqa: F401


async def test_a_callers_connection_has_tcp_keep_alive(upstream, proxy):
    service = await proxy(await upstream())
    with contextlib.closing(await connect(service.port)):
        await eventually(lambda: service.server.callers)
        sock = service.server.callers[0].transport.get_extra_info("socket")
        assert sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        if hasattr(socket, "TCP_KEEPIDLE"):
            assert sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == FIRST_AFTER


async def test_an_early_refusal_over_tls_reaches_the_caller(proxy, trusting):  # noqa: F811
    """The upstream is a thread, so that its reset can come between two of the proxy's writes."""
    times, context, upload = 20, serving(), request("POST", body=bytes(8 << 20))

    def refuse_each(listener):
        for _ in range(times):
            sock = listener.accept()[0]
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with context.wrap_socket(sock, server_side=True) as tls:
                read = 0
                while read < 100_000:
                    read += len(tls.recv(65536)) or 100_000
                tls.sendall(reply(401, b"who?"))

    with socket.create_server((HOST, 0)) as listener:
        listener.settimeout(10)
        refusing = asyncio.create_task(asyncio.to_thread(refuse_each, listener))
        service = await proxy(trusting(f"https://{HOST}:{listener.getsockname()[1]}"))
        bodies = []
        for _ in range(times):
            caller = await opened(service.port, upload)
            bodies.append((await caller.read()).body)
            caller.reset()
        await refusing
    assert bodies == [b"who?"] * times


async def test_an_address_that_drops_connects_costs_no_connect_timeout(
    upstream, proxy, monkeypatch
):
    monkeypatch.setattr("proxy.engine.upstream.attempts.MOVE_ON_AFTER", 0.02)
    monkeypatch.setattr("proxy.engine.upstream.choice.Choice.among", lambda _, all, __: all[0])
    good = await upstream()
    # Once its backlog is full, Linux ignores further connects.
    with socket.create_server((HOST, 0), backlog=0) as full, socket.socket() as filler:
        filler.connect(full.getsockname())
        urls = [f"http://{HOST}:{full.getsockname()[1]}", good.url]
        service = await proxy(urls, defaults={"retry": "off", "timeout": {"connect": "1m"}})
        async with asyncio.timeout(10):
            response = await ask(service.port, "POST")
    assert (response.status, response.header("proxy-status"), len(good.requests)) == (200, None, 1)


@pytest.mark.parametrize("how", ["close", "reset"])
async def test_any_end_of_an_idle_connection_lowers_the_idle_limit(upstream, proxy, how):
    up = await upstream()
    service = await proxy(up)
    await ask(service.port)
    pool_of(service).outlasted(15)
    getattr(up.peers[0], how)()
    await eventually(lambda: pool_of(service).cautious_idle < 10)
