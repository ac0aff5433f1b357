"""What `services` compiles to, and what is refused."""

import pytest
from click.testing import CliRunner

from proxy.cli import main
from proxy.config import Overrides, PolicyError, load_policy, recipes
from proxy.policy import settings as s

RECIPE = """
listen: 1
upstream: {url: "${RECIPE_URL}", rewrite_urls: on, set_headers: {a: b}}
upstreams: {files: "http://files"}
defaults:
  retry: {max_retries: 2, statuses: 500}
  fallback: {upstream: files}
routes:
  - {name: search, match: {regex: ^/search$}, retry: {idempotent_methods: POST}}
  - {match: {prefix: /files}, upstream: files}
"""
MINE = "services: {a: {recipe: mine.yaml, url: 'http://a', %s}}\n"


@pytest.fixture
def load(tmp_path):
    def load(text, recipe=RECIPE, flags=(), **environ):
        (tmp_path / "mine.yaml").write_text(recipe)
        (tmp_path / "p.yaml").write_text(text)
        return load_policy(str(tmp_path / "p.yaml"), Overrides().with_upstreams(flags), environ)

    return load


def urls(settings):
    return {each.name: " ".join(map(str, each.urls)) for each in settings.upstreams}


def test_a_service_becomes_upstreams_and_routes_under_its_name(load):
    loaded = load(MINE % "pool_idle: 5s")
    assert [(each.name, each.upstream, each.stripped) for each in loaded.routes] == [
        ("a/search", "a", "/a"),
        ("a//files", "a/files", "/a"),
        ("a/default", "a", "/a"),
    ]
    assert urls(loaded) == {"a/files": "http://files", "a": "http://a"}
    own = loaded.upstreams[-1]
    assert (own.rewrite_urls, own.pool_idle, loaded.listen.port) == (True, 5, 8080)
    assert loaded.routes[0].policy.fallback_upstreams == ("a/files",)


def test_its_defaults_override_the_recipes_key_by_key(load):
    retry = load(MINE % "defaults: {retry: {max_retries: 9}}").routes[0].policy.retry
    assert (retry.max_retries, retry.statuses, retry.idempotent_methods) == (9, {500}, {"POST"})


def test_no_route_of_a_recipe_switches_on_what_the_service_has_switched_off(load):
    assert {x.policy.retry for x in load(MINE % "defaults: {retry: off}").routes} == {s.NO_RETRY}


def test_the_policys_own_defaults_and_routes_leave_a_service_alone(load):
    text = "upstream: http://app\ndefaults: {retry: {idempotent_methods: POST}}\n"
    text += "routes: [{match: {methods: POST}}]\nservices: {a: 'http://a'}"
    first = load(text).routes[0]
    assert (first.name, first.policy) == ("a/default", s.Policy())


def test_the_narrowest_mount_comes_first(load):
    mounts = ["prefix: /", "prefix: /a", "prefix: /a/b", "host: '*.test'", "host: [a.test, b]"]
    text = "services:\n" + "".join(
        f"  s{n}: {{url: 'http://a', {x}}}\n" for n, x in enumerate(mounts)
    )
    assert [each.upstream for each in load(text).routes] == ["s4", "s3", "s2", "s1", "s0"]


def test_every_shipped_recipe_can_be_mounted_beside_the_others(load):
    text = "deliveries: {store: d.db}\nservices:\n"
    text += "".join(f"  {name}: {{recipe: {name.upper()}}}\n" for name in recipes.shipped())
    assert urls(load(text)).keys() == recipes.shipped().keys()


@pytest.mark.parametrize(
    "flags",
    [
        ["a=http://x/?k=v", "b=http://y, http://z", "http://app2"],
        ["http://app2 a=http://x/?k=v, b=http://y http://z"],
    ],
)
def test_a_flag_redirects_a_service_or_an_upstream_by_name(load, flags):
    text = "upstream: http://app\nupstreams: {b: 'http://b'}\nservices: {a: {recipe: stripe}}"
    assert urls(load(text, flags=flags)) == {
        "default": "http://app2",
        "a": "http://x",
        "b": "http://y http://z",
    }


@pytest.mark.parametrize(
    ("text", "recipe", "message"),
    [
        ("services: {a: {recipe: strip}}", "", "'strip' is not a recipe; did you mean stripe?"),
        ("services: {a: {recipe: no.yaml}}", "", "cannot be read: No such file"),
        ("services: {a: {prefix: /b}}", "", "services.a: has no url"),
        ("services: {a: }", "", "services.a: "),
        ("services: {'a?': 'http://a'}", "", "makes no path"),
        ("services: {default: 'http://a'}", "", "is the name of the top-level upstream"),
        ("services: {a: 'http://a'}\nupstreams: {a: 'http://b'}", "", "one of upstreams too"),
        ("services: {a: 'http://a', b: {url: 'http://b', prefix: /a}}", "", "can never match"),
        ("services: {a: 'http://a'}\ndefaults: {retry: off}", "", "services do not inherit it"),
        ("services: {a: 'http://a'}\nroutes: [{match: {path: /a/b}, upstream: a}]", "", "service"),
        (
            "{services: {a: 'http://a'}, upstream: 'http://b', routes: [{}, {match: {path: /b}}]}",
            "",
            "as the route on line 1 takes",
        ),
        ("services: {a: 'http://127.0.0.1:8080'}", "", "services.a: "),
        ("services: {a: {recipe: webhooks}}", "", "needs a store"),
        (MINE % "defaults: {fallback: {upstream: b}}", RECIPE, "'b' is not the name of an"),
        (MINE % "", "# nothing", "is empty"),
        (MINE % "", "services: {}", "has services of its own"),
        (MINE % "", "\ndefaults: {retri: off}", "mine.yaml:2:12: defaults.retri: unknown key"),
        (MINE % "", "routes: [{name: default}]", "default names the requests that match no"),
        (MINE % "host: b", "routes: [{match: {host: c}}]", "is taken by the service's host"),
        (MINE % "", "#" * (5 << 20), "past 4 MiB"),
    ],
    ids=lambda value: value[:40],
)
def test_a_faulty_service_gets_one_mistake_that_names_the_cause(load, text, recipe, message):
    with pytest.raises(PolicyError) as raised:
        load(text, recipe)
    (mistake,) = raised.value.mistakes
    assert message in str(mistake)


def test_a_flag_with_an_unknown_name_is_refused(load):
    with pytest.raises(PolicyError, match=r"--upstream: the name .* did you mean stripe\?"):
        load("services: {stripe: {recipe: stripe}}", flags=["strip=http://x"])


def test_the_recipes_command_lists_and_prints():
    listed = CliRunner().invoke(main, ["recipes"]).output.splitlines()
    assert [line.split()[0] for line in listed] == list(recipes.shipped())
    printed = CliRunner().invoke(main, ["recipes", "s3"])
    assert printed.stdout_bytes == recipes.find("s3").read_bytes()
    assert "did you mean openai?" in CliRunner().invoke(main, ["recipes", "opnai"]).stderr


def test_explain_and_simulate_see_a_service(tmp_path):
    (path := tmp_path / "p.yaml").write_text("services: {ai: {recipe: openai}}")
    said = CliRunner().invoke(main, ["explain", str(path), "POST", "/ai/v1/embeddings"]).output
    assert "sent as /v1/embeddings" in " ".join(said.split())
    assert "yes: POST is in idempotent_methods" in said
    arguments = ["simulate", "blip", "--policy", str(path), "--rate", "2"]
    assert "route ai/default" in CliRunner().invoke(main, arguments).output
