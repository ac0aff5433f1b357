import asyncio
import itertools
import json
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

from proxy.cli import main
from proxy.engine.backlog import Backlog, StoreStatus
from proxy.telemetry.status import Question, status_text
from tests.support.sockets import ask, reply


async def status(*arguments, **env):
    return await asyncio.to_thread(CliRunner().invoke, main, ["status", *arguments], env=env)


async def test_readiness_ignores_the_upstream_and_ends_with_the_drain(upstream, watched):
    backend = await upstream()
    await backend.stop()
    seen = await watched(backend, defaults={"retry": "off"})

    async def probes():
        return [(await ask(seen.admin, "GET", each)).status for each in ("/healthz", "/readyz")]

    assert (await ask(seen.port)).status == 502
    assert await probes() == [200, 200]
    stopping = asyncio.create_task(seen.service.stop(delay=30, grace=0))
    assert await probes() == [200, 503]
    for flags in ([], ["--quiet"]):
        result = await status("--admin", str(seen.admin), *flags)
        assert (result.exit_code, "is not ready" in result.output) == (1, True)
    stopping.cancel()


async def test_the_admin_port_only_reads_and_the_data_port_reserves_no_path(upstream, watched):
    seen = await watched(await upstream(reply(200, b"the app's own")))
    assert (await ask(seen.admin, "POST", "/status")).status == 405
    assert (await ask(seen.admin, "GET", "/orders")).status == 404
    assert (await ask(seen.port, "GET", "/metrics")).body == b"the app's own"


async def test_status_prints_routes_backlogs_and_the_reload_error(upstream, watched):
    seen = await watched(await upstream(503, 200))
    seen.service.telemetry.store = StoreStatus({"hooks": Backlog(3, 90, 1, 7, orphaned=False)})
    seen.service.telemetry.reload_failed("policy.yaml:3:1: \x1b[2Jwrong")
    await ask(seen.port)
    result = await status(RETRY_PROXY_ADMIN=f"127.0.0.1:{seen.admin}")
    assert result.exit_code == 0
    assert re.search(r"^default +1 +1 +0 +1 .* 100/100 +closed +0$", result.output, re.MULTILINE)
    assert re.search(r"^hooks +3 +1m30s +7 +1 +-$", result.output, re.MULTILINE)
    assert r"policy.yaml:3:1: \x1b[2Jwrong" in result.output


async def test_status_says_what_is_wrong_and_why_one_request_failed(upstream, watched):
    seen = await watched(await upstream(500, 404))
    for path in ("/orders/7?card=1", "/other"):
        await ask(seen.port, "GET", path)
    whole = (await status("--admin", str(seen.admin))).output
    assert "1 of 2 callers succeeded, 1 failed" in whole
    assert re.search(r"^FAILING.*: On route default, 1 of 2 callers failed", whole, re.MULTILINE)
    one = (await status("--admin", str(seen.admin), "--path", "/orders/7")).output
    assert "default  GET /orders/7  failed 500, 1 attempt" in one
    assert "500 is not a status that this route retries." in one
    assert "/other" in whole.replace(one, "") and "/other" not in one


async def test_status_asks_for_the_token_where_paths_need_it(
    upstream, watched, tmp_path, monkeypatch
):
    monkeypatch.setattr("proxy.telemetry.admin.is_local", lambda _: False)
    deliveries = {"store": str(tmp_path / "d.db"), "api_token": "t" * 32}
    seen = await watched(await upstream(500), deliveries=deliveries)
    await ask(seen.port, "GET", "/orders/7")
    flags = "--admin", str(seen.admin), "--path", "/orders"
    refused = await status(*flags)
    assert (refused.exit_code, "--token" in refused.output) == (1, True)
    assert "GET /orders/7" in (await status(*flags, RETRY_PROXY_API_TOKEN="t" * 32)).output


async def test_status_reaches_a_wildcard_address_and_ignores_http_proxy(upstream, watched):
    other = await upstream()
    seen = await watched(other)
    result = await status("-q", "--admin", f"0.0.0.0:{seen.admin}", http_proxy=other.url)
    assert (result.exit_code, result.output, other.requests) == (0, "", [])


async def test_status_finds_a_unix_socket_that_the_policy_names(
    upstream, proxy, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    backend, admin = await upstream(), f"unix:{tmp_path}/a"
    await proxy(backend, admin=admin)
    (tmp_path / "policy.yaml").write_text(f"upstream: {backend.url}\nadmin: {admin}\n")
    assert (await status(RETRY_PROXY_POLICY="policy.yaml")).exit_code == 0


@pytest.mark.parametrize("step", [200, reply(200, b"{}"), reply(200, b"[]"), b"hello\r\n\r\n"])
async def test_status_says_when_something_else_answers(upstream, step):
    result = await status("--admin", str((await upstream(step)).port))
    assert (result.exit_code, result.output.count("\n")) == (1, 1)
    assert "is not a retry-proxy's admin address" in result.output


async def test_status_fails_in_one_line_where_there_is_no_proxy(tmp_path):
    for admin, cause in {
        f"unix:{tmp_path}/a": "no proxy answers",
        "off": "admin is off",
        "host:port": "--admin",
    }.items():
        result = await status("--admin", admin)
        assert (result.exit_code, result.output.count("\n")) == (1, 1)
        assert cause in result.output


async def test_a_long_status_takes_turns_with_traffic_and_outlasts_a_reload_at_any_of_them(
    upstream, watched, monkeypatch
):
    monkeypatch.setattr("proxy.telemetry.turns.AT_ONCE", 1)
    backend, routes = await upstream(500), [{"match": {"prefix": x}} for x in ("/a", "/b")]
    for turn in itertools.count(1):
        seen = await watched(backend, routes=routes)
        await ask(seen.port, "GET", "/a")
        names = [*seen.service.telemetry.routes]
        making = asyncio.create_task(status_text(seen.service.telemetry, Question(True, "", [])))
        for _ in range(turn):
            await asyncio.sleep(0)
        if making.done():
            break
        seen.reload(backend)
        status = json.loads(b"".join(await making))
        assert [each["name"] for each in status["routes"]] == names
        assert status["totals"]["since_start"]["failed"] == 1
    assert turn > 5


def test_without_an_admin_port_or_traces_their_libraries_are_not_loaded():
    program = """
import asyncio, sys
import proxy.cli.run
from proxy.app.service import Service
from proxy.config import parse_policy

async def main():
    service = Service(parse_policy(b"{upstream: 'http://127.0.0.1:1', listen: 0, admin: off}"))
    await service.start()
    await service.stop(0, 0)

asyncio.run(main())
print({"aiohttp", "opentelemetry", "prometheus_client", "requests"} & sys.modules.keys())
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "set()\n"
