"""`retry-proxy demo`"""

import asyncio
import shlex
import signal
import sys
from functools import partial
from random import Random

import click
from rich import box
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn
from rich.table import Table
from rich.text import Text

from proxy.app.process import run_loop
from proxy.app.runtime import SetupError
from proxy.config import PolicyError, parse_address
from proxy.lab import demo
from proxy.lab.figures import Figures, latency, percent
from proxy.lab.playground import FAULT_SECONDS, FLAKY, Flaky, Playground, keep_calling
from proxy.lab.presets import Preset
from proxy.lab.server import FREE_PORT, DemoServer, proxy_before
from proxy.policy.settings import Address

INTERRUPTED = 128 + signal.SIGINT

Results = dict[Preset, tuple[Figures, Figures]]  # direct, then proxied


@click.command("demo")
@click.option(
    "--serve", is_flag=True, help="Stay up, so that you can try curl and the status page."
)
@click.option("--listen", metavar="ADDR", help="With --serve: the proxy's address. Default: free.")
@click.option("--admin", metavar="ADDR", help="With --serve: the status page's. Default: free.")
@click.option("--upstream-only", metavar="ADDR", help="Serve only the flaky upstream, at ADDR.")
def command(serve: bool, listen: str | None, admin: str | None, upstream_only: str | None) -> None:
    """See faults disappear behind the proxy, in about ten seconds.

    Starts a faulty upstream, the real proxy and callers, all on this machine.
    """
    if serve and upstream_only is not None:
        raise click.UsageError("choose one of --serve and --upstream-only")
    if (listen or admin) and not serve:
        raise click.UsageError("--listen and --admin need --serve")
    console = Console(highlight=False, markup=False, emoji=False)
    try:
        if upstream_only is not None:
            run_loop(_serve_upstream(console, parse_address(upstream_only, "--upstream-only")))
        elif serve:
            run_loop(_serve(console, listen or str(FREE_PORT), admin or str(FREE_PORT)))
        else:
            _report(console, run_loop(_play(console)))
    except (PolicyError, SetupError) as error:
        click.echo(str(error), err=True)
        sys.exit(1)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


async def _play(console: Console) -> Results:
    console.print("retry-proxy demo", style="bold")
    console.print("The same callers meet three faults twice: directly, and through the real proxy")
    console.print("with its default policy.\n")
    results: Results = {}
    for number, act in enumerate(demo.ACTS, 1):
        step = f"[{number}/{len(demo.ACTS)}] "
        console.print(Text.assemble((step, "dim"), (act.name, "bold"), f": {act.describe_fault()}"))
        with Progress(
            TextColumn("      {task.description}"),
            BarColumn(30),
            TextColumn("{task.completed:>4} requests"),
            TextColumn("{task.fields[failed]}"),
            console=console,
            disable=not console.is_terminal,
        ) as progress:
            bars = [progress.add_task(name, failed="") for name in ("direct", "proxied")]
            direct, proxied = await demo.play(act, partial(_show, progress, bars))
        results[act] = Figures.of(direct.calls), Figures.of(proxied.calls)
    return results


def _show(progress: Progress, bars: list[TaskID], *sides: demo.Side) -> None:
    for bar, side in zip(bars, sides, strict=True):
        failed = sum(not call.ok for call in side.finished)
        text = f"[{_colour(failed)}]{failed:>4} failed"
        progress.update(bar, total=len(side.calls), completed=len(side.finished), failed=text)


def _colour(bad: int) -> str:
    return "red" if bad else "green"


def _report(console: Console, results: Results) -> None:
    table = Table("Fault", "Callers", box=box.ROUNDED, border_style="dim")
    for heading in ("Requests", "Failed", "p99\nlatency", "Upstream\nload", "Duplicate\nPOSTs"):
        table.add_column(heading, justify="right")
    for act, (direct, proxied) in results.items():
        table.add_row(Text(act.name, "bold"), "direct", *_cells(direct))
        table.add_row("", Text("proxied", "bold"), *_cells(proxied), end_section=True)
    console.print()
    console.print(table)
    console.print("Load counts the requests that reached the upstream, per request sent.\n")

    without, behind = (
        sum(each.errors for each in side) for side in zip(*results.values(), strict=True)
    )
    console.print(
        Text.assemble(
            (f"{without} requests failed", f"bold {_colour(without)}"),
            " without the proxy, and ",
            (f"{behind} failed", f"bold {_colour(behind)}"),
            " with it.",
        )
    )
    console.print(
        "It retries what is safe to repeat, and holds callers while the upstream is down."
    )
    console.print("\nNext:")
    for line, purpose in (
        ("demo --serve", "try it yourself with curl"),
        ("run --upstream http://127.0.0.1:8000", "put it before your service"),
    ):
        console.print(Text.assemble((f"  retry-proxy {line:<38}", "cyan"), (f"# {purpose}", "dim")))


def _cells(figures: Figures) -> list[str | Text]:
    failed = f"{figures.errors} ({percent(figures.error_percent)})" if figures.errors else "0"
    duplicates = Text(f"{figures.duplicates} of {figures.writes}", _colour(figures.duplicates))
    return [
        str(figures.requests),
        Text(failed, f"bold {_colour(figures.errors)}"),
        latency(figures.p99_seconds),
        f"{figures.load:.2f}x",
        duplicates if figures.writes else Text("-", "dim"),
    ]


async def _serve(console: Console, listen: str, admin: str) -> None:
    stopping = _stop_signal()
    async with (
        Playground(Random()) as playground,
        proxy_before(playground.server, listen, admin) as service,
    ):
        direct, proxied = _curl_target(playground.server.address), _curl_target(service.address)
        console.print("\nretry-proxy demo is up. Ctrl-C stops it.\n", style="bold")
        console.print(f"  upstream     {direct}")
        console.print(f"  proxy        {proxied}")
        if service.admin_address is not None:
            console.print(f"  status page  {_curl_target(service.admin_address)}/")
        outage = f"{FAULT_SECONDS:g}s"
        for purpose, line in (
            (f"Directly, {FLAKY.describe_fault()}:", f"curl -s {direct}/items/'[1-20]'"),
            ("Through the proxy, those are retried:", f"curl -s {proxied}/items/'[1-20]'"),
            (
                f"Make everything fail for {outage}. Twenty callers are held, and then served:",
                f"curl -s -X POST {direct}/blip\n"
                f"  curl -Z --parallel-immediate --no-progress-meter {proxied}/orders/'[1-20]'",
            ),
            (
                "Restart the upstream. The POST waits and arrives once; see its Proxy-Status:",
                f"curl -s -X POST {direct}/restart; sleep 1\n  curl -si -d item=7 {proxied}/orders",
            ),
        ):
            console.print(f"\n{purpose}")
            console.print(f"  {line}", style="cyan", soft_wrap=True)
        console.print("\nThe demo sends a few GETs of its own each second.", style="dim")
        console.print("The proxy's log follows.\n", style="dim")
        traffic = asyncio.create_task(keep_calling(service.address, Random()))
        await stopping.wait()
        traffic.cancel()
        await asyncio.wait([traffic])


async def _serve_upstream(console: Console, address: Address) -> None:
    stopping = _stop_signal()
    async with DemoServer(Flaky(Random()).handle, address) as server:
        console.print(f"Flaky upstream on {server.address}: {FLAKY.describe_fault()}.")
        await stopping.wait()


def _curl_target(address: Address) -> str:
    if address.socket_path:
        return f"--unix-socket {shlex.quote(address.socket_path)} http://localhost"
    return f"http://{address}"


def _stop_signal() -> asyncio.Event:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    return stopping
