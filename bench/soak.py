"""Mixed traffic with faults and reloads, then each abuse. Exits 1 if anything went wrong.

Each part has a proxy of its own, which must serve normally afterwards and log no traceback.

    python -m bench.soak mixed --minutes 2
    python -m bench.soak idle-connections out-of-files
"""

import asyncio
import sys
from collections import Counter
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import uvloop

from bench.abuses import ABUSES
from bench.floods import FLOODS
from bench.processes import BenchError, raise_file_limit
from bench.report import command_line, positive, print_table, progress
from bench.rig import Rig, rigged

MIXED_DEFAULTS = {"timeout": {"attempt": "1s"}}
EDIT_EVERY = 5
CYCLE = 30  # seconds, with one blip and one crash of the upstream
MOST_GROWTH_MIB = 3
MOST_GROWTH_FILES = 25
MOST_FAILED = 0.01  # of all calls; POSTs, which cannot be retried, are apart
SHOWN = 10


async def mixed(rig: Rig, minutes: int, rate: int) -> str:
    done, memory, files = asyncio.Event(), [], []
    rig.upstream.faulty = True
    calling = asyncio.create_task(rig.callers.keep_calling(rate, done))
    for second in range(1, 60 * minutes + 1):
        await asyncio.sleep(1)
        memory.append(rig.proxy.memory_mib())
        files.append(rig.proxy.open_files())
        await disturb(rig, second)
        if second % 60 == 0:
            progress(f"minute {second // 60}: {memory[-1]:.1f} MiB, {files[-1]} open files")
    done.set()
    await calling
    rig.upstream.faulty = False

    outcomes = rig.callers.outcomes
    (memory_from, memory_to), (files_from, files_to) = trend(memory), trend(files)
    rig.expect(memory_to - memory_from <= MOST_GROWTH_MIB, "memory is not flat")
    rig.expect(files_to - files_from <= MOST_GROWTH_FILES, "open files are not flat")
    rig.expect(outcomes["failed"] <= MOST_FAILED * outcomes.total(), "too many calls failed")
    rig.expect(not outcomes["refused"], "connections were refused")
    return (
        ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
        + f"; {memory_from:.1f} to {memory_to:.1f} MiB; {files_from:.0f} to {files_to:.0f} files"
    )


async def disturb(rig: Rig, second: int) -> None:
    if second % EDIT_EVERY == 0:
        rig.edit(second // EDIT_EVERY)
        await rig.admin("/metrics")
        await rig.status()
    rig.upstream.in_blip = second % CYCLE in (7, 8)
    if second % CYCLE == 17:
        rig.upstream.crash()
    elif second % CYCLE == 19:
        await rig.upstream.start()


def trend(samples: list[float]) -> tuple[float, float]:
    """The lows of the second quarter and of the last: a leak raises them, and a burst does not."""
    quarter = len(samples) // 4
    return min(samples[quarter : 2 * quarter]), min(samples[-quarter:])


async def play(
    part: Callable[[Rig], Awaitable[str]], defaults: dict[str, Any]
) -> tuple[str, list[str]]:
    """Gives the figures, and what went wrong."""
    try:
        async with rigged(defaults) as rig:
            figures = await part(rig)
    except (BenchError, OSError, EOFError) as error:
        return "", [f"it did not finish: {error!r}"]
    return figures, rig.wrong


def main(arguments: list[str]) -> int:
    parser = command_line(__doc__, ["mixed", *ABUSES])
    parser.add_argument("--minutes", type=positive, default=20, help="of mixed traffic")
    parser.add_argument("--rate", type=positive, default=150, help="its requests per second")
    args = parser.parse_args(arguments)
    soak = partial(mixed, minutes=args.minutes, rate=args.rate)
    parts = {"mixed": (soak, MIXED_DEFAULTS), **ABUSES}

    raise_file_limit()
    rows, failed = [], False
    for name in args.names or parts:
        # asyncio would copy each large body of a flood, and uvloop raises on a late write.
        run = uvloop.run if name.removesuffix("-x10") in FLOODS else asyncio.run
        figures, wrong = run(play(*parts[name]))
        progress(f"{name}: {figures}")
        for line, count in Counter(wrong).most_common(SHOWN):
            progress(f"  WRONG ({count}): {line}")
        rows.append([f"`{name}`", figures, f"{len(wrong)} wrong" if wrong else "passed"])
        failed |= bool(wrong)
    print_table("Soak and abuse", ["Part", "Figures", "Result"], rows)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
