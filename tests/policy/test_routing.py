import re
from fnmatch import fnmatch
from urllib.parse import parse_qsl

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.config.reachability import EarlierRoutes, Taker
from proxy.message.headers import Headers
from proxy.policy.patterns import literal_start
from proxy.policy.regexes import Regex
from proxy.policy.routing import Router
from proxy.policy.settings import Match
from proxy.policy.targets import leaves_base, match_path, strip_prefix


def find(matches, target, method="GET", **headers):
    router = Router((match, position) for position, match in enumerate(matches))
    return router.find(method, match_path(target), target, Headers.of_text(headers))


@pytest.mark.parametrize(
    ("target", "path"),
    [
        ("/a/b?c=/../%41", "/a/b"),
        ("/a/../b/./c", "/b/c"),
        ("/a/%2e%2E/b", "/b"),
        ("/../../a/..", "/"),
        ("/a/b/..", "/a/"),
        ("/%61%2fb%zz%", "/a%2Fb%zz%"),
        ("/%252e%252e/a", "/%252e%252e/a"),
        ("//a/.well-known/...", "//a/.well-known/..."),
        ("/\u00e9\udcff", "/%C3%A9%FF"),
    ],
)
def test_matching_sees_one_spelling_of_a_path(target, path):
    assert match_path(target) == path


@pytest.mark.parametrize(
    ("target", "position"),
    [("/order", 0), ("/order/", 0), ("/order?x", 0), ("/order-admin/1", 1), ("/orders", None)],
)
def test_a_prefix_matches_whole_segments(target, position):
    assert find([Match(prefix="/order"), Match(prefix="/order-admin")], target) == position


def test_the_first_match_wins_over_a_longer_one():
    assert find([Match(prefix="/a", methods={"GET"}), Match(path="/a/b")], "/a/b") == 0


@pytest.mark.parametrize(
    ("host", "position"),
    [("A.example:81", 0), ("a.example.", 1), ("a.example:82", 1), ("[::1]:5", 2), ("[::1]", 2)],
)
def test_a_port_counts_only_where_the_route_names_one(host, position):
    matches = [Match(hosts=(each,)) for each in ("a.example:81", "a.example", "[::1]")]
    assert find(matches, "/", Host=host) == position


@pytest.mark.parametrize(
    ("pattern", "start"),
    [
        (r"^/a\.b/[0-9]+", "/a.b/"),
        (r"^/a/(b|c)", "/a/"),
        (r"^/ab?", "/a"),
        (r"^/a\d", "/a"),
        (r"/a", ""),
        (r"^/a|/b", ""),
        (r"^/a[(]|/b", ""),
        (r"^/a\(|/b", ""),
        (r"(?i)^/a", ""),
        (r"^/a(?#)?", ""),
    ],
)
def test_a_regex_is_indexed_only_by_what_it_must_start_with(pattern, start):
    assert literal_start(Regex(pattern)) == start


@pytest.mark.parametrize(
    ("target", "stripped"),
    [
        ("/a/b", "/"),
        ("/a/b?x=/..", "/?x=/.."),
        ("/%61/b/%7e//c/../d?%41", "/%7e//c/../d?%41"),
        ("/x/../a/b/c", None),
        ("/a/./b/c", None),
        ("/a/b/../b/c", None),
    ],
)
def test_stripping_keeps_the_rest_as_sent_or_refuses(target, stripped):
    assert strip_prefix(target, "/a/b") == stripped


@pytest.mark.parametrize(
    "target",
    ["/..", "/a/../../b", "/%2E%2e/b", "/.%2e?x", "//../b", "/..%2fb", "/..;x/b", "/..\\b"],
)
def test_a_target_that_any_server_reads_as_climbing_leaves_the_base(target):
    assert leaves_base(target)


@pytest.mark.parametrize(
    "target", ["/", "/a/..", "/a..b/...", "/?../..", "/a/..%2fb", "/%252e%252e"]
)
def test_other_dots_stay_within_the_base(target):
    assert not leaves_base(target)


def naively_matches(match, method, target, headers):
    path, query = match_path(target), parse_qsl(target.partition("?")[2], keep_blank_values=True)
    host = headers["host"].lower()
    is_mounted, path = f"{path}/".startswith(match.mount + "/"), path[len(match.mount) :] or "/"
    names = host, host.partition(":")[0]
    return all(
        [
            is_mounted,
            match.prefix is None or f"{path}/".startswith(match.prefix.rstrip("/") + "/"),
            match.path is None or re.fullmatch(match.path.replace("{x}", "[^/]+"), path),
            match.regex is None or re.search(match.regex.pattern, path),
            match.methods is None or method in match.methods,
            not match.hosts or any(fnmatch(name, x) for name in names for x in match.hosts),
            *(n in headers and v in ("*", headers[n]) for n, v in match.headers),
            *(n in dict(query) if v == "*" else (n, v) in query for n, v in match.query),
        ]
    )


PATHS = ["/", "/a", "/a/", "/ab", "/b", "/a/a", "/a/b", "/b/a", "/a/ab", "//a", "/a/b/a", "/b/../a"]
REGEXES = [
    "^/a",
    "^/a/",
    "^/ab?$",
    "b$",
    "^/a/(a|b)",
    "^/b|/a$",
    "^/a/*b",
    "^/$",
    "^/?a",
    "^/a{0}b",
]
LOCATIONS = [
    {},
    *({"prefix": prefix} for prefix in ["/", "/a", "/ab", "/a/b", "/b"]),
    *({"path": path} for path in [*PATHS[:7], "/{x}", "/a/{x}", "/{x}/a", "/{x}/{x}/a"]),
    *({"regex": Regex(regex)} for regex in REGEXES),
    *({"prefix": "/a", "regex": Regex(regex)} for regex in REGEXES[:4]),
]
CONDITIONS = [
    {},
    {"methods": frozenset({"PUT"})},
    *({"hosts": hosts} for hosts in [("h",), ("h:81",), ("*.h", "other"), ("*.b.h:81",)]),
    *({"mount": mount} for mount in ["/a", "/a/b"]),
    *({kind: (("k", value),)} for kind in ["headers", "query"] for value in ["*", "1"]),
]
REQUESTS = [
    ("GET", "", Headers.of_text({"Host": "other"})),
    ("PUT", "?k=2&k=1", Headers.of_text({"Host": "H", "K": "2"})),
    ("GET", "?k", Headers.of_text({"Host": "h:81", "K": "1"})),
    ("GET", "", Headers.of_text({"Host": "a.b.h:81"})),
]
PARTS = st.tuples(*map(st.sampled_from, (LOCATIONS, CONDITIONS, CONDITIONS)))


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(PARTS.map(lambda parts: Match(**parts[0] | parts[1] | parts[2])), max_size=8))
def test_the_router_agrees_with_trying_each_route_in_turn(matches):
    router = Router((match, position) for position, match in enumerate(matches))
    for path in PATHS:
        for method, query, headers in REQUESTS:
            target = path + query
            hits = (n for n, m in enumerate(matches) if naively_matches(m, method, target, headers))
            assert router.find(method, match_path(target), target, headers) == next(hits, None)


@settings(derandomize=True, deadline=None, database=None, max_examples=300)
@given(st.lists(PARTS.map(lambda parts: Match(**parts[0] | parts[1] | parts[2])), max_size=8))
def test_no_route_that_can_match_is_called_unreachable(matches):
    router, earlier = Router((match, n) for n, match in enumerate(matches)), EarlierRoutes()
    hidden = {n for n, match in enumerate(matches) if earlier.add(match, Taker(n))}
    for path in PATHS:
        for method, query, headers in REQUESTS:
            assert router.find(method, match_path(path), path + query, headers) not in hidden
