import pytest

from proxy.config import PolicyError, parse_policy
from proxy.policy.settings import Endpoints


def load(keys, more="", **environ):
    return parse_policy(f"deliveries: {{{keys}}}\n{more}".encode(), environ=environ).deliveries


def test_endpoints_need_no_upstream_and_inherit_nothing():
    assert load("store: d.db, endpoints: on").endpoints.lifetime == Endpoints().lifetime
    defaults = "upstream: http://app\ndefaults: {deliver: {for: 1s}}"
    assert load("store: d.db, endpoints: on", defaults).endpoints.lifetime == 86400


@pytest.mark.parametrize("scheme", ["postgres", "PostgreSQL", "postgresql+asyncpg"])
def test_a_database_url_is_taken_as_apps_write_it(scheme):
    loaded = load(
        "store: '${URL}', endpoints: on", URL=f"{scheme}://a:b%40@db/app?sslmode=require\n"
    )
    assert loaded.store == "postgresql://a:b%40@db/app?sslmode=require"


@pytest.mark.parametrize(
    ("keys", "more", "mistake"),
    [
        ("endpoints: on", "", "needs a store"),
        ("api_token: t", "upstream: http://app", "needs a store"),
        ("store: d, endpoints: on, api_token: ' '", "", "is empty"),
        ("store: d, endpoints: on, api_token: t", "admin: off", "switch admin on"),
        ("store: d, endpoints: {sign_with: whsec_YQ==}", "", "only what notify gets"),
        ("store: d, endpoints: {notify: app}", "", "is not a URL"),
        ("store: d, endpoints: {allow_networks: [lan]}", "", "not an IP address or network"),
        ("store: d, endpoints: {give_up_on: [200]}", "", "from 300 to 599"),
        ("store: d, endpoints: off", "", "upstream: is missing"),
        (
            "store: d, endpoints: on",
            "upstream: http://app\nroutes: [{name: notify, match: {prefix: /a}}]",
            "give that route another",
        ),
    ],
)
def test_a_mistake_names_its_cause(keys, more, mistake):
    with pytest.raises(PolicyError, match=mistake):
        load(keys, more)
