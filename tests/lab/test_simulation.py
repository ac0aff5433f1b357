from dataclasses import replace

import pytest

from proxy.lab import contenders
from proxy.lab.calls import Call
from proxy.lab.contenders import CannotSimulate
from proxy.lab.contention import BACKOFFS, contend
from proxy.lab.figures import Figures, percent
from proxy.lab.presets import PRESETS, Preset
from proxy.lab.results import Result, TimeAxis
from proxy.lab.simulation import simulate
from proxy.lab.variations import vary


def preset(name, **changes):
    return replace(PRESETS[name], **changes)


def play(preset, contender):
    return Result.of(contender.name, preset, simulate(preset.scenario(), contender))


def built_in(preset, name):
    known = contenders.baselines(preset) + contenders.defaults(preset)
    return play(preset, next(each for each in known if each.name == name))


@pytest.fixture
def policy(tmp_path):
    def load(text, route=None):
        (tmp_path / "policy.yaml").write_text(text)
        return contenders.from_file(str(tmp_path / "policy.yaml"), "mine", route)

    return load


def test_without_a_proxy_exactly_the_callers_in_a_blip_fail():
    result = built_in(preset("blip", rate=30), "no proxy")
    assert result.in_fault.error_percent == 100
    assert result.overall.errors == result.in_fault.requests
    assert result.overall.load == 1


def test_immediate_retries_send_six_copies_into_an_outage():
    result = built_in(preset("outage", rate=10), "immediate retries")
    assert result.load_in_fault == pytest.approx(6, abs=0.05)
    assert result.in_fault.p99_seconds == pytest.approx(0.006)


def test_immediate_retries_ignore_retry_after():
    result = built_in(preset("throttled", seconds=1), "immediate retries")
    assert result.overall.errors
    assert result.overall.p99_seconds < 0.01


def test_the_defaults_hide_a_restart_and_send_each_write_once():
    overall = built_in(preset("restart", rate=30), "defaults").overall
    assert overall.writes
    assert (overall.errors, overall.duplicates, overall.load) == (0, 0, 1)


def test_a_retry_storm_outlasts_the_surge_unless_the_breaker_ends_it():
    overload = preset("overload", rate=60, capacity=80, seconds=12)
    assert built_in(overload, "immediate retries").after_fault.error_percent == 100
    assert built_in(overload, "with timeout").after_fault.error_percent < 20


def test_a_caller_leaves_when_its_patience_ends():
    slow = preset("flaky", rate=10, share=0, latency=5, patience=2)
    overall = built_in(slow, "defaults").overall
    assert (overall.error_percent, overall.p50_seconds) == (100, 2)


def test_without_jitter_a_herd_returns_in_waves(policy):
    herd = preset("herd", crowd=20, sidecars=20, length=60, latency=0)
    calls = simulate(herd.scenario(), policy("defaults: {backoff: {jitter: none}}"))
    waves = sorted({round(hit, 6) for call in calls for hit in call.hits})
    assert waves == [0.5, 0.6, 0.8, 1.2, 2.0, 3.6]


@pytest.mark.parametrize("sidecars", [1, 7])
def test_each_sidecar_has_its_own_budget(policy, sidecars):
    mine = policy("defaults: {breaker: off, budget: {burst: 3, ratio: 0, min_per_second: 0}}")
    overall = play(preset("flaky", rate=20, share=1, sidecars=sidecars), mine).overall
    assert overall.upstream_requests - overall.requests == 3 * sidecars


@pytest.mark.parametrize("fallback", ["{status: 200, body: later}", "{upstream: spare}"])
def test_a_fallback_answers_callers_and_is_counted_apart(policy, fallback):
    text = f"upstreams: {{spare: 'http://spare'}}\ndefaults: {{retry: off, fallback: {fallback}}}"
    overall = play(preset("flaky", rate=5, share=1), policy(text)).overall
    assert (overall.errors, overall.fallbacks) == (0, overall.requests)
    assert overall.load <= 1


def test_callers_use_a_method_that_the_route_matches(policy):
    mine = policy("routes: [{name: orders, match: {methods: POST}}]", "orders")
    assert contenders.methods_for(PRESETS["flaky"], [mine]) == ("POST",)


def test_writes_carry_a_key_so_a_route_that_trusts_it_resends_them(policy):
    writes = preset("flaky", rate=20, methods=("POST",))
    assert not built_in(writes, "defaults").overall.duplicates
    assert play(writes, policy("defaults: {retry: {idempotency_key: require}}")).overall.duplicates


def test_figures_and_timeline_count_what_happened():
    calls = [
        Call(0.1, "GET", "/", hits=[0.1], ok=True, latency=0.01),
        Call(1.2, "POST", "/", hits=[1.2, 1.3, 2.5], ok=False, latency=2),
    ]
    result = Result.of("", Preset("", seconds=2, start=1, length=1, step=1), calls)
    assert result.overall == Figures(2, 1, 50, 0, 2, 2, 4, 2, 1, 1)
    assert (result.peak_rate, result.load_in_fault, result.after_fault) == (2, 2, None)
    assert result.timeline.upstream_rate == [1, 2, 1]
    assert TimeAxis(1, 3, 3).error_percents(result.timeline) == [0, 100, 0]


def test_a_time_axis_averages_or_repeats_steps_to_fit():
    assert TimeAxis(1, 4, 2).means([1, 3, 8]) == [2, 4]
    assert TimeAxis(1, 2, 4).means([1, 3]) == [1, 1, 3, 3]


def test_a_percentage_never_rounds_to_none_or_all():
    assert [*map(percent, (0, 0.01, 12.34, 99.99, 100))] == [
        "0%",
        "<0.1%",
        "12.3%",
        ">99.9%",
        "100%",
    ]


def test_a_longer_fault_makes_a_longer_run():
    assert vary(PRESETS["blip"], {"length": 60, "rate": None}).seconds == 65


def test_a_fault_after_the_end_is_refused():
    with pytest.raises(CannotSimulate, match="when the run is over"):
        vary(PRESETS["blip"], {"seconds": 1})


def test_contention_agrees_with_the_published_experiment():
    published = {
        "immediate": (2426, 2.03),
        "none": (1846, 63.3),
        "equal": (813, 6.54),
        "full": (796, 4.91),
        "decorrelated": (999, 4.78),
    }
    costs = contend(clients=100, trials=20, seed=1)
    for name, (calls, seconds) in published.items():
        assert costs[name].calls == pytest.approx(calls, rel=0.05), name
        assert costs[name].seconds == pytest.approx(seconds, rel=0.15), name


def test_a_lone_client_writes_once():
    assert [cost.calls for cost in contend(1, 3, 1).values()] == [1] * len(BACKOFFS)
