"""How long each proxy takes to start and to check a file, and retry-proxy to reload one."""

import http.client
import signal
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial

from bench.cases import ROUTES
from bench.contenders import OURS, command_for, installed, running
from bench.options import Options
from bench.processes import HOST, BenchError, Command, free_port, on_core, scratch_folder, serving
from bench.report import add_contenders, command_line, figure, positive, print_table, progress

LARGE = Options(routes=ROUTES)
RELOAD_WITHIN = 30
# Applied by the reload, and answered without an upstream.
MARKER = "- {match: {prefix: /marker}, retry: {idempotency_key: require}}\n"

CHECKS: dict[str, Callable[[Command], Command]] = {
    OURS: lambda run: [*run[:-2], "check", run[-1]],
    "envoy": lambda run: [*run, "--mode", "validate"],
    "haproxy": lambda run: [*run, "-c"],
    "nginx": lambda run: [*run, "-t"],
    "caddy": lambda run: ["validate" if word == "run" else word for word in run],
}


def start(contender: str, options: Options) -> float:
    with running(contender, free_port(), options) as proxy:
        return proxy.started_in


def check(contender: str) -> float:
    with scratch_folder() as folder:
        run = command_for(contender, folder / "config.yaml", free_port(), free_port(), LARGE)
        began = time.monotonic()
        ran = subprocess.run(CHECKS[contender](run), capture_output=True, text=True)
        if ran.returncode:
            raise BenchError(ran.stderr.strip()[-600:])
        return time.monotonic() - began


def reload(contender: str, pick: Callable[[list[float]], float]) -> float | None:
    """Asks again and again from SIGHUP until the new route answers; `pick` sees each wait."""
    if contender != OURS:
        return None
    with scratch_folder() as folder:
        file, port = folder / "policy.yaml", free_port()
        with serving(command_for(OURS, file, port, free_port(), LARGE), port) as proxy:
            caller, waits = http.client.HTTPConnection(HOST, port, timeout=RELOAD_WITHIN), []
            _post_marker(caller)
            file.write_text(file.read_text().replace("routes:\n", "routes:\n" + MARKER))
            proxy.process.send_signal(signal.SIGHUP)
            while sum(waits) < RELOAD_WITHIN:
                began = time.monotonic()
                time.sleep(0.002)
                status = _post_marker(caller)
                waits.append(time.monotonic() - began)
                if status == 400:
                    return pick(waits)
    raise BenchError("the new policy did not come into force")


def _post_marker(caller: http.client.HTTPConnection) -> int:
    caller.request("POST", "/marker", headers={"Retry-Proxy-Timeout": "1ms"})
    response = caller.getresponse()
    response.read()
    return response.status


STEPS: dict[str, tuple[str, Callable[[str], float | None]]] = {
    "start": ("until listening", partial(start, options=Options())),
    "start-routes": ("the same with 1,000 routes", partial(start, options=LARGE)),
    "check": ("1,000 routes", check),
    "reload": ("SIGHUP until 1,000 routes are in force", partial(reload, pick=sum)),
    "reload-pause": ("the longest that a request waits meanwhile", partial(reload, pick=max)),
}


def main(arguments: list[str]) -> int:
    parser = command_line(__doc__, STEPS)
    add_contenders(parser, installed())
    parser.add_argument("--rounds", type=positive, default=3)
    args = parser.parse_args(arguments)

    rows, failed = [], False
    for name in args.names or STEPS:
        about, step = STEPS[name]
        rows.append([f"`{name}`: {about}"])
        for contender in args.only:
            try:
                with on_core(1):
                    times = [step(contender) for _ in range(args.rounds)]
            except BenchError as error:
                progress(f"{name}, {contender}: FAILED: {error}")
                times, failed = [None], failed or contender == OURS
            rows[-1].append("" if None in times else figure(1000 * statistics.median(times)))
    print_table("Start, check and reload in milliseconds", ["Step", *args.only], rows)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
