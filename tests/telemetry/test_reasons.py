"""Saying why: the recent requests, the troubles, and who may see paths."""

import asyncio
import re
import shlex
from pathlib import Path

import pytest

from proxy.policy.outcome import Stop
from proxy.telemetry import recent
from proxy.telemetry.reasons import GAVE_UP, NOT_RETRIED, STOPS
from tests.deliveries.support import cli
from tests.support.sockets import HOST, Peer, ask, eventually, opened, reply, request

TOKEN = "t" * 32


def texts(status):
    return [each["text"] for each in status["troubles"]]


def test_the_manual_has_the_very_words_of_the_page():
    manual = (Path(__file__).parents[2] / "docs/reasons.md").read_text()
    plain = re.sub(r"\[(.*?)\]\(.*?\)", r"\1", manual).replace("`", "")
    assert STOPS.keys() == set(Stop)
    for stop, (reason, advice) in STOPS.items():
        assert f"| {stop} | {reason} | {advice} |" in plain
    for reason, advice in (GAVE_UP, NOT_RETRIED):
        assert f"| {reason.format(500)} | {advice} |" in plain


@pytest.mark.parametrize(
    ("method", "script", "defaults", "outcome", "reason"),
    [
        ("GET", [500], {}, "failed", "500 is not a status that this route retries."),
        ("GET", [404], {}, "ok", "404 is not a status that this route retries."),
        ("GET", [503, 200], {}, "saved", "The upstream answered 503. A later attempt succeeded."),
        (
            "POST",
            ["reset"],
            {},
            "failed",
            f"The upstream closed without answering. {STOPS[Stop.NOT_REPEATABLE].reason}",
        ),
        (
            "GET",
            [503],
            {"retry": {"max_retries": 1}, "fallback": {"body": "x"}},
            "fallback",
            f"The upstream answered 503. {STOPS[Stop.RETRIES].reason} "
            "The caller got the route's fixed fallback.",
        ),
        (
            "POST",
            [200],
            {"retry": {"idempotency_key": "require"}},
            "refused",
            "This route requires an Idempotency-Key header on such a write.",
        ),
    ],
)
async def test_a_notable_request_is_listed_with_its_reason(
    upstream, watched, method, script, defaults, outcome, reason
):
    backend = await upstream(*script)
    seen = await watched(backend, defaults=defaults)
    answer = await ask(seen.port, method, "/orders/7?card=4242")
    [listed] = (await seen.status())["requests"]
    assert (listed["route"], listed["method"], listed["path"]) == ("default", method, "/orders/7")
    assert (listed["status"], listed["attempts"]) == (answer.status, len(backend.requests))
    assert (listed["outcome"], listed["reason"]) == (outcome, reason)


async def test_the_filter_takes_a_part_or_a_pasted_url_and_puts_the_exact_path_first(
    upstream, watched
):
    seen = await watched(await upstream(500))
    for path in ("/orders/7", "/orders/70", "/users/7", "/orders/7", "/orders/71"):
        await ask(seen.port, "GET", path)
    for wanted in ("/orders/7", "https://shop.example/orders/7%3Fx=1"):
        listed = (await seen.status(f"?path={wanted}"))["requests"]
        paths = [(each["path"], each["times"]) for each in listed]
        assert paths == [("/orders/7", 2), ("/orders/71", 1), ("/orders/70", 1)]


async def test_a_flood_of_one_kind_is_bounded_and_pushes_out_only_its_own(
    upstream, watched, monkeypatch
):
    monkeypatch.setattr(recent, "MOST_KEPT", 20)
    monkeypatch.setattr(recent, "MOST_LISTED", 5)
    seen = await watched(await upstream(500, 404))
    for number in range(60):
        await ask(seen.port, "GET", f"/{number}")
    assert len(list(seen.service.telemetry.recent)) == 20
    listed = (await seen.status())["requests"]
    assert [each["path"] for each in listed] == ["/59", "/58", "/57", "/56", "/0"]


@pytest.mark.parametrize(
    ("source", "headers", "sees"),
    [
        (HOST, {"Host": "localhost:9901"}, True),
        (HOST, {"Host": "[::1]:9901"}, True),
        (HOST, {"Host": "rebound.example:9901"}, False),
        (HOST, {"X-Forwarded-For": "10.0.0.9"}, False),
        ("127.0.0.6", {}, False),
        ("127.0.0.6", {"Authorization": f"Bearer {TOKEN}x"}, False),
        ("127.0.0.6", {"Authorization": f"Bearer {TOKEN}"}, True),
    ],
)
async def test_paths_are_only_for_loopback_or_the_token(
    upstream, watched, tmp_path, source, headers, sees
):
    seen = await watched(
        await upstream(503),
        deliveries={"store": str(tmp_path / "d.db"), "api_token": TOKEN},
        defaults={"retry": {"max_retries": 1}, "breaker": {"failures": 2, "max_wait": "0"}},
    )
    for _ in range(4):
        await ask(seen.port, "GET", "/private/7")

    async def get(target):
        peer = Peer(*await asyncio.open_connection(HOST, seen.admin, local_addr=(source, 0)))
        peer.send(request("GET", target, headers=headers))
        answer = await peer.read()
        peer.close()
        return answer

    answer = await get("/status")
    assert "so the breaker is open" in texts(answer.json())[0]
    assert answer.json()["requests"]
    assert (b"private" in answer.body, answer.json()["paths"]) == (sees, sees)
    assert (await get("/status?path=/pri")).status == (200 if sees else 403)


async def test_a_caller_on_the_network_is_not_local(upstream, watched, monkeypatch):
    monkeypatch.setattr("aiohttp.web.BaseRequest.remote", "10.1.2.3")
    assert not (await (await watched(await upstream())).status())["paths"]


async def test_among_sixty_routes_the_trouble_is_first_and_names_its_prefix(upstream, watched):
    routes = [{"name": f"r{n}", "match": {"prefix": f"/r{n}"}} for n in range(60)]
    seen = await watched(await upstream(503, 200, 500), routes=routes)
    seen.service.telemetry.reload_failed("policy.yaml:3: wrong")
    for path in ("/r1", "/r59/users/1/avatar", "/r59/users/2/avatar"):
        await ask(seen.port, "GET", path)
    status = await seen.status()
    assert [each["level"] for each in status["troubles"]] == ["failing", "warning", "note"]
    assert texts(status)[0] == (
        "On route r59, 2 of 2 callers failed in the last 3 min, at /r59/users/*/avatar."
    )
    assert all(each["advice"] for each in status["troubles"])
    assert "history" in status["routes"][59]


async def test_routes_that_fail_for_one_reason_share_a_trouble(upstream, watched):
    routes = [{"name": f"r{n}", "match": {"prefix": f"/r{n}"}} for n in range(6)]
    seen = await watched(await upstream(500), routes=routes)
    for number in range(6):
        await ask(seen.port, "GET", f"/r{number}")
    assert texts(await seen.status()) == [
        "On routes r0, r1, r2 and 3 more, 6 of 6 callers failed in the last 3 min."
    ]


@pytest.mark.parametrize(
    ("defaults", "most", "line"),
    [
        ({"bulkhead": {"max_in_flight": 1}}, 9, "the bulkhead"),
        ({"rate_limit": "6/m"}, 9, "the rate limit"),
        ({}, 1, "the limit on connections"),
    ],
)
async def test_a_trouble_says_who_is_held_and_by_what(upstream, watched, defaults, most, line):
    backend = await upstream("hang")
    seen = await watched({"url": backend.url, "max_connections": most}, defaults=defaults)
    callers = [await opened(seen.port, request()) for _ in range(2)]
    await eventually(lambda: seen.service.registry.quotas.waiting.used)
    assert texts(await seen.status())[0].endswith(f"default, 1 caller is held by {line}.")
    callers[1].close()
    status = await seen.until(lambda each: each["requests"])
    assert status["requests"][0]["reason"] == f"It was held by {line}. {GAVE_UP.reason}"
    callers[0].close()


@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
async def test_dead_letters_come_with_their_reason_and_a_command_that_mends_them(
    upstream, watched, tmp_path, request, database
):
    in_file = database == "sqlite"
    store = str(tmp_path / "a b.db") if in_file else request.getfixturevalue("database_url")
    route = {"name": "-x; y", "match": {"prefix": "/hooks"}, "deliver": {}}
    seen = await watched(await upstream(410, 410, 200), deliveries={"store": store}, routes=[route])
    for _ in range(2):
        await ask(seen.port, "POST", "/hooks", b"{}")
    status = await seen.until(lambda each: texts(each) == ["Route -x; y has 2 dead letters."])
    (trouble,) = status["troubles"]
    assert "give_up_on (the last attempt got 410)" in trouble["why"]
    assert "hunter2" not in str(status)
    words = shlex.split(trouble["command"])[2:] + ([] if in_file else ["--store", store])
    assert (await asyncio.to_thread(cli, *words)).exit_code == 0
    assert (await seen.status())["deliveries"][0]["dead"] == 0


async def test_a_full_store_is_a_trouble(upstream, watched, tmp_path):
    deliveries = {"store": str(tmp_path / "d.db"), "max_size": "1MiB"}
    seen = await watched(
        await upstream(reply(500)), deliveries=deliveries, defaults={"deliver": {}}
    )
    assert (await ask(seen.port, "POST", body=bytes(2 << 20))).status == 503
    assert "has reached deliveries.max_size" in texts(await seen.status())[0]


async def test_a_request_that_inject_only_delayed_is_not_said_to_be_hedged(upstream, watched):
    seen = await watched(await upstream(), defaults={"inject": {"delay": "1ms"}})
    await ask(seen.port)
    [listed] = (await seen.status())["requests"]
    assert listed["reason"] == "It succeeded. This is a rehearsal, with inject."


@pytest.mark.parametrize(("routes", "kept"), [("abcd", "bcd"), ("aabc", "abc"), ("abbc", "abc")])
async def test_a_new_kind_takes_room_from_the_largest_or_else_the_oldest(
    upstream, watched, monkeypatch, routes, kept
):
    monkeypatch.setattr(recent, "MOST_KEPT", 3)
    policy = [{"name": each, "match": {"prefix": f"/{each}"}} for each in "abcd"]
    seen = await watched(await upstream(404), routes=policy)
    for number, route in enumerate(routes):
        await ask(seen.port, "GET", f"/{route}/{number}")
    assert [each.kind.route for each in seen.service.telemetry.recent] == [*kept]
