"""One suite for both databases."""

import asyncio
from random import Random

import pytest

from proxy.message.headers import Headers
from proxy.message.heads import Request
from proxy.policy.settings import KIB
from proxy.store import settling
from proxy.store.claiming import Want
from proxy.store.identity import host_name_of, identify
from proxy.store.records import (
    Declined,
    Disabled,
    Endpoint,
    Filter,
    LaneId,
    Reason,
    Result,
    Settlement,
    State,
    Verdict,
)
from tests.deliveries.stores import claim, states, travel
from tests.deliveries.support import HOOKS, SECRET, addition

DELIVERED, REFUSED = Verdict(State.DELIVERED), Verdict(State.DEAD, Reason.REFUSED)
ACME = LaneId("endpoints", "acme")


def settlement(claimed, verdict=DELIVERED, status=200, answer=b""):
    return Settlement(claimed.seq, claimed.progress, Result(0, 0, status, answer=answer), verdict)


async def deliver(store, lane=HOOKS):
    await store.settle([settlement(each) for each in await claim(store, lane)])


@pytest.fixture
async def db(location, opened):
    store = opened(location)
    await store.put_endpoint(Endpoint("acme", "https://example.com"), SECRET)
    return store


def test_a_request_has_the_digests_that_earlier_versions_stored_for_it():
    fields = b"Host: A.example:80|X-Api-Key: s|Idempotency-Key:  k\xff|X-B: 2|Date: x|x-b: 1"
    headers = Headers((b"|%b|idempotency-key: j|Cookie: c" % fields).replace(b"|", b"\r\n"))
    request = Request("POST", "/a?b", headers, "A.example:80")
    assert [each.hex() for each in identify("r", host_name_of(request), request, b"body")] == [
        "43bd38f945f1754f023cd77e94b1f9cd",
        "4f304135abbe519488239e28910658b5",
        "1afd8b9ac52e1dc6ef517551a39b567d",
    ]


async def test_a_claim_gives_the_request_once_and_a_large_body_in_pieces(db):
    small, large = addition(b"\0\xff"), addition(bytes(range(256)) * 9)
    for each in (small, large):
        await db.add(each)
    first, second = sorted(await claim(db), key=lambda each: each.seq)
    assert (first.parcel, second.parcel.body, await claim(db)) == (small.parcel, None, [])
    pieces = [await db.piece_of_body(second.seq, at, 2000) for at in (0, 2000, 4000)]
    assert b"".join(pieces) == large.parcel.body


async def test_keys_that_meet_in_one_batch_make_one_delivery(db):
    bodies = b"a", b"a", b"b"
    first, repeat, other = await asyncio.gather(*(db.add(addition(x, key="k")) for x in bodies))
    assert (repeat, other, await states(db)) == (first, Declined.KEY_REUSED, ["waiting"])


async def test_a_wait_is_kept_and_told(db):
    await db.add(addition())
    [claimed] = await claim(db)
    later = Verdict(State.WAITING, due_at=db.now() + 100)
    await db.settle([settlement(claimed, later, 503)])
    claims = await db.claim({HOOKS: Want(1)}, 0)
    assert (claims.claimed, claims.next_due) == ([], {HOOKS: later.due_at})
    assert await db.survey(["hooks"], db.now() + 99) == {}
    assert await db.survey(["hooks", "none"], db.now() + 101) == {HOOKS: later.due_at}
    await travel(db, 100)
    assert [each.progress.failures for each in await claim(db)] == [1]


@pytest.mark.parametrize("verdict", [DELIVERED, REFUSED, Verdict(State.WAITING, due_at=0.0)])
async def test_a_result_that_is_stored_twice_counts_once(db, verdict):
    id = await db.add(addition())
    [claimed] = await claim(db)
    news = [await db.settle([settlement(claimed, verdict)]) for _ in range(2)]
    assert ((await db.show(id))["attempt_count"], news[1]) == (1, [])


async def test_a_retry_during_an_attempt_makes_no_second_copy_and_stands(db):
    id = await db.add(addition())
    [claimed] = await claim(db)
    await db.requeue([id])
    assert await claim(db) == []
    await db.settle([settlement(claimed, REFUSED, 410)])
    assert [each.progress.attempts for each in await claim(db)] == [1]


async def test_the_oldest_delivered_records_make_room(db):
    db.max_size, ids = 200 * KIB, []
    for _ in range(12):
        ids += await asyncio.gather(*(db.add(addition(bytes(KIB), ACME)) for _ in range(20)))
        await deliver(db, ACME)
        await travel(db, 10)
    kept = {each["id"] for each in (await db.find(Filter(), 999, 0))[0]}
    assert all(isinstance(id, str) for id in ids)
    assert kept >= set(ids[-40:]) and not kept & set(ids[:40])
    assert 20 <= db.now() - (await db.summarise()).history_from < 100
    assert await db.add(addition(bytes(201 * KIB))) is Declined.MAX_SIZE
    assert len(await states(db)) == len(kept)


async def test_what_waits_never_makes_room(db):
    db.max_size = 200 * KIB
    outcomes = [await db.add(addition(bytes(70 * KIB))) for _ in range(3)]
    assert outcomes[-1] is Declined.MAX_SIZE
    assert len(await states(db)) == sum(isinstance(each, str) for each in outcomes) > 0


async def test_only_an_endpoints_event_can_be_resent_once_delivered(db):
    ids = [await db.add(addition(b"body", lane)) for lane in (HOOKS, ACME)]
    await deliver(db)
    await deliver(db, ACME)
    assert await db.requeue(ids, all_or_none=False) == {ids[0]: Declined.NO_REQUEST}
    assert [each.parcel.body for each in await claim(db, ACME)] == [b"body"]


async def test_a_probe_takes_the_newest_untried_event_or_else_the_one_due_longest(db):
    ids, probed = [await db.add(addition(lane=ACME)) for _ in range(2)], []
    for _ in range(4):
        [claimed] = (await db.claim({ACME: Want(1, probe=True)}, 0)).claimed
        await db.settle([settlement(claimed, Verdict(State.WAITING, due_at=len(probed)), 500)])
        probed.append(claimed.parcel.id)
    assert probed == ids[::-1] * 2


async def test_a_put_makes_the_backlog_due_only_if_it_changes_something(db):
    await db.add(addition(lane=ACME))
    later = Verdict(State.WAITING, due_at=db.now() + 100)
    await db.settle([settlement(each, later, 401) for each in await claim(db, ACME)])
    for headers, due in (({}, 0), ({"Authorization": "mended"}, 1)):
        await db.put_endpoint(Endpoint("acme", "https://example.com", (), headers), SECRET)
        assert len(await claim(db, ACME)) == due


async def test_a_store_can_be_summarised_as_soon_as_it_is_opened(opened, location):
    assert (await opened(location).summarise()).routes == {}


async def test_a_410_from_before_a_put_ends_nothing(db):
    for _ in range(2):
        await db.add(addition(lane=ACME))
    [stale] = await claim(db, ACME, 1)
    await db.put_endpoint(Endpoint("acme", "https://example.com/new"), SECRET)
    [fresh] = await claim(db, ACME, 1)
    gone = [Settlement(x.seq, x.progress, None, REFUSED, x.endpoint) for x in (stale, fresh)]
    assert [(await db.settle([each]))[-1:] for each in gone] == [[], [Disabled("acme")]]
    assert await states(db) == ["waiting", "refused"]
    assert (await claim(db, ACME), await db.survey(["endpoints"], db.now())) == ([], {})


async def test_deleting_an_endpoint_ends_a_backlog_of_any_length(db, monkeypatch):
    monkeypatch.setattr(settling, "STEP", 2)
    await asyncio.gather(*(db.add(addition(lane=ACME)) for _ in range(4)))
    assert [await db.delete_endpoint("acme") for _ in range(2)] == [True, False]
    assert await states(db) == ["deleted"] * 4


async def test_expiry_spares_an_attempt_that_is_under_way(db):
    for _ in range(2):
        await db.add(addition())
    await claim(db, most=1)
    await travel(db, 10)
    assert len(await db.expire("hooks", 5)) == 1
    assert await states(db) == ["waiting", "expired"]


@pytest.mark.parametrize("seed", range(2))
async def test_the_totals_agree_with_the_rows_whatever_is_done(db, seed, monkeypatch):
    monkeypatch.setattr(settling, "ATTEMPTS_KEPT", 2)
    random, ids = Random(seed), ["none"]
    verdicts = [DELIVERED, REFUSED, None, *[Verdict(State.WAITING, due_at=0.0)] * 4]
    for _ in range(25):
        lane = random.choice([HOOKS, ACME])
        ids.append(await db.add(addition(random.randbytes(random.randrange(99)), lane)))
        claimed = await claim(db, lane)
        await random.choice([db.drop, db.requeue, db.requeue])([random.choice(ids)])
        await db.settle([settlement(x, random.choice(verdicts), answer=b"no") for x in claimed])
    counted = "SELECT route, state, {}, sum(weight) FROM {} GROUP BY 1, 2 {} ORDER BY 1, 2"
    queries = (
        counted.format("sum(count)", "totals", "HAVING sum(count) != 0 OR sum(weight) != 0"),
        counted.format("count(*)", "deliveries", ""),
    )
    totals, rows = [await db._write(lambda tx, x=x: tx.rows(x)) for x in queries]
    assert [*map(tuple, totals)] == [*map(tuple, rows)] != []
