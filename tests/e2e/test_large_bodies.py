import asyncio
import errno
import io
import os
import tempfile

import pytest

from tests.support.sockets import (
    ask,
    ask_raw,
    at_once,
    chunked_request,
    eventually,
    noise,
    opened,
    reply,
    request,
)

LIMIT = 256 << 10
LITTLE_MEMORY = {"buffer_memory": "256KiB"}
BODY = noise(3 << 20)


def put(body, chunked):
    return chunked_request("PUT", body) if chunked else request("PUT", body=body)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize("size", [LIMIT - 1, LIMIT, LIMIT + 1, 5 << 20])
async def test_replay_body_limits_retries_and_never_uploads(upstream, proxy, size, chunked):
    up, body = await upstream(200, 503, 200), noise(size)
    service = await proxy(up, limits={"replay_body": "256KiB"})
    assert (await ask_raw(service.port, put(body, chunked))).status == 200
    response = await ask_raw(service.port, put(body, chunked))
    if size <= LIMIT:
        assert response.status == 200
    else:
        assert response.status == 503
        assert response.header("proxy-status").endswith("stop=body")
    assert all(each.body == body for each in up.requests)


@pytest.mark.parametrize("chunked", [False, True])
@pytest.mark.parametrize(("size", "status"), [(LIMIT, 200), (5 << 20, 503)])
async def test_a_failure_in_mid_upload_is_retried_if_all_was_kept(
    upstream, proxy, size, status, chunked
):
    async def fails_part_way(peer, message):
        await peer.reader.readexactly(size // 2)
        await at_once(reply(503))(peer, message)

    up, whole = await upstream(fails_part_way, 200), put(noise(size), chunked)
    service = await proxy(up, limits={"replay_body": "256KiB"})
    caller = await opened(service.port, whole[:-1000])
    await eventually(lambda: up.peers and up.peers[0].writer.is_closing())
    caller.send(whole[-1000:])
    assert (await caller.read()).status == status
    assert [each.body for each in up.requests[1:]] == [noise(size)] * (status == 200)


@pytest.mark.parametrize("chunked", [False, True])
async def test_bodies_past_the_memory_are_replayed_from_unlinked_files(
    upstream, proxy, chunked, tmp_path, monkeypatch
):
    async def fails_once(peer, message):
        await peer.read_body(message)
        seen.append((quotas.memory.used, quotas.disk.used, os.listdir(tmp_path)))
        peer.send(reply(200 if message.header("retry-attempt") else 503))

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    up, seen = await upstream(fails_once), []
    service = await proxy(up, limits=LITTLE_MEMORY)
    quotas, bodies = service.registry.quotas, [BODY[n:] for n in range(4)]
    answers = await asyncio.gather(*(ask_raw(service.port, put(x, chunked)) for x in bodies))
    assert [each.status for each in answers] == [200] * 4
    assert sorted(each.body for each in up.requests) == sorted(bodies * 2)
    assert all(memory <= LIMIT and disk > 2 << 20 and not names for memory, disk, names in seen)
    await eventually(lambda: quotas.memory.used == quotas.disk.used == 0)


class FillsUp(io.BytesIO):
    def write(self, data):
        if self.tell() > 1 << 20:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return super().write(data[:50_000])


def read_only(**options):
    raise OSError(errno.EROFS, os.strerror(errno.EROFS))


@pytest.mark.parametrize(
    ("disk", "limits", "cause"),
    [
        (lambda **options: FillsUp(), {}, "No space left"),
        (read_only, {}, "Read-only"),
        (tempfile.TemporaryFile, {"buffer_disk": "1MiB"}, "full"),
    ],
)
async def test_a_disk_that_takes_no_more_costs_only_the_retry_and_the_log_says_so(
    upstream, proxy, monkeypatch, caplog, disk, limits, cause
):
    caplog.set_level("INFO")
    monkeypatch.setattr(tempfile, "TemporaryFile", disk)
    up = await upstream(200, 503)
    service = await proxy(up, limits={**LITTLE_MEMORY, **limits})
    assert [(await ask(service.port, "PUT", body=BODY)).status for _ in range(2)] == [200, 503]
    assert [each.body for each in up.requests] == [BODY] * 2
    await eventually(lambda: cause in repr([vars(each) for each in caplog.records]))


async def test_without_a_disk_all_of_the_memory_is_used(upstream, proxy, monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", read_only)
    up = await upstream(503, 200)
    service = await proxy(up, limits={"buffer_memory": "4MiB"})
    assert (await ask(service.port, "PUT", body=BODY)).status == 200
    assert up.requests[1].body == BODY


async def test_a_write_that_can_never_be_resent_is_not_recorded(upstream, proxy):
    up = await upstream("hang")
    service = await proxy(up)
    await opened(service.port, request("POST", body=BODY))
    await eventually(lambda: up.requests and up.requests[0].body)
    assert service.registry.quotas.memory.used == service.registry.quotas.disk.used == 0


async def test_a_caller_that_leaves_in_mid_upload_frees_the_file(upstream, proxy):
    service = await proxy(await upstream(), limits=LITTLE_MEMORY)
    quotas = service.registry.quotas
    caller = await opened(service.port, request("PUT", body=BODY)[:-1])
    await eventually(lambda: quotas.disk.used)
    caller.reset()
    await eventually(lambda: quotas.memory.used == quotas.disk.used == 0)
