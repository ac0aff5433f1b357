from proxy.policy import settings
from proxy.policy.budget import Budget


def drain(budget, now):
    taken = 0
    while budget.take(now):
        taken += 1
    return taken


def test_it_starts_full_and_time_refills_it_up_to_the_burst():
    budget = Budget(settings.Budget(min_per_second=2, burst=10), now=0)
    assert [drain(budget, now) for now in (0, 1.5, 100)] == [10, 3, 10]


def test_five_successes_earn_one_retry():
    budget = Budget(settings.Budget(ratio=0.2, min_per_second=0, burst=10), now=0)
    drain(budget, 0)
    for _ in range(14):
        budget.earn()
    assert drain(budget, 0) == 2


def test_credit_comes_from_retries_that_worked_and_lapses_without_debt():
    budget = Budget(settings.Budget(min_per_second=1, burst=10), now=0)
    budget.pay_back(125, now=0)
    assert drain(budget, 0) == 10 + 100
    assert drain(budget, 5) == 5
