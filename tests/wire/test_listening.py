"""Taking callers in: TLS, both IP families on one port, and bursts."""

import asyncio
import contextlib
import errno
import socket
import ssl

import pytest
import trustme

from proxy.app.reload import Reloader
from proxy.app.runtime import SetupError
from proxy.app.service import Service
from proxy.config import Overrides, PolicyError, parse_policy
from proxy.policy.settings import Address
from proxy.wire.net.listening import DESCRIPTORS, Listener
from tests.support.sockets import (
    HOST,
    Peer,
    ask,
    at_once,
    chunked_head,
    chunks,
    connect,
    eventually,
    noise,
    pool_of,
    reply,
    request,
)
from tests.wire.test_upgrades import echo, offer

CA, OTHER_CA = trustme.CA(), trustme.CA()


def issue(path, ca=CA, name="127.0.0.1"):
    ca.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(path)
    return str(path)


@pytest.fixture
def listen(tmp_path):
    CA.cert_pem.write_to_path(tmp_path / "ca.pem")

    def keys(mutual=False):
        tls = {"cert_file": issue(tmp_path / "own.pem")}
        tls |= {"client_ca_file": str(tmp_path / "ca.pem")} if mutual else {}
        return {"address": "127.0.0.1:0", "tls": tls}

    return keys


async def secured(port, data=b"", version=ssl.TLSVersion.TLSv1_3):
    context = ssl.create_default_context()
    context.maximum_version = version
    CA.configure_trust(context)
    peer = Peer(*await asyncio.open_connection("127.0.0.1", port, ssl=context, limit=1 << 20))
    peer.send(data)
    return peer


async def curl(tmp_path, port, *options):
    process = await asyncio.create_subprocess_exec(
        *("curl", "-sS", "--cacert", tmp_path / "ca.pem", f"https://127.0.0.1:{port}/", *options),
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
    )
    return (await process.communicate())[0]


@pytest.mark.parametrize("mutual", [False, True])
@pytest.mark.parametrize("version", ["1.1", "2"])
async def test_curl_streams_both_ways_over_tls(upstream, proxy, listen, tmp_path, mutual, version):
    body = noise(3 << 20)
    (tmp_path / "body").write_bytes(body)
    up = await upstream(503, chunked_head() + chunks(body[:5], body[5:]))
    service = await proxy(up, listen=listen(mutual))
    own = ["--cert", issue(tmp_path / "caller.pem")] if mutual else []
    sending = ["-X", "PUT", "-H", "Expect:", "--data-binary", f"@{tmp_path / 'body'}"]
    asking = f"--http{version}", "-w", "%{http_version}"
    assert await curl(tmp_path, service.port, *own, *sending, *asking) == body + version.encode()
    assert [(x.body == body, x.header("x-forwarded-proto")) for x in up.requests] == [
        (True, "https")
    ] * 2


@pytest.mark.parametrize("issuer", [None, OTHER_CA])
@pytest.mark.parametrize("version", ["1.2", "1.3"])
async def test_a_caller_without_a_trusted_certificate_reaches_nothing(
    upstream, proxy, listen, tmp_path, issuer, version
):
    up = await upstream()
    service = await proxy(up, listen=listen(mutual=True))
    own = ["--cert", issue(tmp_path / "caller.pem", issuer)] if issuer else []
    assert await curl(tmp_path, service.port, "--tls-max", version, *own) == b""
    assert (up.peers, service.telemetry.unrouted[400]) == ([], 1)


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
async def test_a_websocket_passes_over_tls(upstream, proxy, listen, version):
    service = await proxy(await upstream(echo), listen=listen())
    caller = await secured(service.port, offer(), version)
    assert (await caller.read_head()).status == 101
    caller.send(noise(1 << 20))
    assert await caller.reader.readexactly(6 + (1 << 20)) == b"hello " + noise(1 << 20)


async def test_two_sidecars_encrypt_the_hop_between_them(upstream, proxy, listen, tmp_path):
    up = await upstream(reply(302, headers={"Location": "/next"}))
    inner = await proxy(up, listen=listen(mutual=True))
    tls = {"ca_file": str(tmp_path / "ca.pem"), "cert_file": issue(tmp_path / "outer.pem")}
    outer = await proxy({"url": f"https://127.0.0.1:{inner.port}", "tls": tls})
    assert (await ask(outer.port, "POST", body=noise(1 << 20))).status == 302
    assert up.requests[0].body == noise(1 << 20)


async def test_rewritten_urls_lead_back_over_tls(upstream, proxy, listen):
    up = await upstream()
    up.script = [reply(302, headers={"Location": f"{up.url}/next"})]
    service = await proxy({"url": up.url, "rewrite_urls": "on"}, listen=listen())
    response = await (await secured(service.port, request())).read()
    assert response.header("location") == "https://app/next"


async def test_an_early_refusal_reaches_a_caller_that_is_still_sending(upstream, proxy, listen):
    service = await proxy(await upstream(at_once(reply(413))), listen=listen())
    caller = await secured(service.port, request("PUT", body=bytes(16 << 20)))
    assert (await caller.read()).status == 413
    caller.writer.transport.abort()


async def test_plain_http_is_told_that_the_port_speaks_tls(upstream, proxy, listen):
    response = await ask((await proxy(await upstream(), listen=listen())).port)
    assert (response.status, "https://" in response.json()["detail"]) == (400, True)


async def test_the_limit_on_connections_is_told_over_tls(upstream, proxy, listen):
    service = await proxy(await upstream(), listen=listen(), limits={"connections": 1})
    silent = await connect(service.port)
    await eventually(lambda: service.server.callers)
    assert (await (await secured(service.port, request())).read()).status == 503
    silent.close()


async def test_a_handshake_that_never_ends_is_dropped(upstream, proxy, listen, monkeypatch):
    monkeypatch.setattr("proxy.wire.server.SWEEP", 0.02)
    service = await proxy(
        await upstream(), listen=listen(), defaults={"timeout": {"idle": "100ms"}}
    )
    caller = await connect(service.port)
    caller.send(b"\x16\x03\x01\x02\x00\x01")
    assert await caller.rest() == b""


async def by_hand(peer, context, **side):
    """A TLS session whose records the test sends itself. Gives it, and what takes its output."""
    incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
    session = context.wrap_bio(incoming, outgoing, **side)
    while True:
        try:
            session.do_handshake()
        except ssl.SSLWantReadError:
            peer.send(outgoing.read())
            incoming.write(await peer.reader.read(1 << 16))
        else:
            peer.send(outgoing.read())
            return session, outgoing.read


async def test_nothing_is_kept_of_what_follows_a_close_notify(upstream, proxy, listen):
    up = await upstream("hang")
    service = await proxy(up, listen=listen())
    caller, context = await connect(service.port), ssl.create_default_context()
    CA.configure_trust(context)
    session, records = await by_hand(caller, context, server_hostname="127.0.0.1")
    session.write(request(headers={"Connection": "close"}))
    with pytest.raises(ssl.SSLWantReadError):
        session.unwrap()
    caller.send(records() + bytes(16 << 20))
    await caller.writer.drain()
    await eventually(lambda: up.requests)
    assert service.server.callers[0].transport._incoming.pending < 1 << 15


@pytest.mark.parametrize("size", [1, 3, 7, 20_000])
async def test_records_may_be_cut_anywhere(upstream, proxy, listen, size):
    up, body = await upstream(), b"0123456789" * 5 * size
    service = await proxy(up, listen=listen())
    caller, context = await connect(service.port), ssl.create_default_context()
    CA.configure_trust(context)
    session, records = await by_hand(caller, context, server_hostname="127.0.0.1")
    session.write(request("POST", headers={"Content-Length": len(body)}))
    session.write(body)
    data = records()
    await caller.trickle([data[at : at + size] for at in range(0, len(data), size)], pause=0)
    await eventually(lambda: up.requests and up.requests[0].body)
    assert up.requests[0].body == body
    caller.close()


# The last record has 28 bytes, so 25 leaves a part of its header.
@pytest.mark.parametrize(
    ("missing", "ending"), [(0, b"0\r\n\r\n"), (1, b"first\r\n"), (25, b"first\r\n")]
)
async def test_a_close_within_a_record_is_not_the_end_of_a_body(
    proxy, listen, tmp_path, missing, ending
):
    async def serve(reader, writer):
        peer, context = Peer(reader, writer), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(issue(tmp_path / "upstream.pem"))
        session, records = await by_hand(peer, context, server_side=True)
        await eventually(lambda: any(each.uses for each in pool_of(service).open))
        session.write(b"HTTP/1.0 200 OK\r\n\r\nfirst")
        session.write(b"second")
        peer.send(records()[: -missing or None])
        writer.write_eof()
        await peer.rest()
        peer.close()

    async with await asyncio.start_server(serve, "127.0.0.1") as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        service = await proxy({"url": url, "tls": {"ca_file": str(tmp_path / "ca.pem")}})
        caller = await connect(service.port)
        caller.send(request("POST", headers={"Connection": "close"}))
        assert (await caller.rest()).endswith(ending)


async def test_a_certificate_is_renewed_under_load_with_no_failed_request(upstream, tmp_path):
    up, path = await upstream(), tmp_path / "policy.yaml"
    issue(tmp_path / "own.pem")
    path.write_text(f"upstream: {up.url}\nadmin: off\nlisten: {{tls: {{cert_file: own.pem}}}}")
    overrides, serials = Overrides(listen="127.0.0.1:0"), []
    service = Service(parse_policy(path.read_bytes(), str(path), overrides))
    await service.start()
    reloader = Reloader(service, str(path), overrides, path.read_bytes())
    lasting = await secured(service.address.port)

    async def call():
        while len(set(serials)) < 2:
            fresh = await secured(service.address.port, request())
            lasting.send(request())
            assert [(await each.read()).status for each in (fresh, lasting)] == [200, 200]
            serials.append(fresh.writer.get_extra_info("peercert")["serialNumber"])
            fresh.close()

    calling = asyncio.create_task(call())
    await eventually(lambda: serials)
    (tmp_path / "own.pem").write_text("half written")
    await reloader.look(asked=False)
    assert "listen: its tls files cannot be used" in service.telemetry.reload_error
    issue(tmp_path / "own.pem")
    await reloader.look(asked=False)
    await calling
    await service.stop(delay=0, grace=0)


async def test_an_address_that_waits_for_a_restart_keeps_its_tls(upstream, proxy, listen):
    up = await upstream()
    service = await proxy(up, listen=listen())
    moved = f"upstream: {up.url}\nadmin: off\nlisten: 127.0.0.1:1"
    assert service.apply(parse_policy(moved.encode())) == ["listen"]
    assert (await (await secured(service.port, request())).read()).status == 200


@pytest.mark.parametrize(
    ("tls", "cause"),
    [("{}", "no cert_file"), ("{cert_file: none.pem}", "not a readable"), ("on", "cert_file")],
)
def test_tls_that_cannot_work_is_a_fault(tls, cause):
    with pytest.raises(PolicyError, match=cause):
        parse_policy(f"upstream: http://app\nlisten: {{address: 8443, tls: {tls}}}".encode())


async def test_a_key_that_does_not_fit_stops_the_start(upstream, proxy, listen, tmp_path):
    keys = listen()
    keys["tls"]["key_file"] = issue(tmp_path / "other.pem")
    with pytest.raises(SetupError, match="listen: its tls files"):
        await proxy(await upstream(), listen=keys)


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="this host has no IPv6")
async def test_the_unspecified_ipv6_address_serves_both_families(upstream, proxy):
    up = await upstream()
    service = await proxy(up, listen="[::]:0")
    for host in ("127.0.0.1", "::1"):
        caller = await connect(service.port, host)
        caller.send(request(headers={"X-Forwarded-Proto": "https"}))
        await caller.read()
    seen = [(x.header("x-forwarded-for"), x.header("x-forwarded-proto")) for x in up.requests]
    assert seen == [("127.0.0.1", "https"), ("::1", "https")]


async def test_it_serves_ipv4_on_a_host_without_ipv6(upstream, proxy, monkeypatch):
    class OnlyIpv4(socket.socket):
        def __init__(self, family=-1, *others, **more):
            if family == socket.AF_INET6:
                raise OSError(errno.EAFNOSUPPORT, "no such family")
            super().__init__(family, *others, **more)

    up = await upstream()
    with monkeypatch.context() as patch:
        patch.setattr(socket, "socket", OnlyIpv4)
        service = await proxy(up, listen="[::]:0")
    assert (await ask(service.port)).status == 200


async def test_a_burst_of_callers_is_accepted_in_one_turn():
    accepted_in, turn = [], 0

    class HangUp(asyncio.Protocol):
        def connection_made(self, transport):
            accepted_in.append(turn)
            transport.close()

    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(contextlib.closing(Listener(Address(HOST, 0))))
        for _ in range(DESCRIPTORS):
            stack.enter_context(socket.create_connection((HOST, listener.address.port)))
        listener.serve(HangUp)
        while len(accepted_in) < DESCRIPTORS:
            await asyncio.sleep(0)
            turn += 1
    assert len(set(accepted_in)) == 1
