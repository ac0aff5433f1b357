import contextlib
import os
import shutil
import sqlite3
import stat
import time
from pathlib import Path

import pytest

from proxy.deliveries import file
from proxy.deliveries.file import StoreError
from proxy.deliveries.store import Store
from proxy.policy.settings import GIB
from tests.deliveries.support import VERSION_1, accepted, cli, listed, parcel, post, settled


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
        (lambda path: sql(path, "PRAGMA user_version = 2"), "format version 2"),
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
        Store(str(store), GIB)
    done = cli("retry", "--dead", "--store", store)
    assert (done.exit_code, message in done.stderr, done.stderr.count("\n")) == (1, True, 1)
    assert contents(store.parent) == before


def test_a_newer_version_that_is_still_in_the_log_is_refused(store, tmp_path):
    live = shutil.copy(VERSION_1, tmp_path / "live")
    with contextlib.closing(sqlite3.connect(live)) as db:
        db.execute("PRAGMA user_version = 2")
        shutil.copy(live, store)
        log = shutil.copy(file.beside(live, "wal"), file.beside(store, "wal"))
    before = store.read_bytes(), log.read_bytes()
    with pytest.raises(StoreError, match="format version 2"):
        Store(str(store), GIB)
    assert (store.read_bytes(), log.read_bytes()) == before


@pytest.mark.parametrize(("name", "message"), [("a/b", "does not exist"), (".", "must be a file")])
def test_a_path_that_cannot_hold_a_store_is_explained(tmp_path, name, message):
    with pytest.raises(StoreError, match=message):
        Store(str(tmp_path / name), GIB)


@pytest.mark.parametrize(
    "begin", [lambda path: None, Path.touch, lambda x: shutil.copy(VERSION_1, x)]
)
def test_the_store_and_all_beside_it_are_for_its_owner_only(tmp_path, begin):
    begin(path := tmp_path / "a ?#% name")
    with contextlib.closing(Store(str(path), GIB)) as store:
        with store.transaction():
            store.add("hooks", parcel(), None, 0)
        modes = [stat.S_IMODE(each.stat().st_mode) for each in tmp_path.iterdir()]
    assert modes == [0o600] * 4


def test_a_new_store_has_the_schema_of_version_1(store, tmp_path):
    Store(str(store), GIB).close()
    assert schema(store) == schema(shutil.copy(VERSION_1, tmp_path / "old"))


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
