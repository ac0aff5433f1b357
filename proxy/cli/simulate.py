"""`retry-proxy simulate`"""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource
from rich.console import Console
from rich.progress import Progress

from proxy.config import PolicyError
from proxy.config.http_values import METHOD
from proxy.config.mistakes import Invalid
from proxy.config.shapes import Scalar
from proxy.config.values import DURATION, SHARE
from proxy.lab import contenders, terminal
from proxy.lab.bounds import Bounds, Errors
from proxy.lab.contenders import CannotSimulate, Contender
from proxy.lab.contention import contend
from proxy.lab.presets import PRESETS, Preset
from proxy.lab.results import Result
from proxy.lab.simulation import simulate
from proxy.lab.variations import vary
from proxy.policy.durations import format_duration

CONTENTION = "contention"
CONTENTION_OPTIONS = {"clients", "trials"}
COMMON_OPTIONS = {"name", "seed", "as_json", "svg"}
LONGEST = 86400
FLEET_DELAY = 0.002


def _as_in_a_policy(kind: Scalar, text: str) -> Any:
    try:
        return kind.parse(text)
    except Invalid as problem:
        raise ValueError(f"{text!r} {problem}") from None


def _share(text: str) -> float:
    return float(_as_in_a_policy(SHARE, text))


def _method(text: str) -> str:
    return str(_as_in_a_policy(METHOD, text))


def _duration(text: str, least: float = 0.001) -> float:
    seconds: float = _as_in_a_policy(DURATION, text)
    if not least <= seconds <= LONGEST:
        raise ValueError(f"must be from {format_duration(least)} to {format_duration(LONGEST)}")
    return seconds


def _positive(text: str, unit: str) -> float:
    with suppress(ValueError):
        if 0.001 <= (number := float(text.removesuffix(unit))) <= 1e9:
            return number
    raise ValueError(f"{text!r} is not a positive number; write one like 2.5 or 200{unit}")


def _errors(text: str) -> Errors:
    return Errors(int(text), False) if text.isdecimal() else Errors(_share(text), True)


_time = partial(click.option, type=_duration, metavar="TIME")
_time_or_zero = partial(_time, type=lambda text: _duration(text, least=0))
_rate = partial(click.option, type=lambda text: _positive(text, "/s"), metavar="N")
_count = partial(click.option, type=click.IntRange(1, 100_000), metavar="N")


@click.command("simulate")
@click.argument("name", metavar="SCENARIO", type=click.Choice([*PRESETS, CONTENTION], False))
@click.option("--policy", "files", metavar="FILE", multiple=True, help="A policy; repeatable.")
@click.option("--route", metavar="NAME", help="Default: the route that takes the rest.")
@click.option("--no-baselines", is_flag=True, help="Leave out no proxy and immediate retries.")
@_rate("--rate", help="Callers' requests per second, over all sidecars.")
@_time("--duration", "seconds", help="For how long callers keep arriving.")
@click.option(
    "--method", "methods", type=_method, metavar="NAME", multiple=True, help="Repeat it for a mix."
)
@_time("--patience", help="A caller leaves after this long.")
@_count("--sidecars", help="Side by side, each with its own budget and breaker.")
@click.option("--fleet", is_flag=True, help="The sidecars share outages and rates.")
@_time_or_zero("--fleet-delay", help="For news to pass between them. Default 2ms.")
@_time_or_zero("--latency", help="The upstream's time to answer.")
@_rate("--capacity", help="The requests per second that the upstream can serve.")
@_time_or_zero("--fault-start", "start", help="When the fault starts.")
@_time("--fault-length", "length", help="How long it lasts.")
@click.option("--share", type=_share, metavar="N%", help="The attempts that fail meanwhile.")
@click.option(
    "--status", type=click.IntRange(400, 599), metavar="N", help="What those get. Default 503."
)
@_rate("--surge", type=lambda text: _positive(text, "x"), help="Multiplies the rate meanwhile.")
@_count("--callers", "crowd", help="How many arrive together as it starts.")
@_time("--attempt-timeout", help="For the built-in policies; a file has its own.")
@_time("--step", help="The timeline's resolution, over which the peak is taken.")
@_count("--clients", type=click.IntRange(1, 2000), default=100, help="For contention. Default 100.")
@_count("--trials", default=100, help="For contention. Default 100.")
@click.option("--seed", default=1, metavar="N", help="The same seed gives the same output.")
@click.option(
    "--max-errors",
    type=_errors,
    metavar="N%|N",
    help="Exit with 1 if a policy fails more than this share or number of callers.",
)
@_rate(
    "--max-load",
    type=lambda text: _positive(text, "x"),
    help="Exit with 1 if a policy sends the upstream more requests than this for each caller's.",
)
@click.option("--json", "as_json", is_flag=True, help="Print the figures as JSON.")
@click.option("--svg", metavar="FILE", help="Save the chart. Needs the extra 'plot'.")
def command(
    name: str,
    files: tuple[str, ...],
    route: str | None,
    no_baselines: bool,
    fleet: bool,
    fleet_delay: float | None,
    clients: int,
    trials: int,
    max_errors: Errors | None,
    max_load: float | None,
    as_json: bool,
    svg: str | None,
    **changes: Any,
) -> None:
    """See what a policy will do in a fault, before deploying it.

    Runs the real engine on a virtual clock, and compares no proxy, immediate retries and each
    policy (or the defaults). Each SCENARIO has its own defaults, and prints them.

    \b
      flaky       a share of all attempts fails
      blip        everything fails for a moment
      restart     the upstream's port closes for a while
      outage      everything fails for long
      overload    a surge overfills the upstream's queue
      throttled   callers exceed a rate limit, and get 429
      herd        many callers fail at the same instant
      contention  clients compete to update one row; compares the jitters
    """
    _refuse_stray_options(name)
    console = Console(highlight=False, markup=False, emoji=False)
    try:
        if svg is not None and find_spec("matplotlib") is None:
            raise CannotSimulate("--svg needs matplotlib: install the extra, 'retry-proxy[plot]'")
        if name == CONTENTION:
            _contention(console, clients, trials, changes["seed"], as_json, svg)
            return
        changes["fleet"] = FLEET_DELAY if fleet and fleet_delay is None else fleet_delay
        preset = vary(PRESETS[name], changes)
        baselines = [] if no_baselines else contenders.baselines(preset)
        entrants = baselines + _policies(preset, files, route)
        if not changes["methods"]:
            preset = replace(preset, methods=contenders.methods_for(preset, entrants))
        results = _compare(console, preset, entrants, as_json, svg)
        bounds = Bounds(max_errors, max_load)
        if missed := [x for each in results[len(baselines) :] for x in bounds.missed_by(each)]:
            click.echo("\n".join(missed), err=True)
            sys.exit(1)
    except (PolicyError, CannotSimulate) as error:
        click.echo(str(error), err=True)
        sys.exit(1)


def _refuse_stray_options(name: str) -> None:
    context = click.get_current_context()
    for option in context.command.params:
        given = context.get_parameter_source(option.name or "") is ParameterSource.COMMANDLINE
        fits = (option.name in CONTENTION_OPTIONS) == (name == CONTENTION)
        if given and not fits and option.name not in COMMON_OPTIONS:
            raise click.UsageError(f"{option.opts[0]} does not apply to {name}")


def _policies(preset: Preset, files: tuple[str, ...], route: str | None) -> list[Contender]:
    if route is not None and not files:
        raise click.UsageError("--route needs --policy")
    short = [Path(file).name for file in files]
    names = short if len(set(short)) == len(short) else files
    given = [contenders.from_file(*each, route) for each in zip(files, names, strict=True)]
    return given or contenders.defaults(preset)


def _compare(
    console: Console, preset: Preset, entrants: list[Contender], as_json: bool, svg: str | None
) -> list[Result]:
    results = []
    for number, entrant in enumerate(entrants, 1):
        with _progress(f"Simulating {number} of {len(entrants)}") as report:
            calls = simulate(preset.scenario(), entrant, report)
            results.append(Result.of(entrant.name, preset, calls))
    if not results[0].overall.requests:
        raise CannotSimulate("no caller arrived; raise --rate or --duration")
    if as_json:
        click.echo(json.dumps({"scenario": asdict(preset), "results": [*map(asdict, results)]}))
    else:
        console.print(f"{preset.name}, seed {preset.seed}", style="bold")
        console.print(f"{preset.describe()}\n")
        terminal.print_table(console, preset, results)
        for entrant in filter(lambda each: each.note, entrants):
            console.print(f"{entrant.name}: {entrant.note}.", style="dim")
        console.print()
        terminal.print_timeline(console, preset, results)
    if svg is not None:
        from proxy.lab.svg import timeline_chart

        _save(svg, timeline_chart(preset, results))
    return results


def _contention(
    console: Console, clients: int, trials: int, seed: int, as_json: bool, svg: str | None
) -> None:
    with _progress("Simulating") as report:
        costs = contend(clients, trials, seed, report)
    title = f"contention: {clients:,} clients each update one row once (mean of {trials:,} trials)"
    if as_json:
        click.echo(json.dumps({name: asdict(cost) for name, cost in costs.items()}))
    else:
        console.print(f"{title}\n", style="bold")
        terminal.print_contention(console, costs)
    if svg is not None:
        from proxy.lab.svg import contention_chart

        _save(svg, contention_chart(title, costs))


@contextmanager
def _progress(label: str) -> Iterator[Callable[[float], object]]:
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task(label, total=1)
        yield lambda done: progress.update(task, completed=done)


def _save(path: str, chart: bytes) -> None:
    try:
        Path(path).write_bytes(chart)
    except OSError as error:
        raise CannotSimulate(f"{path}: cannot save the chart: {error.strerror}") from None
