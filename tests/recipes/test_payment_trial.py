"""No charge is made twice, and none that was made is reported as not made.

For the full trial: TRIAL_CHARGES=10000 pytest -s tests/recipes/test_payment_trial.py
"""

import asyncio
import os
from collections import Counter
from random import Random

import pytest

from tests.recipes.payments import ATTEMPT_TIMEOUT, Payments
from tests.support.sockets import ask

CHARGES = int(os.environ.get("TRIAL_CHARGES", "200"))
SEED = int(os.environ.get("TRIAL_SEED", "1"))
CALLERS = 32
CHARGES_PER_RESTART = 150
NOT_MADE = {"408", "409", "429", "own 429", "own 503", "fallback"}

pytestmark = pytest.mark.timeout(60 + CHARGES // 20)

DEFAULTS = {"backoff": {"base": "5ms"}, "timeout": {"attempt": f"{ATTEMPT_TIMEOUT}s"}}
IMPATIENT = {"breaker": {"failures": 5, "max_wait": "100ms"}}
USUAL = {"usual": {}}
# Routes on which requests often end in each of the ways that could misreport them.
TIGHT = {
    "impatient": IMPATIENT,
    "fallback": {"fallback": {"status": 200, "body": "Not charged."}, **IMPATIENT},
    "hurried": {"retry": {"max_retries": 1}, "timeout": {"total": "80ms"}},
    "crowded": {"bulkhead": {"max_in_flight": 3, "max_waiting": 1}},
    "paced": {"rate_limit": "100/s", "retry": {"max_retry_after": "30ms"}},
}


async def outcome_of(port, route, charge, headers):
    try:
        response = await ask(port, "POST", f"/{route}", charge, headers)
    except (OSError, EOFError):
        return "aborted"
    if "fallback=" in (response.header("proxy-status") or ""):
        return "fallback"
    if response.status == 201:
        assert response.body == charge
    if response.header("content-type") != "application/problem+json":
        return str(response.status)
    unknown = response.json().get("outcome") == "unknown"
    return f"own {response.status}" + (", outcome unknown" if unknown else "")


async def run_trial(proxy, routes, retry, deduplicates):
    """What each caller was told, and the service with its record of what really happened."""
    service = Payments(SEED, deduplicates)
    await service.server.start()
    port = (
        await proxy(
            service.server,
            log={"level": "error"},
            defaults={**DEFAULTS, "retry": {"unprocessed_statuses": [429], **retry}},
            routes=[{"match": {"path": f"/{name}"}, **keys} for name, keys in routes.items()],
        )
    ).port
    numbers, told, restarting = iter(range(1, CHARGES + 1)), {}, asyncio.Lock()

    async def caller():
        for number in numbers:
            random, charge = Random(f"{SEED} {number}"), b"charge %d" % number
            if number % CHARGES_PER_RESTART == 0:
                async with restarting:
                    await service.restart(downtime=random.uniform(0.01, 0.2))
            headers = {"Idempotency-Key": number} if retry.get("idempotency_key") == "trust" else {}
            told[charge] = await outcome_of(port, random.choice(list(routes)), charge, headers)

    try:
        await asyncio.gather(*(caller() for _ in range(CALLERS)))
    finally:
        await service.finish()
    return told, service


@pytest.mark.parametrize("routes", [USUAL, TIGHT], ids=["usual", "tight"])
@pytest.mark.parametrize("keys", ["trust", "generate", "ignore"])
async def test_no_charge_is_doubled_or_denied(request, proxy, keys, routes):
    retry = {"idempotency_key": keys, "statuses": [408, "5xx"]}
    told, service = await run_trial(proxy, routes, retry, deduplicates=keys != "ignore")
    made = service.commits
    doubled = [charge for charge, count in made.items() if count > 1]
    # A 502 or 504 of our own that does not say "unknown" implies that nothing was sent.
    denied = {each: told[each] for each in made if told[each] in {*NOT_MADE, "own 502", "own 504"}}
    invented = [charge for charge in told if told[charge] == "201" and charge not in made]
    print(f"\n{request.node.name}")
    print(f"  {len(told)} charges, {len(made)} made, {service.faults.total()} faults")
    print(f"  {len(doubled)} doubled, {len(denied)} denied; {dict(service.faults)}")
    print(f"  callers were told {dict(Counter(told.values()))}")
    assert (doubled, denied, invented) == ([], {}, [])
    assert len(told) == CHARGES
    assert made
    assert service.faults


async def test_the_trial_catches_a_policy_that_repeats_charges(proxy):
    _, service = await run_trial(proxy, USUAL, {"idempotent_methods": ["POST"]}, deduplicates=False)
    assert max(service.commits.values()) > 1
