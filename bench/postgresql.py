"""A real PostgreSQL on loopback, with its default settings, so each commit waits for the disk."""

import contextlib
import os
import shutil
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from bench.processes import HOST, START_WITHIN, BenchError, free_port, scratch_folder

USER = "nobody" if os.geteuid() == 0 else None  # it will not run as root


class Postgresql:
    """It can be stopped and started again, on the same port and with the same data."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._port, self._programs = folder, free_port(), _programs()
        self._process: subprocess.Popen[bytes] | None = None
        self.url = f"postgresql://postgres@{HOST}:{self._port}/postgres"
        if USER:
            shutil.chown(folder, USER)
        options = "--no-sync", "--no-locale", "-U", "postgres", "data"
        command = [str(self._programs / "initdb"), *options]
        made = subprocess.run(command, cwd=folder, user=USER, capture_output=True, text=True)
        if made.returncode:
            raise BenchError(f"initdb failed: {made.stderr.strip()}")

    def start(self) -> None:
        log, end = self._folder / "log", time.monotonic() + START_WITHIN
        options = "-D", "data", "-h", HOST, "-p", str(self._port), "-k", ""
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [str(self._programs / "postgres"), *options],
                stdout=output,
                stderr=output,
                cwd=self._folder,
                env={"LC_ALL": "C"},
                user=USER,
            )
        while "ready to accept" not in log.read_text():
            if self._process.poll() is not None or time.monotonic() > end:
                raise BenchError(f"PostgreSQL did not start: {log.read_text()[-600:]}")
            time.sleep(0.02)

    def crash(self) -> None:
        """With no checkpoint, so the next start has to recover from the log."""
        if self._process is not None:
            self._process.send_signal(signal.SIGQUIT)
            self._process.wait()


@contextlib.contextmanager
def postgresql() -> Iterator[Postgresql]:
    with scratch_folder() as folder:
        server = Postgresql(folder)
        try:
            server.start()
            yield server
        finally:
            server.crash()


def _programs() -> Path:
    """Debian keeps them off the PATH."""
    debian = sorted(map(str, Path("/usr/lib/postgresql").glob("*/bin")), reverse=True)
    if not (initdb := shutil.which("initdb", path=os.pathsep.join(debian + os.get_exec_path()))):
        raise BenchError("it needs PostgreSQL's server")
    return Path(initdb).parent
