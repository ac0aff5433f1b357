"""The simulator's charts, as SVG. This is the only module that needs the extra `plot`."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence

import matplotlib.style
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from proxy.lab.contention import LABELS, Cost
from proxy.lab.figures import latency, percent
from proxy.lab.presets import Preset
from proxy.lab.results import Result, TimeAxis

BLUE, RED, AMBER, GREY, INK = "#3b7dd8", "#d64545", "#e0a030", "#ececec", "#222222"
WIDTH = 10  # inches
MOST_COLUMNS = 300

STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "retry-proxy",  # or the ids, and so the file, would differ with each run
    "text.parse_math": False,  # a file's name may hold dollar signs
    "font.size": 9,
    "font.sans-serif": ["DejaVu Sans", "Helvetica", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "figure.constrained_layout.use": True,
    "legend.frameon": False,
}


def timeline_chart(preset: Preset, results: Sequence[Result]) -> bytes:
    """A row for each contender. Each column has one scale, so that the rows can be compared."""
    whole = TimeAxis.covering(results, MOST_COLUMNS, stretch=False)
    arriving = math.ceil(preset.seconds / preset.step)
    arrivals = TimeAxis(preset.step, arriving, min(arriving, MOST_COLUMNS))
    with matplotlib.style.context(["default", STYLE]):
        figure = _figure(f"{preset.name}: {preset.describe()}", 1.3 + 1.45 * len(results))
        grid = figure.subplots(len(results), 3, sharex="col", sharey="col", squeeze=False)
        for result, (load, errors, waits) in zip(results, grid, strict=True):
            _name_row(load, result.name)
            _draw_load(load, whole, result, preset.capacity)
            _draw_errors(errors, arrivals, result)
            _draw_waits(waits, arrivals, result)
            for axes in (load, errors, waits):
                _mark_fault(axes, preset)
        arrived = "when the caller arrived, s", arrivals
        for axes, (label, time) in zip(
            grid[-1], (("time, s", whole), arrived, arrived), strict=True
        ):
            axes.set(xlabel=label, xlim=(0, time.seconds))
            axes.xaxis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5, 10]))
        figure.legend(*grid[0][0].get_legend_handles_labels(), loc="outside lower center", ncols=4)
        return _render(figure)


def _draw_load(axes: Axes, time: TimeAxis, result: Result, capacity: float | None) -> None:
    received, sent = result.timeline.upstream_rate, result.timeline.caller_rate
    axes.stairs(time.means(received), time.edges, fill=True, color=BLUE, label="upstream gets")
    axes.stairs(time.means(sent), time.edges, color=INK, lw=0.6, label="callers send")
    if capacity:
        axes.axhline(capacity, color=INK, ls="--", lw=0.8, label="capacity")
    axes.set_title(f"Load {result.overall.load:.2f}x, peak {result.peak_rate:,}/s")
    axes.set_ylabel("requests/s")


def _draw_errors(axes: Axes, time: TimeAxis, result: Result) -> None:
    axes.stairs(time.error_percents(result.timeline), time.edges, fill=True, color=RED)
    axes.set_title(f"{percent(result.overall.error_percent)} of callers fail")
    axes.set(ylabel="% failed", ylim=(0, 105))


def _draw_waits(axes: Axes, time: TimeAxis, result: Result) -> None:
    axes.stairs(time.peaks(result.timeline.slowest_seconds), time.edges, fill=True, color=AMBER)
    axes.set_title(f"p99 latency {latency(result.overall.p99_seconds)}")
    axes.set_ylabel("longest wait, s")


def contention_chart(title: str, costs: Mapping[str, Cost]) -> bytes:
    names = [LABELS[name] for name in costs]
    with matplotlib.style.context(["default", STYLE]):
        figure = _figure(title, 3.2)
        calls, seconds = figure.subplots(1, 2, sharey=True)
        bars = calls.barh(names, [cost.calls for cost in costs.values()], color=BLUE)
        calls.bar_label(bars, fmt="{:,.0f}", padding=3)
        calls.set_title("Writes sent (fewer is better)")
        bars = seconds.barh(names, [cost.seconds for cost in costs.values()], color=AMBER)
        seconds.bar_label(bars, fmt="{:.1f}", padding=3)
        seconds.set_title("Seconds until the last client is done (fewer is better)")
        calls.invert_yaxis()
        for axes in (calls, seconds):
            axes.margins(x=0.12)
        return _render(figure)


def _figure(title: str, height: float) -> Figure:
    figure = Figure(figsize=(WIDTH, height))
    figure.suptitle(textwrap.fill(title, 120), x=0.01, ha="left", fontsize=10.5)
    return figure


def _name_row(axes: Axes, name: str) -> None:
    axes.annotate(
        textwrap.fill(name, 18),
        (0, 0.5),
        xycoords=(axes.yaxis.label, "axes fraction"),
        xytext=(-10, 0),
        textcoords="offset points",
        ha="right",
        va="center",
        fontweight="bold",
    )


def _mark_fault(axes: Axes, preset: Preset) -> None:
    if preset.length is not None:
        axes.axvspan(preset.start, preset.end, color=GREY, zorder=0, label="the fault")


def _render(figure: Figure) -> bytes:
    file = io.BytesIO()
    figure.savefig(
        file, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
    )
    return file.getvalue()
