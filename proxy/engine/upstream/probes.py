"""Finding out when an address accepts connections again."""

import asyncio
from collections.abc import Awaitable, Callable
from random import Random

from proxy.policy.outcome import Fault

PROBE_EVERY = (0.15, 0.3)  # short beside any outage, and spread so that a fleet is not in step
PROBE_NEARBY_EVERY = (0.02, 0.05)  # a refusal next door costs next to nothing
# Probes overlap, so that one that hangs does not delay the news of a recovery.
MOST_PROBES = 4
# No route's timeout applies, since every route waits for the news. One probe at a time is patient,
# for the sake of a handshake that is always slow.
PROBE_TIMEOUT, PATIENT_TIMEOUT = 2.0, 30.0


def pause(random: Random, quick: bool) -> float:
    return random.uniform(*(PROBE_NEARBY_EVERY if quick else PROBE_EVERY))


async def keep_probing(
    probe: Callable[[float], Awaitable[Fault | None]],
    tell: Callable[[Fault | None], object],
    wait: Callable[[], Awaitable[object]],
) -> None:
    """Until it is cancelled. `tell` gets None for each probe that connects."""

    async def probe_once(timeout: float) -> None:
        fault = await probe(timeout)
        if fault is not Fault.EXHAUSTED:  # which says nothing about the upstream
            tell(fault if fault and fault.kind == "connect" else None)

    running: dict[asyncio.Task[None], float] = {}
    try:
        while True:
            await wait()
            if len(running) < MOST_PROBES:
                timeout = PROBE_TIMEOUT if PATIENT_TIMEOUT in running.values() else PATIENT_TIMEOUT
                task = asyncio.create_task(probe_once(timeout))
                running[task] = timeout
                task.add_done_callback(running.pop)
    finally:
        for task in running:
            task.cancel()
