"""Attempts that found the proxy out of ports or files, and wait for a connection to come free."""

from collections import OrderedDict
from functools import partial

from proxy.engine.attempt import Attempt
from proxy.engine.lag import Timer
from proxy.engine.upstream.connections import Connections
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Fault


class Shortage:
    def __init__(self, pool: Connections) -> None:
        self._pool = pool
        self.waiting: OrderedDict[Attempt, Timer] = OrderedDict()

    def wait(self, attempt: Attempt) -> None:
        """For as long as it would for a connect, unless there is no connection to wait for."""
        pool, limit = self._pool, attempt.timeout.connect or attempt.timeout.idle or FOREVER
        if pool.send_on_any(attempt):
            return
        left = attempt.started_at + limit + attempt.lag_so_far - pool.loop.time()
        if left <= 0 or not pool.open:
            attempt.fail(Fault.EXHAUSTED)
            return
        self.waiting[attempt] = Timer(pool.loop, left, partial(attempt.fail, Fault.EXHAUSTED))
        attempt.abort = lambda: self.waiting.pop(attempt).cancel()

    def serve_next(self) -> None:
        """A connection has gone back to the pool, or has closed and so made room for another."""
        attempt, timer = self.waiting.popitem(last=False)
        timer.cancel()
        attempt.abort = None
        self._pool.send(attempt)
