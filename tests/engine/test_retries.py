from itertools import pairwise
from types import SimpleNamespace

import pytest

from proxy.policy.outcome import Fault, Stop
from proxy.policy.settings import (
    NO_RETRY,
    Backoff,
    Budget,
    Condition,
    FixedFallback,
    Limits,
    Retry,
    Timeout,
)
from tests.engine.rig import HANG, STEADY, Reply, Rig, now, script, virtual

KEY = {"Idempotency-Key": "k1"}
TRUST = Retry(idempotency_key="trust")


@virtual
async def test_waits_double_up_to_the_cap():
    backoff = Backoff(base=1, factor=2, max=30, jitter="none", stretch=False)
    rig = Rig(script(Reply(503, after=0)), retry=Retry(max_retries=7), backoff=backoff)
    call = await rig.call()
    assert [b - a for a, b in pairwise(rig.times)] == [1, 2, 4, 8, 16, 30, 30]
    assert call.ended == rig.times[-1]
    assert (call.status, call.response.body) == (503, b"8")
    assert call.says == "retry-proxy; retries=7; stop=retries"


@virtual
async def test_a_request_that_just_works_is_not_marked():
    rig = Rig(script(200))
    assert (await rig.call()).says == ""
    assert not rig.received[0].fields


@virtual
async def test_each_retry_says_which_it_is():
    rig = Rig(script(503, Fault.RESET, 200), backoff=STEADY)
    assert (await rig.call()).says == "retry-proxy; retries=2"
    numbers = [dict(each.fields).get(b"Retry-Attempt") for each in rig.received]
    assert numbers == [None, b"1", b"2"]


@pytest.mark.parametrize(
    ("failure", "status", "unknown"),
    [(Fault.RESET, 502, True), (Reply(after=HANG), 504, True), (503, 503, False)],
)
@virtual
async def test_a_post_that_was_sent_is_not_sent_again(failure, status, unknown):
    rig = Rig(script(failure, 200), timeout=Timeout(attempt=2), fallback=FixedFallback())
    call = await rig.call("POST")
    assert (call.status, len(rig.received)) == (status, 1)
    assert call.record.stop is Stop.NOT_REPEATABLE
    assert ("outcome=unknown" in call.says) == unknown


@pytest.mark.parametrize(
    "retry",
    [
        Retry(unprocessed_statuses=frozenset({403})),
        Retry(when=(Condition(frozenset({403}), unprocessed=True),)),
    ],
)
@virtual
async def test_a_post_is_sent_again_only_while_nothing_has_run(retry):
    rig = Rig(script(403, 403, 503, 200), retry=retry)
    assert (await rig.call("POST")).status == 503
    assert len(rig.received) == 3


@pytest.mark.parametrize(("failure", "copies"), [(Fault.RESET, 1), (504, 1), (503, 2), (429, 2)])
@virtual
async def test_a_conditional_write_is_not_repeated_once_its_outcome_is_unknown(failure, copies):
    rig = Rig(script(failure, 412))
    await rig.call("PUT", headers={"If-Match": '"1"'})
    assert len(rig.received) == copies


@pytest.mark.parametrize(
    "steps",
    [
        (Fault.RESET, 429),
        (Fault.RESET, 408),
        (Fault.RESET, 409),
        (503, Fault.RESET),
        (429, Fault.RESET),
        (503, 429),
    ],
)
@virtual
async def test_a_write_that_may_have_run_is_never_reported_as_not_run(steps):
    call = await Rig(script(*steps), retry=TRUST).call("POST", headers=KEY)
    assert call.status == 502
    assert call.says.endswith("outcome=unknown")
    assert b'"outcome": "unknown"' in call.response.body


@pytest.mark.parametrize("denial", [408, 429])
@pytest.mark.parametrize("lost_track", [502, 504])
@virtual
async def test_a_put_that_a_gateway_lost_track_of_is_never_reported_as_not_run(lost_track, denial):
    call = await Rig(script(lost_track, denial)).call("PUT")
    assert call.status in (502, 504)
    assert call.says.endswith("outcome=unknown")


@virtual
async def test_a_409_after_a_lost_put_gives_way_though_409_is_not_retried():
    call = await Rig(script(Fault.RESET, 409)).call("PUT")
    assert (call.status, len(call.copies)) == (502, 2)


@virtual
async def test_a_409_is_retried_only_for_a_resent_key():
    first = await Rig(script(409, 200), retry=TRUST).call("POST", headers=KEY)
    resent = await Rig(script(Fault.RESET, 409, 200), retry=TRUST).call("POST", headers=KEY)
    assert (first.status, resent.status) == (409, 200)


@pytest.mark.parametrize(
    ("retry", "headers"), [(Retry(), KEY), (TRUST, {}), (TRUST, {"Idempotency-Key": ""})]
)
@virtual
async def test_a_key_counts_only_if_it_is_there_and_trusted(retry, headers):
    assert (await Rig(script(503, 200), retry=retry).call("POST", headers=headers)).status == 503


@virtual
async def test_a_read_gets_the_last_real_response_when_later_attempts_bring_none():
    call = await Rig(script(503, Fault.RESET)).call()
    assert (call.status, call.response.body, len(call.copies)) == (503, b"1", 6)


@pytest.mark.parametrize("fault", [Fault.CERTIFICATE, Fault.MALFORMED, Fault.IDLE])
@virtual
async def test_a_lasting_fault_is_not_retried(fault):
    call = await Rig(script(fault, 200)).call()
    assert call.status == fault.status
    assert call.says == f"retry-proxy; error={fault.label}; retries=0; stop=not_transient"


@virtual
async def test_retry_after_is_a_floor_under_the_backoff():
    rig = Rig(script(Reply(503, 0, {"Retry-After": "2"}), 200), backoff=STEADY)
    await rig.call()
    assert rig.times == [0, 2.102]


@virtual
async def test_max_retry_after_is_for_all_waits_together():
    rig = Rig(script(Reply(429, 0, {"Retry-After": "15"})), backoff=STEADY)
    call = await rig.call()
    assert (len(rig.received), call.record.stop) == (3, Stop.RETRY_AFTER)
    assert call.ended == pytest.approx(rig.times[-1])


@virtual
async def test_a_wait_that_cannot_fit_the_total_is_not_started():
    rig = Rig(script(Reply(503, 0)), backoff=STEADY, timeout=Timeout(total=1))
    call = await rig.call()
    assert rig.times == [0, 0.1, 0.3, 0.7]
    assert (call.status, call.record.stop) == (503, Stop.DEADLINE)


@pytest.mark.parametrize(("asked", "ends"), [(0.5, 0.5), (9, 2)])
@virtual
async def test_a_caller_can_tighten_the_total_but_not_loosen_it(asked, ends):
    call = await Rig(script(Reply(after=HANG)), timeout=Timeout(total=2)).call(timeout=asked)
    assert (call.status, call.ended) == (504, pytest.approx(ends))


@pytest.mark.parametrize(("asked", "copies"), [(0, 1), (2, 3), (99, 6)])
@virtual
async def test_a_caller_can_lower_max_retries_but_not_raise_it(asked, copies):
    assert len((await Rig(script(503)).call(max_retries=asked)).copies) == copies


@virtual
async def test_a_dead_upstream_gets_only_the_burst_and_the_trickle():
    rig = Rig(script(503), budget=Budget(burst=7, min_per_second=0), breaker=None)
    calls = [await rig.call() for _ in range(3)]
    assert [len(each.copies) for each in calls] == [6, 3, 1]
    assert calls[-1].says == "retry-proxy; retries=0; stop=budget"


@virtual
async def test_retries_that_work_cost_nothing():
    rig = Rig(lambda x: 200 if x.retry == 2 else 503, budget=Budget(0, 0, burst=2), breaker=None)
    assert [(await rig.call()).status for _ in range(20)] == [200] * 20


@virtual
async def test_a_busy_route_keeps_its_retries_when_half_of_all_attempts_fail():
    rig = Rig(lambda attempt: rig.registry.random.choice([200, 503]))
    calls = await rig.traffic(rate=1500, seconds=2)
    assert Stop.BUDGET not in {each.record.stop for each in calls if each.began > 0.5}


@virtual
async def test_without_a_breaker_a_failed_connect_uses_up_a_retry():
    rig = Rig(script(200), breaker=None, backoff=STEADY)
    rig.listening[0] = lambda: now() > 0.2
    assert (await rig.call("POST")).says == "retry-proxy; retries=2"


@virtual
async def test_a_caller_that_leaves_gets_no_more_attempts():
    rig = Rig(script(503, Reply(after=HANG)), backoff=STEADY)
    await rig.call(patience=1)
    assert (len(rig.received), rig.busy) == (2, 0)


@virtual
async def test_a_half_closed_caller_gets_one_attempt():
    call = await Rig(script(503, 200)).call(
        caller=SimpleNamespace(logins={}, half_closed=True, closed_at=0)
    )
    assert (call.status, call.record.stop) == (503, Stop.CALLER_LEFT)


@virtual
async def test_no_backoff_starts_while_the_waiting_room_is_full():
    rig = Rig(script(503), limits=Limits(waiting=2), backoff=STEADY)
    calls = await rig.traffic(rate=100, seconds=0.03)
    assert [each.record.stop for each in calls] == [Stop.RETRIES, Stop.RETRIES, Stop.OVERLOADED]


@virtual
async def test_a_route_without_retries_passes_a_failure_on_untouched():
    call = await Rig(script(503), retry=NO_RETRY, breaker=None).call()
    assert (call.status, call.says) == (503, "")


@pytest.mark.parametrize(
    ("inner", "copies"),
    [
        ("retry-proxy; retries=5; stop=retries", 1),
        ("retry-proxy; retries=0; stop=budget", 1),
        ("cdn, retry-proxy;retries=0;stop=breaker, lb", 1),
        ("retry-proxy; retries=0; stop=chain", 1),
        ("retry-proxy; retries=0; stop=overloaded", 6),
        ("other; retries=5; stop=retries", 6),
    ],
)
@virtual
async def test_retries_do_not_multiply_along_a_chain(inner, copies):
    call = await Rig(script(Reply(503, headers={"Proxy-Status": inner}))).call()
    assert len(call.copies) == copies


@virtual
async def test_give_up_headers_are_added_only_when_a_client_should_not_try_again():
    retry = Retry(give_up_headers=((b"x-should-retry", b"false"),))
    failure = Reply(503, headers={"X-Should-Retry": "true"})
    spent = await Rig(script(failure), retry=retry).call()
    lost = await Rig(script(Fault.RESET), retry=retry).call("POST")
    untried = await Rig(script(failure), retry=retry).call("POST")
    values = [each.response.headers.joined("x-should-retry") for each in (spent, lost, untried)]
    assert values == ["false", "false", "true"]
