"""Following the policy file and the TLS files that it names."""

import asyncio
import contextlib
import hashlib
import logging

from proxy.app.runtime import SetupError, tls_fingerprint
from proxy.app.service import Service
from proxy.config import Overrides, PolicyError, parse_policy, read_policy
from proxy.policy.settings import Settings

log = logging.getLogger(__name__)

LOOK_EVERY = 0.5
SETTLE = 0.15  # a file that is being written can be valid half way, with routes missing


def version_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


class Reloader:
    """It compares contents, since a watch on a ConfigMap's file sees only the first swap."""

    def __init__(self, service: Service, path: str, overrides: Overrides, loaded: bytes) -> None:
        self._service = service
        self._path = path
        self._overrides = overrides
        self._seen: bytes | PolicyError = loaded
        self._tls_seen = list(service.runtime.fingerprints.values())
        self._awaits_tls = False
        self._asked = asyncio.Event()

    def reload_now(self) -> None:
        self._asked.set()

    async def run(self) -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LOOK_EVERY):
                    await self._asked.wait()
            asked = self._asked.is_set()
            self._asked.clear()
            try:
                await self.look(asked)
            except Exception:
                log.exception("internal error")

    async def look(self, asked: bool) -> None:
        data, tls = await asyncio.to_thread(self._read)
        if not asked:
            # A policy may arrive before the TLS files that it names, so it is tried again.
            if _same(data, self._seen) and tls == self._tls_seen:
                if self._awaits_tls and isinstance(data, bytes):
                    await self._load(data, quietly=True)
                return
            await asyncio.sleep(SETTLE)
            if not _same(data, (await asyncio.to_thread(self._read))[0]):
                return
        self._seen, self._tls_seen = data, tls
        await self._load(data, quietly=False)

    def _read(self) -> tuple[bytes | PolicyError, list[bytes]]:
        tls = [tls_fingerprint(each) for each in self._service.settings.upstreams]
        try:
            return read_policy(self._path), tls
        except PolicyError as error:
            return error, tls

    async def _load(self, data: bytes | PolicyError, quietly: bool) -> None:
        telemetry = self._service.telemetry
        try:
            if isinstance(data, PolicyError):
                raise data
            settings = await asyncio.to_thread(self._parse, data)
            needs_restart = self._service.apply(settings)
        except (PolicyError, SetupError) as error:
            self._awaits_tls = "tls" in str(error)
            if not quietly:
                telemetry.reload_failed(str(error))
                log.error("reload failed", extra={"fields": {"error": str(error)}})
            return
        self._awaits_tls = False
        self._tls_seen = list(self._service.runtime.fingerprints.values())
        telemetry.reloaded(version_of(data), needs_restart)
        log.info("reloaded", extra={"fields": {"policy": version_of(data)}})
        if needs_restart:
            log.warning("restart needed", extra={"fields": {"keys": needs_restart}})

    def _parse(self, data: bytes) -> Settings:
        # With --upstream an empty file is a valid start, but it is never a wanted change.
        if not data.strip():
            raise SetupError(f"{self._path}: the file is empty")
        return parse_policy(data, self._path, self._overrides)


def _same(one: bytes | PolicyError, other: bytes | PolicyError) -> bool:
    return one == other if isinstance(one, bytes) else str(one) == str(other)
