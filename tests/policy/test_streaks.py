from types import SimpleNamespace

from proxy.policy.streaks import MAX_TRACKED, Streaks, path_of, prefixes


def fail(streaks, path, now, times=1):
    for _ in range(times):
        streaks.failed(prefixes(path), now, now, first=True, timed_out=False)


def test_prefixes_run_from_the_query_to_the_host_and_show_only_the_path():
    found = prefixes("/a/b", "secret.example", "secret=1")
    assert [path_of(each) for each in found] == ["/a/b", *["/a/b", "/a", "/"] * 2]
    assert "secret" not in "".join(found)
    assert len(prefixes("/x" * 100)) == 9


def test_only_the_longest_prefix_that_explains_the_failures_opens():
    streaks = Streaks(failures=3)
    for number in range(5):
        fail(streaks, f"/api/reports/{number}", now=1)
    assert list(streaks.open) == ["/api/reports"]


def test_a_shorter_prefix_hands_over_once_longer_ones_explain_everything():
    streaks = Streaks(failures=4)
    for path in ["/a", "/b"] * 2:
        fail(streaks, path, now=1)
    assert list(streaks.open) == [""]
    for path in ["/a", "/b"] * 2:
        fail(streaks, path, now=2)
    assert list(streaks.open) == ["/a", "/b"]


def test_a_success_sent_before_the_streak_says_nothing_about_it():
    streaks = Streaks(failures=3)
    fail(streaks, "/a", now=1, times=2)
    streaks.succeeded(prefixes("/a"), sent=0.9, now=1.1)
    fail(streaks, "/a", now=1.2)
    assert list(streaks.open) == ["/a"]


def test_an_unanswered_attempt_among_the_failures_keeps_it_from_opening():
    streaks = Streaks(failures=3)
    fail(streaks, "/a", now=1)
    pending = SimpleNamespace(started_at=1.001, written_at=1.001, ended_at=None)
    streaks.sent(prefixes("/a"), pending)
    fail(streaks, "/a", now=1.002, times=5)
    assert not streaks.open
    pending.ended_at = 1.003
    fail(streaks, "/a", now=1.003)
    assert list(streaks.open) == ["/a"]


def test_mixed_results_raise_the_limit_for_a_minute():
    streaks = Streaks(failures=10)
    fail(streaks, "/a", now=1, times=8)
    streaks.succeeded(prefixes("/a"), sent=2, now=2)
    assert [streaks.limit("/a", now) for now in (61, 62)] == [24, 10]


def test_an_outage_raises_no_limit():
    streaks = Streaks(failures=10)
    fail(streaks, "/a", now=1, times=10)
    streaks.succeeded(prefixes("/a"), sent=3, now=3)
    assert (streaks.open, streaks.limit("/a", 3), streaks.limit("", 3)) == ({}, 10, 10)


def test_the_table_is_bounded_and_idle_streaks_expire():
    streaks = Streaks(failures=10)
    for number in range(2 * MAX_TRACKED):
        fail(streaks, f"/{number}", now=1)
    assert (len(streaks.table), list(streaks.open)) == (MAX_TRACKED, [""])
    streaks.expire(now=31)
    assert (len(streaks.table), streaks.open) == (0, {})
