import asyncio
import json
import logging
import os

import asyncpg
import pytest
import uvloop
from hypothesis import settings

from bench.processes import free_port
from proxy.app.service import Service
from proxy.config import parse_policy
from proxy.telemetry.logs import installed_handler
from tests.deliveries.stores import ACCESS
from tests.deliveries.support import run_aside
from tests.support.clock import IdleClockLoop
from tests.support.databases import POSTGRESQL, REDIS, PostgreSQL, Redis, server_folder
from tests.support.sockets import HOST, Upstream, closed_port, eventually

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# A forward proxy that the machine names is not for the service, nor for the tests' own clients.
for variable in [name for name in os.environ if name.lower().endswith("_proxy")]:
    del os.environ[variable]

LOOPS = {"uvloop": uvloop.new_event_loop, "asyncio": asyncio.SelectorEventLoop}


def pytest_addoption(parser):
    parser.addoption("--event-loop", choices=LOOPS, default="uvloop", help="for async tests")


def pytest_asyncio_loop_factories(config, item):
    if "clock" in item.fixturenames:
        return {"idle-clock": IdleClockLoop}
    name = config.getoption("--event-loop")
    return {name: LOOPS[name]}


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_call(item):
    """The log's thread must not write while pytest has stopped capturing."""
    try:
        return (yield)
    finally:
        installed_handler().sink.flush(5)


@pytest.fixture
async def clock():
    return asyncio.get_running_loop()


@pytest.fixture(autouse=True)
def hosts(monkeypatch):
    """All the names that there are, so that no test asks a real resolver."""
    known = {"localhost": ["::1", "127.0.0.1"]}

    async def addresses_of(host):
        return known.get(host, [])

    monkeypatch.setattr("proxy.wire.net.names.addresses_of", addresses_of)
    return known


@pytest.fixture
async def redis():
    """Not yet started."""
    if not REDIS:
        pytest.skip("needs Debian's redis-server")
    with server_folder() as folder, closed_port() as port:
        yield (server := Redis(folder, port))
        await server.stop()


@pytest.fixture(scope="session")
def postgresql_server():
    if not POSTGRESQL:
        pytest.skip("PostgreSQL is not installed")
    with server_folder() as folder:
        PostgreSQL.create(folder)
        server = PostgreSQL(folder, free_port())
        run_aside(server.start(ACCESS, shared_buffers="16MB"))
        yield server
        run_aside(server.stop())


@pytest.fixture
def database_url(postgresql_server):
    """Of a database with no store in it."""

    async def empty():
        connection = await asyncpg.connect(url)
        await connection.execute("DROP SCHEMA IF EXISTS retry_proxy CASCADE")
        await connection.close()

    url = f"postgresql://postgres:hunter2@{HOST}:{postgresql_server.port}/postgres"
    run_aside(empty())
    return url


async def assert_nothing_is_left_over(service):
    commons, upstreams = service.registry, service.runtime.upstreams.values()
    await eventually(lambda: commons.quotas.disk.used == 0)  # a write may be under way
    assert commons.quotas.memory.used == commons.stale.size
    assert commons.quotas.waiting.used == 0
    assert not any(each.connections.used for each in upstreams)


@pytest.fixture
async def upstream():
    """`await upstream(503, 200)` starts a scripted upstream."""
    started = []

    async def start(*script, **options):
        started.append(await Upstream(list(script or [200]), **options).start())
        return started[-1]

    yield start
    for each in started:
        await each.stop()


@pytest.fixture
async def proxy(caplog):
    """`await proxy(url, key=value, ...)` starts the real service with those top-level keys.

    Backoff is short unless `defaults` says otherwise. The result has `port`. The test fails if
    the service logs a traceback, or has not freed all that it took once it is stopped.
    """
    started = []

    async def start(upstream=None, **keys):
        policy = {"listen": "127.0.0.1:0", "admin": "off", **keys}
        policy["defaults"] = {"backoff": {"base": "2ms"}, **keys.get("defaults", {})}
        if upstream is not None:
            policy["upstream"] = getattr(upstream, "url", upstream)
        service = Service(parse_policy(json.dumps(policy).encode()))
        await service.start()
        service.port = service.address.port
        started.append(service)
        return service

    yield start
    for service in started:
        await service.stop(delay=0, grace=0)
        await assert_nothing_is_left_over(service)
    crashes = [each for each in caplog.get_records("call") if each.exc_info]
    crashes = [each for each in crashes if not each.name.startswith("grpc")]  # a test's server
    assert not [logging.Formatter().format(each) for each in crashes]
