import gzip

import pytest

from tests.support.sockets import ask, ask_raw, chunked_request, reply, request

FORWARDED = "X-Forwarded-For", "X-Forwarded-Proto", "X-Forwarded-Host"


def forwarded(message):
    return tuple(message.header(name) for name in FORWARDED)


async def test_heads_pass_byte_for_byte_and_nothing_is_invented(upstream, proxy):
    odd = b'x-b: 1\r\nX-a: r\xe9sum\xe9\r\nEmpty: \r\nX-B: caf\xc3\xa9 \t "q"\r\nLast: \r\n'
    sent = b"POST / HTTP/1.1\r\nhOst: app\r\nContent-Length: 0\r\n" + odd
    answer = b"HTTP/1.1 299 Tr\xe8s  bien\r\ncontent-length: 2\r\n" + odd + b"\r\n"
    up = await upstream(answer + b"ok")
    response = await ask_raw((await proxy(up)).port, sent + b"\r\n")
    added = b"X-Forwarded-For: 127.0.0.1\r\nX-Forwarded-Proto: http\r\nX-Forwarded-Host: app\r\n"
    assert up.requests[0].head == sent + added + b"\r\n"
    assert (response.head, response.body) == (answer, b"ok")


@pytest.mark.parametrize(
    "target", ["/q/%2F/a%3ab%40c%2525?sig=x%2By%3D&s=a+b%20c&k&k=", "/a?", "//a/../b/./%zz", "*"]
)
async def test_the_target_is_the_same_on_every_attempt(upstream, proxy, target):
    up = await upstream(503, 200)
    await ask((await proxy(up)).port, "OPTIONS", target)
    assert [each.target for each in up.requests] == [target] * 2


async def test_no_cookie_is_remembered_or_requoted(upstream, proxy):
    cookie = 'k=a/b=; j={"n":1}'
    up = await upstream(*(reply(each, headers={"Set-Cookie": "sid=aaa"}) for each in (503, 200)))
    service = await proxy(f"http://localhost:{up.port}")
    assert (await ask(service.port)).header("set-cookie") == "sid=aaa"
    await ask(service.port)
    await ask(service.port, headers={"Cookie": cookie})
    assert [each.header("cookie") for each in up.requests] == [None, None, None, cookie]


async def test_long_and_many_headers_pass(upstream, proxy):
    headers = {"Cookie": "c" * 16_384, **{f"X-{n}": "v" for n in range(150)}}
    up = await upstream(reply(headers={"X-Long": "r" * 16_384}))
    response = await ask((await proxy(up)).port, "GET", "/?" + "q" * 12_288, headers=headers)
    assert response.header("x-long") == "r" * 16_384
    assert up.requests[0].fields[1:152] == list(headers.items())
    assert len(up.requests[0].target) == 12_290


@pytest.mark.parametrize(("extra", "status"), [(0, 200), (1, 431)])
async def test_the_limit_is_on_the_whole_request_head(upstream, proxy, extra, status):
    service = await proxy(await upstream(), limits={"header_size": "4KiB"})
    headers = {f"X-{n}": "v" * 90 for n in range(30)}
    headers["Pad"] = "p" * (4096 - len(request(headers={**headers, "Pad": ""})) + extra)
    assert (await ask(service.port, headers=headers)).status == status


async def test_a_target_over_the_limit_gets_414_even_if_it_never_ends(upstream, proxy):
    service = await proxy(await upstream())
    assert (await ask_raw(service.port, b"GET /" + b"a" * 70_000)).status == 414


@pytest.mark.parametrize(
    "answer",
    [
        reply(headers={f"X-{n}": "v" * 90 for n in range(50)}),
        b"HTTP/1.1 200 OK\r\nX-Endless: " + b"v" * 5000,
        b"HTTP/1.1 103 Hint\r\n\r\n" * 500,
    ],
    ids=["whole", "endless", "interim"],
)
async def test_a_response_head_over_the_limit_gives_502_and_no_retry(upstream, proxy, answer):
    up = await upstream(answer)
    service = await proxy(up, limits={"header_size": "4KiB"})
    response = await ask_raw(service.port, b"GET / HTTP/1.0\r\n\r\n")
    assert (response.status, len(up.requests)) == (502, 1)
    assert "http_response_header_section_size" in response.header("proxy-status")


async def test_hop_by_hop_headers_stop_in_both_directions(upstream, proxy):
    hops = {"Connection": "close, X-Hop", "X-Hop": 1, "Keep-Alive": "timeout=9", "TE": "trailers"}
    up = await upstream(200, reply(headers=hops))
    service = await proxy(up)
    await ask(service.port, headers={**hops, "Proxy-Authorization": "Basic eA=="})
    response = await ask(service.port)
    assert [name for name, _ in up.requests[0].fields] == ["Host", *FORWARDED]
    assert response.fields == [("Content-Length", "2")]
    assert len(up.peers) == 1


async def test_connection_cannot_take_away_the_framing_or_host(upstream, proxy):
    up = await upstream()
    await ask((await proxy(up)).port, "PUT", "/", b"abc", {"Connection": "content-length, host"})
    assert (up.requests[0].body, up.requests[0].header("host")) == (b"abc", "app")


@pytest.mark.parametrize("coding", ["gzip", "br", "zstd"])
async def test_compressed_bodies_are_left_alone(upstream, proxy, coding):
    body, headers = gzip.compress(b"text" * 100), {"Content-Encoding": coding}
    up = await upstream(503, reply(200, body, headers))
    response = await ask((await proxy(up)).port, "PUT", "/", body, headers)
    for message in (*up.requests, response):
        assert (message.body, message.header("content-encoding")) == (body, coding)


async def test_a_request_keeps_its_framing(upstream, proxy):
    up = await upstream()
    service = await proxy(up)
    await ask(service.port, "GET")
    await ask(service.port, "DELETE")
    await ask_raw(service.port, chunked_request("GET", b'{"a"', b":1}"))
    await ask(service.port, "PUT", body=bytes(5 << 20))
    framing = [(x.header("content-length"), x.header("transfer-encoding")) for x in up.requests]
    assert framing == [(None, None), (None, None), (None, "chunked"), (str(5 << 20), None)]
    assert up.requests[2].json() == {"a": 1}


@pytest.mark.parametrize(
    ("trusted", "expected", "standard"),
    [
        ("127.0.0.0/8", ("192.0.2.1, 127.0.0.1", "https", "shop"), "for=x"),
        ("10.0.0.0/8", ("127.0.0.1", "http", "app"), None),
    ],
)
async def test_only_a_trusted_proxy_is_believed(upstream, proxy, trusted, expected, standard):
    up = await upstream()
    claims = dict(zip(FORWARDED, ("192.0.2.1", "https", "shop"), strict=True), Forwarded="for=x")
    await ask((await proxy(up, trusted_proxies=[trusted])).port, headers=claims)
    assert (forwarded(up.requests[0]), up.requests[0].header("forwarded")) == (expected, standard)


async def test_forwarded_headers_can_be_left_out(upstream, proxy):
    up = await upstream()
    await ask((await proxy({"url": up.url, "forwarded_headers": "off"})).port)
    assert up.requests[0].fields == [("Host", "app")]


@pytest.mark.parametrize(
    ("mode", "host"),
    [("auto", "app"), ("preserve", "app"), ("rewrite", "127.0.0.1:{}"), ("in.test", "in.test")],
)
async def test_host_follows_host_header(upstream, proxy, mode, host):
    up = await upstream()
    await ask((await proxy({"url": up.url, "host_header": mode})).port)
    assert up.requests[0].fields[0] == ("Host", host.format(up.port))


async def test_headers_are_set_and_removed_on_every_attempt(upstream, proxy):
    up = await upstream(503, 200)
    edits = {"set_headers": {"authorization": "ours"}, "remove_headers": ["X-DEBUG"]}
    service = await proxy({"url": up.url, **edits})
    await ask(service.port, headers={"AUTHORIZATION": "theirs", "X-Debug": 1})
    seen = [(each.header("authorization"), each.header("x-debug")) for each in up.requests]
    assert seen == [("ours", None)] * 2
