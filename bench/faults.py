"""Fault scenes against retry-proxy and the installed peers. Exits 1 if it misses a bar.

Lower is better in every figure; scene.py explains them. A name is a scene's or a group's.

    python -m bench.faults sidecars
    python -m bench.faults blip outage --only retry-proxy --set seed=7 rate=300
    python -m bench.faults --clock virtual --sidecars 30
"""

import asyncio
import contextlib
import dataclasses
import json
import multiprocessing
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor

from bench.contenders import CONTENDERS, OURS, heading, installed, our_policy, running
from bench.direct import play_directly
from bench.harms import HARMS
from bench.options import Options
from bench.processes import BenchError, raise_file_limit
from bench.replicas import NAME, REPLICAS, SIDECARS
from bench.report import chosen, command_line, figure, positive, print_table, progress
from bench.scene import Scene, Scores
from bench.scenes import FAULTS
from bench.traffic import Trial
from proxy.config import parse_policy
from proxy.lab.contenders import Contender
from proxy.lab.simulation import simulate

GROUPS = {"sidecars": SIDECARS, "faults": FAULTS | HARMS, "replicas": REPLICAS}
ALL = {name: scene for group in GROUPS.values() for name, scene in group.items()}
DIRECT = "direct"
BUSY, MOST_BUSY = 150, 5  # plays at once, of those with so many requests a second or more

Play = tuple[str, str]  # scene, contender


def play_virtually(scene: Scene, contender: str) -> Scores:
    if contender == DIRECT:
        return scene.score(play_directly(scene.scenario()))
    settings = parse_policy(our_policy(1, 2, scene.options()).encode(), environ={})
    return scene.score(simulate(scene.scenario(), Contender(OURS, settings, settings.routes[-1])))


def play_for_real(scene: Scene, contender: str, all_started: threading.Barrier) -> Scores:
    """No play of a batch begins while another's proxies are still starting."""
    raise_file_limit()
    waits = [all_started.wait]
    try:
        return asyncio.run(play_over_sockets(scene, contender, lambda: waits.pop()()))
    except BenchError as error:
        progress(f"{contender}: FAILED: {error}")
        return {}
    finally:
        if waits:
            all_started.wait()


async def play_over_sockets(
    scene: Scene, contender: str, started: Callable[[], object] = lambda: None
) -> Scores:
    trial = Trial(scene.scenario(), proxied=contender != DIRECT)

    def start() -> list[int]:
        upstream, options = trial.upstream_port, scene.options()
        if scene.replicas.behind == "balancer":
            balancer = running("haproxy", upstream, Options(tcp="tcp", hosts=trial.hosts))
            upstream = proxies.enter_context(balancer).port
        else:
            options = dataclasses.replace(options, hosts=trial.hosts)
        ports = [upstream] * scene.sidecars
        for _ in range(0 if contender == DIRECT else scene.hops):
            ports = [proxies.enter_context(running(contender, x, options)).port for x in ports]
        started()
        return ports

    await trial.start_upstream()
    with contextlib.ExitStack() as proxies:
        ports = await asyncio.to_thread(start)  # meanwhile, the upstream answers health checks
        await asyncio.sleep(1)
        await trial.run(ports)
    checks = {"checks": trial.health_checks / len(trial.calls)} if trial.health_checks else {}
    return scene.score(trial.calls) | checks


def takes_part(scene: Scene, contender: str) -> bool:
    if contender in (DIRECT, OURS):
        return True
    return scene.for_peers and (scene.replicas == NAME or not CONTENDERS[contender].for_replicas)


def batches(plays: list[Play], scenes: dict[str, Scene], processes: int) -> Iterator[list[Play]]:
    """Runs of plays that are light enough, and alike enough in length, to go side by side."""

    def fits(batch: list[Play]) -> bool:
        together = [scenes[name] for name, _ in batch]
        return (
            sum(min(scene.rate, BUSY) for scene in together) <= BUSY * MOST_BUSY
            and sum(1 + scene.sidecars * scene.hops for scene in together) <= processes
            and together[-1].seconds <= 2 * together[0].seconds
        )

    batch: list[Play] = []
    for each in plays:
        if batch and not fits([*batch, each]):
            yield batch
            batch = []
        batch.append(each)
    if batch:
        yield batch


def play_side_by_side(batch: list[Play], scenes: dict[str, Scene]) -> list[Scores]:
    with multiprocessing.Manager() as manager, ProcessPoolExecutor(len(batch)) as pool:
        all_started = manager.Barrier(len(batch))
        futures = [pool.submit(play_for_real, scenes[name], x, all_started) for name, x in batch]
        return [future.result() for future in futures]


def play(
    scenes: dict[str, Scene], contenders: list[str], clock: str, processes: int
) -> Iterator[tuple[str, dict[str, Scores]]]:
    """Gives each scene's results as soon as it has them all."""
    plays = [
        (name, x) for name, scene in scenes.items() for x in contenders if takes_part(scene, x)
    ]
    if clock == "virtual":
        scores = (play_virtually(scenes[name], contender) for name, contender in plays)
    else:
        scores = (
            x for each in batches(plays, scenes, processes) for x in play_side_by_side(each, scenes)
        )
    for name in scenes:
        yield name, {contender: next(scores) for scene, contender in plays if scene == name}


def figures_in(results: dict[str, Scores]) -> list[str]:
    return list(dict.fromkeys(key for scores in results.values() for key in scores))


def summarise(title: str, results: dict[str, dict[str, Scores]]) -> None:
    """Several scenes in one table, without the figures that are 0 for everyone."""
    contenders = list(dict.fromkeys(x for scene in results.values() for x in scene))

    def marked(contender: str, text: str) -> str:
        return f"**{text}**" if contender == OURS and text else text

    rows = []
    for name, scene in results.items():
        shown = [key for key in figures_in(scene) if any(x.get(key) for x in scene.values())]
        for key in shown:
            cells = (marked(x, figure(scene.get(x, {}).get(key))) for x in contenders)
            rows.append([f"`{name}`" if key == shown[0] else "", key, *cells])
    columns = ["Scenario", "Figure", *(marked(x, heading(x)) for x in contenders)]
    print_table(f"Summary of {title}", columns, rows, padded=False)


def report(name: str, scene: Scene, results: dict[str, Scores]) -> list[str]:
    """Prints one table, and gives the bars that retry-proxy missed."""
    columns = figures_in(results)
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
    parser = command_line(__doc__, [*GROUPS, *ALL])
    available = [DIRECT, *installed(modes=True)]
    parser.add_argument("--only", nargs="+", choices=list(dict.fromkeys([*available, OURS])))
    parser.add_argument("--clock", choices=["real", "virtual"], default="real")
    parser.add_argument("--sidecars", type=positive, metavar="N", help="they share the same rate")
    parser.add_argument("--set", nargs="+", type=change, default=[], metavar="FIELD=JSON")
    parser.add_argument("--processes", type=positive, default=250, help="the most at once")
    args = parser.parse_args(arguments)
    if args.clock == "virtual":
        available = [DIRECT, OURS]
    contenders = args.only or available
    if absent := [each for each in contenders if each not in available]:
        parser.error(f"{', '.join(absent)} cannot run on the {args.clock} clock")
    changes = dict(args.set) | ({"sidecars": args.sidecars} if args.sidecars else {})
    if not (isinstance(sidecars := changes.get("sidecars", 1), int) and sidecars > 0):
        parser.error("sidecars must be a whole number above 0")
    names = chosen(args.names, GROUPS)
    known = {name: {field.name for field in dataclasses.fields(ALL[name])} for name in names}
    if unknown := changes.keys() - set().union(*known.values()):
        parser.error(f"no chosen scene has the field {', '.join(sorted(unknown))}")

    scenes = {
        name: ALL[name](**{key: value for key, value in changes.items() if key in known[name]})
        for name in names
    }
    missed, results = [], {}
    for name, scores in play(scenes, contenders, args.clock, args.processes):
        results[name] = scores
        missed += report(name, scenes[name], scores)
    for title, group in GROUPS.items():
        if len(played := {name: results[name] for name in scenes if name in group}) > 1:
            summarise(title, played)
    if OURS in contenders:
        print("Missed: " + "; ".join(missed) if missed else "retry-proxy met every bar.")
    return int(bool(missed))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
