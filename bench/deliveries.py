"""Deliveries: how fast they are accepted, what a large backlog costs, and what SIGKILL loses.

The store is made in TMPDIR, which must be on a real disk for the figures to mean anything.
"""

import asyncio
import contextlib
import hashlib
import http.client
import json
import statistics
import sys
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import aiohttp
from aiohttp import web

from bench.drivers import Wrk, head
from bench.origins import origins
from bench.processes import HOST, BenchError, Server, free_port, scratch_folder, serving
from bench.report import command_line, figure, positive, print_table, progress
from proxy.deliveries.parcel import Parcel, new_id
from proxy.deliveries.store import Store
from proxy.lab.model import make_request

EVENT = json.dumps({"type": "invoice.paid", "data": {"note": "x" * 200}}).encode()
DRAINED_WITHIN = 45

Row = tuple[str, float, str, bool]  # what, figure, bar, whether it is met


@contextlib.contextmanager
def proxy(folder: Path, port: int, app: int, receiver: int, **deliver: object) -> Iterator[Server]:
    """Delivers /hooks to `receiver`, and passes the rest to `app`. It ends by SIGKILL."""
    hooks = {"name": "hooks", "match": {"prefix": "/hooks"}, "upstream": "receiver"}
    policy = {
        "listen": f"{HOST}:{port}",
        "admin": "off",
        "upstream": f"http://{HOST}:{app}",
        "upstreams": {"receiver": f"http://{HOST}:{receiver}"},
        "routes": [{**hooks, "deliver": deliver or True}],
        "deliveries": {"store": "store.db", "max_size": "4GiB"},
    }
    (folder / "policy.yaml").write_text(json.dumps(policy))
    with serving([sys.executable, "-m", "proxy", "run", str(folder / "policy.yaml")], port) as run:
        yield run


@contextlib.contextmanager
def healthy_upstream() -> Iterator[int]:
    with origins() as started:
        yield started.ports["plain"]


def accept(seconds: int) -> Iterator[Row]:
    request = head("POST", "/hooks", f"Content-Length: {len(EVENT)}") + EVENT
    with healthy_upstream() as app:
        for about, receiver in (("delivering them", app), ("receiver down", free_port())):
            with scratch_folder() as folder, proxy(folder, free_port(), app, receiver) as run:
                work = Wrk(lambda: [request], connections=64)(run.port, seconds)
            rate = work.units / work.seconds
            yield f"accepted a second, 64 callers, {about}", rate, ">= 2,000", rate >= 2000


def backlog(seconds: int, size: int) -> Iterator[Row]:
    with healthy_upstream() as app, scratch_folder() as folder:
        with proxy(folder, free_port(), app, app) as run:
            baseline = p99_ms(run.port, seconds)
        yield "p99 of an ordinary route in ms, none waiting", baseline, "", True
        fill(folder / "store.db", size)
        for about, receiver in (("receiver down", free_port()), ("delivering them", app)):
            about = f"{size:,} waiting, {about}"
            with proxy(folder, free_port(), app, receiver) as run:
                rise = p99_ms(run.port, seconds) - baseline
                memory = run.memory_mib(peak=True)
            yield f"start in s, {about}", run.started_in, "< 2", run.started_in < 2
            yield f"peak memory in MiB, {about}", memory, "< 80", memory < 80
            yield f"rise of that p99 in ms, {about}", rise, "< 5", rise < 5
        with contextlib.closing(Store(str(folder / "store.db"), 0)) as store:
            rate = store.totals["hooks"].counts.get("delivered", 0) / seconds
        yield "delivered a second meanwhile", rate, "", True


def fill(path: Path, size: int) -> None:
    request = make_request("POST", "/hooks", {"Host": "app", "Content-Length": str(len(EVENT))})
    with contextlib.closing(Store(str(path), sys.maxsize)) as store:
        for done in range(0, size, 10_000):
            with store.transaction():
                for _ in range(min(10_000, size - done)):
                    now = time.time()
                    store.add("hooks", Parcel.pack(new_id(now), request, EVENT), None, now)
        if store.totals["hooks"].counts["waiting"] != size:
            raise BenchError("the disk has no room for the backlog")


def p99_ms(port: int, seconds: int) -> float:
    """Of one caller that pauses for a millisecond between requests."""
    waits, end = [], time.monotonic() + seconds
    with contextlib.closing(http.client.HTTPConnection(HOST, port, timeout=10)) as caller:
        while (began := time.monotonic()) < end:
            caller.request("GET", "/")
            response = caller.getresponse()
            response.read()
            if response.status != 200:
                raise BenchError(f"an ordinary route answered {response.status}")
            waits.append(time.monotonic() - began)
            time.sleep(0.001)
    return 1000 * statistics.quantiles(waits, n=100)[-1]


@dataclass
class Audit:
    """Deliveries as pairs of id and the digest of target and body."""

    random: Random
    promised: set[tuple[str, bytes]] = field(default_factory=set)
    arrived: Counter[tuple[str, bytes]] = field(default_factory=Counter)
    sent: set[bytes] = field(default_factory=set)

    @property
    def lost(self) -> int:
        return len(self.promised - self.arrived.keys())

    @property
    def altered(self) -> int:
        return sum(digest not in self.sent for _, digest in self.arrived)

    async def call(self, session: aiohttp.ClientSession, port: int) -> None:
        with contextlib.suppress(aiohttp.ClientError):
            while True:
                body = self.random.randbytes(self.random.choice([0, 200, 200, 5000, 100_000]))
                target = f"/hooks?n={len(self.sent)}"
                self.sent.add(digest := _digest(target, body))
                async with session.post(f"http://{HOST}:{port}{target}", data=body) as answer:
                    if answer.status != 202:
                        raise BenchError(f"a delivery was answered with {answer.status}")
                    self.promised.add(((await answer.json())["id"], digest))

    async def receive(self, request: web.BaseRequest) -> web.Response:
        """Only what it answers with 200 has arrived."""
        try:
            body = await request.read()
        except ConnectionError:
            return web.Response(status=500)
        fate = self.random.choice([200] * 8 + [500, 503, 429, 0])
        if fate == 200:
            self.arrived[request.headers["Idempotency-Key"], _digest(request.raw_path, body)] += 1
        elif not fate and request.transport is not None:
            request.transport.abort()
        return web.Response(status=fate or 500)


async def survive(kills: int, seed: int, longest_life: float = 0.6) -> Audit:
    audit, lives = Audit(Random(seed)), Random(seed)
    listener = await asyncio.get_running_loop().create_server(web.Server(audit.receive), HOST, 0)
    receiver, backoff = listener.sockets[0].getsockname()[1], {"base": "5ms", "max": "50ms"}
    with contextlib.closing(listener), scratch_folder() as folder:
        for _ in range(kills):
            async with aiohttp.ClientSession() as session, asyncio.TaskGroup() as callers:
                with proxy(folder, free_port(), receiver, receiver, backoff=backoff) as run:
                    before = len(audit.promised)
                    calls = [callers.create_task(audit.call(session, run.port)) for _ in range(16)]
                    while len(audit.promised) == before and not all(x.done() for x in calls):
                        await asyncio.sleep(0.005)
                    await asyncio.sleep(lives.uniform(0, longest_life))
        with proxy(folder, free_port(), receiver, receiver, backoff=backoff):
            end = time.monotonic() + DRAINED_WITHIN
            while audit.lost and time.monotonic() < end:
                await asyncio.sleep(0.05)
    return audit


def _digest(target: str, body: bytes) -> bytes:
    return hashlib.sha256(target.encode() + b" " + body).digest()


def crash(kills: int, seed: int) -> Iterator[Row]:
    audit = asyncio.run(survive(kills, seed))
    yield f"202s over {kills} SIGKILLs", len(audit.promised), "> 0", bool(audit.promised)
    yield "of those, lost", audit.lost, "0", not audit.lost
    yield "altered", audit.altered, "0", not audit.altered
    yield "arrived more than once", sum(n > 1 for n in audit.arrived.values()), "", True


def main(arguments: list[str]) -> int:
    parts = {
        "accept": lambda: accept(args.seconds),
        "backlog": lambda: backlog(args.seconds, args.waiting),
        "crash": lambda: crash(args.kills, args.seed),
    }
    parser = command_line(__doc__, parts)
    parser.add_argument("--seconds", type=positive, default=8)
    parser.add_argument("--waiting", type=positive, default=1_000_000)
    parser.add_argument("--kills", type=positive, default=50)
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args(arguments)

    rows, failed = [], False
    for name in args.names or parts:
        try:
            for about, value, bar, met in parts[name]():
                shown = f"{value:,}" if isinstance(value, int) else figure(value)
                rows.append([about, shown, bar, "" if met else "MISSED"])
                progress(f"{about}: {shown}")
                failed |= not met
        except BenchError as error:
            progress(f"{name}: FAILED: {error}")
            failed = True
    print_table("Deliveries", ["Measure", "Result", "Bar", ""], rows)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
