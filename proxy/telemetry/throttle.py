"""A ceiling on log lines, so that an outage does not become a flood."""

from collections.abc import Hashable

from proxy.policy import settings
from proxy.policy.budget import Budget

KINDS_AT_FULL_RATE = 4
MOST_KINDS = 4096


class Throttle:
    """Each kind of line has its own allowance, so a noisy one does not silence the others."""

    def __init__(self, per_second: float, burst: int) -> None:
        self._each = settings.Budget(0, per_second, burst)
        self._kinds: dict[Hashable, Budget] = {}
        together = settings.Budget(0, per_second * KINDS_AT_FULL_RATE, burst * KINDS_AT_FULL_RATE)
        self._all = Budget(together, 0)

    def allows(self, kind: Hashable, now: float) -> bool:
        if kind not in self._kinds:
            if len(self._kinds) >= MOST_KINDS:
                self._kinds.clear()
            self._kinds[kind] = Budget(self._each, now)
        return self._kinds[kind].take(now) and self._all.take(now)
