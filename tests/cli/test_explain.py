import re

import pytest
from click.testing import CliRunner

from proxy.cli import main


@pytest.fixture
def run(tmp_path):
    def run(policy, *arguments):
        (tmp_path / "p.yaml").write_text(policy)
        return CliRunner().invoke(main, ["explain", str(tmp_path / "p.yaml"), *arguments])

    return run


@pytest.fixture
def rows(run):
    """The output by label, for one route at /a. Of two rows with one label the later is kept."""

    def rows(keys, method="GET", target="/a", *headers):
        policy = "upstream: ['http://a/v1', 'http://b/v1']\ndeliveries: {store: d.db}\n"
        policy += f"routes: [{{name: a, match: {{prefix: /a}}, {keys}}}]"
        result = run(policy, method, target, *(f"-H{header}" for header in headers))
        assert result.exit_code == 0, result.output
        return dict(re.findall(r"^  (\S.*?)  +(.*)$", result.output, re.MULTILINE))

    return rows


def test_it_shows_the_route_and_the_target_that_goes_upstream(rows):
    shown = rows("strip_prefix: on, retry: {statuses: 5xx}", "get", "/a/7?q")
    assert (shown["route"], shown["sent as"]) == ("a", "/v1/7")
    assert (shown["retry.statuses"], shown["retry.max_retries"]) == ("[500-599]", "5")
    assert rows("", "GET", "/a-admin")["route"] == "default"


def test_the_schedule_doubles_up_to_the_cap(rows):
    shown = rows("retry: {max_retries: 7}, backoff: {base: 1s, jitter: none}")
    waits = [shown[f"retry {number}"] for number in range(1, 8)]
    assert waits == [f"after {seconds}s" for seconds in (1, 2, 4, 8, 16, 30, 30)]
    assert shown["all backoff"] == "at most 1m31s"
    assert shown["worst load"].startswith("8 copies")


@pytest.mark.parametrize(
    ("keys", "ending"),
    [
        ("", "the last is at 10s"),
        ("timeout: {total: 4s}", "the last is at 3s"),
        ("retry: {max_retries: 2}", "backoff.stretch is off"),
        ("backoff: {base: 1s, stretch: on}, breaker: {max_wait: 20s}", "the last is at 20s"),
    ],
)
def test_it_says_whether_the_schedule_is_stretched(rows, keys, ending):
    assert rows(keys)["schedule"].endswith(ending)


def test_a_long_schedule_is_cut_short(rows):
    shown = rows("retry: {max_retries: 5000}")
    assert shown["retry 5000"] == "after 0s to 30s"
    assert "retry 11" not in shown


def test_the_worst_wait_adds_attempts_backoff_holding_and_retry_after(rows):
    keys = "retry: {max_retries: 1}, backoff: {base: 1s}, timeout: {attempt: 3s}"
    assert rows(keys)["worst wait"].startswith(f"{2 * (2 + 3) + 1 + (2 + 10.45) + 30}s ")


def test_the_wait_for_a_body_that_a_condition_searches_is_within_the_timeouts(rows):
    keys = "retry: {when: {body: busy}}, timeout: {total: 1s}"
    assert rows(keys)["worst wait"].startswith("1s ")


@pytest.mark.parametrize(
    ("keys", "label", "text"),
    [
        ("retry: {errors: connect}", "reset", "not retried: it is not in retry.errors"),
        ("", "no connection", "held until"),
        ("retry: {when: {status: 403, wait: 1s}}", "when[0]", "retried"),
        ("retry: {when: {status: 403, wait: 1m}}", "when[0]", "not retried: its wait is above"),
        (
            "backoff: {base: 2s, jitter: none}, timeout: {total: 1s}",
            "reset",
            "not retried: the wait",
        ),
        ("retry: {idempotency_key: trust}", "409 to a resend", "retried, since the first copy"),
        ("retry: {idempotency_key: trust, max_retries: 1}", "409 to a resend", "not retried: no"),
    ],
)
def test_a_verdict_is_the_one_that_the_engine_would_reach(rows, keys, label, text):
    assert rows(keys, "GET", "/a", "Idempotency-Key: k")[label].startswith(text)


@pytest.mark.parametrize(
    ("mode", "method", "headers", "why", "after_reset"),
    [
        ("ignore", "PUT", [], "yes: PUT is in", "retried"),
        ("ignore", "PUT", ["If-Match: x"], "yes", "not retried: a conditional write"),
        ("ignore", "POST", [], "no: POST is not in", "not retried: the request may have run"),
        ("ignore", "POST", ["Idempotency-Key: k"], "no: its Idempotency-Key", "not retried"),
        ("trust", "POST", ["Idempotency-Key: k"], "yes: the route trusts", "retried"),
        ("generate", "POST", [], "yes: the proxy gives", "retried"),
        ("ignore", "GET", ["Retry-Proxy-Retries: 0"], "yes", "not retried: no retries"),
    ],
)
def test_it_says_whether_and_why_a_request_is_retried(
    rows, mode, method, headers, why, after_reset
):
    shown = rows(f"retry: {{idempotency_key: {mode}}}", method, "/a", *headers)
    assert shown["repeatable"].startswith(why)
    assert shown["reset"].startswith(after_reset)


def test_a_post_is_retried_only_where_nothing_ran(rows):
    shown = rows("breaker: off, retry: {unprocessed_statuses: 429}", "POST")
    assert shown["429"] == shown["no connection"] == "retried, since nothing ran"
    assert shown["408, 502, 503, 504"].startswith("not retried")


def test_the_callers_headers_tighten_and_never_loosen(rows):
    shown = rows("", "GET", "/a", "Retry-Proxy-Retries: 9", "Retry-Proxy-Timeout: 2s")
    assert shown["worst load"].startswith("6 copies")
    assert shown["worst wait"].startswith("2s ")


@pytest.mark.parametrize(
    ("keys", "asked", "label", "text"),
    [
        ("", ["GET"], "breaker", "holds callers for up to 10s"),
        ("", ["GET"], "balancing", "2 URLs"),
        ("bulkhead: on", ["GET"], "bulkhead", "100 attempts at once"),
        ("rate_limit: 600/m", ["GET"], "rate limit", "10 a second"),
        ("hedge: {after: 50ms}", ["GET"], "hedge", "after 50ms"),
        ("hedge: on", ["PUT"], "hedge", "none"),
        ("fallback: {stale: 5m}", ["GET"], "fallback", "up to 5m old"),
        ("deliver: on", ["POST"], "gives up", "after 1d"),
        ("retry: {idempotency_key: require}", ["POST"], "answer", "400: This route requires"),
        ("", ["GET", "/../a"], "answer", "400: The target's dot segments"),
        ("", ["GET", "/a", "Retry-Proxy-Timeout: 2"], "answer", "400: Retry-Proxy-Timeout"),
    ],
)
def test_it_covers_whatever_else_happens_to_the_request(rows, keys, asked, label, text):
    assert text in rows(keys, *asked)[label]


@pytest.mark.parametrize(("scheme", "said"), [("http", "go to b"), ("https", "do not go to b")])
def test_it_says_whether_a_fallback_gets_the_callers_credentials(run, scheme, said):
    policy = f"upstream: {scheme}://a\nupstreams: {{b: 'http://b'}}\n"
    policy += "defaults: {fallback: {upstream: b}}"
    assert f"the caller's {said}" in run(policy, "GET", "/").output


def test_a_url_gives_the_host_and_no_match_is_a_404(run):
    policy = "upstreams: {a: 'http://a'}\nroutes: [{name: shop, match: {host: h}, upstream: a}]"
    assert "shop" in run(policy, "GET", "http://h:8080").output
    assert "404" in run(policy, "GET", "/").output


def test_it_shows_no_secret(run):
    policy = """
    upstream: {url: 'http://me:hunter2@a', set_headers: {x-token: hunter2}}
    deliveries: {store: d.db}
    routes:
      - match: {headers: {x-key: hunter2}, query: {key: hunter2}}
        deliver: {sign_with: whsec_aHVudGVyMg==}
        fallback: {headers: {x: hunter2}, body: hunter2}
    """
    output = run(policy, "POST", "http://me:hunter2@h/?key=hunter2", "-H", "X-Key: hunter2").output
    assert "sign_with: [(hidden)]" in output
    assert not re.search("hunter2|aHVudGVy|bWU6", output)


@pytest.mark.parametrize(
    ("policy", "arguments", "code", "message"),
    [
        ("upstream: app", ["GET", "/"], 1, "is not a URL"),
        ("upstream: http://a", ["GTE", "/"], 2, "did you mean GET?"),
        ("upstream: http://a", ["GET", "orders"], 2, "TARGET is a path"),
        ("upstream: http://a", ["GET", "/", "-H", "token"], 2, "'Name: value'"),
    ],
)
def test_bad_input_gets_a_message(run, policy, arguments, code, message):
    result = run(policy, *arguments)
    assert result.exit_code == code
    assert message in result.stderr


def test_it_answers_for_a_grpc_method(rows):
    write = rows("", "grpc", "a/Create", "grpc-timeout: 3S")
    assert (write["request"], write["protocol"]) == ("POST /a/Create", "gRPC over HTTP/2")
    assert write["UNAVAILABLE"] == "not retried: the request may have run"
    assert write["refused stream"].endswith("then retried, since nothing ran")
    assert write["grpc-timeout"] == "timeout.total is 3s for this request"
    read = rows("retry: {idempotent_methods: POST, grpc_statuses: [10]}", "gRPC", "/a/Get")
    assert read["ABORTED"] == "retried" and "UNAVAILABLE" not in read
    assert rows("", "grpc", "grpc.health.v1.Health/Check")["route"] == "default (passthrough)"
