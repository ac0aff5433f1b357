"""Following the policy file and the recipes and TLS files that it names."""

import asyncio
import contextlib
import hashlib
import logging
import time
from dataclasses import dataclass

from proxy.app.runtime import SetupError, tls_fingerprints
from proxy.app.service import Service
from proxy.config import Overrides, PolicyError, parse_policy, read_policy

log = logging.getLogger(__name__)

LOOK_EVERY = 0.5
SETTLE = 0.15  # a file that is being written can be valid half way, with routes missing
REST_FACTOR = 50  # trying a refused policy again takes at most a fiftieth of the time


def version_of(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:12]


@dataclass(frozen=True)
class Files:
    policy: bytes | str  # its contents, or why it cannot be read
    tls: dict[str | None, bytes]  # the fingerprints of the TLS files in force
    recipes: tuple[tuple[str, bytes | str], ...]  # those in force that are named by their path


class Reloader:
    """It compares contents, since a watch on a ConfigMap's file sees only the first swap."""

    def __init__(self, service: Service, path: str, overrides: Overrides, loaded: bytes) -> None:
        self._service = service
        self._path = path
        self._overrides = overrides
        self._in_force = loaded
        self._seen = self._as_loaded(loaded)
        self._try_again_at: float | None = None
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
        files = await asyncio.to_thread(self._read)
        changed = files != self._seen
        if changed and not asked:
            await asyncio.sleep(SETTLE)
            if files != await asyncio.to_thread(self._read):
                return
        # A policy may arrive before a file or folder that it names, so a refusal is not final.
        due = self._try_again_at is not None and time.monotonic() >= self._try_again_at
        if asked or changed or due:
            await self._load(files, is_news=asked or changed)

    def _read(self) -> Files:
        settings = self._service.settings
        recipes = tuple((path, _contents(path)) for path, _ in settings.recipe_files)
        return Files(_contents(self._path), tls_fingerprints(settings), recipes)

    def _as_loaded(self, policy: bytes | str) -> Files:
        service = self._service
        return Files(policy, service.runtime.fingerprints, service.settings.recipe_files)

    async def _load(self, files: Files, is_news: bool) -> None:
        telemetry, began = self._service.telemetry, time.monotonic()
        self._seen, self._try_again_at = files, None
        try:
            needs_restart = await self._apply(files.policy)
        except (PolicyError, SetupError) as error:
            self._try_again_at = began + REST_FACTOR * (time.monotonic() - began)
            if is_news or str(error) != telemetry.reload_error:
                telemetry.reload_failed(str(error))
                log.error("reload failed", extra={"fields": {"error": str(error)}})
            if files.tls != self._service.runtime.fingerprints:
                self._renew_certificates()
            return
        self._seen = self._as_loaded(files.policy)
        version = version_of(self._in_force)
        telemetry.reloaded(version, needs_restart)
        log.info("reloaded", extra={"fields": {"policy": version}})
        if needs_restart:
            log.warning("restart needed", extra={"fields": {"keys": needs_restart}})

    def _renew_certificates(self) -> None:
        """They must not expire because someone has left a mistake in the policy."""
        with contextlib.suppress(SetupError):
            self._service.apply(self._service.settings)

    async def _apply(self, policy: bytes | str) -> list[str]:
        if isinstance(policy, str):
            raise SetupError(policy)
        # With --upstream an empty file is a valid start, but it is never a wanted change.
        if _is_empty(policy) and not _is_empty(self._in_force):
            raise SetupError(f"{self._path}: the file is empty")
        settings = await asyncio.to_thread(parse_policy, policy, self._path, self._overrides)
        needs_restart = self._service.apply(settings)
        self._in_force = policy
        return needs_restart


def _contents(path: str) -> bytes | str:
    try:
        return read_policy(path)
    except PolicyError as error:
        return str(error)


def _is_empty(policy: bytes) -> bool:
    return all(line.partition(b"#")[0].strip() in (b"", b"---") for line in policy.splitlines())
