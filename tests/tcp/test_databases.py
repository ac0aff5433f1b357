"""Real clients, through the proxy, to real servers."""

import asyncio
import signal
import subprocess

import pytest

from tests.support.databases import POSTGRESQL
from tests.support.sockets import HOST, eventually


async def launch(*command):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    return await asyncio.create_subprocess_exec(*map(str, command), **pipes)


async def said(process):
    return (await asyncio.wait_for(process.communicate(), 30))[0].decode().strip()


async def psql(service, query, sslmode="disable"):
    url = f"postgresql://postgres@{HOST}:{service.front}/postgres?sslmode={sslmode}"
    return await launch(POSTGRESQL / "psql", "-XAtc", query, url)


async def redis_cli(service, *words):
    return await launch("redis-cli", "-h", HOST, "-p", service.front, *words)


def why_down(service):
    (replica,) = service.counts.upstream.replicas
    return replica.down and (replica.endpoint.unready or "refused")


async def test_psql_waits_through_every_stage_of_a_restart_with_tls(postgresql, relay):
    access = "hostssl all all all trust"
    await postgresql.start(access, ssl="on")
    service = await relay(f"postgresql://{HOST}:{postgresql.port}")
    assert await said(await psql(service, "select 1", "require")) == "1"

    await postgresql.stop()
    (standby := postgresql.folder / "data/standby.signal").touch()
    await postgresql.start(access, "standby mode", ssl="on", hot_standby="off")
    first = await psql(service, "select 2", "require")  # nobody has seen a failure yet
    await eventually(lambda: service.counts.waiting and why_down(service) == "rejecting")
    await postgresql.stop()
    await eventually(lambda: why_down(service) == "refused")
    standby.unlink()
    await postgresql.start(access, ssl="on")
    assert await said(first) == "2"
    assert (service.counts.outcomes["ok"], service.counts.outcomes["saved"]) == (1, 1)


async def test_a_query_can_be_cancelled_even_while_new_clients_are_held(postgresql, relay):
    await postgresql.start(log_statement="all")
    service = await relay(f"postgresql://{HOST}:{postgresql.port}")
    sleeper = await psql(service, "select pg_sleep(100)")
    await postgresql.logged("pg_sleep")
    postgresql.process.send_signal(signal.SIGTERM)
    await postgresql.logged("smart shutdown")
    service.counts.upstream.replicas[0].endpoint.doubt()  # the last check may be moments old
    held = await psql(service, "select 1")
    await eventually(lambda: service.counts.waiting)
    sleeper.send_signal(signal.SIGINT)
    assert "canceling statement due to user request" in await said(sleeper)
    held.kill()
    await held.communicate()
    await eventually(lambda: service.counts.outcomes["caller_left"])


async def test_the_check_leaves_the_last_connection_to_the_client(postgresql, relay):
    await postgresql.start(max_connections=1, superuser_reserved_connections=0)
    service = await relay(f"postgresql://{HOST}:{postgresql.port}")
    assert await said(await psql(service, "select 1")) == "1"


async def test_checks_that_are_denied_do_not_fill_the_servers_log(postgresql, relay, monkeypatch):
    monkeypatch.setattr("proxy.wire.tcp.endpoint.READY_FOR", {"postgresql": 0})
    await postgresql.start()
    service = await relay(f"postgresql://stranger@{HOST}:{postgresql.port}")
    for _ in range(30):
        assert await service.counts.upstream.replicas[0].endpoint.confirm() is None
    assert 1 <= postgresql.log.count("stranger") <= 7


async def test_redis_cli_waits_through_a_restart_and_the_loading(redis, relay):
    await redis.start()
    service = await relay(f"redis://{HOST}:{redis.port}")
    assert await said(await redis_cli(service, "ping")) == "PONG"
    await redis.stop()
    await redis.start_loading()
    first = await redis_cli(service, "incr", "visits")  # nobody has seen a failure yet
    await eventually(lambda: service.counts.waiting and why_down(service) == "loading")
    await redis.command("config", "set", "key-load-delay", "0")
    assert await said(first) == "1"
    assert await redis.command("get", "visits") == "1"


@pytest.mark.parametrize("max_wait", ["50ms", "off"])
async def test_after_max_wait_a_client_reaches_a_busy_redis(redis, relay, client, max_wait):
    await redis.start("--lua-time-limit", 1)
    service = await relay(f"redis://{HOST}:{redis.port}", max_wait)
    await client(redis.port, b'eval "while true do end" 0\r\n')
    await redis.logged("script detected")
    assert await said(await redis_cli(service, "script", "kill")) == "OK"
