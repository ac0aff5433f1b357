"""A payment service that fails at random before, during and after committing a charge."""

import asyncio
import contextlib
import socket
from collections import Counter
from random import Random

from tests.support.sockets import HOST, Upstream, reply

ATTEMPT_TIMEOUT = 0.05  # for the proxy in front of it
FAULT_RATE = 0.4  # of attempts
FAULTS = [
    *(("before", how) for how in ("reset", "close", "hang", 408, 429, 500, 503)),
    *(("during", how) for how in ("reset", "hang", 504)),
    *(("after", how) for how in ("reset", "close", "hang", "cut off", 500, 502, 503)),
]


@contextlib.contextmanager
def reserved(port):
    """Refuses connections, yet keeps other programs off the port until its server is back."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((HOST, port))
        yield


class Payments:
    """A request's body names its charge. The seed fixes the fault of each copy of each charge."""

    def __init__(self, seed, deduplicates):
        self.seed = seed
        self.deduplicates = deduplicates
        self.server = Upstream([self._handle])
        self.commits = Counter()
        self.copies = Counter()
        self.faults = Counter()
        self._done = set()  # keys; stored with the commit, so they survive a restart
        self._in_flight = set()
        self._slow_commits = set()

    async def restart(self, downtime):
        """A crash: connections drop, and charges that are not yet committed are lost."""
        self.faults["restart"] += 1
        for task in self._slow_commits:
            task.cancel()
        self._in_flight.clear()
        await self.server.stop()
        with reserved(self.server.port):
            await asyncio.sleep(downtime)
            await self.server.start()

    async def finish(self):
        await self.server.stop()
        await asyncio.gather(*self._slow_commits, return_exceptions=True)

    async def _handle(self, peer, message):
        charge = (await peer.read_body(message)).body
        key = message.header("idempotency-key") if self.deduplicates else None
        self.copies[charge] += 1
        random = Random(f"{self.seed} {charge} {self.copies[charge]}")
        stage, how = random.choice(FAULTS) if random.random() < FAULT_RATE else (None, None)
        if stage != "before" and key in self._in_flight:
            stage, how = "in flight", 409
        elif stage != "before" and key not in self._done:
            if stage == "during":
                self._commit_slowly(charge, key, random.uniform(0, 2 * ATTEMPT_TIMEOUT))
            else:
                self._commit(charge, key)

        receipt = reply(201, charge)
        if stage is None:
            peer.send(receipt)
            return
        self.faults[f"{stage}: {how}"] += 1
        if how == "hang":
            await peer.reader.read()
        elif how == "cut off":
            peer.send(receipt[: random.randrange(1, len(receipt))])
            peer.close()
        elif isinstance(how, int):
            peer.send(reply(how))
        else:
            getattr(peer, how)()

    def _commit(self, charge, key):
        self.commits[charge] += 1
        if key is not None:
            self._in_flight.discard(key)
            self._done.add(key)

    def _commit_slowly(self, charge, key, seconds):
        async def commit():
            await asyncio.sleep(seconds)
            self._commit(charge, key)

        if key is not None:
            self._in_flight.add(key)
        task = asyncio.create_task(commit())
        self._slow_commits.add(task)
        task.add_done_callback(self._slow_commits.discard)
