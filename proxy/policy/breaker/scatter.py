"""Whether a busy route's failures are scattered, so that retries cure them with no help.

To follow every request costs as much as to forward it. While failures are scattered, the breaker
follows only the requests that have failed, and counts only the failures that retries have not
cured. Those requests are a fair sample: a sound kind has more cures than such failures.
"""

from proxy.policy.breaker.latency import MEMORY
from proxy.policy.breaker.visit import Visit
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Ending

# Each failure takes one from the credit and each cure adds this, so the credit grows only while
# fewer than half of the retries fail.
CURE = 2
# Failures are scattered while the credit is ENOUGH. The rest rides out bad luck, and is also how
# many failures of a real outage go uncounted.
ENOUGH, MOST = 16, 40
# It loses this much a second. With fewer cures than that, following every request costs little.
LEAK = 50
# A request's first failures go uncounted, so long as it has NEEDED retries left after them. It
# takes one to show that its kind fails while others succeed, and the other waits for the recovery.
UNCOUNTED, NEEDED = 2, 2


class Scatter:
    def __init__(self) -> None:
        self.holds = False  # the failures are scattered
        self._credit = self._counted_at = 0.0
        self._barred_until = -FOREVER

    def cured(self, now: float) -> None:
        self._add(CURE, now)

    def excuses(self, visit: Visit, ending: Ending, now: float) -> bool:
        """Takes in a failure, and gives whether it may go uncounted."""
        excusable = min(UNCOUNTED, visit.max_retries - NEEDED) if visit.repeatable else 0
        if excusable <= 0:
            # Each failure of its kind counts, so each success must be seen too.
            self._barred_until = now + MEMORY
        is_quick = ending is Ending.FAILED or ending is Ending.DECLINED
        self._add(-1 if is_quick else -MOST, now)
        return self.holds and visit.failures <= excusable

    def _add(self, change: float, now: float) -> None:
        left = max(0, self._credit - LEAK * (now - self._counted_at))
        self._credit, self._counted_at = min(MOST, left + change), now
        self.holds = self._credit >= ENOUGH and now >= self._barred_until
