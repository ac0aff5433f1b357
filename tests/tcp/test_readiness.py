import asyncio
import contextlib
import signal
import struct
from functools import partial

import pytest

from proxy.config import parse_policy
from proxy.wire.tcp import readiness
from proxy.wire.tcp.readiness import Verdict
from tests.support.sockets import HOST, closed_port, opened

PASSWORD = "--requirepass", "p@ss word"
LOGIN = ":p%40ss%20word@"
ANY_CLIENT = "--tls-auth-clients", "no"


async def check(scheme, port, login="", path=""):
    text = f"tcp: {{listen: 0, upstream: '{scheme}://{login}{HOST}:{port}{path}'}}"
    url = parse_policy(text.encode()).tcp[0].upstream
    async with asyncio.timeout(10):
        return await readiness.check(url, partial(asyncio.open_connection, HOST, port))


@pytest.mark.parametrize("method", ["trust", "scram-sha-256"])
@pytest.mark.parametrize(("kind", "ssl"), [("host", "off"), ("hostssl", "on")])
async def test_a_running_postgresql_is_ready_and_logs_nothing(postgresql, kind, ssl, method):
    await postgresql.start(f"{kind} all all all {method}", ssl=ssl)
    assert await check("postgresql", postgresql.port) is Verdict.READY
    await postgresql.stop(signal.SIGTERM)  # it waits for its sessions to end
    lines = postgresql.log.partition("ready to accept connections\n")[2].splitlines()
    assert [x for x in lines if not any(word in x for word in ("shut", "checkpoint", "exit"))] == []


@pytest.mark.parametrize("access", ["host all all all trust", "host all all all reject"])
async def test_a_postgresql_that_refuses_our_user_denies_only_the_check(postgresql, access):
    await postgresql.start(access)
    assert await check("postgresql", postgresql.port, "stranger@", "/nowhere") is Verdict.DENIED
    assert await postgresql.is_ready()
    await postgresql.logged('"stranger"')


@pytest.mark.parametrize("ssl", ["on", "off"])
async def test_a_postgresql_that_is_shutting_down_is_not_ready(postgresql, ssl):
    await postgresql.start(ssl=ssl)
    startup = struct.pack("!II", 23, 196608) + b"user\0postgres\0\0"
    with contextlib.closing(await opened(postgresql.port, startup)) as session:
        await session.reader.readuntil(b"Z\0\0\0\5I")
        postgresql.process.send_signal(signal.SIGTERM)
        await postgresql.logged("smart shutdown")
        assert await check("postgresql", postgresql.port) is Verdict.REJECTING
        assert not await postgresql.is_ready()


@pytest.mark.parametrize(("hot", "verdict"), [("off", Verdict.REJECTING), ("on", Verdict.READY)])
async def test_a_postgresql_in_recovery_is_ready_only_as_a_hot_standby(postgresql, hot, verdict):
    (postgresql.folder / "data/standby.signal").touch()
    await postgresql.start(hot_standby=hot, until="read-only" if hot == "on" else "standby mode")
    assert await check("postgres", postgresql.port) is verdict
    assert await postgresql.is_ready() == verdict.lets_in


@pytest.mark.parametrize(
    ("scheme", "options", "tls"),
    [
        ("redis", (), False),
        ("redis", PASSWORD, False),
        ("rediss", ANY_CLIENT, True),
    ],
)
async def test_a_running_redis_is_ready_and_logs_nothing(redis, scheme, options, tls):
    await redis.start(*options, tls=tls)
    for _ in range(2):
        assert (await check(scheme, redis.port)).lets_in
    assert "Ready to accept" in redis.log.splitlines()[-1]


@pytest.mark.parametrize("scheme", ["redis", "rediss"])
async def test_a_redis_that_wants_a_client_certificate_denies_only_the_check(redis, scheme):
    await redis.start(tls=True)
    assert await check(scheme, redis.port) is Verdict.DENIED


async def test_a_loading_redis_is_not_ready(redis):
    await redis.start_loading()
    assert await check("redis", redis.port) is Verdict.LOADING
    assert await check("tcp", redis.port) is Verdict.READY
    await redis.command("config", "set", "key-load-delay", "0")
    await redis.logged("Ready to accept")
    assert await check("redis", redis.port) is Verdict.READY


async def test_only_the_password_shows_that_a_guarded_redis_is_loading(redis):
    await redis.start_loading(*PASSWORD)
    logins = LOGIN, f"default{LOGIN}", ":wrong@", ""
    verdicts = await asyncio.gather(*(check("redis", redis.port, each) for each in logins))
    assert verdicts == [Verdict.LOADING, Verdict.LOADING, Verdict.DENIED, Verdict.DENIED]


async def test_a_redis_that_speaks_only_tls_is_seen_to_be_loading(redis):
    await redis.start_loading(*ANY_CLIENT, tls=True)
    for scheme in ("redis", "rediss"):
        assert await check(scheme, redis.port) is Verdict.LOADING


async def test_the_password_goes_over_tls_only_to_a_trusted_server(redis, monkeypatch, request):
    await redis.start_loading(*ANY_CLIENT, *PASSWORD, tls=True)
    assert await check("rediss", redis.port, LOGIN) is Verdict.DENIED
    monkeypatch.setenv("SSL_CERT_FILE", str(redis.folder / "ca.pem"))
    readiness._verified.cache_clear()
    request.addfinalizer(readiness._verified.cache_clear)
    assert await check("rediss", redis.port, LOGIN) is Verdict.LOADING


async def test_a_redis_that_a_script_blocks_is_not_ready(redis):
    await redis.start("--lua-time-limit", 1)
    with contextlib.closing(await opened(redis.port, b'eval "while true do end" 0\r\n')):
        await redis.logged("script detected")
        assert await check("redis", redis.port) is Verdict.BUSY


@pytest.mark.parametrize(("stale", "verdict"), [("no", Verdict.MASTERDOWN), ("yes", Verdict.READY)])
async def test_a_replica_without_its_primary_is_ready_if_it_serves(redis, stale, verdict):
    with closed_port() as primary:
        await redis.start("--replicaof", HOST, primary, "--replica-serve-stale-data", stale)
        assert await check("redis", redis.port) is verdict


@pytest.mark.parametrize("scheme", ["postgresql", "redis", "rediss"])
@pytest.mark.parametrize(
    ("said", "verdict"),
    [
        (b"", Verdict.CLOSED),
        (b"HTTP/1.1 400 X\r\n\r\n", Verdict.DENIED),
        (b"N" * 99_999, Verdict.DENIED),
    ],
    ids=["silence", "another protocol", "no end"],
)
async def test_silence_counts_against_a_server_but_nonsense_does_not(scheme, said, verdict):
    async def serve(reader, writer):
        with contextlib.closing(writer), contextlib.suppress(OSError):
            await reader.read(1)
            writer.write(said)
            while said and await reader.read(4096):
                pass

    with contextlib.closing(await asyncio.start_server(serve, HOST, 0)) as server:
        assert await check(scheme, server.sockets[0].getsockname()[1]) is verdict


@pytest.mark.parametrize("scheme", ["postgresql", "redis", "tcp"])
async def test_a_failure_to_connect_is_the_callers_to_name(scheme):
    with closed_port() as port, pytest.raises(ConnectionRefusedError):
        await check(scheme, port)
