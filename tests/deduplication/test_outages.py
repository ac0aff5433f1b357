"""Shutdowns, crashes, reloads, and a store that is away."""

import asyncio
import contextlib
import shutil

import pytest

from bench.deduplicate import sidecar
from proxy.app.runtime import SetupError
from proxy.deduplication import keys
from proxy.store.answers import LEASE, SMALL_ANSWER
from proxy.store.database import Away, StoreError
from proxy.wire.net.dialling import Dialer
from tests.deduplication.support import REPLAYED, Held, begin, keys_of, metrics, outcome, write
from tests.deliveries.stores import ACCESS, travel
from tests.deliveries.support import VERSION_1, accepted, settings, settled
from tests.support.sockets import eventually, reply


def fail(patch, service, method, error=Away):
    async def failing(*_):
        raise error("it has failed")

    patch.setattr(keys_of(service).store, method, failing)


def stall(patch, service, method):
    """The store's work is done, and its result waits. Gives an event for each of the two."""
    store, done, go = keys_of(service).store, asyncio.Event(), asyncio.Event()
    real = getattr(store, method)

    async def stalling(argument):
        result = await real(argument)
        done.set()
        await go.wait()
        return result

    patch.setattr(store, method, stalling)
    return done, go


async def leave(service, caller):
    caller.reset()
    await eventually(lambda: not service.server.connections)


async def test_the_store_comes_before_the_app_and_before_the_caller(upstream, once, monkeypatch):
    service = await once(app := await upstream(201))
    taken, send = stall(monkeypatch, service, "take_key")
    recorded, answer = stall(monkeypatch, service, "record_result")
    call = asyncio.create_task(write(service))
    await taken.wait()
    assert not app.peers
    send.set()
    await recorded.wait()
    assert not call.done()
    answer.set()
    assert (await call).status == 201


async def test_a_caller_that_leaves_while_its_key_is_taken_frees_it(upstream, once, monkeypatch):
    service = await once(app := await upstream(201))
    taken, go = stall(monkeypatch, service, "take_key")
    caller = await begin(service)
    await taken.wait()
    await leave(service, caller)
    go.set()
    assert ((await write(service)).header(REPLAYED), len(app.requests)) == (None, 1)


async def test_a_key_is_freed_only_after_the_commit_that_takes_it(
    upstream, once, location, monkeypatch
):
    service = await once(app := await upstream(201), location)
    begun, go, batches = asyncio.Event(), asyncio.Event(), keys_of(service).store._tickets
    commit = batches._commit

    async def commit_late(tickets):
        begun.set()
        await go.wait()
        return await commit(tickets)

    monkeypatch.setattr(batches, "_commit", commit_late)
    caller = await begin(service)
    await begun.wait()
    await leave(service, caller)
    await keys_of(service).store.purge_keys()  # a commit, which one that came too early would share
    go.set()
    await eventually(lambda: not keys_of(service)._held)
    assert ((await write(service)).status, len(app.requests)) == (201, 1)


async def test_a_shutdown_waits_for_a_write_whose_caller_has_left(upstream, once):
    service = await once(app := await upstream(held := Held()))
    caller = await begin(service)
    await held.arrived.wait()
    await leave(service, caller)
    asyncio.get_running_loop().call_later(0.03, held.go.set)
    await service.stop(delay=0, grace=30)
    assert ((await write(await once(app))).body, len(app.requests)) == (b"made", 1)


async def test_a_write_that_outlasts_the_shutdown_is_unknown(upstream, once, location):
    service = await once(app := await upstream("hang"), location)
    with contextlib.closing(await begin(service)):
        await eventually(lambda: app.requests)
        await service.stop(delay=0, grace=0)
    assert outcome(await write(await once(app, location))) == (502, "unknown")


async def test_a_write_whose_key_a_shutdown_frees_is_not_sent(upstream, once, monkeypatch):
    """Its connection is made while the store is being told that nothing was sent."""
    service, dialling = await once(app := await upstream(201)), asyncio.Event()
    with monkeypatch.context() as patch:
        (freed, go), dial = stall(patch, service, "record_result"), Dialer.dial

        async def dial_late(*arguments):
            dialling.set()
            await freed.wait()
            return await dial(*arguments)

        patch.setattr(Dialer, "dial", dial_late)
        with contextlib.closing(await begin(service)):
            await dialling.wait()
            stopping = asyncio.create_task(service.stop(delay=0, grace=0))
            await freed.wait()
            await asyncio.sleep(0.02)
            go.set()
            await stopping
    assert ((await write(await once(app))).status, len(app.requests)) == (201, 1)


async def test_a_write_that_a_sigkill_interrupts_is_unknown(upstream, once, store):
    app = await upstream(201, "hang")
    with sidecar(app.port, {"deduplicate": {"store": store}}) as doomed:
        await write(doomed, "answered")
        caller = await begin(doomed)
        await eventually(lambda: len(app.requests) == 2)
    caller.close()
    service = await once(app)
    assert (await write(service, "answered")).header(REPLAYED)
    assert (outcome(await write(service)), len(app.requests)) == ((502, "unknown"), 2)


async def test_a_silent_proxys_write_is_unknown_until_it_speaks(
    upstream, once, database_url, monkeypatch
):
    monkeypatch.setattr(keys, "RENEW_EVERY", 0)
    app, impatient = await upstream(held := Held()), {"Retry-Proxy-Timeout": "1ms"}
    owner, other = await once(app, database_url), await once(app, database_url)
    first = asyncio.create_task(write(owner))
    await held.arrived.wait()
    with monkeypatch.context() as patch:
        fail(patch, owner, "renew_keys")
        await eventually(lambda: not keys_of(owner).works)
        await travel(keys_of(other).store, LEASE + 1)
        assert outcome(await write(other)) == (502, "unknown")
        assert (await write(owner, headers=impatient)).status == 409
    await eventually(lambda: keys_of(owner).works)
    assert (await write(other, headers=impatient)).status == 409
    held.go.set()
    assert (await first).body == (await write(other)).body == b"made"


async def test_an_outage_of_the_store_denies_and_doubles_nothing(
    upstream, once, database_url, postgresql_server, caplog
):
    app = await upstream(held := Held(), 201)
    service = await once(app, database_url, admin="127.0.0.1:0")
    first = asyncio.create_task(write(service))
    await held.arrived.wait()
    waiting = asyncio.create_task(write(service))
    await eventually(lambda: service.registry.quotas.waiting.used)
    await postgresql_server.stop()
    try:
        assert (await waiting).status == 409
        held.go.set()
        assert (await first).body == b"made"
        assert [(await write(service, key)).status for key in ("k", "new")] == [503, 503]
        assert (await write(service, method="GET")).status == 201
        assert "retry_key_store_up 0" in await metrics(service)
    finally:
        await postgresql_server.start(ACCESS)
    await eventually(lambda: keys_of(service).works)
    assert (await write(service)).body == b"made"
    assert ((await write(service, "new")).status, len(app.requests)) == (201, 3)
    said = [each.message for each in caplog.records if "key store" in each.message]
    assert (said[0], said[-1]) == ("key store failed", "key store works")
    assert "hunter2" not in str([vars(each) for each in caplog.records])


async def test_an_answer_that_cannot_be_read_back_is_not_denied(upstream, once, monkeypatch):
    await write(service := await once(await upstream(reply(201, bytes(SMALL_ANSWER)))))
    fail(monkeypatch, service, "read_answer")
    assert outcome(await write(service)) == (502, "done")


async def test_a_result_that_cannot_be_stored_holds_up_no_purge(upstream, once, monkeypatch):
    service = await once(await upstream(201))
    with monkeypatch.context() as patch:
        fail(patch, service, "record_result", StoreError)
        assert (await write(service)).status == 201
        purged = asyncio.Event()
        patch.setattr(keys_of(service).store, "purge_keys", lambda: asyncio.to_thread(purged.set))
        await eventually(purged.is_set)
    assert (await write(service)).header(REPLAYED)


def reload(service, app, **block):
    defaults = {"deduplicate": block or "off"}
    service.apply(settings(upstream=app.url, defaults=defaults))


async def test_a_reload_adds_changes_and_removes_it(upstream, proxy, store):
    service = await proxy(app := await upstream(held := Held(), 201))
    reload(service, app, store=store)
    first = asyncio.create_task(write(service))
    await held.arrived.wait()
    with pytest.raises(SetupError):
        reload(service, app, store=f"{store}/nowhere/keys.db")
    reload(service, app)
    held.go.set()
    assert (await first).body == b"made"
    assert service.stores.keys_work() is None
    reload(service, app, store=store, keep="1h")
    assert ((await write(service)).body, len(app.requests)) == (b"made", 1)


async def test_a_wrong_store_is_forgotten_once_it_is_replaced(upstream, once, store, database_url):
    wrong = database_url.replace("postgres:hunter2", "stranger:hunter2")
    with pytest.raises(SetupError, match="password authentication failed") as refusal:
        await once(app := await upstream(201), wrong)
    assert "hunter2" not in str(refusal.value)
    reload(service := await once(app), app, store=wrong)
    assert ((await write(service)).status, service.stores.keys_work()) == (503, False)
    reload(service, app, store=store)
    assert ((await write(service)).status, service.stores.keys_work()) == (201, True)
    await eventually(lambda: not keys_of(service)._held)


async def test_a_store_of_format_1_takes_keys(upstream, once, store):
    shutil.copy(VERSION_1, store)
    service = await once(await upstream())
    assert [(await write(service)).header(REPLAYED) for _ in range(2)] == [None, "true"]


async def test_deliveries_may_use_the_same_store(upstream, once, location):
    routes = [{"match": {"prefix": "/hooks"}, "deduplicate": "off", "deliver": True}]
    service = await once(await upstream(), location, routes=routes, deliveries={"store": location})
    await accepted(service, headers={"Idempotency-Key": "k"})
    assert [(await write(service)).header(REPLAYED) for _ in range(2)] == [None, "true"]
    await settled(service, service.settings.routes[0].name)
