import pytest
from proxy.policy.release import Release


def release_with(in_flight, attempt_timeout=None):
    release = Release(now=0, attempt_timeout=attempt_timeout)
    release.in_flight = in_flight
    return release


def test_each_quick_success_allows_one_more():
    release = release_with(9)
    release.succeeded(latency=0.01, now=0.01)
    assert (release.limit, release.patience(0.01)) == (11, 0)


def test_a_failure_sets_the_limit_just_under_what_the_upstream_holds():
    release = release_with(30)
    release.failed(sent=1, level=30, now=1)
    assert release.limit == 27
    assert release.patience(1) > 0


def test_cuts_that_do_not_help_are_given_up():
    release = release_with(30)
    for moment, level in enumerate([30, 26, 22, 18]):
        assert release.exploring == (moment == 0)
        release.in_flight = level
        release.failed(sent=moment, level=level, now=moment)
    assert release.exploring


def test_answers_past_halfway_to_the_timeout_shrink_the_limit():
    release = release_with(9, attempt_timeout=1)
    release.succeeded(latency=0.01, now=0)
    for _ in range(3):
        release.succeeded(latency=0.95, now=1)
    assert release.limit < 10
    assert release.patience(1) == float("inf")


def test_a_backlog_that_cannot_move_raises_the_limit():
    release = release_with(16)
    release.unstall(now=0.025)
    assert release.limit == 20


@pytest.mark.parametrize(("held_for", "half_way"), [(0.3, 0.125), (4.4, 4.125)])
def test_a_backlog_is_due_in_a_time_that_fits_the_outage(held_for, half_way):
    schedule = release_with(0).schedule(backlog=100, held_for=held_for, now=0)
    assert [schedule.behind(left, half_way) for left in (49, 52)] == [False, True]
