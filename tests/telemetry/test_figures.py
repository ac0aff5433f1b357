"""The page's figures, and the metrics, are what callers saw."""

import asyncio
import gc
import math
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from proxy.lab.model import make_request
from proxy.telemetry.durations import DURATIONS, Histogram
from proxy.telemetry.history import STEPS, History
from proxy.telemetry.tally import Tally
from tests.deduplication.support import Held, keyed
from tests.support.sockets import ask, chunked_head, closed_port, eventually, opened, reply, request
from tests.telemetry.callers import with_aiohttp, with_urllib

CLOSE = {"Connection": "close"}


def recent(status):
    return {key: status["totals"]["recent"][key] for key in ("callers", "succeeded", "gave_up")}


@pytest.mark.parametrize("callers", [with_aiohttp, with_urllib])
async def test_callers_who_give_up_in_an_outage_count_against_it(upstream, watched, late, callers):
    backend = await upstream()
    seen = await watched(backend)
    assert await callers(seen.port, ["/"] * 3, patience=10) == [200] * 3
    await backend.stop()
    assert await callers(seen.port, ["/"] * 7) == [None] * 7
    status = await seen.until(lambda each: recent(each)["gave_up"] == 7)
    assert recent(status) == {"callers": 10, "succeeded": 3, "gave_up": 7}
    assert "is down (refused)" in status["troubles"][0]["text"]

    await backend.start()
    status = await seen.until(lambda each: not each["totals"]["in_flight"]["requests"])
    assert recent(status) == {"callers": 10, "succeeded": 3, "gave_up": 7}
    assert await seen.total("retry_callers_gave_up_total") == 7


async def test_requests_to_a_hung_upstream_are_in_flight_and_marked(upstream, watched, late):
    seen = await watched(await upstream("hang"))
    assert await with_urllib(seen.port, ["/slow"] * 5) == [None] * 5
    status = await seen.until(lambda each: each["totals"]["in_flight"]["overdue"] == 5)
    assert status["totals"]["in_flight"]["oldest_age"] > 0
    assert status["troubles"][0]["level"] == "failing"
    assert "5 requests are in flight with no answer, at /slow" in status["troubles"][0]["text"]
    assert status["requests"][0]["reason"].startswith("The upstream had the request, and did not")
    for name in ("retry_in_flight_requests", "retry_overdue_requests"):
        assert await seen.total(name) == 5


async def test_a_patient_callers_request_is_overdue_only_after_a_while(
    upstream, watched, monkeypatch
):
    backend = await upstream("hang")
    seen = await watched(backend)
    caller = await opened(seen.port, request())
    await eventually(lambda: backend.requests)
    status = await seen.status()
    assert (status["totals"]["in_flight"]["requests"], status["troubles"]) == (1, [])
    monkeypatch.setattr("proxy.telemetry.flights.OVERDUE_AFTER", 0)
    status = await seen.until(lambda each: each["troubles"])
    assert (status["troubles"][0]["level"], recent(status)["gave_up"]) == ("warning", 0)
    caller.close()


async def test_an_answer_that_comes_after_its_caller_has_gone_is_not_ok(upstream, watched, late):
    seen = await watched(await upstream(slow := Held()))
    assert await with_urllib(seen.port, ["/slow"]) == [None]
    gone_by = (await seen.until(lambda each: recent(each)["gave_up"]))["requests"][0]["age"]
    await seen.until(lambda each: each["requests"][0]["age"] > gone_by + 0.01)
    slow.go.set()
    status = await seen.until(lambda each: each["routes"][0]["requests"])
    assert await seen.by("retry_requests_total", "outcome") == {"caller_left": 1}
    assert status["requests"][0]["seconds"] <= gone_by


async def test_nor_is_a_keyed_writes_though_it_runs_to_its_end(upstream, watched, late, tmp_path):
    defaults = {"deduplicate": {"store": str(tmp_path / "keys.db")}}
    seen = await watched(await upstream(slow := Held()), defaults=defaults)
    caller = await opened(seen.port, keyed(headers=CLOSE))
    await slow.arrived.wait()
    caller.close()
    await seen.until(lambda each: recent(each)["gave_up"])
    slow.go.set()
    status = await seen.until(lambda each: each["routes"][0]["requests"])
    assert recent(status) == {"callers": 1, "succeeded": 0, "gave_up": 1}


@pytest.mark.parametrize(("closed_at", "gone"), [(10.2, False), (10.3, True)])
def test_only_a_close_that_comes_late_is_surely_no_half_close(closed_at, gone):
    sent = make_request("GET", "/")
    sent.caller = SimpleNamespace(half_closed=True, closed_at=closed_at)
    assert sent.was_given_up(started_at=10) == gone


async def test_a_caller_that_leaves_a_stream_has_succeeded(upstream, watched):
    seen = await watched(await upstream(Held(first=chunked_head() + b"1\r\na\r\n")))
    caller = await opened(seen.port, request())
    await caller.read_head()
    caller.close()
    status = await seen.until(lambda each: recent(each)["callers"])
    assert (recent(status)["succeeded"], status["troubles"]) == (1, [])


async def test_an_address_is_refused_or_unknown_until_it_is_seen_to_work(upstream, watched):
    with closed_port() as port:
        seen = await watched(
            f"http://127.0.0.1:{port}", routes=[{"match": {"prefix": "/p"}, "passthrough": "on"}]
        )

        async def shown():
            (address,) = (await seen.status())["upstreams"][0]["addresses"]
            up = [x.value for x in await seen.samples() if x.name == "retry_upstream_up"]
            return address["state"], address["down"], up

        assert await shown() == ("unknown", None, [])
        await ask(seen.port, "GET", "/p")
        assert await shown() == ("down", "refused", [0])
        await upstream(port=port)
        await ask(seen.port, "GET", "/p")
        assert await shown() == ("up", None, [1])


async def test_totals_keep_the_share_of_a_renamed_route(upstream, watched):
    backend = await upstream(500, slow := Held())
    seen = await watched(backend, routes=[{"name": "old", "match": {"prefix": "/a"}}])
    await ask(seen.port, "GET", "/a")
    under_way = asyncio.create_task(ask(seen.port, "GET", "/a"))
    await slow.arrived.wait()
    seen.reload(backend, routes=[{"name": "new", "match": {"prefix": "/a"}}])
    assert (await seen.status())["totals"]["recent"]["failed"] == 1
    for _ in range(2):
        gc.collect()
        for _ in range(STEPS + 1):
            await seen.service.telemetry.totals.step()
        slow.go.set()
        await under_way
    totals = (await seen.status())["totals"]
    assert [totals["since_start"][key] for key in ("requests", "failed", "ok")] == [2, 1, 1]
    assert totals["recent"]["requests"] == 0


@pytest.mark.parametrize("rate", ["100/h", "5/m", "20/s", "3/d"])
async def test_a_rate_reads_as_it_was_written(upstream, watched, rate):
    seen = await watched(await upstream(), defaults={"rate_limit": rate})
    assert (await seen.status())["routes"][0]["rate_limit_text"] == rate


async def test_attempts_at_deliveries_are_counted_by_their_answers(upstream, watched, tmp_path):
    backend = await upstream(500, 500, reply(204, b""))
    seen = await watched(
        backend,
        deliveries={"store": str(tmp_path / "d.db")},
        defaults={"deliver": {"backoff": {"base": "1ms"}}},
    )
    await ask(seen.port, "POST", body=b"{}")
    status = await seen.until(lambda each: each["deliveries"][0]["delivered"])
    assert status["deliveries"][0]["attempts"] == {"500": 2, "204": 1}
    assert await seen.by("retry_deliveries_attempts_total", "result") == {"500": 2, "204": 1}


def history_of(times, each_step=3):
    history = History(tally := Tally())
    for number, seconds in enumerate(times, 1):
        tally.durations.add(seconds)
        if number % each_step == 0:
            history.step()
    return tally, history


def test_five_slow_requests_read_as_they_took():
    latency = history_of([10.1] * 5)[1].latency()
    assert latency == {"p50": pytest.approx(10.1, rel=0.05), "p99": 10.1, "peak": 10.1}


@given(st.lists(st.integers(0, 50_000_000) | st.integers(0, 3000), min_size=1, max_size=250))
def test_percentiles_are_within_five_percent_and_the_peak_is_real(milliseconds):
    times = [each / 1000 for each in milliseconds]
    tally, history = history_of(times)
    latency = history.latency()
    assert latency["peak"] == max(times)
    for name, share in (("p50", 0.5), ("p99", 0.99)):
        exact = sorted(times)[math.ceil(share * len(times)) - 1]
        assert latency[name] == pytest.approx(exact, rel=0.05, abs=0.00051)
    coarse = Histogram(DURATIONS)
    for seconds in times:
        coarse.add(seconds)
    assert tally.durations.histogram().counts == coarse.counts


def test_history_forgets_what_is_older_than_its_window():
    tally, history = history_of([20] * 3)
    tally.durations.add(0.02)
    history.step()
    assert (history.series()["ok"], history.series()["peak"]) == ([3, 1], [20, 0.02])
    for requests, peak in [(4, 20)] * (STEPS - 1) + [(1, 0.02), (0, None)]:
        assert (history.counts()["requests"], history.latency()["peak"]) == (requests, peak)
        history.step()
    assert history.since_start()["requests"] == 4
