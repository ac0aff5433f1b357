import asyncio
import contextlib
from collections import Counter
from random import Random

from tests.support.sockets import chunked_head, chunked_request, chunks, connect, reply, request

SIZES = [1, 900, 70_000, 400_000]


def filler(target, size):
    return (target.encode() * size)[:size]


async def test_among_random_faults_no_write_repeats_and_no_answer_is_another_callers(
    upstream, proxy
):
    async def unreliable(peer, message):
        random = Random(f"{message.target} {message.header('retry-attempt')}")
        fault = random.choice([None] * 6 + ["early", "503", "reset", "cut", "close"])
        if fault == "early":
            peer.send(reply(503, headers={"Connection": "close"}))
            await peer.rest()
            return
        body = (await peer.read_body(message)).body
        if body != filler(message.target, int(message.target.split("/")[2])):
            altered.append(message.target)
        body = filler(message.target, random.choice(SIZES))
        answer = random.choice([reply(body=body), chunked_head() + chunks(body)])
        if fault != "reset":
            peer.send({"503": reply(503), "cut": answer[: len(answer) // 2]}.get(fault, answer))
        if fault in ("reset", "cut", "close"):
            peer.reset() if fault == "reset" else peer.close()

    async def call(number):
        random, peer = Random(number), await connect(service.port)
        for turn in range(12):
            method, size = random.choice(["POST", "PUT"]), random.choice(SIZES)
            target = f"/{number}-{turn}/{size}/{method}"
            body = filler(target, size)
            sized, chunked = (
                request(method, target, body),
                chunked_request(method, body, target=target),
            )
            peer.send(random.choice([sized, chunked]))
            response = None
            if random.random() < 0.9:
                with contextlib.suppress(EOFError, ConnectionError):
                    response = await peer.read()
            else:
                await asyncio.sleep(random.random() / 200)
            if response and response.status == 200:
                assert len(response.body) in SIZES
                assert response.body == filler(target, len(response.body))
                served.append(target)
            if response is None or response.header("connection"):
                peer.writer.transport.abort()
                peer = await connect(service.port)
        peer.close()

    up, altered, served = await upstream(unreliable), [], []
    limits = {"buffer_memory": "1MiB", "buffer_disk": "2MiB"}
    service = await proxy(up, limits=limits, defaults={"breaker": "off"})
    await asyncio.gather(*map(call, range(20)))
    copies = Counter(each.target for each in up.requests)
    assert all(count <= (1 if "POST" in target else 6) for target, count in copies.items())
    assert not altered
    assert len(served) > 100
