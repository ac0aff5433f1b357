"""`inject` on the virtual clock."""

import asyncio
from random import Random

import pytest

from proxy.policy import settings
from proxy.policy.settings import Inject, RateLimit, Timeout
from tests.engine.rig import STEADY, Reply, Rig, now, until, virtual
from tests.fleet.pods import Pods, statuses, waits
from tests.inject.routes import reload, route_on

REFUSED = Inject(error="refused")
COME_BACK_LATER = Inject(429, ((b"Retry-After", b"20"),))


def healthy(_):
    return 200


@pytest.mark.parametrize("status", [400, 499, 500, 529, 599])
@virtual
async def test_any_error_status_is_faked_and_never_reaches_the_upstream(status):
    rig = Rig(healthy, inject=Inject(status, ((b"X-Why", b"drill"),)))
    call = await rig.call("POST")
    assert (call.status, call.response.headers.get("x-why"), rig.received) == (status, "drill", [])
    assert call.says.endswith("injected=1") and call.record.attempts[0].injected


@pytest.mark.parametrize("error", ["reset", "timeout", "cut"])
@virtual
async def test_a_write_that_is_spoilt_after_it_ran_is_unknown_and_is_not_sent_again(error):
    rig = Rig(healthy, inject=Inject(error=error), timeout=Timeout(attempt=2))
    call = await rig.call("POST")
    assert (call.status, call.ended) == ((504, 2) if error == "timeout" else (502, 0.001))
    assert "outcome=unknown" in call.says and len(rig.received) == 1


@pytest.mark.parametrize("inject", [REFUSED, Inject(error="timeout"), Inject(delay=600)], ids=str)
@virtual
async def test_a_reload_without_it_lets_go_whoever_waits(inject):
    rig = Rig(healthy, inject=inject)
    waiting = asyncio.create_task(rig.call("POST"))
    await until(3)
    reload(rig)
    call = await waiting
    assert (call.status, len(rig.received)) == (200, 1) and 3 <= call.ended < 3.1
    assert (await rig.call()).says == ""


@virtual
async def test_an_answer_that_comes_after_that_reload_is_not_spoilt():
    rig = Rig(lambda _: Reply(after=2), inject=Inject(error="reset"))
    waiting = asyncio.create_task(rig.call("POST"))
    await until(1)
    reload(rig)
    assert (await waiting).status == 200


@virtual
async def test_a_faked_wait_does_not_outlast_the_rehearsal():
    rig = Rig(healthy, inject=COME_BACK_LATER, rate_limit=RateLimit())
    assert (await rig.call(max_retries=0)).status == 429
    reload(rig, rate_limit=RateLimit())
    assert waits([await rig.call()]) == pytest.approx([0.001])


@virtual
async def test_a_budget_that_was_spent_on_fakes_is_whole_again_afterwards():
    policy = {"breaker": None, "backoff": STEADY}
    rig = Rig(healthy, inject=Inject(503), **policy)
    whole = rig.route.budget.left(now())
    await rig.traffic(100, 2)
    assert rig.route.budget.left(now()) < whole / 2
    reload(rig, **policy)
    assert rig.route.budget.left(now()) == whole


@pytest.mark.parametrize("inject", [REFUSED, Inject(503), Inject(error="reset")], ids=str)
@virtual
async def test_another_route_to_the_same_upstream_sees_nothing(inject):
    rig = Rig(healthy, addresses=2, inject=inject)
    await rig.traffic(20, 1, lambda _: {"patience": 1})
    assert not any(each.down or each.failures for each in rig.upstream.replicas)
    rig.route = route_on(rig, "other")
    call = await rig.call()
    assert (call.status, call.says, waits([call])) == (200, "", pytest.approx([0.001]))


@pytest.mark.parametrize("inject", [Inject(503), COME_BACK_LATER], ids=str)
@virtual
async def test_a_fleet_is_not_told(inject):
    pods = Pods(3, healthy, rate_limit=RateLimit())
    pods[0] = Rig(healthy, fleet=pods.hub.member(), inject=inject, rate_limit=RateLimit())
    rehearsal = asyncio.create_task(pods[0].traffic(50, 2, lambda _: {"patience": 1}))
    others = await pods.traffic(20, 2, among=pods[1:])
    assert 200 not in statuses(await rehearsal)
    assert statuses(others) == {200} and not any(each.record.held for each in others)


@pytest.mark.parametrize(("method", "status"), [("GET", 404), ("PUT", 404), ("POST", 500)])
@virtual
async def test_a_faked_status_leaves_the_stale_answer_alone(method, status):
    policy = {"fallback": settings.StaleFallback(600), "retry": settings.NO_RETRY, "breaker": None}
    rig = Rig(healthy, **policy)
    await rig.call()
    kept = rig.registry.stale.size
    reload(rig, inject=Inject(status), **policy)
    assert (await rig.call(method)).status == status
    assert rig.registry.stale.size == kept > 0


@pytest.mark.parametrize("seed", range(25))
@virtual
async def test_whatever_is_injected_no_write_runs_twice_and_nothing_is_left_over(seed):
    random = Random(seed)
    fault = random.choice([429, 503, "refused", "reset", "timeout", "cut", None])
    kind = {"status" if isinstance(fault, int) else "error": fault}
    inject = Inject(**kind, delay=random.choice([0, 0.3, 3]), share=random.choice([0.3, 1]))
    rig = Rig(
        lambda _: Reply(random.choice([200, 200, 200, 503]), random.random()),
        addresses=random.randint(1, 3),
        seed=seed,
        inject=inject,
        timeout=Timeout(attempt=2),
        hedge=settings.Hedge(),
    )
    asyncio.get_running_loop().call_later(random.uniform(0, 5), reload, rig)

    def caller(_):
        return {"method": random.choice(["GET", "POST"]), "patience": random.uniform(0.1, 9)}

    await rig.traffic(10, 3, caller)
    writes = [each.request for each in rig.received if each.request.method == "POST"]
    assert len(writes) == len(set(writes))
    assert not any(each.faked for each in rig.received)
    assert (rig.busy, rig.upstream.connections.used, rig.registry.quotas.waiting.used) == (0, 0, 0)
