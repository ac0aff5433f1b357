"""A burst of new streams is spread over turns of the event loop, and none is lost."""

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
