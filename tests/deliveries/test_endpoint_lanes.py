"""Endpoints with the real store on a virtual clock, and only the wire replaced."""

import asyncio
import contextlib
import json
from collections import defaultdict
from random import Random

import pytest

from proxy.deliveries.dispatcher import Dispatcher
from proxy.engine.attempt import Attempt
from proxy.engine.problems import own_response
from proxy.engine.registry import Registry
from proxy.store.records import Endpoint, LaneId
from proxy.store.sqlite import Sqlite
from proxy.store.store import Store
from proxy.wire.url_client import UrlClient
from tests.deliveries.support import SECRET, addition, settings
from tests.engine.rig import now, virtual

pytestmark = pytest.mark.usefixtures("no_threads")


class Customers:
    """`answer(host, body)` gives a status, or None to hang."""

    def __init__(self, store, monkeypatch):
        self.path, self.seen, self.notices = store, defaultdict(list), []
        monkeypatch.setattr(UrlClient, "send", self._receive)

    @contextlib.asynccontextmanager
    async def running(self, answer, **keys):
        self.answer = answer
        policy = settings(deliveries={"store": str(self.path), "endpoints": keys or "on"})
        store = Store(Sqlite(str(self.path), wall=self._loop().time), self._loop().time)
        self.dispatcher = Dispatcher(store, Registry(policy.limits, Random(1)))
        self.dispatcher.use(policy.deliveries, [])
        try:
            yield
        finally:
            await self.dispatcher.stop_sending(0)
            await self.dispatcher.close()
            await self.dispatcher.store.close()

    async def post(self, name, count=1, body=b"{}"):
        store, lane = self.dispatcher.store, LaneId("endpoints", name)
        await store.put_endpoint(Endpoint(name, f"https://{name}"), SECRET)
        await asyncio.gather(*(store.add(addition(body, lane)) for _ in range(count)))
        self.dispatcher.lanes.due(lane)

    _loop = staticmethod(asyncio.get_running_loop)

    def _receive(self, origin, request, fields):
        host, body = origin.address.host, request.body.inline
        attempt = Attempt(self._loop(), request, None, None, (), cautious=True)
        self.seen[host].append(now())
        if host == "app":
            self.notices.append(json.loads(body)["data"])
        if status := self.answer(host, body):
            self._loop().call_later(0.01, attempt.answer, own_response(status, [], b""))
        return attempt


@pytest.fixture
def customers(store, monkeypatch):
    return Customers(store, monkeypatch)


@virtual
async def test_a_dead_endpoint_is_probed_and_its_backlog_goes_when_it_is_back(customers):
    async with customers.running(lambda *_: 404 if now() < 600 else 200):
        await customers.post("acme", 200)
        await asyncio.sleep(600)
        assert 16 < len(customers.seen["acme"]) < 50
        await asyncio.sleep(61)
        assert customers.dispatcher.reports.delivered["endpoints"] == 200
        assert not customers.dispatcher.lanes


@virtual
async def test_events_that_always_fail_do_not_hide_a_sound_receiver(customers):
    async with customers.running(lambda _, body: 400 if body == b"bad" else 200):
        await customers.post("acme", 100, b"bad")
        await asyncio.sleep(300)
        await customers.post("acme")
        await asyncio.sleep(61)
        assert customers.dispatcher.reports.delivered["endpoints"] == 1


@virtual
async def test_hung_endpoints_take_few_connections_and_delay_no_other(customers):
    async with customers.running(lambda host, _: 200 if host == "sound" else None):
        for number in range(80):
            await customers.post(f"hung{number}", 16)
        await customers.post("sound", 30)
        await asyncio.sleep(0.1)
        assert len(customers.seen.pop("sound")) == 30
        assert sum(map(len, customers.seen.values())) < 600


@virtual
async def test_each_endpoint_has_the_rate_to_itself(customers):
    async with customers.running(lambda *_: 200, rate_limit="2/s"):
        for name in "ab":
            await customers.post(name, 4)
        await asyncio.sleep(5)
    assert [*customers.seen.values()] == [pytest.approx([0, 0.5, 1, 1.5], abs=0.01)] * 2


@virtual
async def test_a_trickle_of_events_and_puts_keeps_to_the_rate(customers):
    async with customers.running(lambda *_: 200, rate_limit="2/s"):
        for _ in range(30):
            await customers.post("acme")
            customers.dispatcher.lanes.start_afresh(LaneId("endpoints", "acme"))
            await asyncio.sleep(0.03)
    assert customers.seen["acme"] == pytest.approx([0, 0.5], abs=0.01)


@virtual
async def test_notify_hears_once_of_each_event_that_expires_tried_or_not(customers):
    keys = {"for": "20s", "notify": "http://app"}
    async with customers.running(lambda host, _: 200 if host == "app" else 500, **keys):
        await customers.post("acme", 40)
        await asyncio.sleep(30)
    assert len({each["id"] for each in customers.notices}) == len(customers.notices) == 40
    assert {each["reason"] for each in customers.notices} == {"expired"}
