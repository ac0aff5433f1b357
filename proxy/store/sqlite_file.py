"""Creating, checking, locking and opening a SQLite store. A refused file is not written to."""

import contextlib
import fcntl
import os
import sqlite3
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from proxy.policy.settings import MIB
from proxy.store.database import VERSION, StoreError, check_version
from proxy.store.sqlite_schema import APPLICATION_ID, VERSION_1, migrate

OWNER_ONLY = 0o600
MAGIC = b"SQLite format 3\0"
CHECKED_WHOLE = 32 * MIB  # reading all of a larger store would hold up the start
MIGRATIONS_PATIENCE = 30.0
PARTS = (
    "deliveries",
    "requests",
    "attempts",
    "totals",
    "deliveries INDEXED BY by_key WHERE key IS NOT NULL",
    "deliveries INDEXED BY by_due WHERE state = 'waiting'",
    "deliveries INDEXED BY by_age WHERE state = 'waiting'",
    "deliveries INDEXED BY by_end WHERE finished_at IS NOT NULL",
)


class Damaged(StoreError):
    def __init__(self, path: Path, sign: str) -> None:
        super().__init__(f"{path}: the store is damaged ({sign}); restore it, or move it away")


@contextlib.contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns what the system and SQLite raise into `StoreError`."""
    try:
        yield
    except OSError as error:
        raise StoreError(f"{path}: cannot use the store: {error.strerror}") from None
    except sqlite3.DatabaseError as error:
        code = getattr(error, "sqlite_errorcode", None)
        if code is None:  # these are Python's own, and may quote what is stored
            raise Damaged(path, "a value cannot be read") from None
        if code & 0xFF in (sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
            raise Damaged(path, str(error)) from None
        raise StoreError(f"{path}: cannot use the store: {error}") from None


def beside(path: Path, suffix: str) -> Path:
    return path.with_name(f"{path.name}-{suffix}")


def size_of(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def ready_for_proxy(path: Path) -> BinaryIO:
    """Readies a store for the one proxy that may serve it, until the result is closed."""
    if not path.parent.is_dir():
        raise StoreError(f"{path}: the store's directory does not exist; create it")
    if not _is_new(path):
        _check(path)
    with contextlib.ExitStack() as on_failure:
        # SQLite's own locks are lost when any other descriptor of its file is closed.
        lock = on_failure.enter_context(open(beside(path, "lock"), "ab", opener=_private))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StoreError(
                f"{path}: another retry-proxy is using this store; give each its own"
            ) from None
        if _is_new(path):
            _create(path)
        # SQLite gives new files the store's mode. Kubernetes widens all modes at each mount.
        for each in (path, *(beside(path, suffix) for suffix in ("wal", "shm", "lock"))):
            with contextlib.suppress(FileNotFoundError):
                if stat.S_IMODE(each.stat().st_mode) != OWNER_ONLY:
                    each.chmod(OWNER_ONLY)
        with contextlib.closing(connect(path, MIGRATIONS_PATIENCE)) as db:
            if _version_of(db) < VERSION:
                migrate(db)
        on_failure.pop_all()
    return lock


def ready_for_command(path: Path) -> None:
    """Readies a store for a command. It is migrated only while no older proxy is using it."""
    if _check(path) < VERSION:
        ready_for_proxy(path).close()


def _check(path: Path) -> int:
    """Gives its version."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise StoreError(f"{path}: the store must be a file")
    with path.open("rb") as file:
        header = file.read(100)
    if not header:
        raise Damaged(path, "it is empty")
    if not header.startswith(MAGIC) or int.from_bytes(header[68:72]) != APPLICATION_ID:
        raise StoreError(f"{path}: this is not a retry-proxy store; name another file")
    _check_version(path, int.from_bytes(header[60:64]))
    # A writer that closes would move a crashed proxy's log into the file.
    mode = "ro" if beside(path, "wal").exists() else "rw"
    with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode={mode}", uri=True)) as db:
        _check_version(path, version := _version_of(db))
        small = size_of(path) <= CHECKED_WHOLE
        if small and db.execute("PRAGMA quick_check(1)").fetchone()[0] != "ok":
            raise Damaged(path, "it fails SQLite's check")
        for part in PARTS:
            db.execute(f"SELECT * FROM {part} LIMIT 1").fetchall()
    return version


def connect(path: Path, patience: float) -> sqlite3.Connection:
    """`patience` is how long to wait for another process that is writing."""
    db = sqlite3.connect(
        f"{path.as_uri()}?mode=rw",
        timeout=patience,
        uri=True,
        isolation_level=None,
        check_same_thread=False,
    )
    db.executescript(f"""
        PRAGMA journal_mode = WAL;
        PRAGMA synchronous = FULL;
        PRAGMA fullfsync = ON;
        PRAGMA secure_delete = FAST;
        PRAGMA temp_store = MEMORY;
        PRAGMA journal_size_limit = {8 * MIB};
    """)
    return db


def _is_new(path: Path) -> bool:
    return not path.exists() or (
        path.is_file() and not size_of(path) + size_of(beside(path, "wal"))
    )


def _version_of(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _check_version(path: Path, version: int) -> None:
    check_version(path, version)
    if version < 1:
        raise Damaged(path, "it has no format version")


def _create(path: Path) -> None:
    """Under another name first, so that a crash cannot leave half a store."""
    draft = beside(path, "new")
    for leftover in (draft, beside(path, "wal"), beside(path, "shm")):
        leftover.unlink(missing_ok=True)
    draft.touch(OWNER_ONLY)
    with contextlib.closing(sqlite3.connect(draft)) as db:
        db.executescript(f"PRAGMA journal_mode = OFF; BEGIN; {VERSION_1} COMMIT;")
        migrate(db)
        db.execute("PRAGMA journal_mode = WAL")
    draft.replace(path)
    directory = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory)
    finally:
        os.close(directory)


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, OWNER_ONLY)
