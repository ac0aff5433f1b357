"""A name gains an address, and then loses one. Exits 1 if traffic is slow to follow, or any fails.

The proxy uses the system's resolver, with a hosts file of its own.

    python -m bench.names --rate 2
"""

import asyncio
import math
import sys

from bench.contenders import OURS, command_for
from bench.options import Options
from bench.processes import free_port, scratch_folder, serving, with_hosts_file, write_hosts
from bench.report import command_line, figure, positive, print_table
from bench.traffic import Trial
from proxy.lab.scenario import Callers, Replicas, Scenario

WITHIN = 10
ADDED_AT, REMOVED_AT, ENDS_AT = 5, 20, 35


async def play(rate: int) -> tuple[float, float, int]:
    """Seconds to the new address's first request and to the old one's last, and callers failed."""
    callers = Callers(rate=rate, methods=("GET", "POST"))
    trial = Trial(Scenario((callers,), seconds=ENDS_AT, replicas=Replicas(3)))
    old, kept, new = trial.hosts
    await trial.start_upstream()
    with scratch_folder() as folder:
        hosts, port, loop = folder / "hosts", free_port(), asyncio.get_running_loop()
        write_hosts(hosts, [old, kept])
        options = Options(hosts=trial.hosts)
        command = command_for(OURS, folder / "policy.yaml", port, trial.upstream_port, options)
        with serving(with_hosts_file(hosts, command), port):
            loop.call_later(ADDED_AT, write_hosts, hosts, [old, kept, new])
            loop.call_later(REMOVED_AT, write_hosts, hosts, [kept, new])
            await trial.run([port])
    first = min(trial.hits[new], default=math.inf) - ADDED_AT
    last = max([REMOVED_AT, *trial.hits[old]]) - REMOVED_AT
    return first, last, sum(not call.ok for call in trial.calls)


def main(arguments: list[str]) -> int:
    parser = command_line(__doc__)
    parser.add_argument("--rate", type=positive, default=2, help="requests a second")
    added, removed, failed = asyncio.run(play(parser.parse_args(arguments).rate))
    print_table(
        "Following a name",
        ["", "new address used after, s", "old address used for, s", "callers failed"],
        [[OURS, figure(added), figure(removed), str(failed)]],
    )
    return int(failed > 0 or max(added, removed) > WITHIN)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
