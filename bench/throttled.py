"""Thousands of callers, a healthy upstream, and a proxy with a tenth of a core.

Exits 1 if a request fails, or if the proxy logs a warning such as an open breaker. A GET is resent
if the upstream closes its connection just then.
The limit is a cgroup's where one can be made, and otherwise SIGSTOP and SIGCONT in turn.
The upstream is nginx, set to close idle connections after 2 s as gunicorn does.

    python -m bench.throttled --callers 6000 --percent 10
"""

import argparse
import asyncio
import contextlib
import json
import math
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import uvloop

from bench.contenders import OURS, nginx_with, running
from bench.options import Options
from bench.processes import HOST, free_port, program, raise_file_limit, scratch_folder, serving
from bench.report import command_line, figure, positive, print_table
from bench.traffic import read_body, read_head

PERIOD = 0.1  # Linux's default for a CPU limit
PATIENCE = 120  # a caller's, for one answer
POLICIES = {"defaults": Options(), "attempt: 1s": Options(attempt_timeout=1)}
REQUESTS = {
    "GET": b"GET / HTTP/1.1\r\nHost: app\r\n\r\n",
    "POST": b"POST / HTTP/1.1\r\nHost: app\r\nContent-Length: 2\r\n\r\n{}",
}


@dataclass
class Tally:
    latencies: list[float] = field(default_factory=list)
    failures: Counter[str] = field(default_factory=Counter)
    resent: int = 0


def _make_cgroup(share: float) -> Path | None:
    """Below our own, so that its limits still hold."""
    quota, period = int(share * PERIOD * 1e6), int(PERIOD * 1e6)
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        file, limit = (
            ("cpu.cfs_quota_us", quota) if controllers else ("cpu.max", f"{quota} {period}")
        )
        group = Path("/sys/fs/cgroup", controllers, own[1:], f"retry-proxy-bench-{os.getpid()}")
        with contextlib.suppress(OSError):
            group.mkdir()
            if (group / file).exists():
                (group / file).write_text(str(limit))
                return group
            group.rmdir()
    return None


@contextlib.contextmanager
def _stopped_in_turn(pid: int, share: float) -> Iterator[None]:
    def cycle() -> None:
        while not done.wait(share * PERIOD):
            os.kill(pid, signal.SIGSTOP)
            time.sleep((1 - share) * PERIOD)
            os.kill(pid, signal.SIGCONT)

    done, thread = threading.Event(), threading.Thread(target=cycle)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


async def call(
    port: int, request: bytes, seconds: int, all_in: asyncio.Barrier, tally: Tally
) -> None:
    """One request after another on one connection.

    After its first it waits for the others, or the early ones would keep them in the listen queue.
    """
    writer, until = None, math.inf
    try:
        reader, writer = await asyncio.open_connection(HOST, port)
        while (began := time.monotonic()) < until:
            async with asyncio.timeout(PATIENCE):
                writer.write(request)
                first_line, headers = await read_head(reader)
                await read_body(reader, headers)
            tally.latencies.append(time.monotonic() - began)
            said = headers.get("proxy-status", "retries=0")
            tally.resent += "retries=0" not in said
            if first_line[1] != "200":
                tally.failures[f"{first_line[1]} {said}"] += 1
            if until == math.inf:
                await all_in.wait()
                until = time.monotonic() + seconds
    except (OSError, EOFError) as error:
        tally.failures[type(error).__name__] += 1
        if until == math.inf:
            await all_in.wait()
    finally:
        if writer is not None:
            writer.close()


async def crowd(port: int, request: bytes, callers: int, seconds: int) -> Tally:
    tally, all_in = Tally(), asyncio.Barrier(callers)
    await asyncio.gather(*(call(port, request, seconds, all_in, tally) for _ in range(callers)))
    return tally


def play(upstream: int, policy: str, method: str, asked: argparse.Namespace) -> list[str]:
    share = asked.percent / 100
    with contextlib.ExitStack() as stack:
        if group := None if asked.signals else _make_cgroup(share):
            stack.callback(group.rmdir)
        proxy = stack.enter_context(running(OURS, upstream, POLICIES[policy]))
        if group:
            (group / "cgroup.procs").write_text(str(proxy.process.pid))
        else:
            stack.enter_context(_stopped_in_turn(proxy.process.pid, share))
        began, used = time.monotonic(), proxy.cpu_seconds()
        tally = uvloop.run(crowd(proxy.port, REQUESTS[method], asked.callers, asked.seconds))
        got = (proxy.cpu_seconds() - used) / (time.monotonic() - began)
        lines = [json.loads(x) for x in proxy.log.read_text().splitlines() if x.endswith("}")]
    warnings = Counter(x["message"] for x in lines if x["level"] in ("warning", "error"))
    del warnings["log lines dropped"]  # of callers that waited for a connection
    for what, count in (tally.failures + warnings).most_common(5):
        print(f"{policy}, {method}: {count} times {what}", file=sys.stderr)
    latencies = sorted(tally.latencies) or [0]
    return [
        f"{policy}, {method}",
        f"{100 * got:.0f} by {'cgroup' if group else 'signals'}",
        f"{len(tally.latencies):,}",
        figure(latencies[len(latencies) // 2]),
        figure(latencies[-1]),
        str(tally.resent),
        str(tally.failures.total()),
        str(warnings.total()),
    ]


def main(arguments: list[str]) -> int:
    parser = command_line(__doc__)
    parser.add_argument("--callers", type=positive, default=6000)
    parser.add_argument("--percent", type=positive, default=10, help="of one core")
    parser.add_argument("--seconds", type=positive, default=20, help="once all have connected")
    parser.add_argument("--signals", action="store_true", help="use no cgroup")
    asked, port = parser.parse_args(arguments), free_port()
    raise_file_limit()
    site = f"""access_log off;
  server {{ listen {HOST}:{port} backlog=4096; keepalive_timeout 2s; return 200 ok; }}"""
    with scratch_folder() as folder:
        nginx = [*(program("nginx") or ["nginx"]), *nginx_with(folder / "conf", site)]
        with serving(nginx, port):
            rows = [play(port, policy, method, asked) for policy in POLICIES for method in REQUESTS]
    print_table(
        f"{asked.callers:,} callers",
        ["", "CPU, %", "requests", "median, s", "longest, s", "resent", "failed", "warnings"],
        rows,
    )
    return int(any(row[-2:] != ["0", "0"] for row in rows))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
