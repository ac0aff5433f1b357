import asyncio
import contextlib
import socket
import ssl

import pytest
import trustme

from tests.support.sockets import ask, chunked_head, noise, opened, reply, request, then_close
from tests.wire.test_upgrades import echo, offer

CA = trustme.CA()
NO_HOLDING = {"breaker": "off", "retry": {"max_retries": 2}}


def serving(*names, wants_certificate=False):
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    CA.issue_cert(*names or ["127.0.0.1"]).configure_cert(context)
    context.hellos = []
    context.sni_callback = lambda _, name, __: context.hellos.append(name)
    if wants_certificate:
        CA.configure_trust(context)
        context.verify_mode = ssl.CERT_REQUIRED
    return context


@pytest.fixture
def trusting(tmp_path):
    CA.cert_pem.write_to_path(tmp_path / "ca.pem")
    return lambda url, **tls: {"url": url, "tls": {"ca_file": str(tmp_path / "ca.pem"), **tls}}


async def test_an_https_upstream_gets_its_own_name_and_nothing_about_the_caller(
    upstream, proxy, trusting
):
    up = await upstream(503, 200, ssl=serving("localhost"))
    service = await proxy(trusting(f"https://localhost:{up.port}"))
    assert (await ask(service.port, headers={"X-Forwarded-For": "192.0.2.1"})).status == 200
    assert up.requests[0].fields == [("Host", f"localhost:{up.port}")]
    assert set(up.ssl.hellos) == {"localhost"}


async def test_server_name_is_what_is_asked_for_and_verified(upstream, proxy, trusting):
    up = await upstream(ssl=serving("billing.test"))
    service = await proxy(trusting(up.url, server_name="billing.test"))
    assert ((await ask(service.port)).status, up.ssl.hellos) == (200, ["billing.test"])


@pytest.mark.parametrize("fault", ["unknown issuer", "wrong name"])
async def test_an_untrusted_certificate_is_never_retried(upstream, proxy, trusting, fault):
    up = await upstream(ssl=serving("other.test" if fault == "wrong name" else "127.0.0.1"))
    response = await ask((await proxy(trusting(up.url) if fault == "wrong name" else up)).port)
    assert (response.status, len(up.ssl.hellos), up.requests) == (502, 1, [])
    assert "error=tls_certificate_error" in response.header("proxy-status")


async def test_a_client_certificate_is_presented(upstream, proxy, trusting, tmp_path):
    ours, cert, key = CA.issue_cert("proxy.test"), tmp_path / "cert.pem", tmp_path / "key.pem"
    ours.cert_chain_pems[0].write_to_path(cert)
    ours.private_key_pem.write_to_path(key)
    up = await upstream(ssl=serving(wants_certificate=True))
    without = await proxy(trusting(up.url), defaults=NO_HOLDING)
    assert ((await ask(without.port)).status, up.requests) == (502, [])
    service = await proxy(trusting(up.url, cert_file=str(cert), key_file=str(key)))
    assert (await ask(service.port)).status == 200


async def test_a_client_certificate_may_be_asked_for_after_the_handshake(proxy, trusting, tmp_path):
    def ask_late(listener):
        context = serving(wants_certificate=True)
        context.post_handshake_auth = True
        with context.wrap_socket(listener.accept()[0], server_side=True) as tls:
            tls.recv(4096)
            tls.verify_client_post_handshake()
            tls.sendall(reply(headers={"Connection": "close"}))
            with contextlib.suppress(OSError):
                tls.recv(1)
            return tls.getpeercert()["subjectAltName"]

    CA.issue_cert("proxy.test").private_key_and_cert_chain_pem.write_to_path(tmp_path / "our.pem")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        service = await proxy(trusting(url, cert_file=str(tmp_path / "our.pem")))
        _, names = await asyncio.gather(ask(service.port), asyncio.to_thread(ask_late, listener))
    assert names == (("DNS", "proxy.test"),)


async def test_an_upstream_that_objects_to_our_certificate_is_not_retried(proxy, trusting):
    def refuse(listener):  # asyncio's own server would close without sending its alert
        plain, _ = listener.accept()
        context = serving(wants_certificate=True)
        with context.wrap_socket(plain, server_side=True, do_handshake_on_connect=False) as tls:
            with contextlib.suppress(ssl.SSLError):
                tls.do_handshake()
            with contextlib.suppress(OSError):
                while socket.socket.recv(tls, 4096):
                    pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        service = await proxy(trusting(f"https://127.0.0.1:{listener.getsockname()[1]}"))
        response, _ = await asyncio.gather(ask(service.port), asyncio.to_thread(refuse, listener))
    assert "error=tls_certificate_error; retries=0" in response.header("proxy-status")


async def test_a_handshake_that_never_ends_is_a_failed_connect(proxy, trusting):
    silent = await asyncio.get_running_loop().create_server(asyncio.Protocol, "127.0.0.1", 0)
    url = f"https://127.0.0.1:{silent.sockets[0].getsockname()[1]}"
    service = await proxy(trusting(url), defaults={**NO_HOLDING, "timeout": {"connect": "30ms"}})
    response = await ask(service.port, "POST")
    silent.close()
    assert response.status == 504
    assert "error=connection_timeout; retries=2" in response.header("proxy-status")


@pytest.mark.parametrize("head", [b"HTTP/1.1 200 OK\r\n\r\n", reply(body=bytes(12 << 20))[:44]])
async def test_large_bodies_arrive_whole_though_the_upstream_closes_first(
    upstream, proxy, trusting, head
):
    body = noise(12 << 20)
    up = await upstream(then_close(head + body), ssl=serving())
    caller = await opened((await proxy(trusting(up.url))).port, request("PUT", body=body))
    response = await caller.read_head()
    await asyncio.sleep(0.1)
    assert (await caller.read_body(response)).body == up.requests[0].body == body


async def test_a_body_that_breaks_off_does_not_look_complete(upstream, proxy, trusting):
    start = chunked_head() + b"1\r\na\r\n"
    up = await upstream(then_close(start), ssl=serving())
    assert await (await opened((await proxy(trusting(up.url))).port, request())).rest() == start


async def test_a_tunnel_works_over_tls(upstream, proxy, trusting):
    up = await upstream(echo, ssl=serving())
    caller = await opened((await proxy(trusting(up.url))).port, offer())
    await caller.reader.readuntil(b"hello ")
    caller.send(noise(2 << 20))
    assert await caller.reader.readexactly(2 << 20) == noise(2 << 20)
    up.peers[0].close()
    assert await caller.rest() == b""


CREDENTIALS = {"Authorization": "Bearer a", "cookie": "b=c", "X-Goog-Api-Key": "d"}


@pytest.mark.parametrize(
    ("spare_host", "keys", "sent"),
    [
        ("127.0.0.1", {}, False),
        ("localhost", {}, True),
        ("127.0.0.1", {"send_credentials": "on"}, True),
        ("localhost", {"send_credentials": "off"}, False),
    ],
)
async def test_a_fallback_on_another_host_gets_no_credentials_that_were_meant_for_https(
    upstream, proxy, trusting, spare_host, keys, sent
):
    main, spare = await upstream(503, ssl=serving("localhost")), await upstream(503)
    service = await proxy(
        trusting(f"https://localhost:{main.port}"),
        upstreams={
            "spare": {"url": f"http://{spare_host}:{spare.port}", "set_headers": {"Api-Key": "e"}}
        },
        defaults={**NO_HOLDING, "fallback": {"upstream": "spare", "after": 1, **keys}},
    )
    await ask(service.port, headers={**CREDENTIALS, "Page-Token": "f"})
    assert (len(main.requests), len(spare.requests)) == (3, 2)
    assert all(CREDENTIALS.items() <= set(each.fields) for each in main.requests)
    for each in spare.requests:
        assert {("Api-Key", "e"), ("Page-Token", "f")} <= set(each.fields)
        assert CREDENTIALS.items() & set(each.fields) == (CREDENTIALS.items() if sent else set())
