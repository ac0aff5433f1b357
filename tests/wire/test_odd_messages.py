"""What `test_readers` does not show: trailers, methods and our own answers, through sockets."""

from email.utils import parsedate_to_datetime

import pytest

from tests.support.messages import ODD_REQUESTS, ODD_RESPONSES
from tests.support.sockets import ask, ask_raw, chunked_request, eventually, opened, reply, request

BARE = {"forwarded_headers": "off"}


async def test_each_odd_request_reaches_the_upstream_in_its_clean_form(upstream, proxy):
    up = await upstream()
    service = await proxy({"url": up.url, **BARE})
    for odd, clean in ODD_REQUESTS.items():
        assert (await ask_raw(service.port, odd)).status == 200
        assert clean.startswith(up.requests[-1].head)


async def test_each_odd_response_reaches_the_caller_in_its_clean_form(upstream, proxy):
    up = await upstream()
    caller = await opened((await proxy(up)).port, b"")
    for odd, clean in ODD_RESPONSES.items():
        up.script = [odd]
        caller.send(request())
        assert await caller.reader.readexactly(len(clean)) == clean


@pytest.mark.parametrize(("named", "copies"), [([], 1), (["list"], 2)])
async def test_any_method_passes_and_is_repeated_only_if_named(upstream, proxy, named, copies):
    up = await upstream(503, 200)
    route = {"match": {"methods": ["LIST", "BAN"]}, "retry": {"idempotent_methods": named}}
    await ask((await proxy(up, routes=[route])).port, "LIST")
    assert [each.first_line for each in up.requests] == [b"LIST / HTTP/1.1"] * copies


@pytest.mark.parametrize("size", [3, 1 << 20])
async def test_a_requests_trailers_go_with_every_attempt(upstream, proxy, size):
    up, trailers = await upstream(503, 200), b"X-Sum: 1\r\nx-sum: 2\r\n"
    sent = chunked_request("PUT", bytes(size), trailers=trailers)
    assert (await ask_raw((await proxy(up)).port, sent)).status == 200
    assert [(len(each.body), each.trailers) for each in up.requests] == [(size, trailers)] * 2


async def test_a_trailer_cannot_undo_what_is_done_to_the_head(upstream, proxy):
    up = await upstream()
    edits = {"set_headers": {"x-key": "ours"}, "remove_headers": ["x-debug"]}
    names = [b"X-Key", b"X-Debug", b"X-Forwarded-For", b"Host", b"Authorization", b"X-Sum"]
    sent = chunked_request("POST", b"a", trailers=b"".join(x + b": 1\r\n" for x in names))
    await ask_raw((await proxy({"url": up.url, **edits})).port, sent)
    assert up.requests[0].trailers == b"X-Sum: 1\r\n"


@pytest.mark.parametrize(
    ("said", "expected"),
    [
        ("proto=https", ("127.0.0.1", "https", "app")),
        (
            'For="[2001:db8::1]:80";Proto=HTTPS;host="shop:8443", for=192.0.2.1:9;proto=http',
            ("2001:db8::1, 192.0.2.1, 127.0.0.1", "https", "shop:8443"),
        ),
        (
            'for=_hidden;by="a,proto=ftp";proto="not a scheme"',
            ("unknown, 127.0.0.1", "http", "app"),
        ),
    ],
)
async def test_x_forwarded_agrees_with_a_trusted_forwarded(upstream, proxy, said, expected):
    up = await upstream()
    await ask((await proxy(up)).port, headers={"Forwarded": said})
    seen = up.requests[0]
    assert tuple(seen.header(f"x-forwarded-{x}") for x in ("for", "proto", "host")) == expected
    assert seen.header("forwarded") == said


async def test_our_own_answers_have_a_date_and_a_405_says_what_is_allowed(upstream, proxy):
    fixed = {"match": {"prefix": "/fixed"}, "fallback": {"status": 200}}
    service = await proxy(await upstream("close"), defaults={"retry": "off"}, routes=[fixed])
    sent = [request(), request(target="/fixed"), b"\0", request("CONNECT", "/")]
    answers = [await ask_raw(service.port, each) for each in sent]
    assert [each.status for each in answers] == [502, 200, 400, 405]
    assert all(parsedate_to_datetime(each.header("date")).tzinfo for each in answers)
    assert "GET, HEAD" in answers[-1].header("allow")


async def test_a_link_of_endless_quotes_is_passed_in_no_time(upstream, proxy):
    link = '"' + '\\"' * 300_000
    up = await upstream(reply(headers={"Link": link}))
    service = await proxy({"url": up.url, "rewrite_urls": "on"}, limits={"header_size": "1MiB"})
    assert (await ask(service.port)).header("link") == link


async def test_a_pipeline_cannot_keep_the_event_loop_from_another_caller(upstream, proxy):
    only = [{"match": {"prefix": "/up"}, "upstream": "up"}]
    service = await proxy(upstreams={"up": (await upstream()).url}, routes=only)
    await opened(service.port, request(target="/nowhere") * 2000)
    await eventually(lambda: service.telemetry.unrouted[404])
    assert (await ask(service.port, target="/up")).status == 200
    assert service.telemetry.unrouted[404] < 2000
