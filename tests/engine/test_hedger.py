import pytest

from proxy.policy.outcome import Fault
from proxy.policy.settings import Bulkhead, Hedge, Retry
from tests.engine.rig import HANG, Reply, Rig, script, virtual

SOON = Hedge(after=0.05)


@virtual
async def test_the_hedge_wins_and_the_loser_is_dropped():
    rig = Rig(script(Reply(after=HANG), Reply(after=0.01)), hedge=SOON)
    call = await rig.call()
    assert (call.status, call.ended, rig.busy) == (200, pytest.approx(0.06), 0)
    assert call.says == "retry-proxy; retries=1; hedges=1"
    assert dict(rig.received[1].fields) == {b"Retry-Attempt": b"1"}


@pytest.mark.parametrize("failure", [503, 500, Fault.RESET])
@virtual
async def test_a_failure_never_beats_an_attempt_that_is_still_running(failure):
    call = await Rig(script(Reply(after=1), failure), hedge=SOON).call()
    assert (call.status, call.ended, len(call.copies)) == (200, 1, 2)


@pytest.mark.parametrize(
    ("arguments", "policy"),
    [
        ({"method": "PUT"}, {}),
        ({"upgrade": True}, {}),
        ({"max_retries": 0}, {}),
        ({}, {"retry": Retry(idempotent_methods=frozenset({"PUT"}))}),
        ({}, {"bulkhead": Bulkhead(max_in_flight=1)}),
    ],
)
@virtual
async def test_what_may_not_be_doubled_is_not_hedged(arguments, policy):
    call = await Rig(script(Reply(after=1)), hedge=SOON, **policy).call(**arguments)
    assert len(call.copies) == 1


@virtual
async def test_hedges_count_towards_max_retries():
    call = await Rig(script(Reply(503, after=1)), hedge=SOON, retry=Retry(max_retries=4)).call()
    assert len(call.copies) == 5


@virtual
async def test_hedging_stops_where_it_never_wins():
    rig = Rig(script(Reply(after=1)), hedge=SOON)
    calls = [await rig.call() for _ in range(60)]
    assert [sum(x.hedge for x in each.attempts) for each in calls] == [1] * 20 + [0] * 40


@virtual
async def test_a_percentile_follows_the_routes_own_latency():
    rig = Rig(lambda attempt: Reply(after=1 if len(rig.received) == 41 else 0.02), hedge=Hedge())
    calls = [await rig.call() for _ in range(41)]
    assert [sum(x.hedge for x in each.attempts) for each in calls] == [0] * 40 + [1]
    assert calls[-1].ended - calls[-1].began == pytest.approx(0.041)


@virtual
async def test_the_wait_that_a_losing_failure_asked_for_still_holds():
    asks = Reply(503, headers={"Retry-After": "5"})
    rig = Rig(script(Reply(Fault.RESET, after=0.2), asks, 200), hedge=SOON)
    assert (await rig.call()).status == 200
    assert rig.times[2] > 5
