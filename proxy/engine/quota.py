"""What all routes of one process share, and may not exceed."""

from proxy.policy.settings import Limits


class Quota:
    __slots__ = ("limit", "used")

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self.used = 0

    @property
    def full(self) -> bool:
        return self.used >= self.limit

    def take(self, amount: int, share: float = 1) -> bool:
        """Succeeds only if no more than `share` of the limit is then in use."""
        if self.used + amount > self.limit * share:
            return False
        self.used += amount
        return True

    def add(self, amount: int) -> None:
        """Even past the limit."""
        self.used += amount

    def give_back(self, amount: int) -> None:
        self.used -= amount


class Quotas:
    def __init__(self, limits: Limits) -> None:
        self.waiting = Quota(0)
        self.memory = Quota(0)
        self.disk = Quota(0)
        self.apply(limits)

    def apply(self, limits: Limits) -> None:
        self.limits = limits
        self.waiting.limit = limits.waiting
        self.memory.limit = limits.buffer_memory
        self.disk.limit = limits.buffer_disk
