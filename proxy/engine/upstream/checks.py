"""`health_check`: a GET to each address, every so often."""

import asyncio
from random import Random

from proxy.engine.attempt import Attempt, any_end
from proxy.engine.buffering import PROMPTLY, SMALL, finish
from proxy.engine.upstream.addresses import Addresses
from proxy.engine.upstream.connections import Connections, Link
from proxy.engine.upstream.replica import Replica
from proxy.message.headers import Headers
from proxy.message.heads import Request
from proxy.message.quota import Quota
from proxy.message.stream import Broken
from proxy.policy.settings import HealthCheck, Timeout

# For the connect, and again for the answer. A short `every` must not make a slow answer a failure.
CHECK_TIMEOUT = Timeout(connect=2, attempt=2)
JITTER = 0.1  # so that a fleet that starts together does not check together


async def keep_checking(
    check: HealthCheck, addresses: Addresses[Connections], random: Random
) -> None:
    """Until it is cancelled. An address that is slow to answer delays no other's check."""
    running: set[Replica[Connections]] = set()

    async def check_once(replica: Replica[Connections]) -> None:
        addresses.checked(replica, await _failure_of(check, replica))
        running.remove(replica)

    async with asyncio.TaskGroup() as group:
        while True:
            for replica in addresses.replicas:
                if not (replica.unresolved or replica in running):
                    running.add(replica)
                    group.create_task(check_once(replica))
            await asyncio.sleep(check.every * random.uniform(1 - JITTER, 1))


async def _failure_of(check: HealthCheck, replica: Replica[Connections]) -> str | None:
    loop, fields = asyncio.get_running_loop(), [(b"User-Agent", b"retry-proxy health check")]
    request = Request("GET", check.path, Headers.of(fields), None)
    request.path = check.path.partition("?")[0]
    attempt = Attempt(loop, request, CHECK_TIMEOUT, replica, (), cautious=True)
    try:
        replica.endpoint.send(attempt)
        await any_end([attempt])
        await finish(attempt, PROMPTLY, Quota(SMALL))  # so that its connection can be kept
    except Broken as broken:
        attempt.broke_off(broken.fault)
    finally:
        attempt.close()
    if attempt.response is not None and attempt.response.status < 400:
        return None
    if isinstance(attempt.link, Link):
        replica.endpoint.blame(attempt.link)
    return attempt.result
