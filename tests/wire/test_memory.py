"""Every buffer counts against `limits.buffer_memory`, and what is past a limit is refused."""

import gc
import socket

import pytest

from proxy.message.heads import Request, Response
from proxy.message.quota import LEAST_READ, MOST_READ, Memory
from proxy.policy.settings import KIB, MIB
from tests.support.sockets import (
    ask,
    closed_port,
    connect,
    deaf,
    eventually,
    noise,
    opened,
    reply,
    request,
)

SMALL = {"buffer_memory": "1MiB"}
UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}
COOKIE = {"Cookie": "c" * 60_000}
HUGE = 16 * MIB  # more than a connection's sockets hold


def memory_of(service):
    return service.registry.quotas.memory


async def stalled(service, data):
    """The kernel takes little for it."""
    known = set(service.server.callers)
    caller = await connect(service.port)
    await eventually(lambda: set(service.server.callers) - known)
    (connection,) = set(service.server.callers) - known
    sock = connection.transport.get_extra_info("socket")
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 64 * KIB)
    caller.writer.transport.pause_reading()
    caller.send(data)
    await eventually(connection.transport.get_write_buffer_size)
    return caller


def test_reads_shrink_as_the_memory_fills_but_never_to_nothing():
    memory, sizes = Memory(64 * MIB), []
    for used in (0, 16, 32, 40, 48, 100):
        memory.used = used * MIB
        sizes.append(memory.read_size())
    assert sizes == [MOST_READ, MOST_READ, 64 * KIB, 16 * KIB, LEAST_READ, LEAST_READ]


@pytest.mark.parametrize("kind", ["download", "websocket", "stale"])
async def test_callers_that_stop_reading_hold_little_and_get_it_all_later(upstream, proxy, kind):
    body = noise(4 * MIB)
    switching = b"HTTP/1.1 101 X\r\nConnection: Upgrade\r\nUpgrade: websocket\r\n\r\n"
    up = await upstream(switching + body if kind == "websocket" else reply(body=body))
    defaults = {"fallback": {"stale": "1m"}, "retry": "off"} if kind == "stale" else {}
    service = await proxy(up, defaults=defaults)
    if kind == "stale":
        await ask(service.port)
        up.script = [503]
    sent = request(headers=UPGRADE if kind == "websocket" else {})
    callers = [await stalled(service, sent) for _ in range(8)]
    held = memory_of(service).used - service.registry.stale.size
    buffered = sum(each.transport.get_write_buffer_size() for each in service.server.callers)
    assert 0 < buffered <= held <= 8 * 4 * MOST_READ
    callers[0].writer.transport.resume_reading()
    await callers[0].read_head()
    assert await callers[0].reader.readexactly(len(body)) == body


async def test_uploads_that_are_not_taken_stay_with_their_callers(upstream, proxy):
    up = await upstream(deaf, *[deaf] * 19, 200)
    service = await proxy(up, limits=SMALL)
    upload = request("POST", body=bytes(HUGE))
    callers = [await opened(service.port, upload) for _ in range(20)]
    await eventually(lambda: len(up.requests) == 20)
    await eventually(lambda: not any(x.transport.is_reading() for x in service.server.callers))
    assert 0 < memory_of(service).used < MIB
    assert (await ask(service.port, "PUT", body=noise(MIB))).status == 200
    assert up.requests[-1].body == noise(MIB)
    for caller in callers:
        caller.reset()


@pytest.mark.parametrize("limit", [0, "64KiB"])
async def test_with_next_to_no_memory_everything_still_passes(upstream, proxy, limit):
    up = await upstream(503, reply(body=noise(MIB), headers=COOKIE))
    service = await proxy(up, limits={"buffer_memory": limit})
    response = await ask(service.port, "PUT", body=noise(MIB), headers=COOKIE)
    assert (response.body, up.requests[1].body) == (noise(MIB), noise(MIB))


async def test_large_heads_wait_for_room_and_small_ones_pass_them(upstream, proxy, monkeypatch):
    monkeypatch.setattr("proxy.wire.http1.port.ALWAYS_ROOM_FOR", 1)
    monkeypatch.setattr("proxy.wire.http1.port.MOST_IN_LINE", 20)
    with closed_port() as port:
        routes = [{"match": {"prefix": "/other"}, "upstream": "other"}]
        others = {"other": (await upstream()).url}
        service = await proxy(
            f"http://127.0.0.1:{port}", upstreams=others, routes=routes, limits=SMALL
        )
        callers = []
        while sum(each.in_line for each in service.server.callers) < 20:
            callers.append(await opened(service.port, request(headers=COOKIE)))
            await eventually(
                lambda: (
                    sum(x.in_line or bool(x.head) for x in service.server.callers) == len(callers)
                )
            )
        assert memory_of(service).used < MIB + 20 * 16 * KIB
        refusal = await ask(service.port, headers=COOKIE)
        assert (refusal.status, "buffer_memory" in refusal.json()["detail"]) == (503, True)
        small = {"Cookie": "c" * 7000}
        assert (await ask(service.port, target="/other", headers=small)).status == 200
        await upstream(port=port)
        assert {(await each.read()).status for each in callers} == {200}


async def test_a_connection_keeps_nothing_of_a_request_that_has_ended(upstream, proxy):
    def messages():
        return sum(isinstance(each, Request | Response) for each in gc.get_objects())

    gc.collect()
    before, up = messages(), await upstream(503, reply(headers=COOKIE, body=noise(MIB)), 200)
    service = await proxy(up)
    caller = await opened(service.port, request("PUT", body=noise(MIB), headers=COOKIE) + request())
    assert [(await caller.read()).status for _ in range(2)] == [200, 200]
    gc.collect()
    assert (messages(), memory_of(service).used) == (before, 0)
    assert service.server.callers[0].unread == b""


async def test_pipelined_requests_wait_in_the_kernel(upstream, proxy):
    service = await proxy(await upstream("hang"))
    caller = await opened(service.port, request() * (HUGE // 30))
    await eventually(lambda: service.server.callers and service.server.callers[0].head)
    await eventually(lambda: not service.server.callers[0].transport.is_reading())
    assert len(service.server.callers[0].unread) <= memory_of(service).used <= 2 * MOST_READ
    caller.reset()


async def test_a_caller_past_the_limit_on_connections_is_told_so(upstream, proxy):
    service = await proxy(await upstream(), limits={"connections": 2})
    first, second = await opened(service.port, b""), await opened(service.port, b"")
    await eventually(lambda: len(service.server.callers) == 2)
    lingering = await opened(service.port, request("POST", body=b"x"))
    refusal = await lingering.read()
    assert (refusal.status, "limits.connections" in refusal.json()["detail"]) == (503, True)
    first.close()
    second.send(request())
    assert (await second.read()).status == 200
    await eventually(lambda: len(service.server.callers) == 2)
    assert (await ask(service.port)).status == 200


@pytest.mark.parametrize(("extra", "asked", "answered"), [(0, 200, 200), (1, 431, 502)])
async def test_the_number_of_fields_is_limited_both_ways(upstream, proxy, extra, asked, answered):
    headers = {f"{n:x}": "" for n in range(9 + extra)}
    up = await upstream()
    service = await proxy(up, limits={"header_count": 10})
    response = await ask(service.port, headers=headers)
    assert (response.status, b"header_count" in response.body) == (asked, bool(extra))
    up.script = [reply(headers=headers)]
    assert (await ask(service.port)).status == answered


async def test_a_body_never_goes_to_another_folder_than_tmpdir(
    upstream, proxy, monkeypatch, tmp_path
):
    monkeypatch.setenv("TMPDIR", str(tmp_path / "missing"))
    up = await upstream(503, 200)
    service = await proxy(up, limits=SMALL)
    assert (await ask(service.port, "PUT", body=bytes(2 * MIB))).status == 503
    assert [len(each.body) for each in up.requests] == [2 * MIB]


@pytest.mark.parametrize(
    ("used", "expected", "size"),
    [
        (0, 10, 256 << 10),
        (0, 600_000, 600_000),  # what follows the body may need parsing
        (4 << 20, 1 << 30, 1 << 20),
        (5 << 20, 1 << 30, 256 << 10),
        (48 << 20, 1 << 30, 2 << 10),
    ],
)
def test_only_the_middle_of_a_body_is_read_in_bulk_and_only_while_memory_is_spare(
    used, expected, size
):
    memory = Memory(64 << 20)
    memory.add(used)
    assert len(memory.room_for(expected)) == size
