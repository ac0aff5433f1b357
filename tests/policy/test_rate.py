import pytest

from proxy.policy.bookings import Totals
from proxy.policy.rate import AdaptiveRate, Rate
from proxy.policy.shared_rate import SharedRate


def taken_at(rate, now):
    return sum(rate.take(now) for _ in range(1000))


@pytest.mark.parametrize(("per_second", "at_once"), [(1000, 1), (5000, 101)])
def test_only_turns_that_no_timer_can_space_go_together(per_second, at_once):
    assert taken_at(Rate(per_second), 1) == at_once


def test_a_rate_is_learnt_below_its_ceiling_and_grows_back_to_it():
    rate = AdaptiveRate(most=10)
    for step in range(20):
        rate.take(step / 10)
        rate.refused(0, step / 10)
    assert rate.per_second == 5
    for step in range(20, 1000):
        rate.take(step / 10)
        rate.succeeded(step / 10, step / 10)
        assert rate.per_second <= 10
    assert rate.per_second == 10


def test_a_proxy_that_never_reached_the_fleet_gives_way_to_429s():
    rate = SharedRate(100, 60, member=1).alone(size=1, now=0)
    assert rate.per_second == 100
    for step in range(20):
        rate.take(step / 100)
        rate.refused(0, step / 100)
    assert rate.per_second == 50


@pytest.mark.parametrize("is_refused", [False, True])
def test_a_share_stands_when_an_attempt_from_before_the_fleet_was_lost_ends(is_refused):
    shared = SharedRate(None, 60, member=1)
    shared.heard(Totals(1, 1, 2, 0, 0, 0, 0, learnt=100, pause=0, edition=1), 100)
    rate = shared.alone(size=4, now=100)
    rate.refused(0, 101) if is_refused else rate.succeeded(99, 101)
    assert rate.per_second == pytest.approx(25, abs=0.1)
