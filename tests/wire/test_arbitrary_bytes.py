"""Whatever the bytes and however they are split. h11 gives a second opinion on what they mean."""

import contextlib
from itertools import pairwise

import h11
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.sockets import (
    ask,
    chunked_head,
    chunked_request,
    chunks,
    connect,
    eventually,
    pool_of,
    reply,
    request,
)

RESPONSES = [
    reply(body=b"hello\r\n\r\nworld", headers={"X-Empty": "", "Keep-Alive": "timeout=9"}),
    chunked_head() + chunks(b"hello", b"0\r\n\r\n", trailers=b"X-Sum: 1\r\n"),
    b"HTTP/1.1 103 Hint\r\nLink: <a>\r\n\r\n" + reply(404),
    b"HTTP/1.1 304 Same\r\nContent-Length: 5\r\n\r\n",
    b"HTTP/1.0 200 OK\r\n\r\nuntil the end",
]
REQUESTS = [
    request("GET", "/a?b", headers={"X-Empty": ""}),
    request("POST", "/sized", b"\r\n\r\n" + request(target="/inner")),
    chunked_request("POST", b"one", b"0\r\n\r\n", target="/chunked", trailers=b"X-Sum: 1\r\n"),
    request("POST", "/offer", b"body", {"Connection": "Upgrade", "Upgrade": "other"}),
    request("GET", "/socket", headers={"Connection": "Upgrade", "Upgrade": "websocket"}),
]
FRAGMENTS = [
    *(bytes([each]) for each in b"\r\n\0\t :;,019f"),
    b"\r\n",
    b"\r\n\r\n",
    b"Content-Length: 3\r\n",
    b"Transfer-Encoding: chunked\r\n",
    b"Connection: close\r\n",
    reply(body=b"stray"),
]
quickly = settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
splits = st.lists(st.integers(1, 400), max_size=6)


@st.composite
def damaged(draw, originals):
    data = draw(originals)
    for _ in range(draw(st.integers(0, 2))):
        line_starts = [at + 1 for at, byte in enumerate(data) if byte == 10] or [0]
        at = draw(st.integers(0, len(data)) | st.sampled_from(line_starts))
        new = draw(st.sampled_from(FRAGMENTS) | st.binary(max_size=8))
        data = data[:at] + new + data[at + draw(st.sampled_from([0, 0, 1, 2, 1000])) :]
    return data


def packets(data, cuts):
    edges = sorted({0, len(data), *(each % (len(data) + 1) for each in cuts)})
    return [data[start:end] for start, end in pairwise(edges)]


def read_response(data):
    """Status and body if `data`, followed by a close, is a whole response."""
    connection, status, body = h11.Connection(h11.CLIENT), None, b""
    connection.send(h11.Request(method="GET", target="/", headers=[("Host", "a")]))
    connection.receive_data(data)
    connection.receive_data(b"")
    with contextlib.suppress(h11.RemoteProtocolError):
        while not isinstance(event := connection.next_event(), h11.EndOfMessage):
            status = getattr(event, "status_code", status)
            body += getattr(event, "data", b"")
        return status, body
    return None


@pytest.fixture
async def pair(upstream, proxy):
    up = await upstream()
    return up, await proxy(up, defaults={"retry": "off"})


async def relayed(pair, pieces):
    """What a caller gets when the upstream's connection brings these packets and ends."""
    up, service = pair
    pool = pool_of(service)
    up.script = [200]
    assert (await ask(service.port)).body == b"ok", "an earlier answer was left over"
    up.script, (connection,), count = [b""], pool.idle, len(up.requests)
    with contextlib.closing(await connect(service.port)) as caller:
        caller.send(request(headers={"Connection": "close"}))
        await eventually(lambda: len(up.requests) > count)
        for piece in pieces:  # a real socket would join them
            if not connection.transport.is_closing():
                connection.data_received(piece)
        up.peers[-1].close()
        await eventually(connection.transport.is_closing)
        return await caller.rest()


@quickly
@given(st.sampled_from(RESPONSES), st.integers(0, 400), splits)
async def test_a_response_is_whole_exactly_if_all_of_it_came(pair, whole, missing, cuts):
    data = whole[: len(whole) - missing % len(whole)] if missing % 2 else whole
    got, meant = read_response(await relayed(pair, packets(data, cuts))), read_response(data)
    assert got == meant if meant else got is None or got[0] == 502


@quickly
@given(damaged(st.sampled_from(RESPONSES)), splits)
async def test_a_damaged_response_is_refused_cut_off_or_passed_on_unchanged(pair, data, cuts):
    got, meant = read_response(await relayed(pair, packets(data, cuts))), read_response(data)
    if got and got[0] != 502 and meant:
        assert got == meant


async def forwarded(pair, pieces):
    """The whole requests that the upstream gets from these packets."""
    up, service = pair
    whole = []

    async def record(peer, message):
        whole.append(await peer.read_body(message))
        peer.send(reply(body=b""))

    up.script = [record]
    await eventually(lambda: not service.server.callers)
    with contextlib.closing(await connect(service.port)):
        await eventually(lambda: service.server.callers)
        (connection,) = service.server.callers
        for piece in pieces:
            connection.data_received(piece)
        await eventually(lambda: settled(connection))
    return [(each.head, each.body) for each in whole]


def settled(connection):
    return connection.ending or connection.wants_input or connection.upload is not None


@quickly
@given(st.lists(st.sampled_from(REQUESTS), min_size=1, max_size=4), splits)
async def test_requests_arrive_once_each_however_they_are_split(pair, sent, cuts):
    one_by_one = [each for data in sent for each in await forwarded(pair, [data])]
    assert len(one_by_one) == len(sent)
    assert await forwarded(pair, packets(b"".join(sent), cuts)) == one_by_one


@quickly
@given(damaged(st.lists(st.sampled_from(REQUESTS), min_size=1, max_size=3).map(b"".join)), splits)
async def test_damaged_requests_mean_the_same_however_they_are_split(pair, data, cuts):
    arrived = await forwarded(pair, [data])
    assert await forwarded(pair, packets(data, cuts)) == arrived
