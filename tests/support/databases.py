"""Real PostgreSQL and Redis servers from Debian's packages, on loopback, as root or not."""

import asyncio
import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import trustme

from tests.support.sockets import HOST, eventually

# Debian keeps the server's programs off the PATH.
_FOLDERS = [*map(str, sorted(Path("/usr/lib/postgresql").glob("*/bin"))[::-1]), *os.get_exec_path()]
_INITDB = shutil.which("initdb", path=os.pathsep.join(_FOLDERS))
POSTGRESQL = _INITDB and Path(_INITDB).parent
REDIS = shutil.which("redis-server")
CA = trustme.CA()

# PostgreSQL will not run as root.
_USER = "nobody" if os.geteuid() == 0 else None


@contextlib.contextmanager
def server_folder():
    """It has `ca.pem` and `server.pem`. The server's user could not enter pytest's own folders."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        CA.cert_pem.write_to_path(folder / "ca.pem")
        CA.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        (folder / "server.pem").chmod(0o600)
        for path in (folder, folder / "server.pem") if _USER else ():
            shutil.chown(path, _USER)
        yield folder


class Server:
    """It can be stopped and started again, on the same port and with the same data."""

    process = None

    def __init__(self, folder, port):
        self.folder, self.port = folder, port

    @property
    def log(self):
        return (self.folder / "log").read_text()

    async def logged(self, text):
        await eventually(lambda: text in self.log or self.process.poll() is not None, within=30)
        assert text in self.log

    def _launch(self, *command):
        with (self.folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                list(map(str, command)),
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env={"LC_ALL": "C"},
                user=_USER,
            )

    async def stop(self, how):
        if self.process is not None:
            self.process.send_signal(how)
            await asyncio.to_thread(self.process.wait)


class PostgreSQL(Server):
    @staticmethod
    def create(folder):
        command = [POSTGRESQL / "initdb", "--no-sync", "--no-locale", "-U", "postgres", "data"]
        subprocess.run(command, cwd=folder, user=_USER, check=True, capture_output=True)

    async def start(self, access="host all all all trust", until="ready to accept", **settings):
        (self.folder / "hba.conf").write_text(access)
        (self.folder / "hba.conf").chmod(0o644)
        settings = {
            "listen_addresses": HOST,
            "port": self.port,
            "unix_socket_directories": "",
            "hba_file": self.folder / "hba.conf",
            "ssl_cert_file": self.folder / "server.pem",
            "ssl_key_file": self.folder / "server.pem",
            "fsync": "off",
            "shared_buffers": "1MB",
            **settings,
        }
        options = (f"--{name}={value}" for name, value in settings.items())
        self._launch(POSTGRESQL / "postgres", "-D", "data", *options)
        await self.logged(until)

    async def stop(self, how=signal.SIGINT):
        await super().stop(how)

    async def is_ready(self):
        """What pg_isready says."""
        command = POSTGRESQL / "pg_isready", "-qU", "postgres", "-h", HOST, "-p", str(self.port)
        return await (await asyncio.create_subprocess_exec(*command, env={})).wait() == 0


class Redis(Server):
    async def start(self, *options, tls=False, until="Ready to accept"):
        ports = ["--port", self.port]
        if tls:
            ports = ["--port", 0, "--tls-port", self.port, "--tls-ca-cert-file", "ca.pem"]
            ports += ["--tls-cert-file", "server.pem", "--tls-key-file", "server.pem"]
        self._launch(REDIS, "--bind", HOST, "--save", "", *ports, *options)
        await self.logged(until)

    async def start_loading(self, *options, tls=False):
        """It takes minutes to load its data, and answers meanwhile."""
        await self.start("--rdbcompression", "no")
        fill = "for n = 1, 2000 do redis.call('set', n, string.rep('x', 2000)) end"
        await self.command("eval", fill, "0")
        await self.command("save")
        await self.stop()
        slowly = "--key-load-delay", 50_000, "--loading-process-events-interval-bytes", 1024
        await self.start(*slowly, *options, tls=tls, until="Loading RDB")

    async def stop(self, how=signal.SIGKILL):
        await super().stop(how)

    async def command(self, *words):
        command = Path(REDIS).with_name("redis-cli"), "-h", HOST, "-p", str(self.port), *words
        done = await asyncio.to_thread(subprocess.run, command, capture_output=True, check=True)
        return done.stdout.decode().strip()
