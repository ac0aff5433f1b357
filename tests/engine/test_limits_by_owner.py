"""Rate limits that belong to a credential or a tenant, on the virtual clock."""

import asyncio
from collections import Counter, defaultdict

import pytest

from proxy.engine.gate.pacer import MOST_OWNERS
from proxy.message.headers import Headers
from proxy.policy.credentials import credential_of
from proxy.policy.settings import Bulkhead, RateLimit
from tests.engine.rig import Reply, Rig, now, script, until, virtual


def by(key):
    return lambda number: {"headers": {"Authorization": f"Bearer {key(number)}"}}


def limited(limit, kind, owner=lambda attempt: attempt.request.headers.get("authorization")):
    """An API that counts in windows of a second, or with a bucket that holds a second's worth."""
    windows, full_at = Counter(), defaultdict(float)

    def answer(attempt):
        key = owner(attempt)
        if kind == "windows":
            windows[key, int(now())] += 1
            refused = windows[key, int(now())] > limit
        elif not (refused := full_at[key] - now() > 1):
            full_at[key] = max(full_at[key], now()) + 1 / limit
        headers = {} if kind == "silent" else {"Retry-After": "1"}
        return Reply(429, headers=headers) if refused else Reply(after=0.01)

    return answer


def refusals(calls):
    return sum(each.result == "429" for call in calls for each in call.attempts) / len(calls)


@pytest.mark.parametrize("kind", ["windows", "bucket", "silent"])
@pytest.mark.parametrize("limit", [3, 40])
@virtual
async def test_one_key_at_twice_its_limit_is_paced_and_holds_no_other(kind, limit):
    rig = Rig(limited(limit, kind), rate_limit=RateLimit(), bulkhead=Bulkhead(10))
    noisy, others = await asyncio.gather(
        rig.traffic(2 * limit, 15, by(lambda number: "noisy")),
        rig.traffic(6, 15, by(lambda number: number % 3)),
    )
    assert {round(each.ended - each.began, 4) for each in others} == {0.01}
    assert refusals(noisy) < 0.35
    assert sum(each.status == 200 for each in noisy) > 0.98 * len(noisy)


@pytest.mark.parametrize("kind", ["windows", "bucket", "silent"])
@pytest.mark.parametrize("keys", [3, 50, 10_000])
@virtual
async def test_a_limit_that_is_common_to_all_keys_is_learnt_too(kind, keys):
    rig = Rig(limited(50, kind, owner=lambda attempt: None), rate_limit=RateLimit())
    calls = await rig.traffic(100, 10, by(lambda number: number % keys))
    assert refusals(calls) < 0.35
    assert sum(each.status == 200 for each in calls) > 0.98 * len(calls)


@pytest.mark.parametrize("headers", [{}, {"Retry-After": "1"}])
@pytest.mark.parametrize(("rate", "keys"), [(20, 1), (200, 1), (200, 40)])
@virtual
async def test_a_tenth_of_unrelated_429s_holds_hardly_anyone(headers, rate, keys):
    def answer(attempt):
        return Reply(429, headers=headers) if rig.registry.random.random() < 0.1 else 200

    rig = Rig(answer, rate_limit=RateLimit())
    calls = await rig.traffic(rate, 15, by(lambda number: number % keys))
    assert sum(each.attempts[0].started_at > each.began for each in calls) < 0.05 * len(calls)


@pytest.mark.parametrize(("wait", "held"), [("5", 4), ("3600", 0)])
@virtual
async def test_retry_after_holds_its_own_key_alone(wait, held):
    rig = Rig(script(Reply(429, 0, {"Retry-After": wait}), 200), rate_limit=RateLimit())
    await rig.call("POST", headers={"X-Api-Key": "a"})
    await until(1)
    calls = await asyncio.gather(*(rig.call(headers={"X-Api-Key": key}) for key in "ab"))
    assert [(each.status, round(each.record.held, 2)) for each in calls] == [(200, held), (200, 0)]


@pytest.mark.parametrize(
    ("per", "times"), [("x-tenant", [0, 0, 0.1, 0.1]), (None, [0, 0.1, 0.2, 0.3])]
)
@virtual
async def test_a_stated_rate_is_the_routes_unless_it_names_an_owner(per, times):
    rig = Rig(script(200), rate_limit=RateLimit(10, per))
    await asyncio.gather(*(rig.call(headers={"X-Tenant": x, "X-Api-Key": x}) for x in "aabb"))
    assert rig.times == times


@virtual
async def test_the_table_of_owners_is_bounded():
    rig = Rig(script(200), rate_limit=RateLimit(1, "credential"))
    await rig.traffic(1000, (MOST_OWNERS + 9) / 1000, by(lambda number: number))
    assert len(rig.route.gate.pacers.all) == MOST_OWNERS


def test_a_credential_is_what_stays_the_same_for_one_caller():
    def of(target="/", **fields):
        named = {name.replace("_", "-"): value for name, value in fields.items()}
        return credential_of(Headers.of_text(named).packed, target)

    signed = "AWS4-HMAC-SHA256 Credential={}/2027/s3, Signature={}".format
    assert of(Authorization=signed("A", 1)) == of(Authorization=signed("A", 2))
    assert of(Authorization=signed("A", 1)) != of(Authorization=signed("B", 1))
    assert of("/?page=1&key=a") == of("/?key=a&page=2") != of("/?key=b")
    assert of(X_Goog_Api_Key="a") != of(X_Goog_Api_Key="b")
    assert of(Idempotency_Key="a", X_Csrf_Token="b", X_Request_Id="c") == of()
