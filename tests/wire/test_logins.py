"""NTLM and Negotiate log a connection in, so that connection must be its caller's alone."""

import asyncio
import base64
import shutil
import struct
from dataclasses import replace

import pytest

from proxy.engine.exchange import Exchange
from proxy.lab.model import make_request
from tests.support.sockets import ask, connect, eventually, noise, pool_of, reply, request

GREETING = base64.b64encode(b"NTLMSSP\0\1\0\0\0").decode()
UNICODE_AND_NTLM = 0x201
CHALLENGE = base64.b64encode(
    b"NTLMSSP\0" + struct.pack("<I8xI8s16x", 2, UNICODE_AND_NTLM, b"8 random")
).decode()


async def windows(peer, message):
    """A greeting is challenged, and the next token on that connection is its user from then on."""
    await peer.read_body(message)
    token = (message.header("authorization") or "").partition(" ")[2]
    if token.startswith(GREETING[:12]):
        peer.challenged = True
        peer.send(reply(401, headers={"WWW-Authenticate": f"NTLM {CHALLENGE}"}))
        return
    if token and getattr(peer, "challenged", False):
        peer.user, peer.challenged = token.encode(), False
    if hasattr(peer, "user"):
        peer.send(reply(body=peer.user))
    else:
        peer.send(reply(401, headers={"WWW-Authenticate": "NTLM"}))


async def say(caller, authorization=None, method="GET"):
    caller.send(request(method, headers={"Authorization": authorization} if authorization else {}))
    return await caller.read()


async def logged_in(service, user="ann", scheme="NTLM"):
    caller = await connect(service.port)
    assert (await say(caller, f"{scheme} {GREETING}")).status == 401
    assert (await say(caller, f"{scheme} {user}")).status == 200
    return caller


@pytest.mark.parametrize("scheme", ["NTLM", "ntlm", "Negotiate", "NEGOTIATE", "Kerberos", "Nego2"])
async def test_a_login_serves_its_caller_alone_and_closes_with_it(upstream, proxy, scheme):
    up = await upstream(windows)
    service = await proxy(up)
    ann = await logged_in(service, scheme=scheme)
    assert (await ask(service.port)).status == 401
    assert [(await say(ann, method=each)).body for each in ("GET", "POST")] == [b"ann"] * 2
    ann.close()
    await eventually(up.peers[0].writer.is_closing)
    assert (await ask(service.port)).status == 401


@pytest.mark.parametrize(
    "headers", [{"Authorization": "Bearer ntlm"}, {"Proxy-Authorization": "NTLM ann"}]
)
async def test_what_cannot_log_a_connection_in_leaves_it_shared(upstream, proxy, headers):
    up = await upstream()
    service = await proxy(up)
    for _ in range(2):
        await ask(service.port, headers=headers)
    assert (len(up.peers), up.requests[0].header("proxy-authorization")) == (1, None)


async def test_logins_overlap_across_addresses_and_past_max_connections(upstream, proxy):
    urls = [(await upstream(windows)).url for _ in range(3)]
    service = await proxy({"url": urls, "max_connections": 2})
    callers = {f"user{n}": await connect(service.port) for n in range(12)}
    await asyncio.gather(*(say(each, f"NTLM {GREETING}") for each in callers.values()))
    await asyncio.gather(*(say(each, f"NTLM {user}") for user, each in callers.items()))
    assert [(await say(each)).body.decode() for each in callers.values()] == list(callers)


async def test_a_login_outlasts_failures_and_the_pools_limits(upstream, proxy):
    up = await upstream(windows, windows, 503, 503, windows)
    service = await proxy({"url": up.url, "max_connection_age": "1ms", "pool_idle": "1ms"})
    assert ((await say(await logged_in(service))).body, len(up.peers)) == (b"ann", 1)


async def test_a_greeting_is_retried_but_a_token_is_sent_once(upstream, proxy):
    up = await upstream(503, windows, 503, windows)
    caller = await connect((await proxy(up)).port)
    assert (await say(caller, f"NTLM {GREETING}")).status == 401
    assert ((await say(caller, "NTLM ann")).status, len(up.requests)) == (503, 3)


async def test_a_lost_connection_means_logging_in_again(upstream, proxy):
    service = await proxy(await upstream(windows, windows, "reset", windows))
    ann = await logged_in(service)
    assert (await say(ann)).status == 401
    await say(ann, f"NTLM {GREETING}")
    assert (await say(ann, "NTLM ann")).status == 200
    assert (await ask(service.port)).status == 401


async def test_a_logged_in_request_is_not_hedged(upstream, proxy):
    async def slowly(peer, message):
        await asyncio.sleep(0.03)
        await windows(peer, message)

    up = await upstream(slowly)
    service = await proxy(up, defaults={"hedge": {"after": "1ms"}})
    assert ((await say(await logged_in(service))).body, len(up.peers)) == (b"ann", 1)


async def test_a_users_answer_is_never_kept_as_a_stale_one(upstream, proxy):
    up = await upstream(windows, windows, windows, 503)
    defaults = {"fallback": {"stale": "1m"}, "retry": {"max_retries": 1}, "breaker": "off"}
    service = await proxy(up, defaults=defaults)
    assert (await say(await logged_in(service))).body == b"ann"
    assert (await ask(service.port)).status == 503


async def test_a_login_at_a_fallback_upstream_is_private_too(upstream, proxy):
    upstreams = {"spare": (await upstream(windows)).url}
    defaults = {"fallback": {"upstream": "spare"}, "retry": {"max_retries": 1}, "breaker": "off"}
    service = await proxy(await upstream(503), upstreams=upstreams, defaults=defaults)
    ann = await logged_in(service)
    assert ((await ask(service.port)).status, (await say(ann)).body) == (401, b"ann")


async def test_a_login_outlives_a_reload_unless_its_upstream_changes(upstream, proxy):
    up = await upstream(windows)
    service = await proxy(up)
    ann = await logged_in(service)
    service.apply(service.settings)
    assert (await say(ann)).body == b"ann"
    changed = replace(service.settings.upstreams[0], max_connections=7)
    service.apply(replace(service.settings, upstreams=(changed,)))
    assert (await say(ann)).status == 401
    await eventually(up.peers[0].writer.is_closing)


async def test_a_delivery_has_no_caller_so_its_connection_closes(upstream, proxy):
    service = await proxy(await upstream())
    route = next(iter(service.runtime.routes.values()))
    exchange = Exchange(route, make_request("POST", "/", {"Authorization": "Negotiate ann"}))
    await exchange.run()
    exchange.close()
    await eventually(lambda: pool_of(service).connections == (0, 0))


async def test_a_challenge_that_comes_early_in_an_upload_can_be_answered(upstream, proxy):
    async def challenge_at_once(peer, message):
        peer.challenged = True
        peer.send(reply(401))
        await peer.read_body(message)

    caller = await connect((await proxy(await upstream(challenge_at_once, windows))).port)
    upload = request("POST", body=noise(200_000), headers={"Authorization": f"NTLM {GREETING}"})
    caller.send(upload[:1000])
    assert (await caller.read()).status == 401
    caller.send(upload[1000:])
    assert (await say(caller, "NTLM ann")).body == b"ann"


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
async def test_curl_logs_in(upstream, proxy):
    up = await upstream(windows)
    url = f"http://127.0.0.1:{(await proxy(up)).port}/"
    arguments = ["-qs", "--ntlm", "-u", "ann:secret", "-d", "x", "-w", " %{http_code}\n", url, url]
    curl = await asyncio.create_subprocess_exec("curl", *arguments, stdout=asyncio.subprocess.PIPE)
    said, _ = await curl.communicate()
    if curl.returncode in (2, 4):
        pytest.skip("this curl has no NTLM")
    assert ([line[-3:] for line in said.splitlines()], len(up.peers)) == ([b"200"] * 2, 1)
