"""What each proxy costs on healthy traffic. Needs two cores, wrk and nginx.

The proxy has one core to itself; the callers and the upstream share another. Contenders take turns
in each round. Figures are medians over the rounds, and ratios are taken within a round. Where a
proxy's core is not busy, something else set the pace: compare CPU time instead.

    python -m bench.overhead tls routes --only retry-proxy envoy --rounds 1
"""

import statistics
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from bench.cases import CASES, Case
from bench.contenders import OURS, heading, installed, running
from bench.origins import Origins, origins
from bench.processes import BenchError, on_core, program, raise_file_limit
from bench.report import add_contenders, command_line, figure, positive, print_table, progress

Key = tuple[str, str]  # case, contender


@dataclass
class Cost:
    rate: float
    cpu_us: float
    busy: float
    peak_mib: float
    median_us: float | None


class Results:
    def __init__(self) -> None:
        self.rounds: defaultdict[Key, dict[int, Cost]] = defaultdict(dict)

    def median(self, key: Key, name: str, show: Callable[[float], str] = figure) -> str:
        values = [getattr(cost, name) for cost in self.rounds[key].values()]
        return show(statistics.median(values)) if values and None not in values else ""

    def ratio(self, key: Key, to: Key, name: str) -> str:
        one, other = self.rounds[key], self.rounds[to]
        ratios = [getattr(one[n], name) / getattr(other[n], name) for n in one.keys() & other]
        return f"{statistics.median(ratios):.2f}" if ratios else ""


def measure(case: Case, contender: str, upstreams: Origins, seconds: int) -> Cost:
    options = replace(
        case.options,
        ca_file=upstreams.ca_file if case.origin == "tls" else None,
        identity=upstreams.identity if case.callers_tls else None,
        collector=upstreams.ports["collector"] if case.traced else None,
    )
    with on_core(1), running(contender, upstreams.ports[case.origin], options) as proxy, on_core(0):
        case.driver(proxy.port, 1)  # fills pools and caches
        before = proxy.cpu_seconds()
        work = case.driver(proxy.port, seconds)
        cpu, peak = proxy.cpu_seconds() - before, proxy.memory_mib(peak=True)
    if not work.units:
        raise BenchError("nothing was completed; try more --seconds")
    rate = work.units / work.seconds
    return Cost(rate, 1e6 * cpu / work.units, cpu / work.seconds, peak, work.median_us)


def report(results: Results, names: list[str], contenders: list[str]) -> None:
    def label(name: str) -> str:
        return f"`{name}`: {CASES[name].about}"

    def summary(name: str, peers: list[str]) -> list[str]:
        unit = CASES[name].unit
        units = {"request": "", "MiB": " MiB"}.get(unit, f" {unit}s")
        memory = (results.median((name, each), "peak_mib") for each in (OURS, "envoy"))
        return [
            label(name),
            results.median((name, OURS), "rate") + units,
            *(results.ratio((name, OURS), (name, peer), "rate") for peer in peers),
            " / ".join(filter(None, memory)),
        ]

    print_table(
        "Throughput on one core",
        ["Case", "Per second", *contenders],
        (
            [
                f"`{name}`",
                CASES[name].unit,
                *(results.median((name, x), "rate") for x in contenders),
            ]
            for name in names
        ),
    )

    def cpu(key: Key) -> str:
        return results.median(key, "cpu_us") + results.median(key, "busy", " ({:.0%})".format)

    def over_plain(key: Key) -> str:
        return results.ratio(key, ("plain", key[1]), "rate")

    for title, shown, cell in [
        ("CPU microseconds per unit, and how busy the proxy's core was", names, cpu),
        ("Peak memory in MiB", names, lambda key: results.median(key, "peak_mib")),
        (
            "Median latency in microseconds",
            [name for name in names if name == "one-connection"],
            lambda key: results.median(key, "median_us"),
        ),
        (
            "Throughput with a feature, as a share of `plain`",
            [name for name in names if CASES[name].feature],
            over_plain,
        ),
    ]:
        rows = ([f"`{name}`", *(cell((name, each)) for each in contenders)] for name in shown)
        print_table(title, ["Case", *contenders], rows)
    if OURS in contenders:
        peers = [each for each in contenders if each != OURS]
        ratios = (f"÷ {heading(peer)}" for peer in peers)
        columns = ["Case", "Ours, a second", *ratios, "MiB, ours / Envoy"]
        print_table("Summary", columns, (summary(name, peers) for name in names), padded=False)


def main(arguments: list[str]) -> int:
    parser = command_line(__doc__, CASES)
    add_contenders(parser, installed())
    parser.add_argument("--rounds", type=positive, default=3)
    parser.add_argument("--seconds", type=positive, default=2, help="of each case in each round")
    args = parser.parse_args(arguments)
    if not (program("wrk") and program("nginx")):
        progress("The overhead cases are skipped: they need wrk and nginx.")
        return 0
    names = args.names or list(CASES)
    if "plain" not in names and any(CASES[name].feature for name in names):
        names.insert(0, "plain")
    turns = [(n, c) for n in names for c in args.only if c in (CASES[n].only or args.only)]

    raise_file_limit()
    results, failed = Results(), False
    with on_core(0), origins() as upstreams:
        for number in range(args.rounds):
            for name, contender in turns:
                try:
                    cost = measure(CASES[name], contender, upstreams, args.seconds)
                except BenchError as error:
                    progress(f"{name}, {contender}: FAILED: {error}")
                    failed |= contender == OURS
                    continue
                results.rounds[name, contender][number] = cost
                progress(f"{name}, {contender}: {cost.rate:,.0f}/s, {figure(cost.cpu_us)} us each")
    report(results, names, args.only)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
