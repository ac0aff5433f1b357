import shutil
import subprocess

import pytest
from click.testing import CliRunner

from proxy.cli import main
from proxy.config import PolicyError, parse_policy
from tests.support.sockets import closed_port

CORP = "http://corp:3128"


def proxy_for(url="https://api.test", key="", **environ):
    text = f"upstream: {{url: '{url}', proxy: {key} }}"
    proxy = parse_policy(text.encode(), environ=environ).upstreams[0].urls[0].proxy
    return proxy and str(proxy)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, None),
        ({"HTTPS_PROXY": CORP + "/"}, CORP),
        ({"HTTPS_PROXY": "me:pw@corp:3128"}, CORP),
        ({"https_proxy": CORP, "HTTPS_PROXY": "http://other"}, CORP),
        ({"https_proxy": "", "HTTPS_PROXY": CORP}, CORP),
        ({"HTTP_PROXY": CORP, "ALL_PROXY": CORP}, None),
        ({"HTTPS_PROXY": CORP, "url": "http://api.test"}, None),
        ({"HTTPS_PROXY": CORP, "url": "https://localhost.:8443"}, None),
        ({"HTTPS_PROXY": CORP, "no_proxy": "other", "NO_PROXY": "*"}, CORP),
        ({"HTTPS_PROXY": CORP, "NO_PROXY": "2001:db8::/32", "url": "https://[2001:db8::7]"}, None),
        ({"HTTPS_PROXY": "http://localhost:8080"}, None),
        ({"HTTPS_PROXY": "http://127.0.0.1:9901"}, None),
        ({"HTTPS_PROXY": "socks5://corp", "NO_PROXY": "api.test"}, None),
        ({"HTTPS_PROXY": "socks5://corp", "key": "off"}, None),
        ({"HTTPS_PROXY": "http://other", "NO_PROXY": "*", "key": CORP}, CORP),
    ],
)
def test_the_key_beats_the_environment_which_never_leads_through_ourselves(given, expected):
    assert proxy_for(**given) == expected


@pytest.mark.parametrize(
    ("host", "no_proxy", "direct"),
    [
        ("api.a.test", "*", True),
        ("api.a.test", "b.test, A.test", True),
        ("a.test", ".a.test", True),
        ("api.a.test.", "a.test", True),
        ("api.a.test", ",a.test.,", True),
        ("api.aa.test", "a.test", False),
        ("api.a.test", "*.a.test", False),
        ("api.a.test", "b.test,*", False),
        ("api.a.test", "api.a.test:443", False),
        ("api.a.test", ".", False),
        ("192.0.2.7", "a.test,192.0.2.7", True),
        ("192.0.2.7", "192.0.2.1/24", True),
        ("192.0.2.7", "2.7,192.0.2.0/30,::/0", False),
        ("[2001:db8::7]", "2001:db8::7", True),
        ("[2001:db8::7]", "[2001:db8::7]", False),
    ],
)
def test_no_proxy_is_read_as_curl_reads_it(host, no_proxy, direct):
    assert (proxy_for(f"https://{host}", HTTPS_PROXY=CORP, NO_PROXY=no_proxy) is None) == direct
    if curl := shutil.which("curl"):
        with closed_port() as proxy, closed_port() as origin:
            command = [curl, "-qsS", "--connect-to", f"::127.0.0.1:{origin}", f"https://{host}"]
            environ = {"HTTPS_PROXY": f"127.0.0.1:{proxy}", "NO_PROXY": no_proxy}
            said = subprocess.run(command, env=environ, capture_output=True, text=True).stderr
        assert str(origin if direct else proxy) in said


@pytest.mark.parametrize(
    ("given", "said"),
    [
        ({"HTTPS_PROXY": "socks5://me:hunter2@corp"}, "HTTPS_PROXY is not a plain HTTP proxy"),
        ({"https_proxy": "https://me:hunter2@corp"}, "https_proxy is not a plain HTTP proxy"),
        ({"HTTPS_PROXY": "http://me:1/hunter2@corp"}, "write %2F for / in a password"),
        ({"key": "me:hunter2"}, "is not a host and port"),
        ({"key": "http://corp/hunter2.pac"}, "has a path or query"),
        ({"key": "on"}, "write a URL or off"),
        ({"key": "http://me:hunter2@localhost:8080"}, "is this proxy's own address"),
        ({"key": CORP, "url": "http://api.test"}, "has no effect on a plain URL"),
    ],
)
def test_a_proxy_that_cannot_be_used_is_a_mistake_without_its_password(given, said):
    with pytest.raises(PolicyError) as raised:
        proxy_for(**given)
    assert said in str(raised.value)
    assert "hunter2" not in str(raised.value)


def test_check_says_which_way_each_upstream_is_reached(tmp_path):
    (policy := tmp_path / "policy.yaml").write_text(
        "upstream: https://a.test\n"
        "upstreams: {b: 'https://b.test', c: {url: 'https://c.test', proxy: off}, d: 'http://d'}"
    )
    environ = {"HTTPS_PROXY": "http://me:hunter2@corp:3128", "no_proxy": "b.test"}
    assert CliRunner().invoke(main, ["check", str(policy)], env=environ).output.splitlines()[
        1:
    ] == [
        "  default: https://a.test is reached through http://corp:3128 (HTTPS_PROXY)",
        "  b: https://b.test is reached directly (no_proxy)",
        "  c: https://c.test is reached directly (the key proxy)",
    ]
    assert "hunter2" not in repr(parse_policy(policy.read_bytes(), environ=environ))
