import asyncio
import base64

import pytest

from tests.support.sockets import ask, closed_port, connect, eventually, reply
from tests.wire.test_tls import NO_HOLDING, serving, trusting

__all__ = ["trusting"]

OPENED = b"HTTP/1.1 200 Connection established\r\n\r\n"


def tunnel_to(origin, answer=(OPENED,)):
    """A forward proxy's step, which leads to `origin` whatever it is asked for."""

    async def pass_on(source, sink):
        try:
            while data := await source.reader.read(1 << 16):
                sink.send(data)
        finally:
            sink.close()

    async def step(peer, message):
        far = await connect(origin.port)
        await peer.trickle(answer)
        await asyncio.gather(pass_on(peer, far), pass_on(far, peer))

    return step


async def test_https_goes_through_one_tunnel_and_only_the_proxy_gets_its_login(
    upstream, proxy, trusting, monkeypatch
):
    origin = await upstream(503, 200, ssl=serving("api.invalid"))
    corp = await upstream(tunnel_to(origin))
    monkeypatch.setenv("HTTPS_PROXY", f"http://me:p%40ss%0D%0A@localhost:{corp.port}")
    service = await proxy(trusting("https://api.invalid/v1?key=k"))
    assert [(await ask(service.port)).status for _ in range(3)] == [200] * 3
    assert {each.head for each in corp.requests} == {
        b"CONNECT api.invalid:443 HTTP/1.1\r\nHost: api.invalid:443\r\n"
        b"Proxy-Authorization: Basic %b\r\n\r\n" % base64.b64encode(b"me:p@ss\r\n")
    }
    assert len(corp.requests) <= 2  # the retry may leave the connection that failed
    assert (origin.requests[0].target, origin.requests[0].fields) == (
        "/v1?key=k",
        [("Host", "api.invalid")],
    )


@pytest.mark.parametrize(
    "answer",
    [
        [OPENED[:3], OPENED[3:11], OPENED[11:-1], OPENED[-1:]],
        [b"HTTP/1.0 200\n\n"],
        [b"HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 X\r\nContent-Length: 9\r\n\r\n"],
    ],
)
async def test_any_2xx_opens_the_tunnel(upstream, proxy, trusting, answer):
    corp = await upstream(tunnel_to(await upstream(ssl=serving("::1")), answer))
    service = await proxy({**trusting("https://[::1]:8443"), "proxy": corp.url})
    assert ((await ask(service.port)).status, corp.requests[0].target) == (200, "[::1]:8443")


async def test_the_certificate_must_be_the_upstreams_and_not_the_proxys(upstream, proxy, trusting):
    corp = await upstream(tunnel_to(await upstream(ssl=serving("127.0.0.1"))))
    service = await proxy({**trusting("https://api.invalid"), "proxy": corp.url})
    assert "error=tls_certificate_error" in (await ask(service.port)).header("proxy-status")


async def test_a_write_outlasts_a_proxy_that_fails_at_first(upstream, proxy, trusting):
    origin = await upstream(ssl=serving("api.invalid"))
    corp = await upstream(503, "reset", tunnel_to(origin))
    service = await proxy({**trusting("https://api.invalid"), "proxy": corp.url})
    assert (await ask(service.port, "POST", body=b"once")).status == 200
    assert [each.body for each in origin.requests] == [b"once"]


@pytest.mark.parametrize(
    ("step", "said", "tries"),
    [
        (407, "wants a valid login", 1),
        (401, "wants a valid login", 1),
        (403, "denies this upstream", 1),
        (302, "denies this upstream", 1),
        (502, "gave no tunnel", 3),
        (429, "gave no tunnel", 3),
        ("close", "gave no tunnel", 3),
        ("reset", "gave no tunnel", 3),
        ("hang", "timed out", 3),
        (b"\x05\xff", "is not HTTP/1", 1),
        (b"HTTP/2 200\r\n", "is not HTTP/1", 1),
        (reply(200, b"an ordinary server"), "is not HTTP/1", 1),
        pytest.param(OPENED[:-2] + b"a: b\r\n" * 9000, "is not HTTP/1", 1, id="endless head"),
        pytest.param(b"HTTP/1.1 100 X\r\n\r\n" * 9000, "is not HTTP/1", 1, id="endless 1xx"),
    ],
)
async def test_each_failure_says_why_and_leaves_no_connection(upstream, proxy, step, said, tries):
    corp = await upstream(step)
    defaults = {**NO_HOLDING, "timeout": {"connect": "100ms" if step == "hang" else "10s"}}
    service = await proxy({"url": "https://api.invalid", "proxy": corp.url}, defaults=defaults)
    response = await ask(service.port, "POST")
    assert said in response.json()["detail"]
    assert f"retries={tries - 1}" in response.header("proxy-status")
    await eventually(lambda: sum(each.writer.is_closing() for each in corp.peers) >= tries)


async def test_a_proxy_that_is_down_is_not_taken_for_the_upstream(proxy):
    with closed_port() as port:
        upstream = {"url": "https://api.invalid", "proxy": f"127.0.0.1:{port}"}
        response = await ask((await proxy(upstream, defaults=NO_HOLDING)).port)
    assert "to the forward proxy" in response.json()["detail"]


async def test_only_the_proxys_name_is_looked_up_and_its_last_answer_is_kept(
    upstream, proxy, trusting, monkeypatch
):
    asked = []

    async def addresses_of(host):
        asked.append(host)
        return ["127.0.0.1"] if len(asked) == 2 else []

    monkeypatch.setattr("proxy.wire.net.names.addresses_of", addresses_of)
    monkeypatch.setattr("proxy.engine.upstream.names.HURRIED", 0)
    origin = await upstream(reply(headers={"Connection": "close"}), ssl=serving("api.invalid"))
    corp = await upstream(tunnel_to(origin))
    way = {**trusting("https://api.invalid"), "proxy": f"corp.invalid:{corp.port}"}
    service = await proxy(way, defaults={"retry": "off"})
    assert "to the forward proxy" in (await ask(service.port)).json()["detail"]
    assert [(await ask(service.port)).status for _ in range(3)] == [200] * 3
    assert set(asked) == {"corp.invalid"}
