"""Each value is read as it is written."""

from ipaddress import ip_network

import pytest

from proxy.config import Overrides, load_policy, parse_admin, parse_policy
from proxy.policy import settings as s


def load(text, **environ):
    return parse_policy(text.encode(), environ=environ, assumed_upstream="http://app")


def policy(keys, **environ):
    return load(f"defaults: {{{keys}}}\ndeliveries: {{store: d.db}}", **environ).routes[0].policy


def test_one_upstream_line_gives_every_default():
    upstream = s.Upstream("default", (s.Url(s.Address("app", 8000)),))
    assert load("upstream: http://app:8000") == s.Settings((upstream,), (s.Route("default"),))


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("retry: {max_retries: 010}", s.Retry(max_retries=10)),
        ("retry: {max_retries: '3'}", s.Retry(max_retries=3)),
        ("retry: {max_retries: }", s.Retry()),
        ("retry: {statuses: '503'}", s.Retry(statuses={503})),
        ("retry: {statuses: '429, 500 - 502'}", s.Retry(statuses={429, 500, 501, 502})),
        ("retry: {statuses: [5XX, 408]}", s.Retry(statuses={408, *range(500, 600)})),
        ("retry: {statuses: []}", s.Retry(statuses=set())),
        ("retry: {errors: 'Reset, timeout '}", s.Retry(errors={"reset", "timeout"})),
        ("retry: {idempotent_methods: list ban}", s.Retry(idempotent_methods={"LIST", "BAN"})),
        ("retry: {idempotent_methods: get post}", s.Retry(idempotent_methods={"GET", "POST"})),
        ("retry: {idempotency_key: TRUST}", s.Retry(idempotency_key="trust")),
        ("retry: {give_up_headers: {X-A: false}}", s.Retry(give_up_headers=((b"X-A", b"false"),))),
        (
            "retry: {when: {status: 403, headers: {X-Left: 0}, wait: 20s, unprocessed: on}}",
            s.Retry(when=(s.Condition({403}, (("x-left", "0"),), None, 20, unprocessed=True),)),
        ),
        (
            "retry: {when: [{status: 403, wait: {header: X-Reset, format: epoch}}]}",
            s.Retry(when=(s.Condition({403}, wait=s.HeaderWait("x-reset", "epoch")),)),
        ),
        (
            "backoff: {base: 1.5s, max: 1m30s, jitter: None}",
            s.Backoff(1.5, 2, 90, "none", stretch=False),
        ),
        ("timeout: {connect: 0, idle: false, total: 2 s}", s.Timeout(None, None, 2, None)),
        ("timeout: off", s.Timeout(None, None, None, None)),
        ("budget: {ratio: 1e-1}", s.Budget(ratio=0.1)),
        ("budget: False", None),
        ("breaker: {max_wait: 0}", s.Breaker(max_wait=0)),
        ("bulkhead: true", s.Bulkhead()),
        ("hedge: {after: P99.9}", s.Hedge(percentile=99.9)),
        ("hedge: {after: 50ms}", s.Hedge(after=0.05)),
        ("rate_limit: on", s.RateLimit(None)),
        ("rate_limit: 600/m", s.RateLimit(10)),
        ("rate_limit: 7200 / hour", s.RateLimit(2)),
        ("fallback: {stale: 5m}", s.StaleFallback(300)),
        ("fallback: {body: '[]'}", s.FixedFallback(200, (), b"[]")),
        ("deliver: {for: 2h, backoff: {base: 5s}}", s.Deliver(7200, s.Backoff(5, max=3600))),
        ("deliver: {sign_with: whsec_c2VjcmV0IQ==}", s.Deliver(sign_with=(b"secret!",))),
        ("deliver: {sign_with: [whsec_YQ==, whsec_Yg==]}", s.Deliver(sign_with=(b"a", b"b"))),
        ("deliver: {give_up_on: off}", s.Deliver(give_up_on=frozenset())),
        ("proxy_status: no", False),
    ],
)
def test_a_policy_key_means_what_it_says(written, expected):
    assert getattr(policy(written), written.partition(":")[0]) == expected


@pytest.mark.parametrize(
    ("written", "size"), [("2048", 2048), ("1.5MiB", 1572864), ("2Ki", 2048), ("3 kb", 3000)]
)
def test_sizes_tell_binary_from_decimal_units(written, size):
    assert load(f"limits: {{header_size: {written}}}").limits.header_size == size


def test_off_is_a_choice_where_it_is_one():
    assert load("log: {requests: off}").log == load("log: {requests: false}").log
    assert load("log: {requests: off}").log.requests == "off"


@pytest.mark.parametrize(
    ("written", "address"),
    [
        ("0", s.Address("127.0.0.1", 0)),
        (":81", s.Address("127.0.0.1", 81)),
        ("0.0.0.0:22", s.Address("0.0.0.0", 22)),
        ("[::1]:81", s.Address("::1", 81)),
        ("unix:/run/p.sock", s.Address(socket_path="/run/p.sock")),
    ],
)
def test_addresses_are_the_same_in_the_file_and_in_a_flag(written, address):
    assert load(f"admin: '{written}'").admin == parse_admin(written, {}) == address


def test_networks_may_be_single_addresses():
    networks = load("trusted_proxies: 10.1.2.3/8, ::1").trusted_proxies
    assert networks == (ip_network("10.0.0.0/8"), ip_network("::1"))


def test_urls_are_normalised_and_their_login_becomes_a_header():
    loaded = load("upstream: 'HTTPS://me:p%40ss@Bücher.example/v2/, http://me:p%40ss@[::1]:81'")
    upstream = loaded.upstreams[0]
    assert list(map(str, upstream.urls)) == ["https://xn--bcher-kva.example/v2/", "http://[::1]:81"]
    assert upstream.set_headers == ((b"Authorization", b"Basic bWU6cEBzcw=="),)
    assert "bWU6" not in repr(loaded)


@pytest.mark.parametrize(
    ("written", "environ", "value"),
    [
        ("Bearer ${A}", {"A": "x: [y] #z\n"}, b"Bearer x: [y] #z"),
        ("${A}", {"A": "${B}", "B": "no"}, b"${B}"),
        ("${A}", {"A": "null"}, b"null"),
        ("${A:-b}", {}, b"b"),
        ("${A:-b}", {"A": ""}, b"b"),
        ("$${A} $A $$", {"A": "no"}, b"${A} $A $$"),
    ],
)
def test_the_environment_is_filled_in_once_as_text(written, environ, value):
    loaded = load(f"upstream: {{url: 'http://a', set_headers: {{x: '{written}'}}}}", **environ)
    assert loaded.upstreams[0].set_headers == ((b"x", value),)


def test_the_environment_can_give_numbers_lists_and_switches():
    written = "retry: {max_retries: '${N}', statuses: '${S}'}, budget: '${B}'"
    assert policy(written, N="2", S="500,503", B="off") == s.Policy(
        retry=s.Retry(max_retries=2, statuses={500, 503}),
        backoff=s.Backoff(stretch=False),
        budget=None,
    )


def test_a_merge_yields_to_the_keys_beside_it():
    loaded = load(
        "x-base: &base {max_retries: 1, statuses: 500}\n"
        "defaults:\n  retry:\n    max_retries: 2\n    <<: *base\n"
    )
    assert loaded.routes[0].policy.retry == s.Retry(max_retries=2, statuses={500})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_load(encoding):
    data = "---\r\nupstream: http://app\r\nlisten: 81\r\n---\r\n".encode(encoding)
    assert parse_policy(data, environ={}).listen.port == 81


def test_a_flag_replaces_the_files_value_but_keeps_the_rest_of_its_block():
    data = b"listen: ${UNSET}\nupstream: {url: 'http://u:p@old', max_connections: 7}"
    loaded = parse_policy(data, "p.yaml", Overrides("http://new", "81", "off"), {})
    url = s.Url(s.Address("new", 80))
    assert loaded.upstreams == (s.Upstream("default", (url,), max_connections=7),)
    assert (loaded.listen.port, loaded.admin) == (81, None)


@pytest.mark.parametrize("data", [None, b"", b"# nothing\n"])
def test_the_upstream_flag_alone_is_a_policy(data):
    loaded = parse_policy(data, overrides=Overrides("http://app"), environ={})
    assert loaded == load("upstream: http://app")


def test_the_default_host_applies_only_where_none_is_named():
    loaded = load("listen: 127.0.0.1:81", RETRY_PROXY_DEFAULT_HOST="0.0.0.0")
    assert (str(loaded.listen), str(loaded.admin)) == ("127.0.0.1:81", "0.0.0.0:9901")


def test_relative_paths_start_beside_the_link_and_not_its_target(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/p.yaml").write_text(
        "upstream: {url: 'https://a', tls: {ca_file: ca.pem}}\ndeliveries: {store: d.db}"
    )
    (tmp_path / "p.yaml").symlink_to("real/p.yaml")
    (tmp_path / "ca.pem").touch()
    loaded = load_policy(str(tmp_path / "p.yaml"), environ={})
    assert loaded.upstreams[0].tls.ca_file == str(tmp_path / "ca.pem")
    assert loaded.deliveries.store == str(tmp_path / "d.db")


@pytest.mark.parametrize(("word", "address"), [("on", "10.0.0.5:9901"), ("No", "None")])
def test_status_looks_for_the_admin_port_where_run_opens_it(word, address):
    environ = {"RETRY_PROXY_DEFAULT_HOST": "10.0.0.5"}
    served = parse_policy(None, "", Overrides("http://app", admin=word), environ)
    assert str(served.admin) == str(parse_admin(word, environ)) == address
