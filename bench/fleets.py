"""The same 150 requests a second through more and more sidecars. Exits 1 if it misses a bar.

These are `retry-proxy simulate blip` and `outage` with the default policy, on the virtual clock.
A cell gives the range over the seeds, and each seed must meet the bar.

    python -m bench.fleets --sidecars 30 100 --seeds 1
"""

import sys

from bench.direct import play_directly
from bench.report import command_line, positive, print_table
from proxy.lab.contenders import default_policy
from proxy.lab.presets import PRESETS
from proxy.lab.results import Result
from proxy.lab.simulation import simulate
from proxy.lab.variations import vary

SIDECARS = (1, 10, 30, 100, 1000)
FAILED = "callers failed, %"
LOAD = "their load"
LOAD_MEANWHILE = "load in it"
EXTRA_WAIT = "extra p99 afterwards, s"

NONE, A_SECOND = (0,) * len(SIDECARS), (1,) * len(SIDECARS)
BARS = {  # for each fault and figure, the most at each size of fleet
    ("blip", 3): {FAILED: NONE, LOAD: (1.1, 1.5, 2, 3, 4.5), EXTRA_WAIT: A_SECOND},
    ("blip", 8): {FAILED: NONE, LOAD: (1.1, 1.5, 2, 3, 5), EXTRA_WAIT: A_SECOND},
    ("outage", 60): {LOAD_MEANWHILE: (0.05, 0.3, 0.7, 1.15, 2.1), EXTRA_WAIT: A_SECOND},
}


def measure(name: str, length: float, sidecars: int, seed: int) -> dict[str, float]:
    preset = vary(PRESETS[name], {"length": length, "sidecars": sidecars, "seed": seed})
    direct = Result.of("", preset, play_directly(preset.scenario()))
    proxied = Result.of("", preset, simulate(preset.scenario(), default_policy()))
    return {
        FAILED: proxied.in_fault.error_percent,
        LOAD: proxied.in_fault.load,
        LOAD_MEANWHILE: proxied.load_in_fault,
        EXTRA_WAIT: proxied.after_fault.p99_seconds - direct.after_fault.p99_seconds,
    }


def report(name: str, length: float, fleets: list[int], seeds: list[int]) -> list[str]:
    """Prints one table, and gives the bars that were missed."""
    title, rows, missed = f"{length} s {name}", [], []
    runs = {size: [measure(name, length, size, seed) for seed in seeds] for size in fleets}
    for figure, most in BARS[name, length].items():
        bars, cells = dict(zip(SIDECARS, most, strict=True)), []
        for size in fleets:
            values = [run[figure] for run in runs[size]]
            cells.append("-".join(dict.fromkeys(f"{x:.2f}" for x in (min(values), max(values)))))
            if max(values) > bars[size]:
                missed.append(
                    f"{title}, {size} sidecars: {figure} {max(values):.3f} > {bars[size]}"
                )
        rows += [[figure, *cells], ["  bar", *(f"{bars[size]:g}" for size in fleets)]]
    print_table(title, ["sidecars", *(f"{size:,}" for size in fleets)], rows)
    return missed


def main(arguments: list[str]) -> int:
    parser = command_line(__doc__)
    parser.add_argument("--sidecars", nargs="+", type=positive, choices=SIDECARS, default=SIDECARS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1, 2, 3], metavar="SEED")
    args = parser.parse_args(arguments)
    missed = [each for fault in BARS for each in report(*fault, args.sidecars, args.seeds)]
    print("\n- ".join(["Missed:", *missed]) if missed else "retry-proxy met every bar.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
