"""What becomes of the events that the API takes."""

import asyncio
import gzip

import pytest
from standardwebhooks import Webhook, WebhookVerificationError

from proxy.deliveries.signing import new_secret
from tests.deliveries.api_client import NO_SECOND_TRY, TOKEN, api
from tests.deliveries.support import SECRET
from tests.support.sockets import ask, chunked_request, eventually, noise, opened, reply

__all__ = ["api"]


def verified(message, secret):
    return Webhook(secret).verify(message.body, dict(message.fields))


async def test_an_event_goes_to_the_exact_url_with_only_its_own_headers(api, upstream, location):
    client, up, target = await api(location), await upstream(), "/a//b/../%2f@;x?q=%20&&r=[1]+"
    await client.put("a", up.url + target, headers={"X-Key": "é", "User-Agent": "shop"})
    body = gzip.compress(noise(100))
    kept = {"Content-Type": "text/x; a=b", "Content-Encoding": "gzip", "Idempotency-Key": "k"}
    others = {"Cookie": "c", "X-Forwarded-For": "::1", "webhook-id": "forged"}
    id = await client.post("a", body, kept | others)
    await client.once(id, state="delivered", endpoint="a", size=len(body), last_result="200")
    [got] = up.requests
    assert (got.first_line, got.body) == (f"POST {target} HTTP/1.1".encode(), body)
    assert sorted(x for x in got.fields if not x[0].startswith("webhook-")) == sorted(
        {
            **kept,
            "Host": f"127.0.0.1:{up.port}",
            "Content-Length": str(len(body)),
            "User-Agent": "shop",
            "X-Key": "é".encode().decode("latin-1"),
        }.items()
    )
    assert got.header("webhook-id") == id
    assert TOKEN.encode() not in got.head


async def test_empty_chunked_and_large_bodies_arrive_whole_and_signed(api, upstream, location):
    client, up = await api(location), await upstream()
    await client.put("a", up.url, secrets=[SECRET], headers={"Authorization": "Basic b3du"})
    text = noise(100_000).hex()
    await client.once(await client.post("a", b""), state="delivered")
    await client.once(await client.post("a", text), state="delivered")
    data = chunked_request("POST", b"[1,", b"2]", target="/api/endpoints/a/events")
    bearer = f"Authorization: Bearer {TOKEN}\r\nHost".encode()
    peer = await opened(client.port, data.replace(b"Host", bearer))
    await client.once((await peer.read()).json()["id"], state="delivered")
    peer.close()
    assert [each.header("content-length") for each in up.requests] == ["0", "200002", "5"]
    assert [verified(each, SECRET) for each in up.requests[1:]] == [text, [1, 2]]
    assert {(x.header("authorization"), x.header("content-type")) for x in up.requests} == {
        ("Basic b3du", None)
    }


async def test_a_made_secret_is_shown_once_and_can_be_changed_with_no_gap(api, upstream, location):
    client, up = await api(location), await upstream()
    [made] = (await client.put("a", up.url))["secrets"]
    assert (await client.put("b", up.url))["secrets"] != [made]
    for secrets in (None, [SECRET, made], [SECRET]):
        assert "secrets" not in await client.put("a", up.url, secrets=secrets)
        await client.once(await client.post("a"), state="delivered")
    before, during, after = up.requests
    for message, secret in ((before, made), (during, made), (during, SECRET), (after, SECRET)):
        assert verified(message, secret) == {}
    with pytest.raises(WebhookVerificationError):
        verified(after, made)


async def test_a_key_finds_its_first_event_at_that_endpoint(api, upstream, location):
    client, up, key = await api(location), await upstream(), {"Idempotency-Key": "order 1"}
    await client.put("a", up.url)
    await client.put("b", up.url)
    [first] = set(await asyncio.gather(*(client.post("a", b"1", key) for _ in range(3))))
    await client.once(first, state="delivered")
    client.reload(api_token="new")
    assert await client.post("a", b"1", key | {"Authorization": "Bearer new"}) == first
    client.reload()
    for body, headers in ((b"2", key), (b"1", key | {"Content-Type": "text/plain"})):
        assert await client.status("POST", "/endpoints/a/events", body, headers) == 422
    other = await client.post("b", b"2", key)
    await client.once(other, state="delivered")
    assert [each.body for each in up.requests] == [b"1", b"2"]
    assert await client.found("key=order+1") == [other, first]
    assert await client.found("key=order%201&endpoint=a&state=delivered") == [first]
    assert await client.found("key=order") == await client.found("endpoint=c") == []


async def test_each_attempt_keeps_the_start_of_its_answer(api, upstream, location):
    elsewhere = await upstream()
    up = await upstream(
        reply(500, b"x" + "é".encode() * 5000),
        reply(404, b"\0\xff"),
        reply(401, b"bad key: top-secret-value"),
        reply(404, b"Cannot POST /in?v=2&token=from-the-url"),
        reply(307, b"", {"Location": elsewhere.url}),
        reply(201, gzip.compress(b"thanks"), {"Content-Encoding": "gzip"}),
    )
    client = await api(location)
    url = f"{up.url}/in?v=2&token=from-the-url"
    await client.put("a", url, headers={"Authorization": "Bearer top-secret-value"})
    record = await client.once(await client.post("a"), state="delivered")
    assert [(each["result"], each["answer"]) for each in record["attempts"]] == [
        ("500", "x" + "é" * 449),
        ("404", "\0\ufffd"),
        ("401", "bad key: (hidden)"),
        ("404", "Cannot POST /in?v=2&(hidden)"),
        ("307", ""),
        ("201", "thanks"),
    ]
    assert (await client.get("/deliveries"))["deliveries"] == [record]
    assert {each.header("webhook-id") for each in up.requests} == {record["id"]}
    assert not elsewhere.peers


async def test_an_event_is_resent_whatever_its_state(api, upstream, location):
    client = await api(location, give_up_on=[400], **NO_SECOND_TRY)
    up = await upstream(500, 400, 200)
    await client.put("a", up.url)
    id = await client.post("a", b"again")
    for count, state in enumerate(["waiting", "dead", "delivered"], 1):
        await client.once(id, state=state, attempt_count=count)
        assert await client.found(f"state={state}") == [id]
        assert (await client.call("POST", f"/deliveries/{id}/resend")).json() == {"id": id}
    await client.once(id, state="delivered", attempt_count=4, reason=None)
    assert await client.found("state=waiting") == await client.found("state=dead") == []
    assert [(x.header("webhook-id"), x.body) for x in up.requests] == [(id, b"again")] * 4


async def test_a_put_applies_to_the_backlog_and_a_delete_ends_it(api, upstream, location):
    client, old, new = await api(location, **NO_SECOND_TRY), await upstream(500), await upstream()
    await client.put("a", old.url)
    await client.put("b", old.url)
    moved, ended = await client.post("a"), await client.post("b")
    for id in (moved, ended):
        await client.once(id, attempt_count=1)
    assert await client.status("DELETE", "/endpoints/b") == 204
    assert await client.status("POST", f"/deliveries/{ended}/resend") == 409
    await client.put("b", new.url)  # another customer, with the same id
    await client.put("a", new.url, secrets=[SECRET], headers={"X-Key": "new"})
    await client.once(moved, state="delivered")
    await client.once(ended, state="dead", reason="deleted", attempt_count=1)
    assert [(verified(x, SECRET), x.header("x-key")) for x in new.requests] == [({}, "new")]


async def test_a_410_disables_until_the_next_put_and_notify_is_told(api, upstream, location):
    up, app, keys = await upstream(500, 410, 200), await upstream(), [SECRET, new_secret()]
    client = await api(location, notify=f"{app.url}/results?a=b", sign_with=keys, **NO_SECOND_TRY)
    await client.put("a", up.url)
    await client.once(waiting := await client.post("a"), attempt_count=1)
    await client.once(gone := await client.post("a"), state="dead", reason="refused")
    shown = await client.get("/endpoints/a")
    assert shown["state"] == "disabled" and shown["disabled_at"]
    assert await client.status("POST", "/endpoints/a/events") == 409
    assert await client.status("POST", f"/deliveries/{gone}/resend") == 409
    notices = await client.found("route=notify")
    for id in notices:
        await client.once(id, state="delivered")
    assert [each.target for each in app.requests] == ["/results?a=b"] * 2
    for key in keys:
        told = [verified(each, key) for each in app.requests]
        assert {each["type"]: each["data"] for each in told} == {
            "endpoint.disabled": {"endpoint": "a"},
            "event.dead": {"id": gone, "endpoint": "a", "reason": "refused", "result": "410"},
        }
    assert (await client.put("a", up.url))["state"] == "enabled"
    await client.once(waiting, state="delivered")
    await client.once(await client.post("a"), state="delivered")
    assert len(up.requests) == 4


async def test_a_410_from_a_url_that_has_been_replaced_disables_nothing(api, upstream):
    replaced = asyncio.Event()

    async def late(peer, message):
        await peer.read_body(message)
        await replaced.wait()
        peer.send(reply(410))

    client, old, new = await api(), await upstream(late), await upstream()
    await client.put("a", old.url)
    id = await client.post("a")
    await eventually(lambda: old.requests)
    await client.put("a", new.url)
    replaced.set()
    while not (await client.get(f"/deliveries/{id}"))["attempts"]:
        await asyncio.sleep(0.002)
    await client.once(await client.post("a"), state="delivered")


async def test_a_hung_endpoint_delays_no_other_and_no_metric_names_either(api, upstream):
    client, hung, sound = await api(concurrency=2), await upstream("hang"), await upstream()
    await client.put("hung-customer", hung.url)
    await client.put("sound-customer", sound.url)
    for _ in range(4):
        await client.post("hung-customer")
    await eventually(lambda: len(hung.requests) == 2)
    await client.once(await client.post("sound-customer"), state="delivered")
    assert len(hung.requests) == 2
    await eventually(lambda: len(client.service.dispatcher.lanes) == 1)  # an idle one is forgotten
    peer = await opened(client.port, b"GET /metrics HTTP/1.0\r\n\r\n")
    metrics = await peer.rest()
    peer.close()
    assert b'route="endpoints"' in metrics
    assert b"-customer" not in metrics and b"endpoint=" not in metrics
    assert (await ask(client.port, target="/readyz")).status == 200  # though it has no upstream


async def test_an_attempt_outlasts_its_origins_turn_to_be_forgotten(api, upstream, monkeypatch):
    monkeypatch.setattr("proxy.wire.url_client.MOST_ORIGINS", 1)
    client, other = await api(**NO_SECOND_TRY), await upstream()

    async def after_the_other(peer, message):
        await peer.read_body(message)
        await eventually(lambda: other.requests)
        peer.send(reply())

    slow = await upstream(after_the_other)
    await client.put("slow", slow.url)
    await client.put("other", other.url)
    id = await client.post("slow")
    await eventually(lambda: slow.requests)
    await client.post("other")
    await client.once(id, state="delivered")
    await eventually(slow.peers[0].writer.is_closing, within=2)  # sooner than an idle one would
