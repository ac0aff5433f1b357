import asyncio
import contextlib
import sqlite3
import time

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from proxy.policy.settings import MIB
from tests.deliveries.support import SECRET, accepted, backlog, results, settled, shown
from tests.support.sockets import ask, connect, eventually, reply, request

ODD = (
    b"PATCH /a/%2e%2E/b%2f?q=%ff&q=a+b HTTP/1.1\r\nhOsT: shop\r\nX-One: 1\r\nx-two: \xff\xfe: a\r\n"
    b"X-ONE: 2\r\nEmpty: \r\nIdempotency-Key: k\r\nX-Forwarded-For: 192.0.2.1\r\n"
)


@pytest.mark.parametrize(
    "data",
    [
        ODD + b"Content-Length: 3\r\n\r\n\0\r\n",
        ODD + b"Content-Length: 0\r\n\r\n",
        ODD + b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n2\r\nbc\r\n0\r\n\r\n",
        ODD + b"Transfer-Encoding: chunked\r\n\r\n0\r\n\r\n",
        b"DELETE /a HTTP/1.0\r\nIdempotency-Key: k\r\n\r\n",
    ],
    ids=["sized", "empty", "chunked", "chunked and empty", "no host"],
)
async def test_a_delivery_is_what_an_ordinary_route_would_send(upstream, proxy, delivering, data):
    receiver = await upstream(200)
    for service in (await proxy(receiver), await delivering(receiver)):
        with contextlib.closing(await connect(service.port)) as peer:
            peer.send(data)
            await peer.read()
    await settled(service)
    direct, delivered = receiver.requests
    assert delivered == direct


async def test_expect_is_answered_here_and_not_passed_on(upstream, delivering):
    service = await delivering(receiver := await upstream(200))
    with contextlib.closing(await connect(service.port)) as peer:
        peer.send(request("POST", headers={"Expect": "100-continue", "Content-Length": 2}))
        assert (await peer.read_head()).status == 100
        peer.send(b"{}")
        assert (await peer.read()).status == 202
    await settled(service)
    assert [(x.header("expect"), x.body) for x in receiver.requests] == [(None, b"{}")]


async def test_every_attempt_carries_the_id_as_its_key(upstream, delivering, store):
    receiver = await upstream(500, "reset", b"nonsense\r\n\r\n", 204)
    id = await accepted(service := await delivering(receiver), headers={"Idempotency-Key": ""})
    await settled(service)
    assert [each.header("idempotency-key") for each in receiver.requests] == [id] * 4
    assert [each.header("retry-attempt") for each in receiver.requests] == [None, "1", "2", "3"]
    assert results(store, id) == ["500", "connection_terminated", "http_protocol_error", "204"]


async def test_a_redirect_is_a_dead_letter_and_is_not_followed(upstream, delivering, store, caplog):
    elsewhere = await upstream(200)
    service = await delivering(await upstream(reply(307, headers={"Location": elsewhere.url})))
    id = await accepted(service)
    await eventually(lambda: "dead letter" in caplog.messages)
    assert (shown(store, id)["reason"], backlog(service).dead) == ("refused", 1)
    assert not elsewhere.requests


async def test_a_fallback_upstream_gets_no_delivery(upstream, delivering):
    spare, receiver = await upstream(200), await upstream(503, 200)
    defaults = {"fallback": {"upstream": "spare"}}
    service = await delivering(receiver, defaults=defaults, upstreams={"spare": spare.url})
    await ask(service.port, "GET")
    await settled(service)
    assert (len(receiver.requests), spare.requests) == (2, [])


async def test_an_upstream_that_says_200_first_still_gets_the_whole_body(upstream, delivering):
    async def eager(peer, message):
        peer.send(reply(200))
        await asyncio.sleep(0.05)
        await peer.read_body(message)

    service = await delivering(receiver := await upstream(eager))
    await accepted(service, bytes(9 * MIB))
    await settled(service)
    await eventually(lambda: len(receiver.requests[0].body) == 9 * MIB)


async def test_a_200_that_never_ends_is_delivered(upstream, delivering, store):
    receiver = await upstream(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n")
    service = await delivering(receiver, defaults={"timeout": {"attempt": "200ms"}})
    id = await accepted(service)
    await settled(service)
    assert results(store, id)[-1] == "200"


async def test_an_attempt_an_hour_after_the_first_has_a_valid_signature(upstream, delivering):
    receiver = await upstream(reply(503, headers={"Retry-After": 3500}), 200)
    service = await delivering(receiver, {"sign_with": SECRET})
    dispatcher = service.dispatcher
    dispatcher.storage.clock = lambda: time.time() - 3600
    id = await accepted(service, b'{"n": 1}', {"Webhook-Id": "forged", "Webhook-Signature": "x"})
    await eventually(lambda: shown(dispatcher.storage.store.path, id)["attempts"])
    dispatcher.storage.clock = time.time
    dispatcher.lanes["default"].wake()
    await settled(service)
    first, second = receiver.requests
    assert Webhook(SECRET).verify(second.body, dict(second.fields)) == {"n": 1}
    assert first.header("webhook-id") == second.header("webhook-id") == id
    with pytest.raises(WebhookVerificationError, match="too old"):
        Webhook(SECRET).verify(first.body, dict(first.fields))


async def test_set_headers_are_sent_and_no_secret_is_stored(upstream, delivering, store):
    receiver = await upstream(404)
    block = {"url": receiver.url, "set_headers": {"Authorization": "Bearer hush"}}
    await accepted(service := await delivering(block, {"sign_with": SECRET}), b"the payload")
    await settled(service)
    stored = b"".join(each.read_bytes() for each in store.parent.iterdir())
    assert receiver.requests[0].header("authorization") == "Bearer hush"
    assert b"the payload" in stored
    assert not [x for x in (b"hush", b"only for tests", SECRET[6:].encode()) if x in stored]


@pytest.mark.parametrize("harm", ["UPDATE requests SET body = x'7b21'", "DELETE FROM requests"])
async def test_a_request_that_has_changed_on_disk_is_not_sent(upstream, delivering, store, harm):
    service = await delivering(receiver := await upstream(reply(503, headers={"Retry-After": 99})))
    id = await accepted(service)
    await eventually(lambda: results(store, id))
    with contextlib.closing(sqlite3.connect(store)) as db:
        db.executescript(f"{harm}; UPDATE deliveries SET due_at = 0")
    service.dispatcher.lanes["default"].wake()
    await settled(service)
    assert (shown(store, id)["reason"], len(receiver.requests)) == ("damaged", 1)
