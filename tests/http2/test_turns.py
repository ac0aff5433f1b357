"""What a connection leaves for later in a turn of the event loop, or for the next, is not lost."""

import asyncio

import pytest

from proxy.message.quota import Quotas
from proxy.policy.settings import Limits
from proxy.wire.http2.connection import Connection
from proxy.wire.http2.streams import Stream
from proxy.wire.http2.turns import AT_LEAST, NEW_STREAMS
from tests.support import frames as f


class Counted(Stream):
    def read_head(self, packed):
        self.has_head = True

    def advance(self):
        assert self.ended, "a head was parted from the body behind it"
        self.body = self.take()


class Counting(Connection):
    def __init__(self, quotas):
        super().__init__(quotas, lambda number: Counted(self.session, number, 0))
        self.mute = True

    def pause_reading(self): ...

    def resume_reading(self): ...


@pytest.mark.parametrize(("count", "streams"), [(1, 500), (20, 50)])
async def test_connections_share_the_new_streams_of_a_turn(count, streams):
    head, quotas = f.block(f.POST), Quotas(Limits())
    calls = [f.head_of(head, n, end=False) + f.data(b"x", n) for n in range(1, 2 * streams, 2)]
    connections = [Counting(quotas) for _ in range(count)]

    def opened():
        return sum(len(each.session.streams) for each in connections)

    for each in connections:
        each.data_received(f.PREFACE + f.settings() + b"".join(calls))
    before = 0
    while before < count * streams:
        assert 0 < opened() - before <= NEW_STREAMS + count * AT_LEAST
        before = opened()
        await asyncio.sleep(0)


@pytest.mark.parametrize("is_lost", [False, True])
async def test_a_full_read_reaches_its_stream_though_nothing_follows(is_lost):
    connection = Counting(Quotas(Limits(buffer_memory=1 << 20)))
    body = bytes(len(connection.memory.scratch))
    connection.data_received(f.PREFACE + f.settings() + f.head(f.POST, end=False) + f.data(body))
    assert connection.memory.used > len(body)
    if is_lost:
        connection.connection_lost(None)
    else:
        await asyncio.sleep(0)
    assert connection.session.streams[1].body == body
    assert connection.memory.used == 0
