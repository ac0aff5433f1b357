"""An upstream's URL is used as written, and its query is a credential."""

import pytest
from click.testing import CliRunner

from proxy.cli import main
from proxy.config import PolicyError, parse_policy
from proxy.config.credentials import may_lend_more
from tests.support.sockets import ask, reply

SECRET = "s3cr3t"
MOUNTED = [{"match": {"prefix": "/in"}, "strip_prefix": "on"}]
TARGETS = {
    "/hooks": {
        "/": "/hooks",
        "/?a": "/hooks?a",
        "/7/": "/hooks/7/",
        "//": "/hooks//",
        "/in": "/hooks",
        "/in?a": "/hooks?a",
        "/in/": "/hooks/",
        "/in/?a": "/hooks/?a",
    },
    "/hooks/": {"/": "/hooks/", "/7": "/hooks/7", "/in": "/hooks/", "/in/": "/hooks/"},
    "/": {"/": "/", "/7": "/7", "/in": "/", "/in?a": "/?a"},
    "/hooks?k=a/b+c%3d": {
        "/": "/hooks?k=a/b+c%3d",
        "/?": "/hooks?k=a/b+c%3d",
        "/7#x": "/hooks/7?k=a/b+c%3d#x",
        "/in/7?k=%2f&&b?": "/hooks/7?k=a/b+c%3d&k=%2f&&b?",
    },
    "?k=é": {"/": "/?k=%C3%A9", "/7?a": "/7?k=%C3%A9&a"},
}


@pytest.mark.parametrize("written", TARGETS)
async def test_the_url_is_used_as_written(upstream, proxy, written):
    up = await upstream()
    service = await proxy(up.url + written, routes=MOUNTED)
    for target in TARGETS[written]:
        await ask(service.port, "POST", target)
    assert [each.target for each in up.requests] == list(TARGETS[written].values())


async def test_a_full_url_keeps_its_own_slash_or_the_lack_of_one(upstream, proxy):
    up = await upstream()
    service = await proxy(up.url + "/v2")
    for path in (paths := ["/v2", "/v2/", "/v2?a", "/v2/?a"]):
        await ask(service.port, target=up.url + path)
    assert [each.target for each in up.requests] == paths


async def test_a_fallback_gets_its_own_url_and_not_the_others_query(upstream, proxy):
    first, second = await upstream(503), await upstream()
    service = await proxy(
        f"{first.url}/a/?k=1",
        upstreams={"spare": f"{second.url}/b?k=2"},
        defaults={"retry": {"max_retries": 1}, "fallback": {"upstream": "spare"}},
    )
    assert (await ask(service.port, target="/?q")).status == 200
    assert [each.target for each in first.requests] == ["/a/?k=1&q"] * 2
    assert [each.target for each in second.requests] == ["/b?k=2&q"]


async def test_a_stale_answer_is_not_shared_across_the_slash(upstream, proxy):
    up = await upstream(200, 503)
    defaults = {"retry": "off", "fallback": {"stale": "1m"}}
    service = await proxy(up.url + "/a", routes=MOUNTED, defaults=defaults)
    statuses = [(await ask(service.port, target=x)).status for x in ("/in", "/in/", "/in")]
    assert statuses == [200, 503, 200]


@pytest.mark.parametrize(
    ("written", "target", "given", "expected"),
    [
        ("/a", "/in", "{}/a/", "http://app/in/"),
        ("/a", "/7", "{}/a/", "http://app/"),
        ("/a", "/", "{}/a", "http://app/"),
        ("/a", "/", "{}/a/?page=2", "http://app/?page=2"),
        # Rewritten, these would lead back to the same request for ever.
        ("/a", "/", "{}/a/", "{}/a/"),
        ("/a/", "/in?q", "{}/a?q", "{}/a?q"),
        ("/a?k=x", "/", "{}/a/?k=x", "{}/a/"),
        ("/a?k=x+y%3D&v", "/in/7", "{}/a/8?v=&p=2&k=x%20y%3d#f", "http://app/in/8?p=2#f"),
        ("/a?k=x", "/7", "http://app/a/8?k=x", "http://app/8"),
        ("/a?k=x", "/7", "/login?k=x&k=y", "/login?k=y"),
        ("/a?k=x", "/7?p=2", "?k=x", "?"),
        ("/a?v=1", "/7", "https://other.test/?v=1", "https://other.test/?v=1"),
    ],
)
async def test_a_rewritten_redirect_neither_loops_nor_shows_the_query(
    upstream, proxy, written, target, given, expected
):
    up = await upstream()
    up.script = [reply(308, headers={"Location": given.format(up.url)})]
    service = await proxy({"url": up.url + written, "rewrite_urls": "on"}, routes=MOUNTED)
    assert (await ask(service.port, target=target)).header("location") == expected.format(up.url)


async def test_a_rewritten_link_does_not_show_the_query(upstream, proxy):
    up = await upstream(reply(headers={"Link": f"</a?k={SECRET}&page=2>; rel=next"}))
    service = await proxy({"url": f"{up.url}/a?k={SECRET}", "rewrite_urls": "on"})
    assert (await ask(service.port)).header("link") == "</?page=2>; rel=next"


async def test_trace_would_echo_the_query_and_is_refused(upstream, proxy):
    up = await upstream()
    service = await proxy(f"{up.url}?k={SECRET}")
    assert ((await ask(service.port, "TRACE")).status, up.requests) == (405, [])
    assert SECRET not in repr(service.settings)


def test_a_query_is_not_lent_to_the_network_unasked():
    old, new = (f"upstream: http://h/?k={key}".encode() for key in "ab")
    with pytest.raises(PolicyError, match="would lend this policy's credentials"):
        parse_policy(old, environ={"RETRY_PROXY_DEFAULT_HOST": "0.0.0.0"})
    assert may_lend_more(parse_policy(old), parse_policy(new))


@pytest.mark.parametrize(
    ("written", "said"),
    [
        ("http://h/a?k=%s", "sent as   /a?(hidden)"),
        ("http://h/a?k=%s#b", "has a fragment"),
        ("http://u:1?%s@h", "has an @ after a ?"),
        ("htp://h?k=%s", "is not a URL"),
        ("http://h:99999?k=%s", "out of range"),
        ("http://127.0.0.1:8080?k=%s", "own listen address"),
        ("['http://h?k=%s', 'http://h?k=2']", "differ only in their query"),
        ("{url: http://h?k=%s", "policy.yaml:"),
        ("{url:http://h?k=%s}", "policy.yaml:"),
    ],
)
def test_neither_check_nor_explain_shows_the_query(tmp_path, written, said):
    (policy := tmp_path / "policy.yaml").write_text(f"upstream: {written % SECRET}")
    commands = ["check", str(policy)], ["explain", str(policy), "POST", "/"]
    output = "".join(CliRunner().invoke(main, each).output for each in commands)
    assert said in output
    assert SECRET not in output
