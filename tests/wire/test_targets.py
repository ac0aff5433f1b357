import pytest

from tests.support.sockets import ask, reply

MOUNTED = [{"match": {"prefix": "/orders"}, "strip_prefix": "on"}]


@pytest.mark.parametrize(
    ("target", "sent"),
    [
        ("/orders/7?a=%2f", "/v2/7?a=%2f"),
        ("/orders", "/v2"),
        ("/orders?a", "/v2?a"),
        ("/orders-old/7", "/v2/orders-old/7"),
        ("/a/../b", "/v2/a/../b"),
    ],
)
async def test_the_prefix_comes_off_and_the_base_path_goes_on(upstream, proxy, target, sent):
    up = await upstream()
    await ask((await proxy(up.url + "/v2", routes=MOUNTED)).port, target=target)
    assert up.requests[0].target == sent


@pytest.mark.parametrize("target", ["/../admin", "/a/%2e%2E/../admin", "/x/../orders/7"])
async def test_dot_segments_cannot_leave_the_base_path(upstream, proxy, target):
    up = await upstream()
    response = await ask((await proxy(up.url + "/v2", routes=MOUNTED)).port, target=target)
    assert (response.status, up.requests) == (400, [])


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("{}/v2/8?a#b", "http://app/orders/8?a#b"),
        ("/v2/8", "/orders/8"),
        ("https://app/v2/8", "https://app/orders/8"),
        ("http://app/v22/8", "http://app/v22/8"),
        ("{}/v22/8", "{}/v22/8"),
        ("http://other.test/v2/8", "http://other.test/v2/8"),
        ("8", "8"),
    ],
)
async def test_urls_that_name_the_upstream_lead_back_to_us(upstream, proxy, given, expected):
    up = await upstream()
    given, expected = given.format(up.url), expected.format(up.url)
    link = '<{0}>; rel=next; title="</v2/9>", <{0}>; rel=last'
    up.script = [reply(302, headers={"Location": given, "Link": link.format(given)})]
    service = await proxy({"url": up.url + "/v2", "rewrite_urls": "on"}, routes=MOUNTED)
    response = await ask(service.port, target="/orders/7")
    assert response.header("location") == expected
    assert response.header("link") == link.format(expected)


async def test_urls_are_not_rewritten_unasked(upstream, proxy):
    up = await upstream()
    up.script = [reply(302, headers={"Location": up.url + "/a"})]
    assert (await ask((await proxy(up)).port)).header("location") == up.url + "/a"


async def test_a_full_url_may_name_an_upstream_or_a_routes_host(upstream, proxy):
    main, shop = await upstream(), await upstream()
    routes = [{"match": {"host": "shop.test"}, "upstream": "shop"}]
    service = await proxy(main.url + "/v2", upstreams={"shop": shop.url}, routes=routes)
    await ask(service.port, target=main.url + "/v2/a?b=%2f")
    await ask(service.port, target="http://shop.test?c")
    assert [each.target for each in main.requests] == ["/v2/a?b=%2f"]
    assert [(each.target, each.header("host")) for each in shop.requests] == [("/?c", "shop.test")]


async def test_it_is_never_an_open_proxy(upstream, proxy):
    up, stranger = await upstream(), await upstream()
    service = await proxy(up.url + "/v2")
    place = f"127.0.0.1:{stranger.port}"
    for target in (stranger.url, f"{up.url}/v22", f"{up.url}@{place}/v2"):
        assert (await ask(service.port, target=target)).status == 403
    assert (await ask(service.port, "CONNECT", place)).status == 405
    assert not up.peers + stranger.peers


async def test_trace_is_refused_only_where_it_would_echo_set_headers(upstream, proxy):
    up = await upstream()
    keyed = await proxy({"url": up.url, "set_headers": {"x-key": "secret"}})
    assert ((await ask(keyed.port, "TRACE")).status, up.requests) == (405, [])
    assert (await ask((await proxy(up)).port, "TRACE")).status == 200


async def test_without_a_default_upstream_other_requests_get_404(upstream, proxy):
    routes = [{"match": {"prefix": "/a"}, "upstream": "a"}]
    service = await proxy(upstreams={"a": (await upstream()).url}, routes=routes)
    assert [(await ask(service.port, target=x)).status for x in ("/a", "/b")] == [200, 404]
