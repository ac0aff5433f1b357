import asyncio
import json
import os
import sys
from dataclasses import dataclass, field

import pytest

ANY_PORTS = {"RETRY_PROXY_LISTEN": "127.0.0.1:0", "RETRY_PROXY_ADMIN": "127.0.0.1:0"}


@dataclass
class Running:
    process: asyncio.subprocess.Process
    imported: set[str] = field(default_factory=set)  # under PYTHONPROFILEIMPORTTIME

    async def logged(self, message):
        async for line in self.process.stderr:
            if line.startswith(b"import time:"):
                self.imported.add(line.split()[-1].decode())
                continue
            assert line.startswith(b"{"), line
            if (record := json.loads(line))["message"] == message:
                return record
        raise AssertionError(f"it ended without logging {message!r}")

    async def ready(self):
        self.addresses = await self.logged("ready")
        return self

    @property
    def port(self):
        return int(self.addresses["listen"].rpartition(":")[2])

    @property
    def admin_port(self):
        return int(self.addresses["admin"].rpartition(":")[2])

    async def ended(self):
        """The exit status, and the rest of standard error."""
        said = await self.process.stderr.read()
        return await self.process.wait(), said.decode()


@pytest.fixture
async def run():
    """`await run(*arguments, NAME=value)` starts `retry-proxy run`, on free ports by default."""
    started = []

    async def start(*arguments, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RETRY_PROXY_")}
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "proxy", "run", *map(str, arguments)),
            stderr=asyncio.subprocess.PIPE,
            env=inherited | ANY_PORTS | variables,
        )
        started.append(process)
        return Running(process)

    yield start
    for process in started:
        if process.returncode is None:
            process.kill()
        await process.communicate()
