import asyncio
import time
from email.utils import formatdate

import pytest

from proxy.message.pipe import Pipe
from tests.support.sockets import (
    ask,
    chunked_head,
    chunks,
    deaf,
    eventually,
    noise,
    opened,
    reply,
    request,
    then_close,
)

SHORT = {"timeout": {"attempt": "400ms", "total": "400ms"}}
IDLE = {"timeout": {"idle": "150ms"}}
LONG_BACKOFF = {"backoff": {"base": "20s", "jitter": "none"}}
MORE_THAN_SOCKETS_HOLD = 32 << 20


@pytest.fixture
def in_tokyo():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    "value", ["1m0s", "-1", "inf", "1e400", "", "0\r\nRetry-After: soon", formatdate(1e9)]
)
async def test_an_odd_retry_after_leaves_the_plain_backoff(upstream, proxy, value):
    service = await proxy(await upstream(reply(503, headers={"Retry-After": value}), 200))
    assert (await ask(service.port)).status == 200


@pytest.mark.parametrize(
    "form", ["%a, %d %b %Y %H:%M:%S GMT", "%A, %d-%b-%y %H:%M:%S GMT", "%a %b %e %H:%M:%S %Y"]
)
async def test_a_retry_after_date_is_in_utc(upstream, proxy, in_tokyo, form):
    """Read as Tokyo's time, it would lie in the past and be ignored."""
    in_an_hour = time.strftime(form, time.gmtime(time.time() + 3600))
    service = await proxy(await upstream(reply(503, headers={"Retry-After": in_an_hour}), 200))
    assert (await ask(service.port)).header("proxy-status").endswith("stop=retry_after")


async def test_retry_after_is_a_floor_even_above_the_backoffs_cap(upstream, proxy, clock):
    service = await proxy(
        await upstream(reply(503, headers={"Retry-After": "0.15"}), 200),
        defaults={"backoff": {"base": "1ms", "max": "1ms"}},
    )
    answer = asyncio.create_task(ask(service.port))
    await clock.skip(0.14)
    assert not answer.done()
    await clock.skip(1)
    assert (await answer).status == 200


@pytest.mark.parametrize("value", ["3600", "9999999999"])
async def test_a_long_retry_after_goes_straight_back(upstream, proxy, value):
    up = await upstream(reply(503, headers={"Retry-After": value}), 200)
    response = await ask((await proxy(up)).port)
    assert (response.status, response.header("retry-after"), len(up.requests)) == (503, value, 1)


async def test_the_backoff_does_not_overflow_however_many_retries(upstream, proxy):
    backoff = {"base": "0.01ms", "max": "0.01ms", "factor": 10}
    defaults = {"retry": {"max_retries": 400}, "backoff": backoff, "budget": "off"}
    service = await proxy(await upstream(*[503] * 320, 200), defaults=defaults)
    assert (await ask(service.port)).header("proxy-status") == "retry-proxy; retries=320"


async def test_timeouts_for_an_answer_do_not_cut_a_quiet_stream(upstream, proxy, clock):
    async def events(peer, message):
        peer.send(chunked_head() + b"1\r\na\r\n")
        await clock.skip(2)
        peer.send(chunks(b"b"))

    assert (await ask((await proxy(await upstream(events), defaults=SHORT)).port)).body == b"ab"


async def test_a_slow_upload_is_not_the_upstreams_time(upstream, proxy, clock):
    up = await upstream(200)
    service = await proxy(up, defaults={"timeout": {**SHORT["timeout"], "idle": "400ms"}})
    caller = await opened(service.port, request("PUT", headers={"Content-Length": 25_000}))
    for _ in range(25):
        await clock.skip(0.1)
        caller.send(noise(1000))
    assert (await caller.read()).status == 200
    assert [each.body for each in up.requests] == [noise(1000) * 25]


@pytest.mark.parametrize("timeout", ["attempt", "total", "idle"])
async def test_an_upstream_that_stops_reading_gives_504(upstream, proxy, timeout):
    service = await proxy(await upstream(deaf), defaults={"timeout": {timeout: "200ms"}})
    caller = await opened(service.port, request("POST", body=bytes(MORE_THAN_SOCKETS_HOLD)))
    assert (await caller.read()).status == 504
    caller.reset()


@pytest.mark.parametrize("timeout", ["total", "idle"])
async def test_a_caller_that_stops_sending_gets_408_and_no_retry(upstream, proxy, clock, timeout):
    up = await upstream(200)
    service = await proxy(up, defaults={"timeout": {timeout: "200ms"}})
    caller = await opened(service.port, request("PUT", body=noise(1000))[:-500])
    await clock.skip(1)
    response = await caller.read()
    assert (response.status, response.header("connection"), len(up.requests)) == (408, "close", 1)


async def test_silence_before_the_head_is_never_retried(upstream, proxy):
    up = await upstream("hang")
    response = await ask((await proxy(up, defaults=IDLE)).port)
    assert (response.status, response.json()["stop"]) == (504, "not_transient")


async def test_silence_within_a_body_cuts_the_caller_off(upstream, proxy, clock):
    up = await upstream(chunked_head(headers={"ETag": '"a"'}) + b"1\r\na\r\n")
    caller = await opened((await proxy(up, defaults=IDLE)).port, request())
    assert (await caller.rest()).endswith(b"\r\n\r\n1\r\na\r\n")
    assert len(up.requests) == 1


async def test_a_caller_that_stops_reading_is_dropped(upstream, proxy):
    up = await upstream(reply(body=bytes(MORE_THAN_SOCKETS_HOLD)))
    service = await proxy(up, defaults=IDLE)
    caller = await opened(service.port, request())
    await eventually(lambda: up.requests and not service.server.callers)
    assert len(await caller.rest()) < MORE_THAN_SOCKETS_HOLD


async def test_waiting_for_the_caller_is_not_the_upstreams_silence(
    upstream, proxy, clock, monkeypatch
):
    pauses, read = [2], Pipe.read

    async def slow_at_first(self):
        if pauses:
            await clock.skip(pauses.pop())
        return await read(self)

    monkeypatch.setattr(Pipe, "read", slow_at_first)
    up = await upstream(reply(body=bytes(MORE_THAN_SOCKETS_HOLD)))
    service = await proxy(up, defaults={"timeout": {"idle": "300ms"}})
    caller = await opened(service.port, request())
    assert len((await caller.read()).body) == MORE_THAN_SOCKETS_HOLD
    assert not pauses


async def test_a_head_that_never_ends_gets_408(upstream, proxy, clock):
    service = await proxy(await upstream(), defaults={"timeout": {"idle": "300ms"}})
    caller = await opened(service.port, request() + b"GET / HT")
    await clock.skip(3)
    assert [(await caller.read()).status for _ in range(2)] == [200, 408]


async def test_a_caller_that_said_close_and_shut_its_side_gets_one_attempt(upstream, proxy):
    async def late(peer, message):
        await eventually(lambda: service.server.callers[0].half_closed)
        peer.send(reply(503))

    up = await upstream(late)
    service = await proxy(up)
    caller = await opened(service.port, request(headers={"Connection": "close"}))
    caller.writer.write_eof()
    assert ((await caller.read()).status, len(up.requests)) == (503, 1)


@pytest.mark.parametrize("leave", ["close", "reset"])
@pytest.mark.parametrize("step", ["hang", chunked_head()], ids=["before the head", "mid-stream"])
async def test_a_caller_that_leaves_ends_its_attempt(upstream, proxy, leave, step):
    up = await upstream(step)
    service = await proxy(up)
    caller = await opened(service.port, request())
    await (eventually(lambda: up.requests) if step == "hang" else caller.read_head())
    getattr(caller, leave)()
    await eventually(lambda: up.peers[0].reader.at_eof() and not service.server.callers)
    assert len(up.requests) == 1


@pytest.mark.parametrize("leave", ["close", "reset"])
async def test_a_caller_that_leaves_during_backoff_is_noticed_behind_its_body(
    upstream, proxy, leave
):
    async def refuse(peer, message):
        peer.send(reply(503))

    up = await upstream(refuse, deaf)
    service = await proxy(up, defaults=LONG_BACKOFF)
    head = request("PUT", headers={"Content-Length": 2 << 20})
    caller = await opened(service.port, head)
    await eventually(lambda: service.registry.quotas.waiting.used)
    caller.send(bytes(2 << 20))
    await eventually(lambda: not caller.writer.transport.get_write_buffer_size())
    getattr(caller, leave)()
    await eventually(lambda: not service.server.callers and not service.registry.quotas.memory.used)
    assert len(up.requests) == 1


async def test_draining_lets_an_upload_finish(upstream, proxy):
    up = await upstream(200)
    service = await proxy(up)
    whole = request("PUT", body=noise(500_000))
    caller = await opened(service.port, whole[:1000])
    await eventually(lambda: up.requests)
    stopping = asyncio.create_task(service.stop(delay=0, grace=30))
    await eventually(lambda: service.server.draining)
    caller.send(whole[1000:])
    assert (await caller.read()).header("connection") == "close"
    assert up.requests[0].body == noise(500_000)
    await stopping


async def test_draining_ends_though_a_caller_never_takes_its_last_bytes(
    upstream, proxy, monkeypatch
):
    monkeypatch.setattr("proxy.wire.server.LAST_CALL", 0)
    up = await upstream(then_close(reply(body=bytes(MORE_THAN_SOCKETS_HOLD))))
    service = await proxy(up)
    caller = await opened(service.port, b"")
    await eventually(lambda: service.server.callers)
    connection = service.server.callers[0]
    connection.transport.set_write_buffer_limits(2 * MORE_THAN_SOCKETS_HOLD)
    caller.send(request())
    await eventually(lambda: up.requests and connection.wants_input)
    await asyncio.wait_for(service.stop(delay=0, grace=0.05), 10)
    assert not service.server.callers
