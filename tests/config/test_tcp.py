import pytest

from proxy.config import PolicyError, parse_policy
from proxy.policy.settings import Address, TcpService, TcpUrl


def test_a_policy_may_have_only_tcp_services():
    text = """
    tcp:
      - {listen: 5432, upstream: "Postgres://app@DB/orders"}
      - {listen: "unix:/run/r.sock", upstream: "redis://:hunter%32@cache/", max_wait: 20s}
      - {listen: "127.0.0.1:1", upstream: "tcp://[::1]:2", max_wait: off}
    """
    loaded = parse_policy(text.encode(), environ={"RETRY_PROXY_DEFAULT_HOST": "0.0.0.0"})
    database = TcpUrl("postgresql", Address("db", 5432), b"app", database=b"orders")
    cache = TcpUrl("redis", Address("cache", 6379), password=b"hunter2")
    assert loaded.tcp == (
        TcpService(Address("0.0.0.0", 5432), database, 10),
        TcpService(Address(socket_path="/run/r.sock"), cache, 20),
        TcpService(Address("127.0.0.1", 1), TcpUrl("tcp", Address("::1", 2)), 0),
    )
    assert "hunter" not in f"{loaded} {cache}"


def to(url, listen=1):
    return f"{{listen: '{listen}', upstream: '{url}'}}"


@pytest.mark.parametrize(
    ("entries", "said"),
    [
        ("", "upstream: is missing"),
        ("5432", "tcp[0]: takes keys; write {listen: 5432"),
        ("{listen: 1}", "has no upstream"),
        ("{upstream: 'tcp://a:1'}", "has no listen"),
        (to("db:5432"), "is not a URL"),
        (to("mysql://me:hunter2@db"), "has an unknown scheme"),
        (to("tcp://db"), "needs a host and a port"),
        (to("redis://db:0"), "needs a host and a port"),
        (to("postgresql://me:hunter2@db"), "does not need; remove it"),
        (to("postgresql://me%00@db"), "has %00"),
        (to("postgresql://db?password=hunter2"), "belong in the client's URL"),
        (to("redis://:hunter2@db/3"), "would do nothing"),
        (to("redis://hunter2@db"), "has a user and no password"),
        (to("redis://me:1/hunter2@db"), "%2F for / in a password"),
        (to("tcp://a:1", 9901), "admin and tcp[0].listen are both"),
        (f"{to('tcp://a:1', '10.0.0.1:1')}, {to('tcp://a:2', '0.0.0.0:1')}", "tcp[1].listen are"),
        (to("postgresql://localhost", 5432), "is the proxy's own tcp[0].listen address"),
        (f"{to('tcp://127.0.0.1:2')}, {to('tcp://a:1', 2)}", "own tcp[1].listen address"),
    ],
)
def test_each_mistake_is_one_mistake_that_names_its_cause(entries, said):
    with pytest.raises(PolicyError) as raised:
        parse_policy(f"tcp: [{entries}]".encode(), environ={})
    (mistake,) = map(str, raised.value.mistakes)
    assert said in mistake
    assert "hunter2" not in mistake


@pytest.mark.parametrize("entry", [to("tcp://a:1", 8080), to("tcp://127.0.0.1:8080")])
def test_the_http_port_is_in_the_way_only_where_there_is_an_http_upstream(entry):
    assert parse_policy(f"tcp: [{entry}]".encode(), environ={})
    with pytest.raises(PolicyError, match=r"127\.0\.0\.1:8080"):
        parse_policy(f"upstream: http://app\ntcp: [{entry}]".encode(), environ={})
