"""The command line and the Markdown that the measurements share."""

import argparse
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from bench.processes import BenchError

Row = tuple[str, float, str, bool]  # what, figure, bar, whether it is met


def command_line(about: str | None, names: Collection[str] = ()) -> argparse.ArgumentParser:
    def known(name: str) -> str:
        if name not in names:
            raise argparse.ArgumentTypeError(f"{name} is not one of {', '.join(names)}")
        return name

    parser = argparse.ArgumentParser(
        description=about, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if names:
        parser.add_argument("names", nargs="*", type=known, help=f"default all: {', '.join(names)}")
    return parser


def chosen(names: list[str], groups: Mapping[str, Iterable[str]]) -> list[str]:
    """A group's name stands for its members, and no name for all groups."""
    return [name for each in names or groups for name in groups.get(each, [each])]


def add_contenders(parser: argparse.ArgumentParser, available: list[str]) -> None:
    parser.add_argument("--only", nargs="+", choices=available, default=available)


def positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text} is not a whole number above 0")
    return int(text)


def progress(line: str) -> None:
    """Standard output is kept for the Markdown."""
    print(line, file=sys.stderr, flush=True)


def figure(value: float | None) -> str:
    if value is None:
        return ""
    return f"{value:,.0f}" if abs(value) >= 20 or not value else f"{value:.2f}"


def print_table(
    title: str, columns: Sequence[str], rows: Iterable[Sequence[str]], *, padded: bool = True
) -> None:
    """Padded, it reads well in a terminal too. Otherwise it is as the manual has its tables."""
    lines = [columns, *rows]
    if len(lines) == 1:
        return
    widths = [max(3, *map(len, column)) * padded for column in zip(*lines, strict=True)]
    lines.insert(1, ["---".ljust(widths[0], "-"), *("--:".rjust(x, "-") for x in widths[1:])])
    print(f"### {title}\n")
    for first, *rest in lines:
        print("| " + " | ".join([first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])]) + " |")
    print(flush=True)


def print_bars(
    title: str, names: Iterable[str], measure: Callable[[str], Iterable[Row]], prefix: str = ""
) -> bool:
    """Gives whether every part ran and met its bars. One that fails does not stop the others."""
    rows, all_met = [], True
    for name in names:
        try:
            for about, value, bar, met in measure(name):
                shown = f"{value:,}" if isinstance(value, int) else figure(value)
                rows.append([about, shown, bar, "" if met else "MISSED"])
                progress(f"{prefix}{about}: {shown}")
                all_met &= met
        except* BenchError as errors:
            progress(f"{prefix}{name}: FAILED: {errors.exceptions[0]}")
            all_met = False
    print_table(title, ["Measure", "Result", "Bar", ""], rows)
    return all_met
