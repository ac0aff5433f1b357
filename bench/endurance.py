"""The soak's long part: one proxy carries everything at once, and its memory must stay flat.

Callers and the upstream both speak HTTP/1.1 and HTTP/2. Three replicas fail in turn, the policy is
edited every few seconds, and there are deliveries, and keyed writes on SQLite and on PostgreSQL.
"""

import asyncio
from functools import partial
from pathlib import Path
from typing import Any

from bench.mixed import DEDUPLICATED, DELIVERED, ROUTES
from bench.pods import POSTGRESQL, SQLITE, STORES, empty_store
from bench.report import progress
from bench.rig import Rig, rigged, until

REPLICAS = 3
SHARES = dict.fromkeys(ROUTES, 4) | {"http2": 8, DELIVERED: 2} | dict.fromkeys(DEDUPLICATED, 1)
KEEP = "2m"  # short, so that the stores are purged too
EDIT_EVERY = 5
CYCLE = 60  # seconds, in which one replica fails in each way, and all of them fail twice
DRAINED_WITHIN = 90
MOST_GROWTH_MIB = 3
MOST_GROWTH_FILES = 25
MOST_FAILED = 0.01  # of all calls; POSTs, which cannot be retried, are apart


class FullRig(Rig):
    def __init__(self, folder: Path, stores: dict[str, str], deliveries: str) -> None:
        self._stores, self._deliveries = stores, deliveries
        super().__init__(folder, {"timeout": {"attempt": "1s"}}, REPLICAS)
        self.callers.routes, self.callers.http2_share = SHARES, 0.4

    def policy(self, edition: int) -> dict[str, Any]:
        policy = super().policy(edition)
        policy["upstreams"] = {"http2": policy["upstream"] | {"protocol": "http2"}}
        policy["deliveries"] = {"store": self._stores[self._deliveries], "keep": KEEP}
        routes = {
            "http2": {"upstream": "http2"},
            DELIVERED: {"deliver": {"backoff": {"max": "5s"}}},
        }
        for name, kind in zip(DEDUPLICATED, STORES, strict=True):
            routes[name] = {"deduplicate": {"store": self._stores[kind], "keep": KEEP}}
        for name, keys in routes.items():
            policy["routes"].append({"name": name, "match": {"prefix": f"/{name}"}, **keys})
        return policy


async def endure(seconds: int, rate: int, deliveries: str) -> tuple[str, list[str]]:
    """Gives the figures, and what went wrong. `deliveries` is the kind of their store."""
    with empty_store(SQLITE) as file, empty_store(POSTGRESQL) as url:
        stores = {SQLITE: file, POSTGRESQL: url}
        async with rigged(partial(FullRig, stores=stores, deliveries=deliveries)) as rig:
            memory, files = await _carry(rig, seconds, rate)
            figures = await _audit(rig, memory, files)
    return figures, rig.wrong


async def _carry(rig: Rig, seconds: int, rate: int) -> tuple[list[float], list[float]]:
    """Gives each second's memory and open files."""
    done, memory, files = asyncio.Event(), [], []
    rig.upstream.faulty = True
    calling = asyncio.create_task(rig.callers.keep_calling(rate, done))
    for second in range(1, seconds + 1):
        await asyncio.sleep(1)
        if calling.done():  # it has failed
            break
        memory.append(rig.proxy.memory_mib())
        files.append(rig.proxy.open_files())
        await _disturb(rig, second)
        if second % 60 == 0:
            least = f"{min(memory[-60:]):.1f} MiB and {min(files[-60:])} open files"
            progress(f"minute {second // 60}: at least {least}; {len(rig.wrong)} wrong so far")
    done.set()
    rig.upstream.faulty, rig.upstream.sick = False, {}
    await rig.upstream.start()
    await calling
    return memory, files


async def _disturb(rig: Rig, second: int) -> None:
    if second % EDIT_EVERY == 0:
        rig.edit(second // EDIT_EVERY)
        await rig.admin("/metrics")
        await rig.status()
    upstream = rig.upstream
    one = upstream.ports[second // CYCLE % REPLICAS]
    match second % CYCLE:
        case 2:
            upstream.sick = {one: "503"}
        case 12:
            upstream.sick = dict.fromkeys(upstream.ports, "503")
        case 22:
            upstream.crash(one)
        case 34:
            upstream.sick = {one: "stall"}
        case 47:
            upstream.crash()
        case 8 | 14 | 28 | 40 | 49:
            upstream.sick = {}
            await upstream.start()


async def _audit(rig: Rig, memory: list[float], files: list[float]) -> str:
    outcomes, accepted, upstream = rig.callers.outcomes, rig.callers.accepted, rig.upstream
    await until(lambda: accepted <= upstream.delivered, DRAINED_WITHIN)
    lost = len(accepted - upstream.delivered)
    reloads = (await rig.status())["policy"]["reloads"]["success"]
    (memory_from, memory_to), (files_from, files_to) = _trend(memory), _trend(files)
    rig.expect(not lost, f"{lost} deliveries were accepted and never arrived")
    rig.expect(len(upstream.requests) == 2 * REPLICAS, "a replica never got one of the protocols")
    rig.expect(reloads, "no edit was put in force")
    rig.expect(memory_to - memory_from <= MOST_GROWTH_MIB, "memory is not flat")
    rig.expect(files_to - files_from <= MOST_GROWTH_FILES, "open files are not flat")
    rig.expect(outcomes["failed"] <= MOST_FAILED * outcomes.total(), "too many calls failed")
    rig.expect(not outcomes["refused"], "connections were refused")
    return (
        ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
        + f"; {len(accepted):,} deliveries, {lost} lost; {reloads} reloads"
        + f"; {memory_from:.1f} to {memory_to:.1f} MiB; {files_from:.0f} to {files_to:.0f} files"
    )


def _trend(samples: list[float]) -> tuple[float, float]:
    """The lows of the second quarter and of the last: a leak raises them, and a burst does not."""
    quarter = len(samples) // 4
    return min(samples[quarter : 2 * quarter]), min(samples[-quarter:])
