import math
from collections import Counter
from dataclasses import replace

import pytest

from bench.direct import play_directly
from proxy.lab.calls import draw_calls
from proxy.lab.contenders import default_policy
from proxy.lab.faults import FaultyUpstream, Reply
from proxy.lab.scenario import Allowance, Callers, Incident, Scenario, Scope, Throughput, Workers
from proxy.lab.simulation import simulate


def at(*times, **fields):
    return Callers(rate=0, arrivals=times, **fields)


def replies(scenario):
    upstream = FaultyUpstream(scenario)
    return [upstream.receive(call, call.at) for call in draw_calls(scenario)]


@pytest.mark.parametrize(
    ("incident", "reply"),
    [
        (Incident("error", 1, 2, status=502, delay=3), Reply(502, 3)),
        (Incident("reset", 1, 2, delay=3), Reply(0, 3, broken="reset")),
        (Incident("cut", 1, 2), Reply(200, 0.5, broken="cut")),
        (Incident("hang", 1, 2, delay=math.inf), Reply(200, math.inf)),
        (Incident("pause", 1, 2), Reply(200, 2.5)),
        (Incident("slow", 1, 2, factor=4), Reply(200, 2)),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
def test_an_incident_changes_the_answer_from_its_start_until_its_end(incident, reply):
    scenario = Scenario((at(0.9, 1, 3, answer_time=0.5),), (incident,))
    assert replies(scenario) == [Reply(200, 0.5), reply, Reply(200, 0.5)]


@pytest.mark.parametrize(
    ("scope", "succeeds"),
    [
        (Scope(path="/a/{id}"), [False, True, True]),
        (Scope(method="PUT"), [True, False, True]),
        (Scope(tenant="acme"), [True, True, False]),
    ],
)
def test_an_incident_spares_what_is_outside_its_scope(scope, succeeds):
    callers = at(1, path="/a/{id}"), at(2, methods=("PUT",)), at(3, tenant="acme")
    calls = play_directly(Scenario(callers, (Incident("error", scope=scope),)))
    assert [call.ok for call in calls] == succeeds


@pytest.mark.parametrize(
    ("capacity", "third"),
    [
        (Workers(2), Reply(200, 2)),
        (Workers(2, "shed"), Reply(503, 0.001)),
        (Throughput(4), Reply(200, 1.5)),
        (Throughput(4, "throttle", burst=0.25), Reply(429, 0.001, retry_after=1)),
        (Allowance(2, window=3), Reply(429, 0.001, retry_after=3)),
    ],
)
def test_the_excess_waits_or_is_refused_until_there_is_room(capacity, third):
    answers = replies(Scenario((at(0, 0, 0, 5, answer_time=1),), capacity=capacity))
    assert answers[2:] == [third, Reply(200, 1)]


def test_a_calls_luck_does_not_depend_on_the_order_of_arrival():
    scenario = Scenario((Callers(rate=10, skew=0.5),), (Incident("error", share=0.5),))
    upstream = FaultyUpstream(scenario)
    calls = draw_calls(scenario)
    backwards = [upstream.receive(call, 0) for call in reversed(calls)]
    assert backwards[::-1] == replies(scenario)
    assert [upstream.receive(call, 0) for call in calls] != replies(scenario)


def test_a_surge_reaches_callers_who_are_rarer_than_it_is_long():
    surge = Incident("surge", 5, 1, factor=10_000)
    calls = draw_calls(Scenario((Callers(rate=0.05),), (surge,)))
    assert sum(surge.lasts(call.at) for call in calls) == pytest.approx(500, rel=0.15)


@pytest.mark.parametrize("in_turn", [True, False])
def test_callers_are_spread_over_all_sidecars(in_turn):
    counts = Counter(call.sidecar for call in draw_calls(Scenario(sidecars=4, in_turn=in_turn)))
    assert sorted(counts) == [0, 1, 2, 3]
    assert (max(counts.values()) - min(counts.values()) <= 1) == in_turn


def test_proxies_in_a_row_relay_an_answer_and_do_not_multiply_retries():
    chain = Scenario((at(1),), hops=3)
    assert [(x.ok, len(x.hits)) for x in simulate(chain, default_policy())] == [(True, 1)]
    broken = replace(chain, incidents=(Incident("error"),))
    assert [(x.ok, len(x.hits)) for x in simulate(broken, default_policy())] == [(False, 6)]
