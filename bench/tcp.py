"""PostgreSQL and Redis: directly, through a `tcp` service, and through Envoy and HAProxy.

The proxy has one core, and the server and its clients share another.

    python -m bench.tcp --seconds 3 --rounds 3
"""

import asyncio
import contextlib
import re
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

from bench.contenders import OURS, running
from bench.options import Options
from bench.processes import HOST, free_port, on_core, program
from bench.report import command_line, figure, positive, print_table, progress
from tests.support.databases import POSTGRESQL, REDIS, PostgreSQL, Redis, server_folder

DIRECT = "No proxy"

Measure = Callable[[int], float]  # from the port to connect to


@contextlib.contextmanager
def front(name: str, scheme: str, server: int) -> Iterator[int]:
    if name == DIRECT:
        yield server
        return
    with on_core(0), running(name, server, Options(tcp=scheme)) as proxy, on_core(1):
        yield proxy.port


def output_of(*command: object) -> str:
    return subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout.decode()


def run_pgbench(port: int, options: str) -> str:
    url = f"postgresql://postgres@{HOST}:{port}/postgres"
    return output_of(POSTGRESQL / "pgbench", *options.split(), url)


def pgbench(port: int, options: str, pattern: str = r"tps = ([\d.]+)") -> float:
    return float(re.findall(pattern, run_pgbench(port, options))[-1])


def redis_benchmark(port: int, options: str) -> float:
    said = output_of("redis-benchmark", "-h", HOST, "-p", port, "--csv", *options.split())
    return float(re.findall(r'(?m)^"[A-Z_]+","([\d.]+)"', said)[-1])


def measures(seconds: int) -> dict[str, dict[str, Measure]]:
    select, connect = f"-n -S -T {seconds}", r"average connection time = ([\d.]+)"

    def redis_connect(port: int) -> float:
        return 1000 / redis_benchmark(port, f"-t ping_mbulk -c 1 -k 0 -n {500 * seconds}")

    return {
        "postgresql": {
            "pgbench, 8 clients, selects a second": partial(pgbench, options=f"{select} -c 8"),
            "pgbench, connect after connect, ms": partial(
                pgbench, options=f"{select} -C", pattern=connect
            ),
            "pgbench, 5 connects a second, ms": partial(
                pgbench, options=f"{select} -C -R 5", pattern=connect
            ),
        },
        "redis": {
            "redis-benchmark, 50 clients, GETs a second": partial(
                redis_benchmark, options=f"-t get -n {30_000 * seconds}"
            ),
            "redis-benchmark, SETs of 100 kB a second": partial(
                redis_benchmark, options=f"-t set -c 8 -d 100000 -n {3000 * seconds}"
            ),
            "redis-benchmark, connect and PING, ms": redis_connect,
        },
    }


def compare(
    names: list[str], scheme: str, server: int, cases: dict[str, Measure], rounds: int
) -> Iterator[list[str]]:
    """The contenders take turns, so that a busy machine slows them alike."""
    with contextlib.ExitStack() as stack:
        ports = [stack.enter_context(front(name, scheme, server)) for name in names]
        for title, measure in cases.items():
            progress(title)
            runs = [[measure(port) for port in ports] for _ in range(rounds)]
            yield [title, *(figure(median(each)) for each in zip(*runs, strict=True))]


def main(arguments: list[str]) -> int:
    parser = command_line(__doc__)
    parser.add_argument("--seconds", type=positive, default=3, help="roughly, for each run")
    parser.add_argument("--rounds", type=positive, default=3, help="the median is shown")
    options = parser.parse_args(arguments)
    if not (POSTGRESQL and REDIS):
        parser.error("it needs Debian's postgresql and redis-server")
    names, rows = [DIRECT, OURS, *filter(program, ["envoy", "haproxy"])], []
    with server_folder() as folder, on_core(1):
        PostgreSQL.create(folder)
        postgresql, redis = PostgreSQL(folder, free_port()), Redis(folder, free_port())
        try:
            asyncio.run(postgresql.start(shared_buffers="32MB"))
            run_pgbench(postgresql.port, "-i")
            asyncio.run(redis.start())
            for scheme, server in (("postgresql", postgresql), ("redis", redis)):
                cases = measures(options.seconds)[scheme]
                rows += compare(names, scheme, server.port, cases, options.rounds)
        finally:
            asyncio.run(postgresql.stop())
            asyncio.run(redis.stop())
    print_table("TCP services", ["", *names], rows)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
