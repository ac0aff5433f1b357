"""What is refused, and what the message says."""

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from proxy.config import Overrides, PolicyError, document, keys, load_policy, parse_policy
from proxy.config.shapes import Block, ListOf, MapOf
from proxy.policy.durations import parse_duration

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)


def faults(text, overrides=None, **environ):
    data = text.encode() if isinstance(text, str) else text
    with pytest.raises(PolicyError) as raised:
        parse_policy(data, "p.yaml", overrides or Overrides(), environ)
    return str(raised.value).splitlines()


def test_every_mistake_comes_at_once_in_order_with_its_position():
    assert faults("defaults:\n  retry: {max_retires: 3}\n  backoff: {base: 5}\nupstream: ${U}") == [
        "p.yaml:2:11: defaults.retry.max_retires: unknown key; did you mean max_retries?",
        "p.yaml:3:19: defaults.backoff.base: '5' has no unit; "
        "write 5s for seconds or 5ms for milliseconds",
        "p.yaml:4:11: upstream: U is not set; set it, or write ${U:-default}",
    ]


@pytest.mark.parametrize(
    ("written", "message"),
    [
        ("retry: {on: 503}", "retry.on: unknown key; did you mean statuses?"),
        ("retry: {delay: 1s}", "did you mean backoff.base? backoff goes beside retry"),
        ("retries: 3", "did you mean retry.max_retries?"),
        ("budget: {min: 1}", "choose from ratio, min_per_second"),
        ("per_try_timeout: 1s", "did you mean timeout.attempt?"),
        ("retry: {perTryTimeout: 1s}", "timeout.attempt? timeout goes beside retry, not inside"),
        ("backoff: {initial_interval: 1s}", "did you mean base?"),
        ("retry: {max_interval: 1s}", "did you mean backoff.max?"),
        ("circuit_breaker: {failures: 3}", "did you mean breaker?"),
        ("retry: {backoff: {base: 1s}}", "backoff goes beside retry, not inside it"),
        ("retry: {attempts: 3}", "max_retries? It leaves out the first attempt, so 3 attempts are"),
        ("retry: {give_up_headers: {x-id: $request_id}}", "has nginx's variable $request_id"),
        ("rate_limit: {rate: 10/s, per: X Tenant}", "is not a header name"),
        ("fallback: {after: 1}", "must be of one kind"),
        ("fallback: {stale: 1m, send_credentials: on}", "is for a fallback upstream"),
        ("fallback: {stale: 1m, after: 0}", "out of range"),
        ("retry: {max_retries: yes}", "'yes' is not a whole number"),
        ("retry: {max_retries: -1}", "out of range"),
        ("retry: {max_retries:3}", "put a space after the colon"),
        ("retry: {statuses: 'reset, 503'}", "'reset' is not a status; list it under retry.errors"),
        ("retry: {errors: 'reset, 503'}", "list it under retry.statuses"),
        ("retry: {errors: [rest]}", "did you mean reset?"),
        ("retry: {statuses: 504-500}", "the lower first"),
        ("retry: {unprocessed_statuses: 200}", "from 400 to 599"),
        ("retry: {when: [{wait: 1s}]}", "would hold for every response"),
        ("retry: {unless: {status: 503, wait: 1s}}", "unless.wait: unknown key"),
        ("retry: {when: {body: '('}}", "is not a regular expression"),
        ('retry: {when: {body: "[z-\\n]"}}', "is not a regular expression"),
        ("max_retries: 3", "did you mean retry.max_retries?"),
        ("timeout: {total: '1:30'}", "'1:30' is not a duration"),
        ("timeout: 5s", "{attempt: 5s} for each attempt, or {total: 5s}"),
        ("backoff: {base: 1e-3}", "0.001s for seconds"),
        ("backoff: {max: .inf}", "'.inf' is not a duration"),
        ("backoff: {base: 1m}", "is above max, which is 30s"),
        ("rate_limit: 100", "is not a rate"),
        ("retry: off, hedge: on", "hedge: a hedge is a retry"),
        ("retry: off, breaker: {max_wait: 1s}", "never held while retry is off"),
        ("passthrough: on, breaker: on", "no effect with passthrough"),
        ("fallback: on", "write {stale: 5m}"),
        ("fallback: {stale: 1m, status: 200}", "must be of one kind"),
        ("fallback: {upstream: default}", "the route's own upstream"),
        ("fallback: {headers: {Content-Length: 3}}", "framing or hop-by-hop"),
        ("fallback: {status: 204, body: x}", "a 204 cannot have a body"),
        ("deliver: on", "needs a store"),
        ("upstream: defualt", "did you mean default?"),
        ("name: default", "requests that match no route"),
        ("strip_prefix: on", "has no prefix to strip"),
        ("match: {prefix: orders}", "does not start with a slash"),
        ("match: {prefix: '/a/*'}", "no wildcard"),
        ("match: {path: '/a?b'}", "use match.query"),
        ("match: {path: '/a/{id}.json'}", "not a whole segment"),
        ("match: {path: /a/../b}", "dot segments"),
        ("match: {prefix: /a, path: /a}", "cannot be combined"),
        ("match: {methods: GTE}", "did you mean GET?"),
        ("match: {methods: option}", "did you mean OPTIONS?"),
        ("match: {methods: POSTT}", "did you mean POST?"),
        ("match: {methods: PUY}", "did you mean PUT?"),
        ("match: {methods: '*'}", "list each one"),
        ("match: {methods: GET|HEAD}", "list each one"),
        ("match: {methods: GET/HEAD}", "is not a method"),
        ("match: {methods: []}", "is empty"),
        ("match: {host: 'a.*.example.com'}", "has a * out of place"),
        ("match: {headers: {a: 1, A: 2}}", "given twice"),
    ],
)
def test_a_doubtful_route_gets_one_mistake_that_names_the_cause(written, message):
    (mistake,) = faults(f"upstream: http://app\nroutes:\n- {{{written}}}")
    assert mistake.startswith("p.yaml:3:")
    assert message in mistake


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "1:1: policy: is empty"),
        ("listen: 81", "upstream: is missing"),
        ("- a", "policy: takes keys"),
        ("upstream: http://a\nroutes: []\nroutes: []", "3:1: routes: is given twice"),
        ("upstream: http://a\n---\nlisten: 81", "3:1: policy: a second document"),
        ("upstream: !env http://a", "tags are not read"),
        ("upstream:\n\turl: http://a", "2:1: syntax:"),
        ("upstream: 'http://a\n\n", "1:11: syntax:"),
        ("upstream: {url: ${URL}}", "quote a value"),
        ("listen:\u00a081 # port\nupstream: http://a", "line 1 has a no-break space"),
        ("upstream: http://a\nlog:\n\u00a0 level:", "it has a no-break space"),
        ("```yaml\nupstream: http://a\n```", "belong to Markdown"),
        ("upstream: ${URL", "$${ for a literal"),
        ("upstream: &a [*a]", "no anchor of this name"),
        (b"upstream: http://a\n# caf\xe9 x\n", "save the file as UTF-8"),
        ("upstream: app:8000", "is not a URL"),
        ("upstream: http://app:65536", "out of range"),
        ("upstream: http://localhost:8080", "own listen address"),
        ("upstream: http://127.0.0.2:81\nlisten: 0.0.0.0:81", "own listen address"),
        ("upstream: unix:/p.sock\nadmin: unix:/p.sock", "own admin address"),
        ("upstream: http://a\nlisten: 9901", "listen and admin are both"),
        ("upstream: {url: 'https://a', tls: {ca_file: none.pem}}", "not a readable file"),
        ("upstream: {url: 'http://a', tls: {server_name: b}}", "no effect on a plain URL"),
        ("upstream: {url: 'http://a', host_header: preserv}", "did you mean preserve?"),
        ("upstream: {url: 'http://a', remove_headers: TE}", "hop-by-hop"),
        ("upstream: {url: 'http://a', set_headers: {host: b}}", "use the upstream's host_header"),
        ("upstreams: {a: 'http://a'}", "no route leads to these"),
        ("upstreams: {a: 'http://a'}\nroutes: [{name: r}]", "has no upstream"),
        ("upstreams: {a: nope}\nroutes: [{upstream: a}]", "upstreams.a: 'nope' is not a URL"),
        ("upstream: http://a\nroutes: [{mach: {}}, {name: b}]", "did you mean match?"),
        ("upstream: http://a\nroutes: [{name: a, match: {host: h}}, {name: a}]", "has this name"),
        (
            "x-a: &a {burst: x}\nupstream: http://a\ndefaults: {budget: *a}\nroutes: {budget: *a}",
            "1:",
        ),
    ],
)
def test_a_doubtful_file_gets_one_mistake_that_names_the_cause(text, message):
    (mistake,) = faults(text)
    assert message in mistake


@pytest.mark.parametrize(
    "text",
    [
        "upstream: http://me:hunter2@app:99999",
        "upstream: http://me:12/hunter2@app",
        "upstream: http://app:0/?key=hunter2",
        "upstream: ['http://me:hunter2@a', 'http://b']",
        "upstream: {url:http://me:hunter2@app}",
        "upstream: ${SECRET}",
        "upstream: {url: 'http://a', set_headers: {a: '${SECRET}'}}",
        "upstream: {url: 'http://a', set_headers: {a: \"hunter2\\r\\nb: c\"}}",
        "upstream: {url: 'http://a', set_headers: 'a: hunter2'}",
        "upstream: {url: 'http://a', set_headers: {a:hunter2}}",
        "upstream: {url: 'http://a', set_headers: {a: b,hunter2}}",
        "upstream: {url: 'http://a', set_headers: {a: *hunter2}}",
        "upstream: {url: 'http://a', set_headers: {a: 'hunter2}}",
        "upstream: http://a\nroutes: [{upstream: 'http://me:hunter2@b'}]",
        "upstream: http://a\ndeliveries: {store: d}\ndefaults: {deliver: {sign_with: hunter2}}",
    ],
)
def test_a_mistake_never_shows_a_secret(text):
    assert "hunter2" not in "".join(faults(text, SECRET="hunter2\nx"))


def test_a_bad_flag_or_variable_is_named_in_place_of_a_position():
    overrides = Overrides(upstream="app", listen="x")
    lines = faults(None, overrides, RETRY_PROXY_LISTEN="x", RETRY_PROXY_DEFAULT_HOST="a b")
    sources = [line.partition(": ")[0] for line in lines]
    assert sorted(sources) == ["--upstream", "RETRY_PROXY_DEFAULT_HOST", "RETRY_PROXY_LISTEN"]


def test_a_missing_file_is_one_line(tmp_path):
    with pytest.raises(PolicyError, match=r"^\S+none.yaml: cannot read the policy: No such file"):
        load_policy(str(tmp_path / "none.yaml"))


def test_credentials_are_not_opened_to_the_network_by_the_default_host():
    text, environ = "upstream: http://me:pw@app\n", {"RETRY_PROXY_DEFAULT_HOST": "0.0.0.0"}
    assert "listen: names no host" in faults(text + "listen: 81", **environ)[0]
    meant = parse_policy(text.encode(), "p", Overrides(listen="0.0.0.0:81"), environ)
    assert meant.listen.host == "0.0.0.0"


ALIAS_BOMB = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("#" * (4 * 2**20 + 1), "over 4 MiB"),
        ("- " * 1_000_000, "nested over 32 deep"),
        ("[" * 1_000_000, "nest"),  # newer versions of libyaml stop first
        (ALIAS_BOMB, "too many values"),
        ("a: &a " + "x" * 2**20 + "\nb: [" + "*a," * 100 + "]", "too many values"),
        ("a: 1\n" * 100_000, "stopped after 1000 mistakes"),
    ],
    ids=["size", "depth", "brackets", "aliases", "aliased text", "mistakes"],
)
def test_a_file_that_would_exhaust_the_loader_is_refused(text, message):
    assert message in faults(text)[0]


def test_mistakes_are_the_same_without_libyaml(monkeypatch):
    text = "upstream: &u 'http://a'\nupstreams: {b: *u, b: ~}\nlisten: x\nadmin:"
    with_libyaml = faults(text)
    monkeypatch.setattr(document, "_Parser", yaml.BaseLoader)
    assert faults(text) == with_libyaml
    assert "UTF-8" in faults(b"\xff")[0]


WORDS = st.text(max_size=8) | st.sampled_from(
    [
        *(None, [], {}, "", "on", "off", "0", "3", "503", "5xx", "1s", "p95", "1/s", "1e99", "²"),
        *("http://a", "https://u:p@[::1]/b", "unix:/a", "default", "/a", "/{a}", "^/a/", "GET"),
        *("${A}", "${B}", "${", "whsec_YQ", "a{99999999999}", "(?i", "\0"),
    ]
)


def arbitrary(shape):
    if isinstance(shape, Block):
        entries = [st.tuples(st.just(n), arbitrary(key.shape)) for n, key in shape.keys.items()]
        return st.lists(st.one_of(entries), max_size=4).map(dict) | WORDS
    if isinstance(shape, ListOf):
        return st.lists(arbitrary(shape.item), max_size=3) | WORDS
    if isinstance(shape, MapOf):
        return st.dictionaries(st.text(max_size=3), arbitrary(shape.value), max_size=2) | WORDS
    return WORDS


def loads_or_is_refused(data):
    """Any other exception fails the test."""
    try:
        return bool(parse_policy(data, environ={"A": "\udcff"}).routes)
    except PolicyError as error:
        return len(str(error).split("\n")) == len(error.mistakes) > 0


@seeded
@given(arbitrary(keys.FILE), st.lists(arbitrary(keys.ROUTE), max_size=3))
def test_any_values_under_the_known_keys_load_or_are_refused(file, routes):
    assert loads_or_is_refused(yaml.safe_dump(file).encode())
    assert loads_or_is_refused(yaml.safe_dump({"upstream": "http://a", "routes": routes}).encode())


@seeded
@given(st.binary(max_size=30) | st.text("a:-[]{},&*!<|>?'\"#%\\ \n", max_size=30).map(str.encode))
def test_any_bytes_load_or_are_refused(data):
    assert loads_or_is_refused(data)


@seeded
@given(st.text(max_size=10) | st.text("0159.smhd -e", max_size=12))
def test_any_text_is_a_finite_duration_or_none(text):
    assert 0 <= (parse_duration(text) or 0) < float("inf")


@pytest.mark.parametrize("value", ["$request_id", "$host:$server_port", "for=$http_x_real_ip"])
def test_an_nginx_variable_is_refused_unless_it_comes_from_the_environment(value):
    text = "upstream: {url: 'http://app', set_headers: {x-id: '%s'}}"
    assert "has nginx's variable $" in faults(text % value)[0]
    loaded = parse_policy((text % "$2a$hostile ${V}").encode(), environ={"V": value})
    assert loaded.upstreams[0].set_headers == ((b"x-id", f"$2a$hostile {value}".encode()),)
