import contextlib
import fcntl
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from proxy.store import sqlite_file as file
from proxy.store.database import StoreError
from proxy.store.store import open_store
from tests.deliveries.support import VERSION_1, accepted, addition, cli, listed, post, settled

# Each child is killed some steps of SQLite's machine later. A tiny cache makes it write early.
KILLED_MIGRATIONS = """
import itertools, os, pathlib, shutil, sys
from proxy.store import sqlite_file, sqlite_schema

for steps in itertools.count(1, 79):
    path = pathlib.Path(shutil.copy(sys.argv[1], f"{sys.argv[2]}/{steps}.db"))
    if not os.fork():
        db, taken = sqlite_file.connect(path, 1), itertools.count()
        db.execute("PRAGMA cache_size = 1")
        db.set_progress_handler(lambda: next(taken) == steps and os.kill(os.getpid(), 9), 1)
        sqlite_schema.migrate(db)
        os._exit(0)
    if os.wait()[1] != 9:
        break
"""


def version_1_rows(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        widths = {"deliveries": 17, "requests": 7, "attempts": 5}
        return [[row[:n] for row in db.execute(f"SELECT * FROM {x}")] for x, n in widths.items()]


def sql(path, script):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.executescript(script)


def overwrite(path, offset, data):
    with path.open("r+b") as opened:
        opened.seek(offset)
        opened.write(data)


def schema(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        return db.execute("SELECT sql FROM sqlite_schema ORDER BY name").fetchall()


def contents(directory):
    return {each.name: (each.read_bytes(), each.stat().st_mode) for each in directory.iterdir()}


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda path: sql(path, "PRAGMA user_version = 3"), "format version 3"),
        (lambda path: sql(path, "PRAGMA application_id = 0"), "not a retry-proxy store"),
        (lambda path: path.write_text("listen: 8080\n"), "not a retry-proxy store"),
        (lambda path: os.truncate(path, 10_000), "damaged"),
        (lambda path: overwrite(path, 5 * 4096, b"\xff" * 4096), "damaged"),
        (lambda path: sql(path, "DROP TABLE attempts"), "no such table"),
    ],
    ids=["newer", "foreign", "text", "cut short", "overwritten", "incomplete"],
)
def test_an_unusable_file_is_refused_and_left_untouched(store, harm, message):
    harm(shutil.copy(VERSION_1, store))
    before = contents(store.parent)
    with pytest.raises(StoreError, match=message):
        open_store(str(store))
    done = cli("retry", "--dead", "--store", store)
    assert (done.exit_code, message in done.stderr, done.stderr.count("\n")) == (1, True, 1)
    assert contents(store.parent) == before


def test_a_newer_version_that_is_still_in_the_log_is_refused(store, tmp_path):
    live = shutil.copy(VERSION_1, tmp_path / "live")
    with contextlib.closing(sqlite3.connect(live)) as db:
        db.execute("PRAGMA user_version = 3")
        shutil.copy(live, store)
        log = shutil.copy(file.beside(live, "wal"), file.beside(store, "wal"))
    before = store.read_bytes(), log.read_bytes()
    with pytest.raises(StoreError, match="format version 3"):
        open_store(str(store))
    assert (store.read_bytes(), log.read_bytes()) == before


@pytest.mark.parametrize(("name", "message"), [("a/b", "does not exist"), (".", "must be a file")])
def test_a_path_that_cannot_hold_a_store_is_explained(tmp_path, name, message):
    with pytest.raises(StoreError, match=message):
        open_store(str(tmp_path / name))


@pytest.mark.parametrize(
    "begin", [lambda path: None, Path.touch, lambda x: shutil.copy(VERSION_1, x)]
)
async def test_the_store_and_all_beside_it_are_for_its_owner_only(tmp_path, begin):
    begin(path := tmp_path / "a ?#% name")
    store = open_store(str(path))
    await store.add(addition())
    modes = [stat.S_IMODE(each.stat().st_mode) for each in tmp_path.iterdir()]
    await store.close()
    assert modes == [0o600] * 4


async def test_a_migration_keeps_every_row_and_gives_the_schema_of_a_new_store(store, tmp_path):
    before = version_1_rows(old := shutil.copy(VERSION_1, tmp_path / "old"))
    for path in (store, old):
        await open_store(str(path)).close()
    assert (version_1_rows(old), schema(old)) == (before, schema(store))
    assert all(before)


def test_a_kill_at_any_point_of_a_migration_leaves_one_version_whole(tmp_path):
    command = [sys.executable, "-c", KILLED_MIGRATIONS, VERSION_1, tmp_path]
    subprocess.run(command, check=True)
    copies = sorted(tmp_path.glob("*.db"))
    assert len(copies) > 15
    whole = version_1_rows(shutil.copy(VERSION_1, tmp_path / "whole"))
    for path in copies:
        file.ready_for_proxy(path).close()
        assert version_1_rows(path) == whole


def test_a_command_does_not_migrate_the_store_under_an_older_proxy(store):
    before = shutil.copy(VERSION_1, store).read_bytes()
    with open(file.beside(store, "lock"), "ab") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "another retry-proxy is using" in cli("list", "--store", store).stderr
    assert store.read_bytes() == before


async def test_a_version_1_store_is_delivered_and_its_keys_hold(upstream, delivering, store):
    shutil.copy(VERSION_1, store)
    assert [each["state"] for each in listed(store)] == ["waiting", "dead", "delivered"]
    receiver = await upstream(200)
    now = time.time()
    sql(store, f"UPDATE deliveries SET queued_at = {now}, finished_at = {now} + 0 * finished_at")
    service = await delivering(receiver)
    await settled(service)
    assert [(x.target, x.body) for x in receiver.requests] == [("/hooks?token=hush", b"waiting")]
    assert await accepted(service, b"first", {"Idempotency-Key": "one"}) == listed(store)[2]["id"]


async def test_damage_that_shows_only_later_ends_the_202s(upstream, delivering, store, caplog):
    service = await delivering(await upstream("hang"))
    await accepted(service)
    sql(store, "PRAGMA wal_checkpoint(TRUNCATE)")
    overwrite(store, 4096, b"\xff" * 4096)
    assert [(await post(service)).status for _ in range(2)] == [503, 503]
    assert caplog.messages.count("delivery store failing") == 1
