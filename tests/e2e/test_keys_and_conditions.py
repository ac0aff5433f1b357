import gzip
import sys
import time
import zlib

import brotli
import pytest

from tests.support.sockets import ask, chunked_head, chunks, noise, reply

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

KEY = {"Idempotency-Key": "k1"}


@pytest.fixture
def retrying(upstream, proxy):
    """Starts an upstream with this script, and a proxy with these `retry` keys."""

    async def start(*script, **retry):
        up = await upstream(*script)
        return up, (await proxy(up, defaults={"retry": retry})).port

    return start


@pytest.mark.parametrize(
    ("mode", "headers", "status", "copies"),
    [
        ("ignore", KEY, 502, 1),
        ("trust", KEY, 200, 3),
        ("trust", {}, 502, 1),
        ("trust", {"Idempotency-Key": ""}, 502, 1),
        ("trust", {**KEY, "Connection": "Idempotency-Key"}, 502, 1),
        ("require", KEY, 200, 3),
        ("require", {}, 400, 0),
        ("generate", KEY, 200, 3),
    ],
)
async def test_only_a_trusted_key_lets_a_write_be_resent(retrying, mode, headers, status, copies):
    up, port = await retrying("close", 409, 200, idempotency_key=mode)
    response = await ask(port, "POST", "/", b"amount=5", headers)
    assert (response.status, [x.body for x in up.requests]) == (status, [b"amount=5"] * copies)
    assert copies < 2 or {each.header("idempotency-key") for each in up.requests} == {"k1"}


async def test_a_generated_key_lasts_for_one_request(retrying):
    up, port = await retrying("close", 200, idempotency_key="generate")
    for method in ("POST", "POST", "GET"):
        assert (await ask(port, method)).status == 200
    first, again, second, read = (each.header("idempotency-key") for each in up.requests)
    assert first == again != second
    assert first and second and read is None


async def test_a_first_409_is_the_upstreams_own_verdict(retrying):
    _, port = await retrying(409, 200, idempotency_key="trust")
    assert (await ask(port, "POST", headers=KEY)).status == 409


@pytest.mark.parametrize("last", [408, 409, 429])
async def test_a_write_that_may_have_run_is_never_reported_as_not_run(retrying, last):
    _, port = await retrying("close", last, idempotency_key="trust", max_retries=2)
    response = await ask(port, "POST", headers=KEY)
    assert (response.status, response.json()["outcome"]) == (502, "unknown")


async def test_any_write_is_resent_while_nothing_has_run(retrying):
    up, port = await retrying(429, 429, 503, 200, unprocessed_statuses=429)
    assert (await ask(port, "POST", body=noise(400_000))).status == 503
    assert [each.body for each in up.requests] == [noise(400_000)] * 3


@pytest.mark.parametrize(
    ("coding", "compress"),
    [
        ("identity", bytes),
        ("gzip", gzip.compress),
        ("deflate", zlib.compress),
        ("br", brotli.compress),
        ("zstd", zstd.compress),
    ],
)
async def test_a_body_is_decompressed_for_the_search_only(retrying, coding, compress):
    headers = {"Content-Encoding": coding}
    busy, wrong = (compress(b" " * 500 + word) for word in (b"Throttled", b"Invalid"))

    async def in_two_packets(peer, message):
        await peer.trickle([chunked_head(400, headers), chunks(busy[:5], busy[5:])])

    script = reply(400, busy, headers), in_two_packets, reply(400, wrong, headers)
    up, port = await retrying(*script, when={"status": 400, "body": "Thrott?led"})
    response = await ask(port)
    assert (response.status, response.body, len(up.requests)) == (400, wrong, 3)


@pytest.mark.parametrize(
    ("body", "coding"),
    [
        (b"busy" + bytes(70_000), "identity"),
        (gzip.compress(bytes(4 << 20) + b"busy"), "gzip"),
        *((b"busy, and not compressed", coding) for coding in ("gzip", "br", "zstd", "lzma")),
    ],
    ids=["large", "large inside", "gzip", "br", "zstd", "unknown"],
)
async def test_a_body_that_cannot_be_searched_passes_as_it_is(retrying, body, coding):
    _, port = await retrying(
        reply(400, body, {"Content-Encoding": coding}), 200, when={"body": "busy"}
    )
    assert (await ask(port)).body == body


@pytest.mark.parametrize(
    ("status", "left", "body", "copies"),
    [
        (403, "0", b"limit", 2),
        (403, "9", b"limit", 1),
        (403, "0", b"no", 1),
        (404, "0", b"limit", 1),
    ],
)
async def test_all_parts_of_a_condition_must_hold(retrying, status, left, body, copies):
    when = {"status": 403, "headers": {"x-left": "0"}, "body": "limit"}
    up, port = await retrying(reply(status, body, {"X-Left": left}), 200, when=when)
    await ask(port)
    assert len(up.requests) == copies


@pytest.mark.parametrize("unless", [{"headers": {"x-should-retry": "*"}}, {"body": "quota"}])
async def test_unless_beats_everything(retrying, unless):
    final = reply(503, b"over quota", {"X-Should-Retry": "false"})
    up, port = await retrying(503, final, 200, when={"status": 503}, unless=unless)
    assert ((await ask(port)).body, len(up.requests)) == (b"over quota", 2)


@pytest.mark.parametrize(
    ("wait", "retry_after", "status"),
    [
        ("1h", {}, 403),
        ("1h", {"Retry-After": 0}, 200),
        ({"header": "x-reset", "format": "epoch"}, {}, 403),
        ({"header": "x-absent", "format": "epoch"}, {}, 200),
    ],
)
async def test_wait_stands_in_for_a_missing_retry_after(retrying, wait, retry_after, status):
    limited = reply(403, headers={"X-Reset": int(time.time()) + 3600, **retry_after})
    _, port = await retrying(limited, 200, when={"status": 403, "wait": wait})
    assert (await ask(port)).status == status


async def test_give_up_headers_come_only_when_retries_ran_out(retrying):
    _, port = await retrying(
        reply(503, headers={"X-Should-Retry": "true"}),
        max_retries=1,
        give_up_headers={"x-should-retry": "false"},
    )
    assert (await ask(port, "GET")).header("x-should-retry") == "false"
    assert (await ask(port, "POST")).header("x-should-retry") == "true"
