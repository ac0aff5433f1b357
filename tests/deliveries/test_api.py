"""The calls themselves. What their events do is in test_endpoints.py."""

import asyncio
import contextlib
import json

from jsonschema import Draft202012Validator

from proxy.deliveries.api import inputs
from proxy.deliveries.api.calls import description
from proxy.deliveries.reception import LARGEST_BODY
from proxy.store.database import Away
from tests.deliveries.api_client import NO_SECOND_TRY, TOKEN, api, check, operations
from tests.deliveries.support import QUICK, SECRET
from tests.support.sockets import ask, chunks, eventually, opened, request

__all__ = ["api"]

URL = "https://nowhere.test/hooks"  # `hosts` does not know it
EVENTS = "/api/endpoints/a/events"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


async def test_the_document_is_served_and_lists_exactly_the_routes(api):
    client = await api()
    assert await client.get("/openapi.json") == description()
    routes = client.service.telemetry.api.app.router.routes()
    assert {(each.method, each.resource.canonical) for each in routes} == operations().keys()
    for schema in description()["components"]["schemas"].values():
        Draft202012Validator.check_schema(schema)
        assert schema["type"] != "object" or schema["additionalProperties"] is False
    assert await client.status("GET", "/nothing") == await client.status("GET", "") == 404
    answer = await client.call("POST", "/endpoints/a")
    assert (answer.status, answer.header("allow")) == (405, "DELETE,GET,PUT")


async def test_every_call_needs_the_token(api):
    client = await api()
    for method, path in [*operations(), ("GET", "/api/nothing")]:
        target = path.format(id="a").removeprefix("/api")
        assert await client.status(method, target, {"url": URL}, {"Authorization": None}) == 401
    for wrong in ("", "Bearer", TOKEN, f"Basic {TOKEN}", f"Bearer {TOKEN}x", "Bearer \xff"):
        assert await client.status("GET", "/endpoints", headers={"Authorization": wrong}) == 401
    answer = await client.call("GET", "/endpoints", headers={"Authorization": f"bearer  {TOKEN}"})
    assert answer.json()["endpoints"] == []


async def test_a_reload_changes_the_token_or_takes_the_api_away(api):
    client = await api()
    await client.put("a", URL)
    client.reload(api_token="new")
    assert await client.status("GET", "/endpoints/a") == 401
    assert await client.status("GET", "/endpoints/a", b"", {"Authorization": "Bearer new"}) == 200
    client.reload(api_token=None)
    for token in ("new", "", "None"):
        headers = {"Authorization": f"Bearer {token}"}
        assert (await ask(client.port, "GET", "/api/endpoints/a", b"", headers)).status == 404


async def test_without_endpoints_it_still_shows_a_routes_deliveries(api, upstream):
    up = await upstream()
    client = await api(policy={"upstream": up.url, "defaults": {"deliver": QUICK}})
    client.reload(endpoints="off")
    for method, path in operations():
        if path.startswith("/api/endpoints"):
            answer = await client.call(method, path.format(id="a").removeprefix("/api"))
            assert "deliveries.endpoints" in answer.json()["detail"]
    id = (await ask(client.service.port, "PUT", "/hooks", b"{}")).json()["id"]
    await client.once(id, state="delivered", endpoint=None, method="PUT", path="/hooks")
    assert (await client.found("route=default"), await client.found("route=x")) == ([id], [])
    assert await client.status("POST", f"/deliveries/{id}/resend") == 409


async def test_an_endpoint_is_created_replaced_and_deleted_and_shows_no_secret(api, location):
    client, target = await api(location), "/endpoints/org:1@eu"
    given = {"url": URL, "secrets": [SECRET], "headers": {"X-Key": "hush"}}
    answers = [await client.call(method, target, given) for method in ("PUT", "PUT", "GET")]
    answers.append(await client.call("GET", "/endpoints"))
    assert [each.status for each in answers] == [201, 200, 200, 200]
    assert not any(b"whsec_" in each.body or b"hush" in each.body for each in answers)
    assert answers[1].json() == answers[2].json() == answers[3].json()["endpoints"][0]
    assert answers[2].json()["header_names"] == ["X-Key"]
    await client.put("org:1@eu", f"{URL}/2")
    shown = await client.get(target)
    assert (shown["url"], shown["header_names"], shown["state"]) == (f"{URL}/2", [], "enabled")
    statuses = [await client.status(method, target) for method in ("DELETE", "DELETE", "GET")]
    assert statuses == [204, 404, 404]
    assert await client.status("POST", f"{target}/events") == 404


async def test_of_puts_that_race_one_creates_and_gets_the_secret(api, location):
    client = await api(location)
    answers = await asyncio.gather(*(client.put("a", URL) for _ in range(3)))
    assert sum("secrets" in each for each in answers) == 1


BAD_URLS = [
    *(None, 1, [URL], "", "a.test", "ftp://a.test", "unix:/run/a.sock", "http://", "http://:80"),
    *("http://a.test:0", "http://a.test:65536", "http://[::1", "http://a..test", "http://a b"),
    *("http://me:hush@a.test", f"{URL}#hush", f"{URL}\0", f"{URL}\r\nX: y", f"{URL}\ud800"),
    *(f"http://{'a' * 300}.test", f"http://{'ü' * 100}.test", "http://a.test\\@b.test"),
]
BAD_SECRETS = [SECRET, [], [1], ["hush"], ["whsec_"], ["whsec_hush\0"], ["\ud800"], [SECRET] * 11]
BAD_HEADERS = [
    *([], "hush", {"X": 1}, {"X": None}, {"X": "hush\r\nY: z"}, {"X": "hush\0"}, {"X": "\udc80"}),
    *({name: "hush"} for name in ("", "a b", "a:", "\0", "é", "\ud800", "Host", "Content-Length")),
    *({name: "hush"} for name in ("Transfer-Encoding", "Webhook-Signature", "Content-Type")),
    {"x": "hush", "X": "hush"},
]


async def test_a_bad_endpoint_is_refused_without_quoting_its_secrets(api):
    client = await api()
    for body in (
        *(b"", b"{", b"\xff", b"\0\0\0{", b"null", b"[]", b"[" * 16000, b"9" * 9000, {}),
        {"url": URL, "hush": 1},
        *({"url": each} for each in BAD_URLS),
        *({"url": URL, "secrets": each} for each in BAD_SECRETS),
        *({"url": URL, "headers": each} for each in BAD_HEADERS),
    ):
        answer = await client.call("PUT", "/endpoints/a", body)
        assert (answer.status, b"hush" in answer.body) == (400, False), body
    assert await client.status("PUT", "/endpoints/a", {"url": URL + "a" * 16384}) == 413
    assert (await client.get("/endpoints"))["endpoints"] == []


async def test_odd_ids_and_queries_never_reach_the_database_as_they_are(api, location):
    client = await api(location)
    for id in ("%00", "%ff", "%ED%A0%80", "a%2Fb", "a%0A", "-a", "a" * 201):
        assert await client.status("PUT", f"/endpoints/{id}", {"url": URL}) == 400, id
        assert await client.status("GET", f"/deliveries/{id}") == 400, id
    for query in ("limit=0", "limit=1001", "limit=%D9%A1", "limit=1&limit=2", "x=1", "cursor=%00"):
        assert await client.status("GET", f"/endpoints?{query}") == 400, query
    for query in ("limit=251", "state=x", "endpoint=%00", "cursor=-1", f"cursor={2**63}", "=&"):
        assert await client.status("GET", f"/deliveries?{query}") == 400, query
    for query in ("endpoint=&key=&state=", "endpoint=%ff'", "route=%ED%A0%80", "key=%", "cursor=1"):
        assert await client.found(query) == []
    assert await client.status("GET", "/deliveries/msg_0") == 404
    assert await client.status("POST", "/deliveries/msg_0/resend") == 404


async def test_pages_leave_nothing_out_and_repeat_nothing(api, location):
    client, names = await api(location, **NO_SECOND_TRY), ["B", "_", "a", "a-1"]
    for name in reversed(names):
        await client.put(name, URL)
    ids = [await client.post("a") for _ in range(3)]

    async def pages(kind, cursor=""):
        page = await client.get(f"/{kind}?limit=2&cursor={cursor}")
        rest = await pages(kind, page["cursor"]) if page["cursor"] else []
        return [[each["id"] for each in page[kind]], *rest]

    assert await pages("endpoints") == [names[:2], names[2:]]
    assert await pages("deliveries") == [[ids[2], ids[1]], [ids[0]]]


async def test_a_body_that_is_too_large_stalls_or_breaks_off_is_not_stored(api, monkeypatch):
    client = await api()
    await client.put("a", URL)
    memory = client.service.dispatcher.reception.memory

    async def status(method, target, headers, body):
        data = request(method, target, headers=BEARER | headers) + body
        with contextlib.closing(await opened(client.port, data)) as peer:
            return check(method, target, await peer.read()).status

    assert await status("POST", EVENTS, {"Content-Length": LARGEST_BODY + 1}, b"") == 413
    monkeypatch.setattr("proxy.deliveries.reception.LARGEST_BODY", 10)
    assert await status("POST", EVENTS, {"Transfer-Encoding": "chunked"}, chunks(b"x" * 11)) == 413
    peer = await opened(client.port, request("POST", EVENTS, b"12345", BEARER)[:-1])
    await eventually(lambda: memory.used)
    peer.close()
    await eventually(lambda: not memory.used)
    monkeypatch.setattr(inputs, "PATIENCE", 0.01)
    assert await status("POST", EVENTS, {"Content-Length": 5}, b"1") == 408
    assert await status("PUT", "/api/endpoints/a", {"Content-Length": 5}, b"{") == 408
    assert (await client.found(), memory.used) == ([], 0)


async def test_a_chunked_body_that_turns_malformed_is_not_stored(api, monkeypatch):
    """aiohttp does not tell a handler of the fault, so the body seems to have stopped."""
    monkeypatch.setattr(inputs, "PATIENCE", 0.05)
    client = await api()
    await client.put("a", URL)
    headers = BEARER | {"Transfer-Encoding": "chunked", "Expect": "100-continue"}
    data = request("POST", EVENTS, headers=headers)
    with contextlib.closing(await opened(client.port, data)) as peer:
        assert (await peer.read_head()).status == 100
        peer.send(b"1\r\nx\r\nnot a size\r\n0\r\n\r\n")
        assert (await peer.read()).status in (400, 408)
    assert await client.found() == []


async def test_a_caller_may_wait_for_100_continue(api):
    client, body = await api(), json.dumps({"url": URL}).encode()
    data = request("PUT", "/api/endpoints/a", body, BEARER | {"Expect": "100-continue"})
    with contextlib.closing(await opened(client.port, data.removesuffix(body))) as peer:
        assert (await peer.read_head()).status == 100
        peer.send(body)
        assert check("PUT", "/api/endpoints/a", await peer.read()).status == 201


async def test_a_store_that_is_full_or_away_gives_503(api, monkeypatch):
    client = await api()
    await client.put("a", URL)
    client.reload(max_size="1KiB")
    assert await client.status("POST", "/endpoints/a/events", b"x" * 2000) == 503

    async def away(self, job):
        raise Away("hush")

    monkeypatch.setattr("proxy.store.sqlite.Sqlite.read", away)
    monkeypatch.setattr("proxy.store.sqlite.Sqlite.write", away)
    for method, path in operations().keys() - {("GET", "/api/openapi.json")}:
        answer = await client.call(method, path.format(id="a").removeprefix("/api"), {"url": URL})
        assert (answer.status, b"hush" in answer.body) == (503, False)
