"""Fault scenes against retry-proxy and the installed peers. Exits 1 if it misses a bar.

Lower is better in every figure; scene.py explains them.

    python -m bench.faults blip outage --only retry-proxy --set seed=7 rate=300
    python -m bench.faults --clock virtual --sidecars 30
"""

import asyncio
import contextlib
import dataclasses
import json
import sys
from concurrent.futures import ProcessPoolExecutor

from bench.contenders import OURS, installed, our_policy, running, tcp_balancer
from bench.harms import HARMS
from bench.processes import BenchError, raise_file_limit
from bench.replicas import REPLICAS
from bench.report import command_line, figure, positive, print_table, progress
from bench.scene import Scene, Scores
from bench.scenes import FAULTS
from bench.traffic import Trial
from proxy.config import parse_policy
from proxy.lab.contenders import Contender
from proxy.lab.direct import play_directly
from proxy.lab.simulation import simulate

ALL = FAULTS | HARMS | REPLICAS
DIRECT = "direct"
AT_ONCE = 5  # contenders, if each is one process


def play_virtually(scene: Scene, contender: str) -> Scores:
    if contender == DIRECT:
        return scene.score(play_directly(scene.scenario()))
    settings = parse_policy(our_policy(1, 2, scene.options()).encode(), environ={})
    return scene.score(simulate(scene.scenario(), Contender(OURS, settings, settings.routes[-1])))


def play_for_real(scene: Scene, contender: str) -> Scores:
    raise_file_limit()
    try:
        return asyncio.run(play_over_sockets(scene, contender))
    except BenchError as error:
        progress(f"{contender}: FAILED: {error}")
        return {}


async def play_over_sockets(scene: Scene, contender: str) -> Scores:
    trial = Trial(scene.scenario(), proxied=contender != DIRECT)
    await trial.start_upstream()
    with contextlib.ExitStack() as proxies:
        upstream, options = trial.upstream_port, scene.options()
        if scene.replicas.behind == "balancer":
            upstream = proxies.enter_context(tcp_balancer(trial.hosts, upstream)).port
        else:
            options = dataclasses.replace(options, hosts=trial.hosts)
        ports = [upstream] * scene.sidecars
        for _ in range(0 if contender == DIRECT else scene.hops):
            ports = [
                proxies.enter_context(running(contender, port, options)).port for port in ports
            ]
        await asyncio.sleep(1)
        await trial.run(ports)
    return scene.score(trial.calls)


def play(scene: Scene, contenders: list[str], clock: str) -> dict[str, Scores]:
    players = [each for each in contenders if scene.for_peers or each in (DIRECT, OURS)]
    if clock == "virtual":
        return {each: play_virtually(scene, each) for each in players}
    with ProcessPoolExecutor(AT_ONCE if scene.sidecars == 1 else 1) as pool:
        scores = pool.map(play_for_real, [scene] * len(players), players)
        return dict(zip(players, scores, strict=True))


def report(name: str, scene: Scene, results: dict[str, Scores]) -> list[str]:
    """Prints one table, and gives the bars that retry-proxy missed."""
    columns = list(max(results.values(), key=len, default={}))
    rows = {**results, "bar for retry-proxy": scene.bar}.items()
    print_table(
        f"`{name}`: {scene.__doc__}",
        ["", *columns],
        ([row, *(figure(figures.get(column)) for column in columns)] for row, figures in rows),
    )
    if results.get(OURS) == {}:
        return [f"{name} did not run"]
    return [
        f"{name} {column} {value:.2f} > {scene.bar[column]}"
        for column, value in results.get(OURS, {}).items()
        if value > scene.bar.get(column, value)
    ]


def change(pair: str) -> tuple[str, object]:
    key, value = pair.split("=")
    return key, json.loads(value)


def main(arguments: list[str]) -> int:
    parser = command_line(__doc__, ALL)
    available = [DIRECT, *installed(modes=True)]
    parser.add_argument("--only", nargs="+", choices=list(dict.fromkeys([*available, OURS])))
    parser.add_argument("--clock", choices=["real", "virtual"], default="real")
    parser.add_argument("--sidecars", type=positive, metavar="N", help="they share the same rate")
    parser.add_argument("--set", nargs="+", type=change, default=[], metavar="FIELD=JSON")
    args = parser.parse_args(arguments)
    if args.clock == "virtual":
        available = [DIRECT, OURS]
    contenders = args.only or available
    if absent := [each for each in contenders if each not in available]:
        parser.error(f"{', '.join(absent)} cannot run on the {args.clock} clock")
    changes = dict(args.set) | ({"sidecars": args.sidecars} if args.sidecars else {})
    if not (isinstance(sidecars := changes.get("sidecars", 1), int) and sidecars > 0):
        parser.error("sidecars must be a whole number above 0")
    names = args.names or list(ALL)
    known = {name: {field.name for field in dataclasses.fields(ALL[name])} for name in names}
    if unknown := changes.keys() - set().union(*known.values()):
        parser.error(f"no chosen scene has the field {', '.join(sorted(unknown))}")

    missed = []
    for name in names:
        scene = ALL[name](**{key: value for key, value in changes.items() if key in known[name]})
        missed += report(name, scene, play(scene, contenders, args.clock))
    if OURS in contenders:
        print("Missed: " + "; ".join(missed) if missed else "retry-proxy met every bar.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
