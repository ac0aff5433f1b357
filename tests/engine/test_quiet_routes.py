"""Faults on a route with too few requests to open its breaker."""

import asyncio

import pytest

from proxy.policy.outcome import Fault, Stop
from proxy.policy.settings import Backoff, Breaker, Retry, Timeout
from tests.engine.rig import STEADY, Reply, Rig, down_until, now, script, until, virtual


@pytest.mark.parametrize("failure", [503, 429, 408, Fault.RESET])
@pytest.mark.parametrize("length", [0.3, 3, 9.9])
@virtual
async def test_a_lone_caller_outlasts_any_fault_under_max_wait(failure, length):
    call = await Rig(down_until(length, failure)).call()
    assert call.status == 200
    assert call.ended < 10.1


@pytest.mark.parametrize(
    ("policy", "copies", "last"),
    [
        ({}, 6, 10),
        ({"retry": Retry(max_retries=1)}, 2, 10),
        ({"retry": Retry(max_retries=12), "backoff": Backoff(max=0.1)}, 13, 10),
        ({"breaker": Breaker(max_wait=90)}, 6, 90),
        ({"timeout": Timeout(total=4)}, 6, 3),
    ],
)
@virtual
async def test_the_last_stretched_retry_falls_at_max_wait_or_within_the_total(policy, copies, last):
    rig = Rig(script(503), **policy)
    call = await rig.call()
    assert (call.status, call.record.stop, len(rig.times)) == (503, Stop.RETRIES, copies)
    assert rig.times[-1] == pytest.approx(last, abs=0.01)


@virtual
async def test_a_written_schedule_is_followed_whatever_else_fails():
    rig = Rig(script(Reply(503, after=0)), backoff=STEADY)
    for call in await rig.traffic(1, 5):
        waits = [each.started_at - call.began for each in call.copies]
        assert waits == pytest.approx([0, 0.1, 0.3, 0.7, 1.5, 3.1])


@virtual
async def test_waiting_requests_share_one_backoff():
    rig = Rig(down_until(8))
    calls = await rig.traffic(1, 9)
    assert {each.status for each in calls} == {200}
    assert len(rig.received) < 2.6 * len(calls)
    assert max(each.ended for each in calls) < 8.2  # the new request at 8 s told them


@virtual
async def test_a_success_elsewhere_does_not_use_up_a_broken_endpoints_retries():
    rig = Rig(lambda x: 503 if "reports" in x.request.path and now() < 9 else 200)
    sound = asyncio.create_task(rig.traffic(20, 11, lambda n: {"path": f"/users/{n}"}))
    assert (await rig.call(path="/reports/1")).status == 200
    await sound


@virtual
async def test_scattered_failures_on_a_busy_route_are_not_stretched():
    rig = Rig(lambda x: 503 if x.request.path == "/items/50" and x.retry < 4 else 200)
    calls = await rig.traffic(50, 4, lambda n: {"path": f"/items/{n}"})
    assert calls[50].status == 200
    assert calls[50].ended - calls[50].began < 1.6


@virtual
async def test_past_max_wait_nothing_is_retried():
    calls = await Rig(script(503)).traffic(1, 30)
    assert {(len(each.copies), each.ended - each.began < 0.5) for each in calls[11:]} == {(1, True)}


@virtual
async def test_a_fault_that_ended_unseen_does_not_shorten_the_next_ones_retries():
    rig = Rig(lambda attempt: 200 if now() > 30 else 503)
    assert (await rig.call()).status == 503
    await until(25)
    assert (await rig.call()).status == 200


@virtual
async def test_an_old_failure_does_not_put_off_a_new_callers_retry_until_max_wait():
    rig = Rig(script(503, 503, 200))
    await rig.call("POST")
    await until(25)
    assert (await rig.call()).ended < 27
