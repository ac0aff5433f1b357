"""Inheritance, names and routes that can never match."""

from pathlib import Path

import pytest

from proxy.config import PolicyError, load_policy, parse_policy
from proxy.policy import settings as s


def routes(*written, defaults=""):
    text = "upstream: http://app\nupstreams: {spare: 'http://spare'}\n"
    text += f"defaults: {{{defaults}}}\nroutes:\n" + "".join(f"- {{{r}}}\n" for r in written)
    return parse_policy(text.encode(), environ={}).routes


def policy(route, defaults=""):
    return routes(route, defaults=defaults)[0].policy


def matching(*matches):
    return routes(*(f"match: {{{match}}}" for match in matches))


def test_a_route_inherits_key_by_key():
    merged = policy("retry: {max_retries: 1, errors: }", "retry: {errors: reset}, budget: off")
    assert merged == s.Policy(
        s.Retry(max_retries=1, errors={"reset"}), s.Backoff(stretch=False), budget=None
    )


def test_the_top_level_upstream_takes_the_rest_under_the_defaults():
    last = routes("match: {prefix: /a}, budget: on", defaults="budget: off")[-1]
    assert last == s.Route("default", policy=s.Policy(budget=None))


def test_retry_off_takes_the_breaker_and_the_hedge_with_it():
    merged = policy("retry: off", "hedge: on, breaker: {failures: 3}")
    assert merged.retry is s.NO_RETRY
    assert (merged.breaker, merged.hedge) == (None, None)


@pytest.mark.parametrize(
    ("route", "defaults"),
    [
        ("retry: off, breaker: {failures: 3}", ""),
        ("breaker: {failures: 3}", "retry: off"),
        ("budget: off", "retry: off, breaker: {failures: 3}"),
    ],
)
def test_a_breaker_written_under_retry_off_fails_at_once(route, defaults):
    assert policy(route, defaults).breaker == s.Breaker(failures=3, max_wait=0)


def test_a_block_over_an_inherited_off_is_on_again_with_its_defaults():
    merged = policy("retry: {errors: reset}, budget: {burst: 5}", "retry: off, budget: off")
    assert merged == s.Policy(retry=s.Retry(errors={"reset"}), budget=s.Budget(burst=5))


def test_a_percentile_replaces_an_inherited_fixed_hedge():
    assert policy("hedge: {after: p99}", "hedge: {after: 1s}").hedge == s.Hedge(None, 99)


def test_a_fallback_is_replaced_whole():
    assert policy("fallback: {body: b}", "fallback: {status: 503}").fallback.status == 200


def test_an_upstream_does_not_inherit_itself_as_its_fallback():
    own, other = routes("upstream: spare", defaults="fallback: {upstream: spare}")
    assert (own.policy.fallback, other.policy.fallback) == (None, s.UpstreamFallback(("spare",)))


def test_passthrough_keeps_only_the_timeouts_and_proxy_status():
    merged = policy("passthrough: on, timeout: {total: 1s}", "hedge: on, proxy_status: off")
    assert merged == s.Policy(
        s.NO_RETRY,
        timeout=s.Timeout(total=1),
        backoff=s.Backoff(stretch=False),
        budget=None,
        breaker=None,
        proxy_status=False,
    )


def test_names_come_from_the_match_and_show_no_values():
    matches = ["headers: {x-key: s3cret}", "headers: {x-key: other}", "path: /a"]
    matches.append("prefix: /a/, methods: [put, get]")
    names = [route.name for route in matching(*matches)]
    assert names[2:] == ["=/a", "GET,PUT /a", "default"]
    assert names[0].startswith("header:x-key ")
    assert names[0] != names[1]
    assert "s3cret" not in names[0]
    assert {route.name for route in matching(*reversed(matches))} == set(names)


def test_a_name_may_be_in_any_script():
    name = "\u0645\u06cc\u200c\u0631\u0648\u062f"  # Persian, with its zero-width non-joiner
    assert routes(f"name: {name}")[0].name == name


def test_paths_are_spelt_as_matching_sees_them():
    assert matching("prefix: '/caf\u00e9 %7e%2f/'")[0].match.prefix == "/caf%C3%A9%20~%2F"


@pytest.mark.parametrize(
    "matches",
    [
        ("", "prefix: /a"),
        ("prefix: /", "regex: a"),
        ("prefix: /a", "prefix: /a/b, methods: GET"),
        ("prefix: /a", "path: '/a/{id}'"),
        ("prefix: /a", "regex: '^/a/[0-9]+'"),
        ("path: '/a/{id}'", "path: /a/new"),
        ("regex: '[.]png$'", "path: /a.png"),
        ("regex: a", "regex: a, host: h"),
        ("host: h", "host: 'H:81'"),
        ("headers: {a: '*'}", "headers: {b: x, A: y}"),
        ("methods: GET", "methods: PUT", "methods: [GET, PUT]"),
    ],
)
def test_a_route_whose_requests_are_all_taken_is_a_mistake(matches):
    with pytest.raises(PolicyError) as raised:
        matching(*matches)
    (mistake,) = raised.value.mistakes
    assert mistake.key == f"routes[{len(matches) - 1}]"
    assert "can never match, as the route on line 5" in mistake.message


@pytest.mark.parametrize(
    "matches",
    [
        ("prefix: /order", "prefix: /order-admin"),
        ("prefix: /a/b", "prefix: /a"),
        ("path: /a", "prefix: /a"),
        ("path: /a/new", "path: '/a/{id}'"),
        ("path: '/a/{id}'", "path: /a/"),
        ("prefix: /a", "regex: '^/a'"),
        ("prefix: /a", "regex: '^/a/x|/b'"),
        ("methods: GET", "methods: [GET, PUT]"),
        ("host: 'h:81'", "host: h"),
        ("headers: {a: x}", "headers: {a: '*'}"),
        ("headers: {a: x}", "query: {a: x}"),
    ],
)
def test_a_route_with_requests_left_for_it_loads(matches):
    assert len(matching(*matches)) == 3


def test_the_one_hidden_route_among_thousands_is_found():
    matches = [f"prefix: /p{n}" for n in range(1000)] + [f"query: {{a: {n}}}" for n in range(1000)]
    with pytest.raises(PolicyError) as raised:
        matching(*matches, "path: /p500/x")
    assert [mistake.key for mistake in raised.value.mistakes] == ["routes[2000]"]


@pytest.mark.parametrize(
    "edit", ["remove_headers: Idempotency-Key", "set_headers: {Idempotency-Key: k}"]
)
def test_a_trusted_key_must_reach_the_upstream_as_it_is(edit):
    text = f"upstream: {{url: 'http://app', {edit}}}\n"
    parse_policy(text.encode(), environ={})
    with pytest.raises(PolicyError, match="2:1: defaults: relies on Idempotency-Key"):
        parse_policy(f"{text}defaults: {{retry: {{idempotency_key: trust}}}}".encode(), environ={})


TRUST = "retry: {idempotency_key: trust}"
ONLY_UNRUN = "idempotency_key: trust, statuses: 429, unprocessed_statuses: 429, errors: "


def with_spare(
    route, defaults="", edit="remove_headers: Idempotency-Key", urls="http://a,http://b"
):
    text = f"""
    upstream: http://app
    upstreams: {{spare: {{url: {urls.split(",")}, {edit}}}}}
    deliveries: {{store: d.db}}
    defaults: {{fallback: {{upstream: spare}}, {defaults}}}
    routes: [{{{route}}}]
    """
    return parse_policy(text.encode(), environ={})


@pytest.mark.parametrize(
    "written",
    [
        {"route": TRUST + ", fallback: {upstream: spare}"},
        {"route": TRUST, "edit": "set_headers: {Idempotency-Key: k}"},
        {"route": "retry: {idempotency_key: require}"},
        {"route": "retry: {idempotency_key: generate}"},
        {"route": "match: {prefix: /a}, fallback: off", "defaults": TRUST},
        {"route": TRUST + ", match: {methods: [GET, PATCH]}"},
        {"route": f"retry: {{{ONLY_UNRUN} reset}}"},
        {"route": f"retry: {{{ONLY_UNRUN} timeout}}, timeout: {{attempt: 1s}}"},
        {"route": f"retry: {{{ONLY_UNRUN} connect, when: {{status: 500}}}}"},
    ],
    ids=str,
)
def test_a_fallback_upstream_that_could_run_a_write_twice_is_refused(written):
    with pytest.raises(PolicyError, match="which the fallback upstream spare sets or removes"):
        with_spare(**written)


@pytest.mark.parametrize(
    "written",
    [
        {"route": TRUST, "edit": "remove_headers: Cookie"},
        {"route": TRUST, "urls": "http://a"},
        {"route": "retry: {idempotency_key: ignore}"},
        {"route": "retry: {idempotency_key: trust, max_retries: 0}"},
        {"route": TRUST + ", fallback: off"},
        {"route": TRUST + ", deliver: on"},
        {"route": TRUST + ", match: {methods: [GET, PUT]}"},
        {"route": f"retry: {{{ONLY_UNRUN} [connect, timeout]}}"},
    ],
    ids=str,
)
def test_a_fallback_upstream_may_lose_a_key_that_no_second_copy_rests_on(written):
    assert with_spare(**written).routes


STRETCH, NO_STRETCH = "backoff: {stretch: on}", "backoff: {stretch: off}"


@pytest.mark.parametrize(
    ("defaults", "route", "stretches"),
    [
        ("", "", True),
        ("retry: {statuses: 503}", "retry: {max_retries: }, backoff: on", True),
        ("", "retry: {max_retries: 5}", False),
        ("", "backoff: {jitter: full}", False),
        ("retry: {max_retries: 3}", "budget: off", False),
        ("backoff: {base: 1s}", "", False),
        ("", "backoff: {base: 1s, stretch: on}", True),
        ("retry: {max_retries: 3}", STRETCH, True),
        (STRETCH, "retry: {max_retries: 3}, backoff: {base: 1s}", True),
        (NO_STRETCH, "", False),
        (NO_STRETCH, STRETCH, True),
        (STRETCH, NO_STRETCH, False),
        (STRETCH, "retry: off", False),
        (STRETCH, "retry: {max_retries: 0}", False),
        (STRETCH, "passthrough: on", False),
        (STRETCH, "breaker: off", False),
        (STRETCH, "breaker: {max_wait: 0}", False),
        ("retry: off", "retry: on", True),
        ("breaker: off", "breaker: on", True),
    ],
)
def test_a_written_schedule_is_stretched_only_if_the_policy_asks(defaults, route, stretches):
    assert policy(route, defaults).backoff.stretch is stretches


def test_a_delivery_has_no_stretch():
    with pytest.raises(PolicyError, match=r"deliver\.backoff\.stretch: unknown key"):
        policy(f"deliver: {{{STRETCH}}}")


def test_the_starter_policy_stretches_wherever_it_retries():
    starter = load_policy(str(Path(__file__).parents[2] / "config/policy.yaml"), environ={})
    assert all(route.policy.backoff.stretch for route in starter.routes if not route.passthrough)
