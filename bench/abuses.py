"""Hard conditions for a proxy of our own on loopback. Each gives its figures as a sentence."""

import asyncio
import contextlib
import resource
import signal
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any

from bench.mixed import HABITS, Reader, Writer
from bench.processes import HOST
from bench.rig import Rig, until
from bench.traffic import GONE, read_head

CROWD = 10_000
BATCH = 200
MOST_KIB_IDLE = 16
MOST_GROWTH_MIB = 32
POURED_BLOCKS = 2500  # 160 MiB over 25 s: past any limit on a head, and any lingering close
HEAD_TIMEOUT = 3
FILE_LIMIT = 200
RELOADS = 100
STAYING = HABITS | {"leaves": 0}


async def idle_connections(rig: Rig) -> str:
    """10,000 callers ask once and stay connected."""
    before, callers = rig.proxy.memory_mib(), rig.callers
    for _ in range(CROWD // BATCH):
        await asyncio.gather(*(callers.call(callers.order(), fresh=True) for _ in range(BATCH)))
    await asyncio.sleep(3)
    kib = 1024 * (rig.proxy.memory_mib() - before) / CROWD
    rig.expect(rig.proxy.open_files() >= CROWD, "not all connections stayed open")
    rig.expect(kib < MOST_KIB_IDLE, f"an idle connection costs {kib:.1f} KiB")
    await rig.expect_service("meanwhile")
    return f"{kib:.1f} KiB for each idle connection"


async def held_callers(rig: Rig) -> str:
    """10,000 callers, half of them POSTs, wait for an upstream that is down."""
    before, callers, calls = rig.proxy.memory_mib(), rig.callers, []
    rig.upstream.crash()
    await asyncio.sleep(0.2)
    for _ in range(CROWD // BATCH):
        orders = (callers.order(method=method) for method in ["GET", "POST"] * (BATCH // 2))
        calls += [asyncio.create_task(callers.call(order, fresh=True)) for order in orders]
        await asyncio.sleep(0.1)
    await asyncio.sleep(2)
    held = (await rig.status())["limits"]["waiting"]["used"]
    kib = 1024 * (rig.proxy.memory_mib() - before) / CROWD
    busy = await _busy_percent(rig)
    await rig.upstream.start()
    began = asyncio.get_running_loop().time()
    outcomes = Counter(await asyncio.gather(*calls))
    took = asyncio.get_running_loop().time() - began
    rig.expect(outcomes.keys() == {"right"}, f"held callers ended as {dict(outcomes)}")
    return f"{held:,} held at {kib:.1f} KiB each and {busy:.0f}% CPU; answered in {took:.1f} s"


async def unfinished_heads(rig: Rig) -> str:
    """2,000 callers drip a head that never ends, and 20 pour one."""

    async def drip(reader: Reader, writer: Writer) -> None:
        while not reader.at_eof():
            writer.write(b"x")
            await writer.drain()
            await asyncio.sleep(0.5)

    async def pour(reader: Reader, writer: Writer) -> None:
        rig.expect(not await _pour(writer, b"x" * 1024), "a caller's head was read without limit")

    async def caller(habit: Callable[[Reader, Writer], Awaitable[None]]) -> None:
        reader, writer = await asyncio.open_connection(HOST, rig.port)
        with contextlib.closing(writer), contextlib.suppress(*GONE):
            writer.write(b"GET / HTTP/1.1\r\nHost: app\r\nX-Endless: ")
            await habit(reader, writer)

    before = rig.proxy.memory_mib()
    calls = [asyncio.create_task(caller(habit)) for habit in [drip] * 2000 + [pour] * 20]
    await asyncio.sleep(1)
    await rig.expect_service("meanwhile")
    _, staying = await asyncio.wait(calls, timeout=10 * HEAD_TIMEOUT)
    rig.expect(not staying, f"{len(staying)} callers were never sent away")
    for call in staying:
        call.cancel()
    _expect_little_growth(rig, before)
    return f"{len(calls) - len(staying):,} sent away; {_peak(rig)}"


async def endless_head(rig: Rig) -> str:
    """The upstream sends one endless field, endless fields, or endless interim responses."""
    heads = {
        "/field": (b"HTTP/1.1 200 OK\r\nX-Endless: ", b"x" * 1024),
        "/fields": (b"HTTP/1.1 200 OK\r\n", b"X-Again: x\r\n"),
        "/interim": (b"", b"HTTP/1.1 103 Early Hints\r\nLink: </x>\r\n\r\n"),
    }

    async def answer(reader: Reader, writer: Writer) -> None:
        with contextlib.closing(writer), contextlib.suppress(*GONE):
            start, repeated = heads[(await read_head(reader))[0][1]]
            writer.write(start)
            rig.expect(not await _pour(writer, repeated), "a head was read without limit")

    async def ask(target: str) -> str:
        reader, writer = await asyncio.open_connection(HOST, rig.port)
        with contextlib.closing(writer):
            writer.write(f"GET {target} HTTP/1.1\r\nHost: app\r\n\r\n".encode())
            while (status := (await read_head(reader))[0][1]) < "200":
                pass
            return status

    before = rig.proxy.memory_mib()
    rig.upstream.crash()
    async with await asyncio.start_server(answer, HOST, rig.upstream.port), asyncio.timeout(60):
        statuses = Counter(await asyncio.gather(*map(ask, [*heads] * 10)))
    await rig.upstream.start()
    rig.expect(statuses.keys() == {"502"}, f"callers got {dict(statuses)}")
    _expect_little_growth(rig, before)
    return f"{statuses['502']} of {statuses.total()} got 502; {_peak(rig)}"


async def out_of_files(rig: Rig) -> str:
    """The proxy may open 200 files, and 600 callers connect."""
    callers = rig.callers
    await asyncio.gather(*(callers.call(callers.order(), fresh=True) for _ in range(20)))
    resource.prlimit(rig.proxy.process.pid, resource.RLIMIT_NOFILE, (FILE_LIMIT, FILE_LIMIT))
    crowd = []
    for _ in range(3 * FILE_LIMIT):
        with contextlib.suppress(*GONE):
            crowd.append((await asyncio.open_connection(HOST, rig.port))[1])
    busy = await _busy_percent(rig, seconds=4)  # long enough for the pool to empty
    rig.expect(busy < 50, f"it spins at {busy:.0f}% CPU")
    outcomes = Counter(await asyncio.gather(*(callers.call(callers.order()) for _ in range(20))))
    for writer in crowd:
        writer.close()
    return f"{busy:.0f}% CPU; connected callers ended as {dict(outcomes)}"


async def reloads(rig: Rig) -> str:
    """100 ConfigMap swaps under load, a fifth of them to an empty or broken file."""
    done, memory = asyncio.Event(), []
    calling = asyncio.create_task(rig.callers.keep_calling(200, done, STAYING))
    for edition in range(1, RELOADS + 1):
        rig.edit(edition)
        rig.proxy.process.send_signal(signal.SIGHUP)
        await asyncio.sleep(0.2)
        memory.append(rig.proxy.memory_mib())
    done.set()
    await calling
    outcomes, counts = rig.callers.outcomes, (await rig.status())["policy"]["reloads"]
    growth = min(memory[-20:]) - min(memory[20:40])
    rig.expect(outcomes.keys() == {"right"}, f"callers ended as {dict(outcomes)}")
    rig.expect(counts["success"] >= 0.7 * RELOADS, f"too few reloads: {counts}")
    rig.expect(growth < 4, f"memory grew by {growth:.1f} MiB")
    return f"{outcomes['right']:,} right answers; reloads {counts}; memory {growth:+.1f} MiB"


async def sigterm(rig: Rig) -> str:
    """SIGTERM under load. New connections may be refused; whatever was accepted must finish."""
    done, process = asyncio.Event(), rig.proxy.process
    calling = asyncio.create_task(rig.callers.keep_calling(400, done, STAYING))
    await asyncio.sleep(3)
    process.terminate()
    await until(lambda: process.poll() is not None, 30)
    done.set()
    await calling
    outcomes = rig.callers.outcomes
    rig.expect(process.poll() == 0, f"the exit status is {process.poll()}")
    rig.expect(outcomes.keys() <= {"right", "refused"}, f"callers ended as {dict(outcomes)}")
    return f"{outcomes['right']:,} right answers, then refusals; exit status {process.poll()}"


async def _pour(writer: Writer, repeated: bytes) -> bool:
    """Whether the other end took it all."""
    block = repeated * (65536 // len(repeated))
    with contextlib.suppress(*GONE):
        for _ in range(POURED_BLOCKS):
            writer.write(block)
            await writer.drain()
            await asyncio.sleep(0.01)
        return True
    return False


async def _busy_percent(rig: Rig, seconds: float = 2) -> float:
    before = rig.proxy.cpu_seconds()
    await asyncio.sleep(seconds)
    return 100 * (rig.proxy.cpu_seconds() - before) / seconds


def _expect_little_growth(rig: Rig, before: float) -> None:
    rig.expect(rig.proxy.memory_mib(peak=True) < before + MOST_GROWTH_MIB, _peak(rig))


def _peak(rig: Rig) -> str:
    return f"memory peaked at {rig.proxy.memory_mib(peak=True):.0f} MiB"


# Each with the policy's `defaults` that it needs.
ABUSES: dict[str, tuple[Callable[[Rig], Awaitable[str]], dict[str, Any]]] = {
    "idle-connections": (idle_connections, {}),
    "held-callers": (held_callers, {"breaker": {"max_wait": "50s"}}),
    "unfinished-heads": (unfinished_heads, {"timeout": {"idle": f"{HEAD_TIMEOUT}s"}}),
    "endless-head": (endless_head, {}),
    "out-of-files": (out_of_files, {}),
    "reloads": (reloads, {}),
    "sigterm": (sigterm, {}),
}
