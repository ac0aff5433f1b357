import pytest

from tests.support.sockets import (
    ask,
    chunked_head,
    chunks,
    noise,
    opened,
    reply,
    request,
    then_close,
)

SIZE, CUT = 400_000, 100_000
FILE = noise(SIZE)
V1 = {"ETag": '"v1"'}


def part(start, end=SIZE, size=SIZE, headers=V1, file=FILE):
    return reply(
        206, file[start:end], {**headers, "Content-Range": f"bytes {start}-{end - 1}/{size}"}
    )


def cut(response, after=CUT):
    return then_close(response[: response.index(b"\r\n\r\n") + 4 + after])


def ranges(up):
    return [(each.header("range"), each.header("if-range")) for each in up.requests]


async def received(service, *args, **kwargs):
    """The body, however much of it comes."""
    caller = await opened(service.port, request(*args, **kwargs))
    await caller.read_head()
    return await caller.rest()


@pytest.fixture
def unhurried(monkeypatch):
    monkeypatch.setattr("proxy.engine.buffering.BRIEFLY", 10)


async def test_a_small_response_that_breaks_off_is_retried_unseen(upstream, proxy, unhurried):
    up = await upstream(cut(reply(body=bytes(65_536), headers={"X-Try": 1}), 400), 200)
    response = await ask((await proxy(up)).port)
    assert (response.body, response.header("x-try")) == (b"ok", None)


async def test_a_write_whose_small_response_breaks_off_is_not_resent(upstream, proxy, unhurried):
    up = await upstream(cut(reply(body=bytes(1000)), 400), 200)
    response = await ask((await proxy(up)).port, "POST")
    assert (response.status, response.json()["outcome"], len(up.requests)) == (502, "unknown", 1)


async def test_a_download_is_resumed_as_often_as_it_breaks(upstream, proxy):
    script = cut(reply(200, FILE, V1)), 503, cut(part(CUT)), part(2 * CUT, 3 * CUT), part(3 * CUT)
    up = await upstream(*script, 204)
    caller = await opened((await proxy(up)).port, request())
    response = await caller.read()
    assert (response.status, response.body) == (200, FILE)
    assert ranges(up)[1:] == [(f"bytes={n * CUT}-399999", '"v1"') for n in (1, 1, 2, 3)]
    caller.send(request())
    assert (await caller.read_head()).first_line == b"HTTP/1.1 204 X"


async def test_a_chunked_download_is_resumed(upstream, proxy):
    up = await upstream(then_close(chunked_head(200, V1) + chunks(FILE[:CUT])[:-5]), part(CUT))
    assert (await ask((await proxy(up)).port)).body == FILE
    assert ranges(up)[1] == ("bytes=100000-", '"v1"')


@pytest.mark.parametrize(
    ("asked", "start", "end"), [("bytes=50-299999", 50, 300_000), ("bytes=-250000", 150_000, SIZE)]
)
async def test_the_callers_own_range_is_resumed(upstream, proxy, asked, start, end):
    up = await upstream(cut(part(start, end)), part(start + CUT, end))
    response = await ask((await proxy(up)).port, headers={"Range": asked})
    assert (response.status, response.body) == (206, FILE[start:end])
    assert ranges(up) == [(asked, None), (f"bytes={start + CUT}-{end - 1}", '"v1"')]


async def test_a_hint_before_the_rest_stays_out_of_the_body(upstream, proxy):
    up = await upstream(cut(reply(200, FILE, V1)), b"HTTP/1.1 103 Hint\r\n\r\n" + part(CUT))
    assert (await ask((await proxy(up)).port)).body == FILE


@pytest.mark.parametrize(
    "rest",
    [
        reply(200, FILE, V1),
        part(CUT, headers={"ETag": '"v2"'}),
        part(CUT, headers={}),
        part(CUT, headers={**V1, "Content-Encoding": "gzip"}),
        part(CUT - 1),
        part(CUT + 1),
        part(CUT, size=SIZE + 1),
        part(CUT, file=FILE[:-1]),
        reply(416),
        reply(503),
    ],
    ids=[
        "whole",
        "version",
        "untagged",
        "encoding",
        "early",
        "late",
        "size",
        "length",
        "416",
        "503",
    ],
)
async def test_nothing_but_the_rest_of_the_same_file_is_joined_on(upstream, proxy, rest):
    up = await upstream(cut(reply(200, FILE, V1)), rest)
    service = await proxy(up, defaults={"fallback": {"status": 200, "body": "instead"}})
    assert await received(service) == FILE[:CUT]


@pytest.mark.parametrize(
    ("method", "response"),
    [
        ("GET", reply(200, FILE)),
        ("GET", reply(200, FILE, {"ETag": 'W/"v1"'})),
        ("GET", reply(206, FILE[:-9], {**V1, "Content-Range": "bytes 0-399999/400000"})),
        ("POST", reply(200, FILE, V1)),
    ],
    ids=["no tag", "weak tag", "range at odds with length", "a write"],
)
async def test_what_cannot_be_resumed_safely_is_not_asked_for(upstream, proxy, method, response):
    up = await upstream(cut(response), part(CUT))
    assert (await received(await proxy(up), method), len(up.requests)) == (FILE[:CUT], 1)


async def test_resumes_count_as_retries(upstream, proxy):
    up = await upstream(503, cut(reply(200, FILE, V1)), cut(part(CUT)), part(2 * CUT))
    service = await proxy(up, defaults={"retry": {"max_retries": 2}})
    assert (await received(service), len(up.requests)) == (FILE[: 2 * CUT], 3)
