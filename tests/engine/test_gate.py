import asyncio
from collections import Counter

import pytest

from proxy.policy.outcome import Stop
from proxy.policy.settings import Bulkhead, RateLimit, Retry, Timeout
from tests.engine.rig import STEADY, Reply, Rig, now, script, until, virtual


async def together(rig, count, **arguments):
    return await asyncio.gather(*(rig.call(**arguments) for _ in range(count)))


@virtual
async def test_the_bulkhead_admits_queues_in_order_and_refuses():
    rig = Rig(script(Reply(after=1)), bulkhead=Bulkhead(max_in_flight=2, max_waiting=3))
    calls = await together(rig, 7)
    ends = [(each.status, each.ended) for each in calls]
    assert ends == [(200, 1), (200, 1), (200, 2), (200, 2), (200, 3), (503, 0), (503, 0)]
    assert calls[-1].response.headers.joined("retry-after") == "1"
    assert calls[-1].record.stop is Stop.OVERLOADED


@virtual
async def test_a_caller_that_leaves_the_queue_gives_up_its_place():
    rig = Rig(script(Reply(after=1)), bulkhead=Bulkhead(max_in_flight=1, max_waiting=1))
    first = asyncio.gather(rig.call(), rig.call(patience=0.2))
    await until(0.5)
    assert (await rig.call()).ended == 2
    await first
    assert len(rig.received) == 2


@virtual
async def test_a_backoff_holds_no_slot():
    rig = Rig(script(503, 200), bulkhead=Bulkhead(1, 10), backoff=STEADY)
    retried, other = await together(rig, 2)
    assert (other.ended, retried.ended) == pytest.approx((0.002, 0.102))


@virtual
async def test_max_connections_is_a_ceiling_too():
    rig = Rig(script(Reply(after=1)), max_connections=3, timeout=Timeout(total=2.5))
    calls = await together(rig, 12)
    assert rig.most_busy == 3
    assert Counter(each.status for each in calls) == {200: 6, 504: 6}


@virtual
async def test_a_fixed_rate_spaces_attempts_evenly():
    rig = Rig(script(200), rate_limit=RateLimit(10))
    await together(rig, 4)
    assert rig.times == [0, 0.1, 0.2, 0.3]


@virtual
async def test_a_caller_whose_turn_is_too_far_off_gets_our_429_at_once():
    rig = Rig(script(200), rate_limit=RateLimit(1), retry=Retry(max_retry_after=2.5))
    calls = await together(rig, 4)
    assert [(each.status, round(each.ended)) for each in calls] == [
        (200, 0),
        (200, 1),
        (200, 2),
        (429, 0),
    ]
    assert calls[-1].response.headers.joined("retry-after") == "3"


@virtual
async def test_a_paced_retry_of_a_429_goes_first_and_takes_no_token():
    rig = Rig(script(429, 200), rate_limit=RateLimit(1))
    calls = await together(rig, 3)
    assert [round(each.ended) for each in calls] == [1, 2, 3]
    assert calls[0].exchange.tries.ledger.tokens == 0


@virtual
async def test_an_adaptive_rate_settles_near_the_limit():
    bucket = {"tokens": 10.0, "at": 0.0}

    def answer(attempt):
        bucket.update(tokens=min(10, bucket["tokens"] + (now() - bucket["at"]) * 100), at=now())
        if bucket["tokens"] < 1:
            return 429
        bucket["tokens"] -= 1
        return 200

    rig = Rig(answer, rate_limit=RateLimit())
    calls = await rig.traffic(rate=200, seconds=5)
    assert {each.status for each in calls} == {200}
    assert len(rig.received) < 1.08 * len(calls)
    assert now() < 11


@virtual
async def test_stray_429s_do_not_throttle_an_adaptive_route():
    rig = Rig(lambda x: 429 if rig.registry.random.random() < 0.03 else 200, rate_limit=RateLimit())
    calls = await rig.traffic(rate=200, seconds=15)
    assert {each.record.held for each in calls if len(each.copies) == 1} == {0}


@virtual
async def test_a_retry_goes_to_an_address_not_yet_tried():
    rig = Rig(script(503), addresses=3, retry=Retry(max_retries=2))
    assert len({each.url for each in (await rig.call()).copies}) == 3


@virtual
async def test_attempts_favour_the_less_busy_address():
    rig = Rig(lambda attempt: Reply(after=[0.01, 1][attempt.url.address.port]), addresses=2)
    await rig.traffic(rate=200, seconds=2)
    assert sum(each.url.address.port for each in rig.received) < 20


@virtual
async def test_a_dead_address_is_left_out_until_it_answers_again():
    rig = Rig(script(200), addresses=2)
    rig.listening[1] = lambda: now() > 2
    calls = await rig.traffic(100, 4, lambda number: {"method": "POST"})
    assert {(each.status, each.record.held) for each in calls} == {(200, 0)}
    assert sum(len(each.attempts) for each in calls) == len(calls) + 1
    assert 2 < min(x.started_at for x in rig.received if x.url.address.port) < 2.4


@virtual
async def test_an_address_that_fails_at_once_does_not_look_the_least_busy():
    rig = Rig(lambda x: 503 if x.url.address.port else Reply(after=0.05), addresses=2)
    calls = await rig.traffic(100, 5, lambda number: {"method": "POST"})
    assert sum(each.status == 503 for each in calls) < 20


@virtual
async def test_a_silent_address_is_left_out_though_callers_never_wait_for_its_timeout():
    rig = Rig(script(200), addresses=2, timeout=Timeout(total=0.22))
    rig.listening[1] = lambda: False
    rig.upstream.replicas[1].endpoint.send = lambda attempt: None
    assert Counter([(await rig.call()).status for _ in range(20)]) == {200: 19, 504: 1}
