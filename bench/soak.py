"""An hour of mixed traffic, then each abuse and flood. Exits 1 if anything went wrong.

Each part has a proxy of its own, which must serve normally afterwards and log no traceback. The
mixed traffic needs PostgreSQL. Its memory rises for the first minutes, while pools and caches fill.

    python -m bench.soak mixed --minutes 10
    python -m bench.soak abuses floods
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
from bench.endurance import endure
from bench.floods import FLOODS
from bench.pods import SQLITE, STORES
from bench.processes import BenchError, raise_file_limit
from bench.report import chosen, command_line, positive, print_table, progress
from bench.rig import Rig, rigged

SHOWN = 10
FLOOD_SIZES = {
    name + suffix: (partial(flood, times=times, **arguments), {})
    for name, (flood, arguments) in FLOODS.items()
    for suffix, times in (("", 1), ("-x10", 10))
}
GROUPS = {"mixed": ["mixed"], "abuses": ABUSES, "floods": FLOOD_SIZES}


async def play(
    part: Callable[[Rig], Awaitable[str]], defaults: dict[str, Any]
) -> tuple[str, list[str]]:
    """Gives the figures, and what went wrong."""
    async with rigged(partial(Rig, defaults=defaults)) as rig:
        figures = await part(rig)
    return figures, rig.wrong


def main(arguments: list[str]) -> int:
    parser = command_line(__doc__, [*GROUPS, *ABUSES, *FLOOD_SIZES])
    parser.add_argument("--minutes", type=positive, default=60, help="of mixed traffic")
    parser.add_argument("--rate", type=positive, default=50, help="its requests per second")
    parser.add_argument(
        "--deliveries", choices=STORES, default=SQLITE, help="its deliveries' store"
    )
    args = parser.parse_args(arguments)
    parts = {"mixed": partial(endure, 60 * args.minutes, args.rate, args.deliveries)}
    parts |= {name: partial(play, *abuse) for name, abuse in (ABUSES | FLOOD_SIZES).items()}

    raise_file_limit()
    rows, failed = [], False
    for name in chosen(args.names, GROUPS):
        # asyncio would copy each large body of a flood, and uvloop raises on a late write.
        run = uvloop.run if name in FLOOD_SIZES else asyncio.run
        try:
            figures, wrong = run(parts[name]())
        except (BenchError, OSError, EOFError) as error:
            figures, wrong = "", [f"it did not finish: {error!r}"]
        progress(f"{name}: {figures}")
        for line, count in Counter(wrong).most_common(SHOWN):
            progress(f"  WRONG ({count}): {line}")
        rows.append([f"`{name}`", figures, f"{len(wrong)} wrong" if wrong else "passed"])
        failed |= bool(wrong)
    print_table("Soak and abuse", ["Part", "Figures", "Result"], rows)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
