"""One random world in full, to find out why it went as it did."""

import math
from collections import Counter, defaultdict

from bench.report import print_table
from bench.worlds.comparison import Comparison, could_be_saved, play_both_ways
from bench.worlds.drawing import World
from bench.worlds.wording import describe_callers, describe_incident, describe_world
from proxy.lab.calls import Call
from proxy.lab.figures import latency, quantile

MOST_LOST_SHOWN = 15
COLUMNS = [
    "calls",
    "fail direct",
    "fail proxied",
    "lost",
    "not hidden",
    "p99 direct",
    "p99 proxied",
]

Pair = tuple[Call, Call]  # with no proxy, and with it


def show(world: World) -> None:
    scenario = world.scenario
    direct, proxied = play_both_ways(world)
    pairs = list(zip(direct, proxied, strict=True))
    print(f"World {scenario.seed}: {describe_world(world)}\n")
    spread = "in turn" if scenario.in_turn else "by chance"
    print(f"- Callers arrive for {scenario.seconds:.1f}s, and go to a sidecar {spread}.")
    if scenario.callers[0].request_ids:
        print("- Each request has an id of its own in a header.")
    for incident in scenario.incidents:
        print(f"- From {incident.start:.2f}s: {describe_incident(incident)}.")
    print(f"- {Comparison.of(world, direct, proxied)}\n")
    _by_stream(world, pairs)
    _by_second(world, pairs)
    _lost(pairs)


def _cells(world: World, pairs: list[Pair]) -> list[str]:
    failed = [call for without, call in pairs if not without.ok and not call.ok]
    counts = (
        len(pairs),
        sum(not without.ok for without, _ in pairs),
        sum(not call.ok for _, call in pairs),
        sum(without.ok and not call.ok for without, call in pairs),
        sum(could_be_saved(world, call) for call in failed),
    )
    waits = (quantile([pair[side].latency for pair in pairs], 0.99) for side in (0, 1))
    return [*(str(count or "") for count in counts), *(latency(x) if pairs else "" for x in waits)]


def _by_stream(world: World, pairs: list[Pair]) -> None:
    rows = []
    for callers in world.scenario.callers:
        own = [pair for pair in pairs if pair[0].callers is callers]
        hit = world.fault is not None and world.fault.scope.covers(callers)
        about = f"{callers.rate:.3g}", latency(callers.answer_time), latency(callers.patience)
        copies = str(sum(len(call.hits) for _, call in own))
        rows.append([describe_callers(callers) + " *" * hit, *about, *_cells(world, own), copies])
    columns = ["", "rate", "answer", "patience", *COLUMNS, "copies"]
    print_table("By stream (* is in the fault's scope)", columns, rows)


def _by_second(world: World, pairs: list[Pair]) -> None:
    arrived = defaultdict(list)
    for pair in pairs:
        arrived[int(pair[0].at)].append(pair)
    copies = Counter(int(hit) for _, call in pairs for hit in call.hits)
    fault = world.fault
    faulty = range(int(fault.start), math.ceil(fault.end)) if fault else ()
    rows = (
        [
            f"{second}" + " *" * (second in faulty),
            *_cells(world, arrived[second]),
            str(copies[second]),
        ]
        for second in sorted({*arrived, *copies})
    )
    print_table("By second of arrival (* is in the fault)", ["", *COLUMNS, "upstream got"], rows)


def _lost(pairs: list[Pair]) -> None:
    lost = [call for without, call in pairs if without.ok and not call.ok]
    rows = (
        [
            f"{call.method} {call.path}",
            str(call.sidecar),
            f"{call.at:.3f}",
            " ".join(f"{hit:.3f}" for hit in call.hits) or "never",
            f"{call.at + call.latency:.3f}",
            "left" if call.latency >= call.callers.patience - 1e-6 else "error",
        ]
        for call in lost[:: math.ceil(len(lost) / MOST_LOST_SHOWN) or 1]
    )
    print_table("Some lost callers", ["", "sidecar", "arrived", "sent", "ended", "how"], rows)
