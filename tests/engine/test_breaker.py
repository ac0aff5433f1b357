import asyncio
import logging
from types import SimpleNamespace

import pytest

from proxy.policy.outcome import Fault, Stop
from proxy.policy.settings import Breaker, Limits, RateLimit, Retry, Timeout
from tests.engine.rig import HANG, STEADY, Reply, Rig, down_until, now, script, until, virtual


def half_posts(number):
    return {"method": ["GET", "POST"][number % 2]}


def failed(calls):
    return [each for each in calls if each.status != 200]


@virtual
async def test_it_opens_on_the_tenth_different_request_in_a_row():
    rig = Rig(script(503))
    await rig.call()  # six failures, but one request
    for _ in range(8):
        await rig.call("POST")
    assert rig.breaker.state == "closed"
    await rig.call("POST")
    assert rig.breaker.state == "open"


@pytest.mark.parametrize(
    ("reply", "arguments"),
    [
        (404, {}),
        (408, {}),
        (429, {}),
        (500, {}),
        (Fault.BAD_BODY, {}),
        (Fault.EXHAUSTED, {}),
        (Reply(after=HANG), {"patience": 0.1}),
        (Reply(after=HANG), {"timeout": 0.1}),
    ],
)
@virtual
async def test_only_the_upstreams_own_failures_count(reply, arguments):
    rig = Rig(script(reply))
    await rig.traffic(50, 1, lambda number: {"method": "POST", **arguments})
    assert rig.breaker.machine.streaks.openings == 0


@virtual
async def test_a_blip_costs_callers_nothing_and_the_upstream_little(caplog):
    caplog.set_level(logging.INFO)
    rig = Rig(down_until(3))
    calls = await rig.traffic(rate=100, seconds=3)
    assert not failed(calls)
    assert len(rig.received) - len(calls) <= 10 + 10 + 20  # the streak, its retries, the probes
    assert sorted(each.ended for each in calls)[-3] < 3.4  # a probe or two may be backing off
    assert [each.message for each in caplog.records] == ["breaker opened", "breaker closed"]


@virtual
async def test_posts_do_not_probe_while_a_repeatable_request_waits():
    rig = Rig(down_until(3))
    calls = await rig.traffic(100, 3, half_posts)
    assert [each.began < 0.1 for each in failed(calls)] == [True] * 5


@virtual
async def test_posts_probe_when_nothing_else_can():
    rig = Rig(down_until(2))
    calls = await rig.traffic(100, 3, lambda number: {"method": "POST"})
    assert 10 + 6 <= len(failed(calls)) <= 10 + 10
    assert {len(each.copies) for each in calls} == {1}


@virtual
async def test_a_restart_is_ridden_out_with_no_retry_used():
    rig = Rig(script(200))
    rig.listening[0] = lambda: now() > 4
    calls = await rig.traffic(100, 4, half_posts)
    assert not failed(calls)
    assert len(rig.received) == len(calls)
    assert max(each.ended for each in calls) < 4.15
    assert calls[0].says.startswith("retry-proxy; retries=0; held=4.0")


@virtual
async def test_past_max_wait_callers_are_answered_within_half_a_second():
    rig = Rig(script(503), breaker=Breaker(max_wait=2))
    calls = await rig.traffic(rate=100, seconds=5)
    assert max(each.ended - max(each.began, 2.1) for each in calls) <= 0.5
    assert {each.record.stop for each in calls if len(each.copies) < 6} == {Stop.BREAKER}
    untried = next(each for each in calls if not each.copies)
    assert (untried.status, untried.response.headers.joined("retry-after")) == (503, "1")
    assert "error=destination_unavailable" in untried.says
    assert calls[0].response.body.isdigit()  # its own last response


@virtual
async def test_probing_costs_no_caller_its_last_retry_in_a_blip_under_max_wait():
    assert not failed(await Rig(down_until(9)).traffic(rate=50, seconds=9))


@virtual
async def test_a_probe_that_outlasts_the_failures_and_then_fails_reopens_it():
    rig = Rig(lambda attempt: Reply(503, after=0.001 if now() < 2 else 0.2))
    calls = asyncio.create_task(rig.traffic(rate=20, seconds=5))
    await until(4.5)
    assert (rig.breaker.machine.streaks.openings, rig.breaker.state) == (2, "open")
    await calls


@virtual
async def test_nobody_fails_after_a_long_outage_has_ended():
    calls = await Rig(down_until(15)).traffic(rate=50, seconds=17)
    assert not failed(each for each in calls if each.began >= 15)


@virtual
async def test_with_max_wait_zero_it_fails_at_once_and_still_recovers():
    rig = Rig(down_until(2), breaker=Breaker(max_wait=0))
    calls = await rig.traffic(rate=100, seconds=3)
    assert {each.record.held for each in calls} == {0}
    assert sum(each.started_at < 2 for each in rig.received) < 25
    assert not failed(each for each in calls if each.began > 2.3)


@virtual
async def test_probes_that_never_answer_do_not_make_it_stick():
    def answer(attempt):
        return Reply(after=HANG) if now() < 3 else 200

    rig = Rig(answer, timeout=Timeout(attempt=1))
    calls = await rig.traffic(50, 6, lambda number: {"patience": 0.5 if number > 20 else None})
    assert rig.breaker.machine.streaks.openings == 1
    assert not failed(each for each in calls if each.began > 3.4)


@virtual
async def test_a_probe_that_outlasts_the_failures_closes_it():
    rig = Rig(down_until(2, healthy=Reply(after=5)))
    calls = await rig.traffic(rate=40, seconds=4)
    assert max(each.ended - each.began for each in calls if each.began > 2) < 5.5


@pytest.mark.parametrize(
    ("failures", "rate", "seconds"), [(1, 100, 3), (2, 50, 3), (3, 20, 10), (3, 5000, 0.005)]
)
@virtual
async def test_an_upstream_that_fails_each_request_at_first_is_not_taken_for_down(
    failures, rate, seconds
):
    rig = Rig(lambda attempt: 503 if attempt.retry < failures else 200)
    calls = await rig.traffic(rate, seconds)
    assert not failed(calls)
    assert max(each.record.held for each in calls) < 2


@virtual
async def test_one_broken_path_does_not_hold_a_sound_one():
    rig = Rig(lambda attempt: 503 if "reports" in attempt.request.path else 200)
    broken = asyncio.create_task(rig.traffic(100, 4, lambda n: {"path": f"/api/reports/{n}"}))
    await until(1)
    sound = await rig.traffic(2, 3, lambda n: {"method": "POST", "path": f"/api/users/{n}"})
    assert [(each.status, each.record.held) for each in sound] == [(200, 0)] * 6
    assert sum(len(each.copies) for each in await broken) < 70


@virtual
async def test_a_sound_path_gets_out_when_several_broken_ones_have_opened_the_root():
    rig = Rig(lambda attempt: 200 if attempt.request.path == "/sound" else 503)
    broken = asyncio.create_task(rig.traffic(100, 3, lambda n: {"path": f"/p{n % 7}/{n}"}))
    await until(1)
    call = await rig.call(path="/sound")
    assert (call.status, call.record.held) == (200, 0)
    await broken


@virtual
async def test_quick_failures_among_slow_successes_do_not_open_it():
    rig = Rig(lambda attempt: 503 if len(rig.received) % 4 == 0 else Reply(after=2))
    await rig.traffic(rate=100, seconds=5)
    assert rig.breaker.machine.streaks.openings == 0


@virtual
async def test_successes_still_under_way_do_not_hide_the_start_of_an_outage():
    rig = Rig(lambda attempt: 503 if int(now()) % 2 else Reply(after=0.2))
    calls = await rig.traffic(rate=150, seconds=6)
    assert not failed(calls)
    assert len(rig.received) < 1.15 * len(calls)


@virtual
async def test_the_release_finds_the_concurrency_that_the_upstream_can_take():
    rig = Rig(lambda attempt: 503 if rig.busy >= 30 else Reply(after=0.1))
    rig.listening[0] = lambda: now() > 3
    calls = await rig.traffic(150, 8, half_posts)
    assert len(failed(calls)) < len(calls) / 100


@virtual
async def test_new_callers_do_not_queue_behind_held_long_polls():
    def answer(attempt):
        return 503 if now() < 2 else Reply(after=30 if "wait" in attempt.request.headers else 0.01)

    calls = await Rig(answer).traffic(
        100, 4, lambda n: {"headers": {"wait": "1"} if n < 200 else {}}
    )
    assert {each.record.held for each in calls if each.began > 2.4} == {0}


@virtual
async def test_after_timeouts_the_newest_callers_go_first():
    def answer(attempt):
        return Reply(after=HANG if now() < 3 else 0.02)

    rig = Rig(answer, timeout=Timeout(attempt=0.5))
    calls = await rig.traffic(rate=100, seconds=2.9)
    assert not failed(calls)
    assert calls[280].ended < calls[180].ended < calls[80].ended


@virtual
async def test_callers_past_the_waiting_limit_are_refused_at_once():
    rig = Rig(script(200), limits=Limits(waiting=20))
    rig.listening[0] = lambda: now() > 1
    calls = await rig.traffic(rate=100, seconds=0.5)
    assert [each.status for each in calls] == [200] * 20 + [503] * 30
    assert {(each.record.stop, each.record.held) for each in calls[20:]} == {(Stop.OVERLOADED, 0)}


@virtual
async def test_a_request_held_on_a_retired_upstream_still_gets_through():
    rig = Rig(script(200))
    rig.listening[0] = lambda: now() > 2
    rig.upstream.retire()
    call = await rig.call("POST")
    assert (call.status, len(call.attempts)) == (200, 2)


@pytest.mark.parametrize(
    "tenant",
    [
        lambda name: {"path": f"/api/v1/tenants/{name}/items"},
        lambda name: {"host": f"{name}.example.com"},
        lambda name: {"target": f"/items?tenant={name}"},
    ],
)
@virtual
async def test_one_broken_tenant_does_not_hold_a_sound_one(tenant):
    rig = Rig(lambda attempt: 200 if attempt.request.method == "POST" else 503)
    broken = asyncio.create_task(rig.traffic(20, 6, lambda number: tenant("bad")))
    await until(2)
    sound = await rig.traffic(1, 3, lambda number: {"method": "POST", **tenant("good")})
    assert [(each.status, each.record.held) for each in sound] == [(200, 0)] * 3
    await broken


@virtual
async def test_a_stray_failure_beside_a_broken_path_opens_nothing_more():
    rig = Rig(lambda attempt: 200 if attempt.request.path == "/good" else 503)
    broken = asyncio.create_task(rig.traffic(20, 4, lambda number: {"path": "/bad"}))
    await until(2)
    await rig.call("POST", "/stray")
    assert (await rig.call("POST", "/good")).record.held == 0
    await broken


@virtual
async def test_posts_on_a_path_that_failed_later_probe_for_themselves():
    rig = Rig(lambda x: 200 if x.request.path == "/pay" and now() > 3 else 503)
    broken = asyncio.create_task(rig.traffic(20, 8, lambda number: {"path": "/bad"}))
    await until(2.5)
    await rig.traffic(100, 0.1, lambda number: {"method": "POST", "path": "/pay"})
    await until(3.1)
    assert (await rig.call("POST", "/pay")).record.held < 0.6
    await broken


@pytest.mark.parametrize(("retries", "callers"), [(1, 10), (3, 30)])
@virtual
async def test_a_last_retry_probes_when_nobody_else_can(retries, callers):
    retry = Retry(max_retries=retries)
    rig = Rig(lambda x: 503 if x.retry < retries else 200, retry=retry, backoff=STEADY)
    calls = await asyncio.gather(*(rig.call() for _ in range(callers)))
    assert not failed(calls)
    assert now() < 3


@virtual
async def test_callers_in_the_rate_limits_line_are_answered_by_max_wait_too():
    rig = Rig(script(503), breaker=Breaker(2, max_wait=1), rate_limit=RateLimit(2))
    await asyncio.gather(*(rig.call("POST") for _ in range(20)))
    assert now() < 4
    assert len(rig.received) < 9


@virtual
async def test_a_tiny_max_wait_still_probes():
    rig = Rig(down_until(3), breaker=Breaker(2, max_wait=0.01))
    calls = await rig.traffic(1, 6, lambda number: {"method": "POST"})
    assert [each.status for each in calls] == [503] * 3 + [200] * 3


@virtual
async def test_an_upstream_that_hangs_until_the_routes_total_counts():
    rig = Rig(script(Reply(after=HANG)), timeout=Timeout(total=1))
    await rig.traffic(50, 4)
    assert len(rig.received) < 90


@virtual
async def test_a_second_restart_is_held_as_long_as_the_first():
    rig = Rig(script(200), breaker=Breaker(max_wait=2))
    rig.listening[0] = lambda: 3 < now() < 4 or now() > 5.5
    assert (await rig.call("POST")).status == 503
    await until(4)
    assert (await rig.call("POST")).status == 200


@pytest.mark.parametrize(("closed_at", "copies"), [(0.5, 1), (0.9, 0)])
@virtual
async def test_a_held_caller_that_closes_later_has_left(closed_at, copies):
    rig = Rig(script(200))
    rig.listening[0] = lambda: now() > 2
    await rig.call(patience=0.5)
    caller = SimpleNamespace(logins={}, half_closed=True, closed_at=closed_at)
    assert len((await rig.call("POST", caller=caller)).copies) == copies


@virtual
async def test_only_retries_that_were_made_are_reported():
    calls = await Rig(script(503), breaker=Breaker(max_wait=1)).traffic(100, 1)
    assert all(f"retries={max(0, len(each.copies) - 1)};" in each.says for each in calls)


@virtual
async def test_a_broken_path_opens_only_itself_however_many_hosts_call():
    rig = Rig(lambda attempt: 200 if attempt.request.path == "/good" else 503)
    await rig.traffic(20, 1, lambda n: {"path": "/bad", "host": f"h{n}", "patience": 0.01})
    assert (await rig.call("POST", "/good", host="h1")).record.held == 0


@pytest.mark.parametrize("method", ["GET", "POST"])
@pytest.mark.parametrize(
    "tenant",
    [
        lambda name, n: {"headers": {"X-Tenant": name, "X-Request-Id": f"{name}{n}"}},
        lambda name, n: {"target": f"/items?tenant={name}&page={name}{n}"},
    ],
)
@virtual
async def test_a_sound_tenant_on_a_broken_ones_path_goes_as_a_probe(method, tenant):
    rig = Rig(lambda x: 200 if "good" in f"{x.request.headers.packed}{x.request.target}" else 503)
    broken = asyncio.create_task(
        rig.traffic(20, 8, lambda n: {"method": method, **tenant("bad", n)})
    )
    await until(2.01)
    sound = await rig.traffic(1, 5, lambda n: {"method": method, **tenant("good", n)})
    assert not failed(sound)
    assert max(each.record.held for each in sound) < 0.6
    await broken


@pytest.mark.parametrize(
    "sound",
    [
        lambda n: {"method": "POST", "path": f"/users/{n}/orders"},
        lambda n: {"method": "POST", "path": f"/users/{n}/avatar"},
        lambda n: {"path": f"/users/{n}"},
    ],
)
@virtual
async def test_a_kind_of_request_that_has_not_failed_is_never_locked_out(sound):
    def answer(attempt):
        request = attempt.request
        return 503 if request.method == "GET" and request.path.endswith("avatar") else 200

    rig = Rig(answer)
    broken = asyncio.create_task(rig.traffic(20, 30, lambda n: {"path": f"/users/{n}/avatar"}))
    await until(1)
    calls = await rig.traffic(1, 28, sound)
    assert {(each.status, each.record.held) for each in calls} == {(200, 0)}
    assert sum(len(each.copies) for each in await broken) < 150


@virtual
async def test_probes_need_no_room_to_wait():
    rig = Rig(down_until(2), limits=Limits(waiting=5))
    rig.registry.quotas.waiting.add(5)  # as another route's callers would
    calls = await rig.traffic(50, 4)
    assert rig.breaker.machine.streaks.openings == 1
    assert not failed(each for each in calls if each.began > 2.4)


@virtual
async def test_the_log_names_what_the_failures_have_in_common(caplog):
    rig = Rig(lambda attempt: 503 if attempt.request.path.endswith("avatar") else 200)
    await rig.traffic(20, 1, lambda n: {"path": f"/users/{n}/avatar", "patience": 0.5})
    assert [each.fields["prefix"] for each in caplog.records] == ["/users/*/avatar"]
