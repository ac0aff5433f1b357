"""An unlinked temporary file that is written and read off the event loop."""

import asyncio
import contextlib
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from typing import IO

# One thread keeps each file's writes, reads and close in order, even after a cancellation.
_disk = ThreadPoolExecutor(1, "spool")


class Spool:
    _file: IO[bytes] | None = None

    def write(self, offset: int, data: bytes) -> "asyncio.Future[None]":
        return asyncio.get_running_loop().run_in_executor(_disk, self._write, offset, data)

    def read(self, offset: int, size: int) -> "asyncio.Future[bytes]":
        return asyncio.get_running_loop().run_in_executor(_disk, self._read, offset, size)

    def close(self) -> None:
        _disk.submit(self._close)

    def _write(self, offset: int, data: bytes) -> None:
        if self._file is None:
            # Given no folder, `tempfile` would move on to any other that it can write to.
            folder = os.environ.get("TMPDIR") or "/tmp"
            self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        self._file.seek(offset)
        rest = memoryview(data)
        while rest:
            rest = rest[self._file.write(rest) :]

    def _read(self, offset: int, size: int) -> bytes:
        assert self._file is not None
        self._file.seek(offset)
        return self._file.read(size)

    def _close(self) -> None:
        if self._file is not None:
            with contextlib.suppress(OSError):
                self._file.close()
