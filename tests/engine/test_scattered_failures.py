"""A busy route whose failures retries cure. The breaker then follows only those that fail."""

import asyncio
from random import Random

import pytest

from proxy.policy.outcome import Fault
from proxy.policy.settings import Backoff, Retry
from tests.engine.rig import Reply, Rig, now, until, virtual

QUICK = Backoff(base=0.005, stretch=True)


def flaky(other=lambda attempt: None):
    """A quarter of first tries fail, and `other` may have something worse."""
    random = Random(1)
    return lambda attempt: (
        other(attempt) or (503 if not attempt.retry and random.random() < 0.25 else 200)
    )


async def share_followed(rig, rate, make=lambda number: {"path": f"/items/{number}"}):
    traffic, seen = asyncio.create_task(rig.traffic(rate, 400 / rate, make)), []
    for step in range(300, 400):
        await until((step + 0.5) / rate)
        seen.append(rig.breaker.machine.watching)
    await traffic
    return sum(seen) / len(seen)


@pytest.mark.parametrize(("rate", "is_followed"), [(150, True), (1000, False)])
@virtual
async def test_sound_requests_are_not_followed_once_cures_are_frequent(rate, is_followed):
    assert bool(await share_followed(Rig(flaky(), backoff=QUICK), rate)) is is_followed


@virtual
async def test_all_are_followed_where_requests_fail_that_cannot_be_retried():
    def some_posts(number):
        return {"method": "GET" if number % 20 else "POST", "path": f"/items/{number}"}

    assert await share_followed(Rig(flaky(), backoff=QUICK), 1000, some_posts) == 1


@virtual
async def test_all_are_followed_on_a_route_with_two_retries():
    assert await share_followed(Rig(flaky(), backoff=QUICK, retry=Retry(max_retries=2)), 1000)


@pytest.mark.parametrize(("failure", "most"), [(503, 24 + 10), (Fault.TIMEOUT, 10)])
@virtual
async def test_an_outage_opens_it_at_most_24_failures_later(failure, most):
    rig = Rig(flaky(lambda _: Reply(failure) if now() > 0.5 else None), backoff=QUICK)
    await rig.traffic(1000, 0.5)
    await until(0.52)
    for _ in range(most):
        await rig.call(patience=0.0015)
    assert rig.breaker.state == "open"


@pytest.mark.parametrize("max_retries", [2, 3, 5])
@virtual
async def test_a_rare_kind_that_breaks_meanwhile_is_held_and_saved(max_retries):
    def rare_is_broken(attempt):
        return 503 if attempt.request.path == "/rare" and 0.3 < now() < 1 else None

    rig = Rig(flaky(rare_is_broken), backoff=QUICK, retry=Retry(max_retries=max_retries))
    calls = await rig.traffic(1000, 1, lambda number: {"path": "/most" if number % 50 else "/rare"})
    assert {each.status for each in calls} == {200}
    assert rig.breaker.machine.streaks.openings == 1
    assert not any(each.record.held > 0.01 for each in calls if each.record.request.path == "/most")
