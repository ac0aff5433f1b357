"""Callers who leave before their answer, on a route with no timeout."""

import asyncio

import pytest

from proxy.policy.settings import Timeout
from tests.engine.rig import HANG, Reply, Rig, now, until, virtual


def queueing(per_second):
    """It also works for callers who have left."""
    free_at = 0

    def answer(attempt):
        nonlocal free_at
        free_at = max(free_at, now()) + 1 / per_second
        return Reply(after=free_at - now() + 0.01)

    return answer


def failed(calls):
    return sum(each.status != 200 for each in calls) / len(calls)


@virtual
async def test_a_surge_does_not_outlive_itself():
    rig = Rig(queueing(100))
    usual = asyncio.create_task(rig.traffic(75, 26, lambda n: {"patience": 2}))
    await until(3)
    surge = await rig.traffic(75, 12, lambda n: {"patience": 2})
    calls = await usual
    assert failed(calls + surge) < 0.3
    assert failed([each for each in calls if each.began > 15]) == 0


@pytest.mark.parametrize(
    ("odd_reply", "odd_patience"),
    [(Reply(after=0.2), 0.05), (Reply(after=HANG), 3), (Reply(after=8), None)],
    ids=["an impatient client", "long polls that are dropped", "slow sound answers"],
)
@virtual
async def test_the_others_pay_nothing_for(odd_reply, odd_patience):
    rig = Rig(lambda x: odd_reply if x.request.path == "/odd" else Reply(after=0.01))
    odd = rig.traffic(40, 10, lambda n: {"path": "/odd", "patience": odd_patience})
    others, _ = await asyncio.gather(rig.traffic(2, 14, lambda n: {"method": "POST"}), odd)
    assert {(each.status, each.record.held) for each in others} == {(200, 0)}


@virtual
async def test_a_patient_caller_is_never_refused_because_others_left():
    rig = Rig(lambda attempt: Reply(after=0.01 if now() < 2 else max(0.01, 40 - now())))
    others = asyncio.create_task(rig.traffic(20, 30, lambda n: {"patience": 1}))
    await until(20)
    assert rig.breaker.state == "open"
    call = await rig.call()
    assert (call.status, call.ended) == (200, pytest.approx(40))
    await others


@pytest.mark.parametrize("slower_from", [5, 5.5])
@pytest.mark.parametrize("attempt_timeout", [None, 2])
@virtual
async def test_an_upstream_that_stays_slower_is_not_taken_for_overloaded(
    slower_from, attempt_timeout
):
    def answer(attempt):
        return Reply(after=HANG if 2 < now() < 5 else 0.05 if now() < slower_from else 1.5)

    rig = Rig(answer, timeout=Timeout(attempt=attempt_timeout))
    calls = await rig.traffic(50, 40, lambda n: {"patience": 30 if attempt_timeout else 2})
    assert failed([each for each in calls if each.began > 15]) == 0
