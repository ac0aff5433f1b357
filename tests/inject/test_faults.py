"""Faked faults are met as real ones, and go no further than their route."""

import pytest

from proxy.policy.outcome import Fault
from proxy.policy.settings import Inject, Retry, Timeout
from tests.engine.rig import STEADY, Rig, virtual
from tests.fleet.pods import statuses
from tests.inject.routes import reload, route_on


def injecting(policy=None, **inject):
    return Rig(lambda _: 200, inject=Inject(**inject), **(policy or {}))


@virtual
async def test_a_share_of_faked_statuses_is_hidden_and_never_reaches_the_upstream():
    rig = injecting(status=503, share=0.3)
    calls = await rig.traffic(20, 25)
    attempts = [attempt for each in calls for attempt in each.attempts]
    assert sum(each.status == 200 for each in calls) == len(rig.received) >= 498
    assert sum(each.injected for each in attempts) / len(attempts) == pytest.approx(0.3, abs=0.05)
    assert all(each.says.endswith(f"injected={len(each.attempts) - 1}") for each in calls[:50])


@virtual
async def test_a_faked_refusal_holds_even_writes_for_each_of_its_spells():
    rig = injecting(error="refused", length=5, every=20)
    calls = await rig.traffic(2, 30, lambda n: {"method": ("GET", "POST")[n % 2]})
    assert (statuses(calls), len(rig.received)) == ({200}, len(calls))
    assert not [time for time in rig.times if time % 20 < 5]
    assert max(each.ended % 20 for each in calls if each.began % 20 < 5) < 6
    assert {each.record.held_by for each in calls if 21 < each.began < 25} == {"breaker"}


@virtual
async def test_for_alone_strikes_once():
    rig = injecting(status=500, length=2)
    assert [each.status for each in await rig.traffic(1, 200)] == [500] * 2 + [200] * 198


@pytest.mark.parametrize(
    ("error", "fault", "took"), [("reset", Fault.RESET, 0.001), ("timeout", Fault.TIMEOUT, 2)]
)
@virtual
async def test_these_follow_a_real_attempt_so_a_write_is_never_sent_again(error, fault, took):
    rig = injecting({"timeout": Timeout(attempt=2)}, error=error)
    call = await rig.call("POST")
    assert (len(rig.received), call.attempts[0].fault) == (1, fault)
    assert call.ended == pytest.approx(took)
    assert call.says.endswith("stop=not_repeatable; outcome=unknown; injected=1")


@virtual
async def test_a_faked_hang_ends_with_the_idle_timeout_as_a_real_one_does():
    call = await injecting({"timeout": Timeout(idle=7)}, error="timeout").call()
    assert (call.attempts[0].fault, call.ended) == (Fault.IDLE, pytest.approx(7.001))


@virtual
async def test_a_delay_slows_the_real_answer_and_meets_the_timeouts():
    call = await injecting(delay=2).call()
    assert (call.status, call.ended, call.record.notable) == (200, pytest.approx(2.001), True)
    rig = injecting({"timeout": Timeout(attempt=1), "retry": Retry(max_retries=1)}, delay=2)
    assert ((await rig.call()).status, len(rig.received)) == (504, 2)


@virtual
async def test_a_faked_retry_after_is_obeyed():
    headers = ((b"Retry-After", b"3"),)
    rig = injecting({"backoff": STEADY}, status=429, headers=headers, length=1)
    assert (await rig.call()).status == 200
    assert 3 < rig.times[0] < 3.2


@virtual
async def test_grpc_health_calls_and_other_routes_meet_nothing():
    rig = Rig(lambda _: 200)
    sound = route_on(rig, "sound")
    faulty = reload(rig, inject=Inject(error="refused"))
    assert (await rig.call(patience=1)).status is None
    for rig.route in (sound, faulty.passed_through()):
        call = await rig.call("POST")
        assert (call.status, call.says) == (200, "")
    assert rig.upstream.replicas[0].failures == 0
