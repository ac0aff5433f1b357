"""Random worlds: scenarios that nobody chose, each drawn from a seed.

A world has traffic, a fleet, an upstream that may be replicas, and at most one fault over a little
background noise. Sizes and times are log-uniform, so each order of magnitude is as likely as the
next. A world must also be quick to play, so the busier its sidecars are, the fewer it has and the
shorter its fault is.
"""

import math
from dataclasses import dataclass, replace
from random import Random

from bench.worlds.traffic import draw_traffic, log_uniform
from proxy.lab.faults import slowest_answer
from proxy.lab.scenario import (
    QUICK,
    Callers,
    Capacity,
    Incident,
    Replicas,
    Scenario,
    Scope,
    Throughput,
    Workers,
)

LEAST_RATE, MOST_RATE = 0.05, 500  # for each sidecar
MOST_SIDECARS = 300
SHORTEST_FAULT, LONGEST_FAULT = 0.1, 120
FEWEST_REQUESTS, MOST_REQUESTS = 40, 4000  # expected, not counted
LEAST_OVERLOAD_RATE = 10  # over all sidecars; fewer requests than this overload no real service
WITH_REPLICAS = 0.4  # of all worlds
MOST_REPLICAS = 12

KINDS = {  # and how many worlds in a hundred have each
    "none": 10,
    "errors": 20,
    "some errors": 13,
    "slow errors": 8,
    "resets": 9,
    "hangs": 10,
    "closed port": 10,
    "shedding": 10,
    "queueing": 10,
}
OVERLOADS = ("shedding", "queueing")


@dataclass(frozen=True)
class World:
    scenario: Scenario
    kind: str  # of its fault
    fault: Incident | None
    attempt_timeout: float | None  # the one key that its policy may set


def draw_world(seed: int) -> World:
    random = Random(f"world {seed}")  # not the sequence that draws its calls
    kind = random.choices(list(KINDS), list(KINDS.values()))[0]
    while not (world := _try_world(kind, seed, random)):
        pass
    return _with_replicas(world, Random(f"replicas {seed}"))


def _with_replicas(world: World, random: Random) -> World:
    """Half of the time, a fault that is not about their shared capacity hits only one."""
    if random.random() >= WITH_REPLICAS:
        return world
    count = int(log_uniform(random, 2, MOST_REPLICAS + 1))
    replicas = Replicas(count, "name" if random.random() < 0.5 else "balancer")
    fault, incidents = world.fault, world.scenario.incidents
    if fault is not None and world.kind not in OVERLOADS and random.random() < 0.5:
        fault = replace(fault, replica=random.randrange(count))
        incidents = (fault, *incidents[1:])
    scenario = replace(world.scenario, replicas=replicas, incidents=incidents)
    return replace(world, scenario=scenario, fault=fault)


def _try_world(kind: str, seed: int, random: Random) -> World | None:
    """None if it is too large, or too quiet for its kind."""
    each_rate = log_uniform(random, LEAST_RATE, MOST_RATE)
    longest_run = MOST_REQUESTS / each_rate
    before = log_uniform(random, 1, min(15, longest_run / 4))
    after = log_uniform(random, 2, min(30, longest_run / 2))
    length = log_uniform(random, SHORTEST_FAULT, min(LONGEST_FAULT, longest_run - before - after))
    room = longest_run / (before + length + after)
    sidecars = int(log_uniform(random, 1, min(MOST_SIDECARS, int(room)) + 1))
    rate = each_rate * sidecars
    if kind in OVERLOADS and rate < LEAST_OVERLOAD_RATE:
        return None
    padding = max(0, FEWEST_REQUESTS / rate - (before + length + after)) / 2
    start, seconds = before + padding, before + length + after + 2 * padding

    streams = [replace(each, rate=each.rate * rate) for each in draw_traffic(random)]
    blank = Incident("error", start, length, scope=_scope(streams, random))
    capacity, fault = None, None
    if kind in OVERLOADS:
        capacity, fault = _overload(kind, blank, streams, random)
    elif kind != "none":
        fault = _failure(kind, blank, random)
    if fault is not None:
        streams = _with_a_witness(streams, fault, random)
        if fault.kind == "surge":
            surging = sum(each.rate for each in streams if fault.scope.covers(each))
            if rate * seconds + surging * (fault.factor - 1) * length > MOST_REQUESTS:
                return None

    incidents = [fault] if fault else []
    if random.random() < 0.2:
        incidents.append(Incident("error", share=log_uniform(random, 0.001, 0.03)))
    in_turn = random.random() < 0.3  # behind a load balancer; otherwise each has its own callers
    scenario = Scenario(
        tuple(streams), tuple(incidents), capacity, seconds, sidecars, in_turn=in_turn, seed=seed
    )
    return World(scenario, kind, fault, _attempt_timeout(streams, random))


def _scope(streams: list[Callers], random: Random) -> Scope:
    """Everything, half of the time, and wherever the traffic has no part to single out."""
    one = random.choice([each for each in streams if not each.long_poll])
    scopes = [Scope(path=one.path), Scope(method=one.methods[0]), Scope(tenant=one.tenant)]
    parts = [scope for scope in scopes if not all(map(scope.covers, streams))]
    return random.choice(parts) if parts and random.random() < 0.5 else Scope()


def _failure(kind: str, blank: Incident, random: Random) -> Incident:
    status = random.choices((503, 502, 500), (6, 3, 1))[0]
    some = random.uniform(0.05, 0.9)
    all_or_some = random.choice((1, 1, some))
    match kind:
        case "errors":
            return replace(blank, status=status, delay=log_uniform(random, QUICK, 0.02))
        case "some errors":
            return replace(blank, status=status, share=some, delay=log_uniform(random, QUICK, 0.02))
        case "slow errors":
            status, delay = random.choice((503, 504)), log_uniform(random, 0.2, 10)
            return replace(blank, status=status, share=all_or_some, delay=delay)
        case "resets":
            delay = log_uniform(random, QUICK, 0.2)
            return replace(blank, kind="reset", share=all_or_some, delay=delay)
        case "hangs" if random.random() < 0.5:
            return replace(blank, kind="hang", share=all_or_some, delay=math.inf)
        case "hangs":
            return replace(blank, kind="pause", share=all_or_some)
    return replace(blank, kind="closed", scope=Scope())


def _overload(
    kind: str, blank: Incident, streams: list[Callers], random: Random
) -> tuple[Capacity, Incident]:
    """An upstream with room for its usual traffic, and a surge or slowdown that overfills it."""
    working = [each for each in streams if not each.long_poll]
    usual_use, peak_use = random.uniform(0.3, 0.85), log_uniform(random, 1.1, 4)
    demands = [each.rate * each.answer_time * math.exp(each.skew**2 / 2) for each in working]
    busy = sum(demands)
    capacity: Capacity
    if busy >= 2:
        # With less to spare, chance alone would often find every worker busy.
        size: float = math.ceil(max(busy / usual_use, busy + 2 * math.sqrt(busy)))
        capacity = Workers(int(size), "queue" if kind == "queueing" else "shed")
    else:
        demands = [each.rate for each in working]
        size = sum(demands) / usual_use
        capacity = Throughput(size)
        if kind == "shedding":
            burst = max(log_uniform(random, 0.1, 1), 10 / size)
            capacity = Throughput(size, "throttle" if random.random() < 0.3 else "shed", burst)
    hit = sum(x for x, each in zip(demands, working, strict=True) if blank.scope.covers(each))
    factor = 1 + (peak_use * size - sum(demands)) / hit
    return capacity, replace(
        blank, kind="surge" if random.random() < 0.6 else "slow", factor=factor
    )


def _with_a_witness(streams: list[Callers], fault: Incident, random: Random) -> list[Callers]:
    """One caller is sure to meet the fault, or most quiet worlds would test nothing."""
    weights = [each.rate * fault.scope.covers(each) for each in streams]
    witness = random.choices(streams, weights)[0]
    at = random.uniform(fault.start, fault.end)
    return [replace(each, arrivals=(at,)) if each is witness else each for each in streams]


def _attempt_timeout(streams: list[Callers], random: Random) -> float | None:
    """An operator leaves a margin over the slowest healthy answer, long polls included."""
    if random.random() >= 0.25:
        return None
    slowest = max(map(slowest_answer, streams))
    return round(max(log_uniform(random, 0.25, 5), slowest * random.uniform(1.2, 3)), 2)
