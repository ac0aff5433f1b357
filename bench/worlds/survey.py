"""Random worlds on the virtual clock, each with and without the proxy. Exits 1 if it does harm.

A sound caller is one who succeeds with no proxy, and a lost one is sound but fails with it. A world
is harmed if 1% of its sound callers are lost. The net figures count saved callers against the lost.

    python -m bench.worlds --count 200 --first 1001
    python -m bench.worlds --show 17
"""

from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean

from bench.report import command_line, positive, print_table
from bench.worlds.comparison import Comparison, play_both_ways
from bench.worlds.drawing import KINDS, World, draw_world
from bench.worlds.story import show
from bench.worlds.wording import describe_world
from proxy.lab.figures import latency, percent, quantile

BAR = 98  # percent of worlds unharmed

Judged = list[tuple[World, Comparison]]


def judge(seed: int) -> tuple[World, Comparison]:
    world = draw_world(seed)
    return world, Comparison.of(world, *play_both_ways(world))


def share(part: float, whole: float = 1) -> str:
    return percent(100 * part / whole) if whole else ""


def summarise(
    title: str, judged: Judged, group_of: Callable[[World], str], order: list[str]
) -> None:
    def row(group: str) -> list[str]:
        found = [each for world, each in judged if group in ("all", group_of(world))]

        def total(field: str) -> int:
            return sum(getattr(each, field) for each in found)

        return [
            group,
            str(len(found)),
            str(total("harmed")),
            str(total("net_harmed")),
            share(total("lost"), total("sound")),
            share(total("saved"), total("requests") - total("sound")),
            latency(quantile([each.extra_wait for each in found], 0.9)),
            share(total("not_hidden"), total("savable")),
            str(sum(each.not_hidden > 0 for each in found)),
            f"{fmean(each.load for each in found):.2f}",
            f"{fmean(each.load_in_fault for each in found):.2f}",
        ]

    present = {group_of(world) for world, _ in judged}
    columns = ["", "worlds", "harmed", "net", "lost", "saved", "extra wait", "not hidden"]
    rows = [row(group) for group in order if group in present]
    print_table(title, [*columns, "in worlds", "load", "in fault"], [*rows, row("all")])


def scope_of(world: World) -> str:
    if world.fault is None:
        return "no fault"
    return next((part for part, value in vars(world.fault.scope).items() if value), "everything")


def policy_of(world: World) -> str:
    return "timeout.attempt" if world.attempt_timeout else "defaults"


def upstream_of(world: World) -> str:
    replicas = world.scenario.replicas
    if replicas.count == 1:
        return "one server"
    one_sick = world.fault is not None and world.fault.replica is not None
    return replicas.behind + (", one sick" if one_sick else "")


def traffic_of(world: World) -> str:
    rate = sum(each.rate for each in world.scenario.callers) / world.scenario.sidecars
    return next((f"under {most}/s" for most in (0.5, 5, 50) if rate < most), "more")


def print_worst(
    title: str,
    judged: Judged,
    count: int,
    badness: Callable[[Comparison], float],
    words: Callable[[Comparison], str],
) -> None:
    print(f"### {title}\n")
    ranked = sorted(judged, key=lambda pair: badness(pair[1]), reverse=True)
    for world, each in ranked[:count]:
        if badness(each) > 0:
            print(f"- {world.scenario.seed}: {words(each)}. {describe_world(world)}")
    print()


def report(judged: Judged, worst: int) -> None:
    summarise("By kind of fault", judged, lambda world: world.kind, list(KINDS))
    summarise("By what it hits", judged, scope_of, ["everything", "path", "method", "tenant"])
    bands = ["under 0.5/s", "under 5/s", "under 50/s", "more"]
    summarise("By each sidecar's traffic", judged, traffic_of, bands)
    upstreams = ["one server", "name", "name, one sick", "balancer", "balancer, one sick"]
    summarise("By upstream", judged, upstream_of, upstreams)
    summarise("By policy", judged, policy_of, ["defaults", "timeout.attempt"])
    print(
        "`harmed`, `net` and `in worlds` count worlds. `lost` is a share of the sound callers,\n"
        "`saved` of the others, and `not hidden` of those that could be saved from a short fault.\n"
        "`extra wait` is the p99 for sound callers, in the world at the 90th percentile.\n"
        "Loads are means over worlds.\n"
    )
    print_worst(
        "Sound callers fail",
        judged,
        worst,
        lambda x: x.lost_share,
        lambda x: f"{x.lost} of {x.sound} lost ({x.lost_share:.1%}, net {x.net_lost_share:+.1%})",
    )
    print_worst(
        "Sound callers wait longer",
        judged,
        worst,
        lambda x: x.extra_wait,
        lambda x: f"{latency(x.extra_wait)} more at p99",
    )
    print_worst(
        "A fault shorter than max_wait is not hidden",
        judged,
        worst,
        lambda x: x.not_hidden / (x.savable + 1),  # so that 50 of 50 ranks above 1 of 1
        lambda x: f"{x.not_hidden} of {x.savable} savable callers fail",
    )
    print_worst(
        "Load",
        judged,
        worst,
        lambda x: x.load,
        lambda x: f"{x.load:.2f} overall, {x.load_in_fault:.2f} in the fault",
    )


def main(arguments: list[str]) -> int:
    parser = command_line(__doc__)
    parser.add_argument("--count", type=positive, default=1000, metavar="N")
    parser.add_argument("--first", type=int, default=1, metavar="SEED")
    parser.add_argument("--jobs", type=positive, default=1, metavar="N", help="processes")
    parser.add_argument("--worst", type=positive, default=10, metavar="N", help="lines in a list")
    parser.add_argument("--kind", nargs="+", choices=KINDS, help="of those worlds, only these")
    parser.add_argument("--show", type=int, metavar="SEED", help="describe one world in full")
    args = parser.parse_args(arguments)
    if args.show is not None:
        show(draw_world(args.show))
        return 0
    seeds = list(range(args.first, args.first + args.count))
    if args.kind:
        seeds = [seed for seed in seeds if draw_world(seed).kind in args.kind]
    if not seeds:
        parser.error("no world is of that kind; raise --count")
    if args.jobs == 1:
        judged = [judge(seed) for seed in seeds]
    else:
        with ProcessPoolExecutor(args.jobs) as pool:
            judged = list(pool.map(judge, seeds, chunksize=10))
    report(judged, args.worst)
    unharmed = sum(not each.harmed for _, each in judged)
    net = sum(not each.net_harmed for _, each in judged)
    print(
        f"In {share(unharmed, len(judged))} of {len(judged):,} worlds, under 1% of the callers who "
        f"would succeed with no proxy fail with it (bar: {BAR}%). Net: {share(net, len(judged))}."
    )
    return int(100 * unharmed < BAR * len(judged))
