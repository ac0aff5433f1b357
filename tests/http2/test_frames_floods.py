"""RFC 9113, section 10.5: floods are stopped, and honest peers are not."""

import asyncio

import pytest
from h2.errors import ErrorCodes as Code

from proxy.wire.http2 import floods, streams
from tests.support import frames as f
from tests.support.frames import GET, OK, POST, between, calling, cases, data, frame, head
from tests.support.sockets import reply

REQUEST = f.block(GET)
LARGE_ENTRY = f.block([("x", "v" * 4000)])
BOMB = LARGE_ENTRY + b"\xbe" * 16_000  # 64 MB
FLOODS = {
    "PING": f.ping() * 30,
    "SETTINGS": f.settings() * 30,
    "long SETTINGS": f.settings(*[(99, 0)] * 2000),
    "empty DATA": data(b"", 3, end=False) * 300,
    "padding": frame(f.DATA, f.PADDED, 1, b"\0") * 30,
    "WINDOW_UPDATE": f.window(1) * 300,
    "PRIORITY": frame(f.PRIORITY, 0, 3, bytes(5)) * 300,
    "RST_STREAM": f.reset(1) * 300,
    "unknown frames": frame(99) * 300,
    "empty CONTINUATION": frame(f.HEADERS, 0, 3) + frame(f.CONTINUATION, 0, 3) * 100,
    "full CONTINUATION": frame(f.HEADERS, 0, 3) + frame(f.CONTINUATION, 0, 3, bytes(16_384)) * 9,
    "empty fields": f.head_of(bytes(9000), 3),
    "bomb that goes on": f.head_of(BOMB + LARGE_ENTRY, 3),
    "bombs on a closed stream": f.head_of(LARGE_ENTRY) + f.head_of(b"\xbe" * 20) * 30,
}


@pytest.fixture(autouse=True)
def time_earns_nothing(monkeypatch):
    """Or a slow machine would turn a flood into a trickle."""
    monkeypatch.setattr(floods, "EACH_SECOND", 0)


@pytest.fixture
def small_allowance(monkeypatch):
    """So a flood fits one read. A close with some of it unread could destroy the GOAWAY."""
    monkeypatch.setattr(floods, "FULL", 200)


@pytest.mark.parametrize("side", [0, 1], ids=["caller", "upstream"])
@pytest.mark.parametrize("flood", **cases(FLOODS))
async def test_a_flood_ends_the_connection(proxy, side, flood, small_allowance):
    async with between(proxy) as ends:
        caller, up = ends
        caller.send(head(POST, 3, end=False))
        await up.until(lambda: up.streams[3].heads)
        up.send(head(OK, 3, end=False))
        ends[side].send(flood)
        assert await ends[side].sent_away() == Code.ENHANCE_YOUR_CALM


async def test_the_real_allowance_is_about_a_thousand_pings(upstream, proxy):
    async with calling(await proxy(await upstream())) as caller:
        caller.send(f.ping() * 5000)
        assert await caller.sent_away() == Code.ENHANCE_YOUR_CALM
        assert 900 < len(caller.pongs) <= 1000


async def test_rapid_resets_end_the_connection(upstream, proxy, monkeypatch, small_allowance):
    monkeypatch.setattr("proxy.wire.http2.serving.RAPID", 60)
    async with calling(await proxy(await upstream("hang"))) as caller:
        caller.send(b"".join(f.head_of(REQUEST, x) + f.reset(x) for x in range(1, 601, 2)))
        assert await caller.sent_away() == Code.ENHANCE_YOUR_CALM


async def test_a_flood_while_a_stream_waits_for_room_is_no_crash(upstream, proxy, small_allowance):
    service = await proxy(await upstream(reply(body=bytes(70_000))))
    async with calling(service, (f.INITIAL_WINDOW, f.MOST)) as caller:
        caller.send(head(GET))
        await caller.until(lambda: len(caller.streams[1].body) == 65_535)
        caller.send(f.window(10) + f.ping() * 50)
        assert await caller.sent_away() == Code.ENHANCE_YOUR_CALM


async def test_uploads_are_refused_once_stalled_ones_have_overdrawn_the_memory(proxy):
    async with between(proxy, (f.INITIAL_WINDOW, 0), limits={"buffer_memory": "64KiB"}) as ends:
        caller = ends[0]
        for number in range(3, 15, 2):
            caller.send(head(POST, number, end=False) + data(bytes(16_000), number, end=False) * 4)
            await caller.settle()
        assert caller.streams[13].status == 503 and not caller.streams[3].heads


async def test_refusals_do_not_pay_for_more_malformed_requests(upstream, proxy, small_allowance):
    async with calling(await proxy(await upstream())) as caller:
        for number in range(1, 101, 2):
            caller.send(head(GET[1:], number))
            await caller.until(lambda x=number: caller.goaway or caller.streams[x].reset)
        assert await caller.sent_away() == Code.ENHANCE_YOUR_CALM


TOO_LARGE = {
    "bomb": (LARGE_ENTRY + b"\xbe" * 1500, b"limits.header_count"),
    "short bomb": (LARGE_ENTRY + b"\xbe" * 20, b"limits.header_size"),
    "long names": (f.block([("n" * 4000, "")]) + b"\x0f\x2f\0" * 900, b"limits.header_size"),
    "long value": (b"\0" + f.block([("x", "v" * 70_000)])[1:], b"limits.header_size"),
}


@pytest.mark.parametrize(("packed", "limit"), **cases(TOO_LARGE))
async def test_a_head_that_is_too_large_gets_431_and_leaves_the_table_in_step(
    upstream, proxy, packed, limit
):
    async with calling(await proxy(up := await upstream())) as caller:
        caller.send(f.head_of(REQUEST + packed + f.block([("x-last", "1")])))
        heard = await caller.whole()
        assert heard.status == 431 and limit in heard.body
        caller.send(f.head_of(b"\x82\x86\x84\x01\x03app\xbe", 3))
        await caller.whole(3)
        assert [each.header("x-last") for each in up.requests] == ["1"]


async def test_a_bomb_from_an_upstream_gets_502(proxy):
    async with between(proxy) as (caller, up):
        caller.send(head(POST, 3))
        await up.whole(3)
        up.send(f.head_of(f.block(OK) + BOMB, 3))
        assert (await caller.whole(3)).status == 502


async def test_streams_that_have_waited_may_be_cancelled_by_the_thousand(proxy, small_allowance):
    async with between(proxy) as (caller, up):
        numbers = range(3, 4003, 2)
        caller.send(b"".join(f.head_of(REQUEST, each) for each in numbers))
        await up.whole(numbers[-1])
        await asyncio.sleep(2 * floods.RAPID)
        caller.send(b"".join(map(f.reset, numbers)))
        await up.was_reset(numbers[-1])
        await caller.settle()
        assert caller.goaway is None


async def test_pings_may_come_with_each_piece_of_a_body(proxy, small_allowance):
    async with between(proxy) as (caller, up):
        caller.send(head(POST, 3, end=False))
        await up.until(lambda: up.streams[3].heads)
        up.send(head(OK, 3, end=False))
        for count in range(1, 101):
            for sender, reader in ((caller, up), (up, caller)):
                sender.send(data(b"x", 3, end=False))
                await reader.until(lambda x=reader, count=count: len(x.streams[3].body) == count)
                reader.send(f.ping() + f.window(1) + f.window(1, 3))
        await caller.settle()
        await up.settle()


async def test_pings_may_come_with_an_upload(upstream, proxy, monkeypatch, small_allowance):
    monkeypatch.setattr(streams, "BUSY_WITHIN", -1)  # so the window stays small
    half_a_window = data(bytes(f.FRAME_SIZE), end=False) * 2
    async with calling(await proxy(await upstream())) as caller:
        caller.send(head(POST, end=False))
        for count in range(1, 51):
            caller.send(half_a_window + f.ping())
            await caller.until(lambda count=count: len(caller.of_kind(f.WINDOW_UPDATE)) > count)
        caller.send(data(b""))
        assert (await caller.whole()).status == 200
