import asyncio

import pytest

from tests.support.sockets import (
    ask,
    ask_raw,
    closed_port,
    eventually,
    noise,
    opened,
    reply,
    request,
)

THREE_TRIES = {"retry": {"max_retries": 2}}


@pytest.mark.parametrize("method", ["POST", "PATCH"])
@pytest.mark.parametrize(
    ("step", "status"), [("close", 502), ("reset", 502), ("hang", 504), (503, 503)]
)
async def test_a_write_that_arrived_is_never_sent_again(upstream, proxy, method, step, status):
    up = await upstream(step)
    timeout = {"attempt": "100ms" if step == "hang" else "off"}
    service = await proxy(up, defaults={"timeout": timeout})
    response = await ask(service.port, method, "/charges", b"amount=5")
    await eventually(lambda: up.requests)
    assert (response.status, len(up.requests)) == (status, 1)
    assert ("outcome=unknown" in response.header("proxy-status")) == (step != 503)


async def test_a_slow_read_runs_once_where_retries_are_off(upstream, proxy):
    up = await upstream("hang")
    service = await proxy(up, defaults={"retry": "off", "timeout": {"attempt": "100ms"}})
    assert (await ask(service.port, "GET", "/run-job")).status == 504
    await eventually(lambda: up.requests)
    assert len(up.requests) == 1


@pytest.mark.parametrize("breaker", ["on", "off"])
@pytest.mark.parametrize(("method", "size"), [("PUT", 20), ("PUT", 5 << 20), ("POST", 300_000)])
async def test_a_refused_connection_costs_no_part_of_the_body(
    upstream, proxy, breaker, method, size
):
    patient = {"max_retries": 100}, {"base": "20ms", "factor": 1, "jitter": "none"}
    defaults = {"breaker": breaker, "retry": patient[0], "backoff": patient[1]}
    with closed_port() as port:
        url = f"http://127.0.0.1:{port}"
        service = await proxy(url, defaults=defaults, limits={"replay_body": "1MiB"})
        caller = await opened(service.port, request(method, body=noise(size)))
        await eventually(lambda: service.registry.quotas.waiting.used)
        up = await upstream(200, port=port)
        assert (await caller.read()).status == 200
    assert [each.body for each in up.requests] == [noise(size)]


@pytest.mark.parametrize("method", ["GET", "PUT", "DELETE"])
@pytest.mark.parametrize("pooled", [0, 10])
@pytest.mark.parametrize("retries", [0, 2])
async def test_nothing_below_the_policy_resends(upstream, proxy, method, pooled, retries):
    together = asyncio.Barrier(pooled or 1)

    async def warm(peer, message):
        await together.wait()
        peer.send(reply())

    up = await upstream(*[warm] * pooled, "close")
    service = await proxy(up, defaults={"retry": {"max_retries": retries}})
    await asyncio.gather(*(ask(service.port) for _ in range(pooled)))
    response = await ask(service.port, method)
    assert (response.status, len(up.requests) - pooled) == (502, 1 + retries)
    assert f"retries={retries}" in response.header("proxy-status")


@pytest.mark.parametrize(
    "condition",
    [
        {"If-None-Match": "*"},
        {"If-Match": '"7"'},
        {"If-Unmodified-Since": "Sat, 01 Jan 2000 00:00:00 GMT"},
    ],
)
async def test_a_conditional_write_whose_answer_is_lost_gets_no_false_412(
    upstream, proxy, condition
):
    up = await upstream("close", 412)
    response = await ask((await proxy(up)).port, "PUT", "/locks/a", b"mine", condition)
    assert (response.status, response.json()["outcome"], len(up.requests)) == (502, "unknown", 1)


async def test_the_404_to_a_repeated_delete_is_passed_on(upstream, proxy):
    service = await proxy(await upstream("close", 404))
    assert (await ask(service.port, "DELETE")).status == 404


@pytest.mark.parametrize(("method", "last"), [("GET", 3), ("POST", 1)])
async def test_the_last_answer_arrives_intact(upstream, proxy, method, last):
    answers = [reply(503, b'{"try": %d}' % n, {"X-Try": n, f"X-Only-{n}": 1}) for n in (1, 2, 3)]
    service = await proxy(await upstream(*answers), defaults=THREE_TRIES)
    response = await ask(service.port, method)
    assert (response.status, response.json()) == (503, {"try": last})
    names = [name for name, _ in response.fields]
    assert names == ["X-Try", f"X-Only-{last}", "Content-Length", "Proxy-Status"]


async def test_an_earlier_answer_beats_later_refusals(upstream, proxy):
    async def last_words(peer, message):
        up.stop_listening()
        peer.send(reply(503, b"real", {"Connection": "close"}))

    up = await upstream(last_words)
    response = await ask((await proxy(up, defaults={**THREE_TRIES, "breaker": "off"})).port)
    assert (response.status, response.body) == (503, b"real")


async def test_our_own_answer_is_a_problem_that_names_no_address(proxy):
    with closed_port() as port:
        service = await proxy(f"http://127.0.0.1:{port}", defaults={"retry": "off"})
        response = await ask(service.port)
    assert (response.status, response.header("content-type")) == (502, "application/problem+json")
    assert "error=connection_refused" in response.header("proxy-status")
    assert str(port).encode() not in response.head + response.body


async def test_retries_are_numbered_for_the_upstream_and_counted_for_the_caller(upstream, proxy):
    up = await upstream(503, "reset", 200)
    response = await ask((await proxy(up)).port)
    assert [each.header("retry-attempt") for each in up.requests] == [None, "1", "2"]
    assert response.header("proxy-status") == "retry-proxy; retries=2"


@pytest.mark.parametrize(("asked", "copies"), [("0", 1), ("1", 2), ("50", 3)])
async def test_the_caller_can_only_lower_the_retries(upstream, proxy, asked, copies):
    up = await upstream(503)
    service = await proxy(up, defaults=THREE_TRIES)
    await ask(service.port, headers={"Retry-Proxy-Retries": asked})
    assert [each.header("retry-proxy-retries") for each in up.requests] == [None] * copies


@pytest.mark.parametrize(("ours", "asked"), [("off", "80ms"), ("1h", "80ms"), ("80ms", "1h")])
async def test_the_caller_can_only_shorten_the_timeout(upstream, proxy, ours, asked):
    up = await upstream("hang")
    service = await proxy(up, defaults={"timeout": {"total": ours}})
    response = await ask(service.port, headers={"Retry-Proxy-Timeout": asked})
    assert (response.status, response.json()["stop"]) == (504, "deadline")
    assert not any(each.header("retry-proxy-timeout") for each in up.requests)


@pytest.mark.parametrize("name", ["Retry-Proxy-Retries", "Retry-Proxy-Timeout"])
async def test_a_limit_that_cannot_be_read_is_refused_by_name(upstream, proxy, name):
    response = await ask((await proxy(await upstream())).port, headers={name: "-1"})
    assert response.status == 400
    assert name in response.json()["detail"]


async def test_retries_do_not_multiply_along_a_chain(upstream, proxy):
    up = await upstream(503)
    inner = await proxy(up, defaults=THREE_TRIES)
    response = await ask((await proxy(f"http://127.0.0.1:{inner.port}")).port)
    assert len(up.requests) == 3
    assert response.header("proxy-status").endswith("stop=chain")


async def test_a_passthrough_route_makes_one_attempt_and_is_never_held(upstream, proxy):
    routes = [{"match": {"path": "/health"}, "passthrough": "on"}]
    up = await upstream(503)
    service = await proxy(up, routes=routes)
    answers = [await ask(service.port, target="/health") for _ in range(15)]
    assert {(each.status, each.header("proxy-status")) for each in answers} == {(503, None)}
    assert len(up.requests) == 15


async def test_only_a_routes_own_upstream_failures_count_against_it(upstream, proxy):
    async def by_path(peer, message):
        if message.target == "/users/slow":
            await peer.rest()
        else:
            flaky = 200 if message.header("retry-attempt") else 503
            statuses = {"/reports": 503, "/users/nobody": 404, "/users/flaky": flaky}
            peer.send(reply(statuses[message.target]))

    up = await upstream(by_path)
    users = {"match": {"prefix": "/users"}, "bulkhead": {"max_in_flight": 1, "max_waiting": 0}}
    budget = {"burst": 1, "min_per_second": 0, "ratio": 0}
    service = await proxy(
        up,
        routes=[users, {"match": {"prefix": "/reports"}}],
        defaults={"breaker": {"failures": 3, "max_wait": 0}, "budget": budget},
    )
    for _ in range(12):
        assert (await ask(service.port, target="/reports")).status == 503
        assert (await ask(service.port, target="/users/nobody")).status == 404
        impatient = await opened(service.port, request(target="/users/slow"))
        await eventually(lambda: up.requests[-1].target == "/users/slow")
        assert (await ask(service.port, target="/users/flaky")).json()["stop"] == "overloaded"
        impatient.reset()
        await eventually(up.peers[-1].reader.at_eof)
    response = await ask_raw(service.port, request(target="/users/flaky"))
    assert (response.status, response.header("proxy-status")) == (200, "retry-proxy; retries=1")
