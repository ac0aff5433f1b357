"""One proxy between the soak's callers and upstream, with its policy laid out as a ConfigMap."""

import asyncio
import contextlib
import itertools
import json
import re
import shutil
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import Any

from bench.contenders import OURS
from bench.mixed import Callers, Upstream
from bench.processes import HOST, BenchError, Server, free_port, program, scratch_folder, serving
from bench.traffic import read_body, read_head

POOL_IDLE = 2
SPARE_FILES = 10


class Rig:
    proxy: Server

    def __init__(self, folder: Path, defaults: dict[str, Any], replicas: int = 1) -> None:
        self.wrong: list[str] = []
        self.port, self._admin_port = free_port(), free_port()
        self.upstream = Upstream(self.wrong, replicas)
        self.callers = Callers(self.port, self.upstream, self.wrong)
        self._folder = folder
        self._defaults = defaults
        self._versions = itertools.count()
        self.swap_in(json.dumps(self.policy(0)))
        self.file = folder / "policy.yaml"
        self.file.symlink_to("..data/policy.yaml")

    def policy(self, edition: int) -> dict[str, Any]:
        """Each edition renames a route, and every other one replaces the upstream's pool."""
        upstream = {
            "url": [f"http://{HOST}:{port}" for port in self.upstream.ports],
            "pool_idle": f"{POOL_IDLE}s",
            "max_connection_age": f"{60 + edition // 2}s",
        }
        routes = [
            {"name": "hedged", "match": {"prefix": "/hedged"}, "hedge": {"after": "p95"}},
            {"match": {"prefix": "/limited"}, "bulkhead": {"max_in_flight": 50}},
            {"name": f"api-{edition}", "match": {"prefix": "/api"}},
        ]
        ports = {"listen": f"{HOST}:{self.port}", "admin": f"{HOST}:{self._admin_port}"}
        return ports | {"upstream": upstream, "defaults": self._defaults, "routes": routes}

    def swap_in(self, text: str) -> None:
        current, link = self._folder / "..data", self._folder / "..next"
        old = current.resolve() if current.exists() else None
        new = self._folder / f"..v{next(self._versions)}"
        new.mkdir()
        (new / "policy.yaml").write_text(text)
        link.symlink_to(new.name)
        link.rename(current)
        if old:
            shutil.rmtree(old)

    def edit(self, edition: int) -> None:
        """One edit in five leaves the file empty or broken."""
        self.swap_in({3: "", 8: "routes: [{"}.get(edition % 10, json.dumps(self.policy(edition))))

    async def extend(self, upstreams: dict[str, str], *routes: dict[str, Any]) -> None:
        """Puts these in force, before the usual routes."""
        policy, before = self.policy(0), (await self.status())["policy"]["version"]
        policy |= {"upstreams": upstreams, "routes": [*routes, *policy["routes"]]}
        self.swap_in(json.dumps(policy))
        while (now := (await self.status())["policy"])["version"] == before:
            if now["error"]:
                raise BenchError(now["error"])
            await asyncio.sleep(0.2)

    async def admin_size(self, target: str) -> int:
        """For an answer that is too large to keep."""
        reader, writer = await asyncio.open_connection(HOST, self._admin_port)
        with contextlib.closing(writer):
            writer.write(f"GET {target} HTTP/1.0\r\n\r\n".encode())
            size = 0
            while piece := await reader.read(1 << 20):
                size += len(piece)
        return size

    async def admin(self, target: str) -> bytes:
        reader, writer = await asyncio.open_connection(HOST, self._admin_port)
        with contextlib.closing(writer):
            writer.write(f"GET {target} HTTP/1.1\r\nHost: admin\r\n\r\n".encode())
            return await read_body(reader, (await read_head(reader))[1])

    async def status(self) -> dict[str, Any]:
        return json.loads(await self.admin("/status"))

    def expect(self, holds: object, otherwise: str) -> None:
        if not holds:
            self.wrong.append(otherwise)

    async def expect_service(self, when: str) -> None:
        calls = (self.callers.call(self.callers.order(), fresh=True) for _ in range(50))
        outcomes = set(await asyncio.gather(*calls))
        self.callers.hang_up()
        self.expect(outcomes == {"right"}, f"{when}, callers ended as {sorted(outcomes)}")

    async def expect_recovery(self, files_before: int) -> None:
        self.callers.hang_up()
        await asyncio.sleep(1)
        await self.expect_service("afterwards")
        await until(lambda: self.proxy.open_files() <= files_before + SPARE_FILES, 5 * POOL_IDLE)
        left = self.proxy.open_files() - files_before
        self.expect(left <= SPARE_FILES, f"{left} more files stay open")
        stale = re.search(rb"\nretry_proxy_stale_bytes (\S+)", await self.admin("/metrics"))
        for name, quota in (await self.status())["limits"].items():
            used = quota["used"] - (float(stale[1]) if stale and name == "buffer_memory" else 0)
            self.expect(not used, f"limits.{name} still counts {used} as used")


async def until(condition: Callable[[], object], seconds: float) -> None:
    """Gives up silently."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            while not condition():
                await asyncio.sleep(0.1)


@contextlib.asynccontextmanager
async def rigged(make: Callable[[Path], Rig]) -> AsyncIterator[Rig]:
    """Ends by checking that the proxy has recovered, if it was not told to stop, and its log."""
    with scratch_folder() as folder:
        rig = make(folder)
        await rig.upstream.start()
        with serving([*(program(OURS) or [OURS]), "run", str(rig.file)], rig.port) as rig.proxy:
            await rig.expect_service("at the start")
            await until(lambda: rig.proxy.open_files() < 30, 2 * POOL_IDLE)
            files_before = rig.proxy.open_files()
            yield rig
            if rig.proxy.process.poll() is None:
                await rig.expect_recovery(files_before)
            rig.expect(not rig.proxy.process.poll(), "the proxy has died")
            with rig.proxy.log.open() as log:
                crashes = [line for line in log if "Traceback" in line or '"stack"' in line]
            rig.wrong += [f"the log has {line.strip()}" for line in crashes]
        rig.upstream.crash()
