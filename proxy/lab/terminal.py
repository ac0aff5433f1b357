"""The simulator's tables and charts, as text."""

from collections.abc import Iterator, Mapping, Sequence

from rich import box
from rich.bar import Bar
from rich.console import Console
from rich.table import Table
from rich.text import Text

from proxy.lab.contention import LABELS, Cost
from proxy.lab.figures import Figures, latency, percent
from proxy.lab.presets import Preset
from proxy.lab.results import Result, TimeAxis
from proxy.policy.durations import format_duration

BLOCKS = " ▁▂▃▄▅▆▇█"
ASCII_BLOCKS = " ..::||##"
MARGIN = 11  # columns for the scale
LOAD_ROWS = 3
WIDEST = 100


def print_table(console: Console, preset: Preset, results: Sequence[Result]) -> None:
    def errors(figures: Figures | None) -> Text | None:
        colour = "red" if figures and figures.errors else "green"
        return Text(percent(figures.error_percent), colour) if figures else None

    def row(result: Result) -> dict[str, Text | str | None]:
        overall, during = result.overall, result.load_in_fault
        return {
            "Errors\nall": errors(overall),
            "in\nfault": errors(result.in_fault),
            "after\nfault": errors(result.after_fault),
            "Latency\np50": latency(overall.p50_seconds),
            "\np99": latency(overall.p99_seconds),
            "Load\nall": f"{overall.load:.2f}x",
            "in\nfault ": None if during is None else f"{during:.2f}x",
            "peak\nreq/s": f"{result.peak_rate:,}",
        }

    rows = [row(result) for result in results]
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.add_column(overflow="fold", style="bold")
    headings = [heading for heading, cell in rows[0].items() if cell is not None]
    for heading in headings:
        table.add_column(heading.rstrip(), justify="right", no_wrap=True)
    for result, cells in zip(results, rows, strict=True):
        table.add_row(Text(result.name), *(cells[heading] for heading in headings))
    console.print(table)
    step = format_duration(preset.step)
    legend = f"Load is upstream requests per caller request. The peak is over {step}."
    console.print(f"\n{legend}", style="dim")
    for result in results:
        overall = result.overall
        if overall.fallbacks:
            console.print(f"{result.name}: the fallback answered {overall.fallbacks:,} requests.")
        if overall.duplicates:
            console.print(f"{result.name}: {overall.duplicates:,} writes arrived more than once.")
    if results[0].overall.writes and not any(each.overall.duplicates for each in results):
        console.print("No write arrived more than once.", style="dim")


def print_timeline(console: Console, preset: Preset, results: Sequence[Result]) -> None:
    """One strip for each contender, all on the same scales."""
    blocks = ASCII_BLOCKS if console.options.ascii_only else BLOCKS
    width = max(20, min(console.width, WIDEST) - MARGIN - 1)
    time = TimeAxis.covering(results, width, stretch=True)
    loads = [time.means(result.timeline.upstream_rate) for result in results]
    top = max(map(max, loads)) or 1
    console.print("Requests/s at the upstream, and the share of arriving callers that failed")
    for result, load in zip(results, loads, strict=True):
        console.print(f"\n{'':{MARGIN}}{result.name}", style="bold")
        scale = [f"{top:,.0f}/s", *[""] * (LOAD_ROWS - 2), "0/s"]
        for label, line in zip(scale, _bars(load, top, LOAD_ROWS, blocks), strict=True):
            _print_line(console, label, line, "cyan")
        failed = next(_bars(time.error_percents(result.timeline), 100, 1, blocks))
        _print_line(console, "failed", failed, "red")
    seconds = time.seconds
    if preset.length is not None:
        first, last = (round(min(1, at / seconds) * width) for at in (preset.start, preset.end))
        console.print()
        _print_line(console, "fault", " " * first + "=" * max(1, last - first), "yellow")
    _print_line(console, "seconds", _ticks(seconds, width), "dim")


def _print_line(console: Console, label: str, line: str, style: str) -> None:
    edge = "|" if console.options.ascii_only else "│"
    text = Text.assemble((f"{label:>{MARGIN - 2}} {edge}", "dim"), (line.rstrip(), style))
    console.print(text, no_wrap=True, overflow="crop")


def _bars(values: list[float], top: float, rows: int, blocks: str) -> Iterator[str]:
    """From the top row down. Anything above zero shows."""
    levels = len(blocks) - 1
    heights = [max(value > 0, round(value / top * rows * levels)) for value in values]
    for row in reversed(range(rows)):
        yield "".join(blocks[min(levels, max(0, height - row * levels))] for height in heights)


def _ticks(seconds: float, width: int) -> str:
    gaps = (digit * 10.0**power for power in range(-4, 9) for digit in (1, 2, 5))
    gap = next(each for each in gaps if each / seconds * width >= 7)
    line = ""
    for tick in range(int(seconds / gap) + 1):
        column, label = round(tick * gap / seconds * width), f"{tick * gap:g}"
        if column + len(label) <= width:
            line = line.ljust(column) + label
    return line


def print_contention(console: Console, costs: Mapping[str, Cost]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    table.add_column("Backoff", style="bold", no_wrap=True)
    for heading in ("Writes", "Seconds"):
        table.add_column(heading, justify="right", no_wrap=True)
        table.add_column(width=16)
    most = max(cost.calls for cost in costs.values())
    longest = max(cost.seconds for cost in costs.values())

    def bar(value: float, top: float, colour: str) -> Bar | str:
        return "" if console.options.ascii_only else Bar(top, 0, value, color=colour)

    for name, cost in costs.items():
        calls = f"{cost.calls:,.0f}", bar(cost.calls, most, "cyan")
        seconds = f"{cost.seconds:.2f}", bar(cost.seconds, longest, "yellow")
        table.add_row(LABELS[name], *calls, *seconds)
    console.print(table)
