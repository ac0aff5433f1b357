"""A feature that is off is not even imported, so it costs neither time at the start nor memory."""

from tests.support.sockets import ask

UNUSED_BY_DEFAULT = {
    "a policy file": ["yaml", "proxy.config.document"],
    "regular expressions": ["regex", "re2"],
    "hints about mistakes": ["difflib"],
    "HTTP/2": ["proxy.wire.http2", "bitarray"],
    "TCP services": ["proxy.wire.tcp", "proxy.app.tcp"],
    "stores": ["proxy.store", "proxy.deliveries", "proxy.deduplication", "sqlite3", "asyncpg"],
    "a fleet": ["proxy.fleet", "redis"],
    "traces": ["opentelemetry"],
    "metrics, until a scrape": ["prometheus_client"],
    "other commands": ["proxy.lab", "rich", "matplotlib"],
}


async def test_a_default_run_imports_nothing_that_is_off(run, upstream):
    app = await upstream(503, 200)
    proxy = await run("--upstream", app.url, PYTHONPROFILEIMPORTTIME="1")
    await proxy.ready()
    assert (await ask(proxy.port)).status == 200
    proxy.process.terminate()
    await proxy.logged("draining")
    assert "proxy.wire.pool" in proxy.imported
    assert [x for names in UNUSED_BY_DEFAULT.values() for x in names if x in proxy.imported] == []
