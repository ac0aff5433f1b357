from dataclasses import replace

import pytest

from bench.worlds import drawing
from bench.worlds.comparison import Comparison, could_be_saved, play_both_ways
from bench.worlds.drawing import KINDS, OVERLOADS, World, draw_world
from proxy.lab.calls import Call
from proxy.lab.contenders import baselines
from proxy.lab.presets import Preset
from proxy.lab.scenario import Callers, Incident, Scenario
from proxy.lab.simulation import simulate
from proxy.policy.settings import Retry

SLICE = range(1, 41)
MOST_HARMED, MOST_NET_HARMED = 1, 2  # worlds in the slice
BLIP = World(Scenario(), "errors", Incident("error", 1, 3), None)


@pytest.fixture(scope="module")
def played():
    return [(world, *play_both_ways(world)) for world in map(draw_world, SLICE)]


def test_the_proxy_harms_sound_callers_in_few_worlds(played):
    judged = [(each[0], Comparison.of(*each)) for each in played]
    harmed = [x.scenario.seed for x, each in judged if each.harmed and x.kind not in OVERLOADS]
    # Where capacity is the limit, a caller that the proxy saves takes another's place.
    net = [x.scenario.seed for x, each in judged if each.net_harmed and x.kind in OVERLOADS]
    assert len(harmed) <= MOST_HARMED, harmed
    assert len(net) <= MOST_NET_HARMED, net


def test_no_world_gets_an_unrepeatable_request_twice(played):
    assert max(len(x.hits) for _, _, calls in played for x in calls if not x.repeatable) == 1


def test_no_world_gets_more_copies_than_max_retries_allows(played):
    assert max(len(x.hits) for _, _, calls in played for x in calls) == 1 + Retry().max_retries


def test_a_seed_gives_the_same_world_and_the_same_result(played):
    for world, direct, proxied in played[:5]:
        assert draw_world(world.scenario.seed) == world
        assert play_both_ways(world) == (direct, proxied)


def test_the_run_with_no_proxy_agrees_with_an_engine_that_does_nothing(played):
    for world, direct, _ in played[:10]:
        passed_on = simulate(world.scenario, baselines(Preset(""))[0])
        assert [call.ok for call in passed_on] == [call.ok for call in direct]
        assert [x.latency for x in passed_on] == pytest.approx(
            [x.latency for x in direct], abs=1e-6
        )


def test_worlds_cover_their_ranges_and_stay_small():
    drawn = [draw_world(seed) for seed in range(500)]
    totals = [(sum(x.rate for x in each.scenario.callers), each.scenario) for each in drawn]
    rates = [total / scenario.sidecars for total, scenario in totals]
    assert {world.kind for world in drawn} == set(KINDS)
    assert drawing.LEAST_RATE <= min(rates) < 0.1
    assert 400 < max(rates) <= drawing.MOST_RATE
    assert 250 < max(scenario.sidecars for _, scenario in totals) <= drawing.MOST_SIDECARS
    assert max(total * scenario.seconds for total, scenario in totals) <= drawing.MOST_REQUESTS


def test_worlds_have_lone_sidecars_whose_callers_come_in_turn_or_by_chance():
    scenarios = [draw_world(seed).scenario for seed in SLICE]
    assert {each.fleet_delay for each in scenarios} == {None}
    assert {each.in_turn for each in scenarios} == {True, False}


def test_a_comparison_goes_caller_by_caller():
    def calls(*outcomes):
        return [Call(2, "GET", "/", hits=[2], ok=ok, latency=wait) for ok, wait in outcomes]

    direct = calls((True, 1), (True, 1), (False, 0), (False, 0))
    proxied = calls((True, 3), (False, 0), (True, 9), (False, 0))
    found = Comparison.of(BLIP, direct, proxied)
    assert (found.lost_share, found.net_lost_share, found.extra_wait) == (0.5, 0, 2)
    assert (found.harmed, found.net_harmed, found.savable, found.not_hidden) == (True, False, 2, 1)


@pytest.mark.parametrize(
    ("fault", "call", "savable"),
    [
        ({}, {}, True),
        ({}, {"method": "POST", "hits": []}, True),
        ({}, {"method": "POST"}, False),
        ({}, {"callers": Callers(patience=2)}, False),
        ({"length": 11}, {}, False),
        ({"status": 500}, {}, False),
        ({"kind": "hang", "delay": float("inf")}, {}, False),
    ],
)
def test_only_a_patient_caller_who_may_be_sent_could_be_saved(fault, call, savable):
    world = replace(BLIP, fault=replace(BLIP.fault, **fault))
    assert could_be_saved(world, replace(Call(2, "GET", "/", hits=[2]), **call)) == savable
