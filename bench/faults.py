"""Fault scenarios against retry-proxy and the installed peers. Exits 1 if it misses a bar.

Lower is better in every figure; scenarios.py explains them.

    python -m bench.faults blip outage --only retry-proxy --set seed=7 rate=300
"""

import asyncio
import contextlib
import dataclasses
import json
import sys
from concurrent.futures import ProcessPoolExecutor

from bench.contenders import OURS, installed, running
from bench.harms import HARMS
from bench.processes import BenchError, raise_file_limit
from bench.report import add_contenders, command_line, figure, print_table, progress
from bench.scenarios import SCENARIOS, Figures, Scenario
from bench.traffic import Trial

ALL = SCENARIOS | HARMS
AT_ONCE = 5


async def play(scenario: Scenario, contender: str) -> Figures:
    trial = Trial(scenario.calls(), scenario.answer)
    await trial.start_upstream()
    with contextlib.ExitStack() as proxies:
        port = trial.upstream_port
        for _ in range(0 if contender == "direct" else scenario.hops):
            port = proxies.enter_context(running(contender, port, scenario.options())).port
        await asyncio.sleep(1)
        await asyncio.gather(trial.run(port, scenario.patience), scenario.disturb(trial))
    return scenario.score(trial.calls)


def play_alone(scenario: Scenario, contender: str) -> Figures:
    raise_file_limit()
    try:
        return asyncio.run(play(scenario, contender))
    except BenchError as error:
        progress(f"{contender}: FAILED: {error}")
        return {}


def report(name: str, scenario: Scenario, results: dict[str, Figures]) -> list[str]:
    """Prints one table, and gives the bars that retry-proxy missed."""
    columns = list(max(results.values(), key=len, default={}))
    rows = {**results, "bar for retry-proxy": scenario.bar}.items()
    print_table(
        f"`{name}`: {scenario.__doc__}",
        ["", *columns],
        ([row, *(figure(figures.get(column)) for column in columns)] for row, figures in rows),
    )
    if results.get(OURS) == {}:
        return [f"{name} did not run"]
    return [
        f"{name} {column} {value:.2f} > {scenario.bar[column]}"
        for column, value in results.get(OURS, {}).items()
        if value > scenario.bar.get(column, value)
    ]


def change(pair: str) -> tuple[str, object]:
    key, value = pair.split("=")
    return key, json.loads(value)


def main(arguments: list[str]) -> int:
    parser = command_line(__doc__, ALL)
    add_contenders(parser, ["direct", *installed(modes=True)])
    parser.add_argument("--set", nargs="+", type=change, default=[], metavar="FIELD=JSON")
    args = parser.parse_args(arguments)
    names = args.names or list(ALL)
    known = {name: {field.name for field in dataclasses.fields(ALL[name])} for name in names}
    if unknown := dict(args.set).keys() - set().union(*known.values()):
        parser.error(f"no chosen scenario has the field {', '.join(sorted(unknown))}")

    missed = []
    with ProcessPoolExecutor(min(AT_ONCE, len(args.only))) as pool:
        for name in names:
            scenario = ALL[name](**{key: value for key, value in args.set if key in known[name]})
            players = [each for each in args.only if scenario.for_peers or each in ("direct", OURS)]
            figures = pool.map(play_alone, [scenario] * len(players), players)
            missed += report(name, scenario, dict(zip(players, figures, strict=True)))
    if OURS in args.only:
        print("Missed: " + "; ".join(missed) if missed else "retry-proxy met every bar.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
