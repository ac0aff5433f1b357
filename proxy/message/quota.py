"""What all routes of one process share, and may not exceed."""

from proxy.policy.settings import KIB, Limits

# A connection reads a small share of the room that is left, so many that stall never fill it, and
# the least read lets each go on though others have filled it. The last quarter is for heads and
# small bodies.
STREAMS_SHARE = 0.75
READS_IN_ROOM = 64
LEAST_READ = 2 * KIB
MOST_READ = 256 * KIB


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


class Memory(Quota):
    """`limits.buffer_memory`. Senders are slowed as it fills, by reading less from them at once."""

    __slots__ = ("ample", "scratch")

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        self.scratch = memoryview(bytearray(MOST_READ))  # every read passes through it
        self.resize(limit)

    def resize(self, limit: int) -> None:
        self.limit = limit
        # With no more than this in use, a read may be of the largest size.
        self.ample = int(limit * STREAMS_SHARE) - READS_IN_ROOM * MOST_READ

    def read_size(self) -> int:
        """How much one stream may take in before it has passed any of it on."""
        if self.used <= self.ample:
            return MOST_READ
        return max(LEAST_READ, MOST_READ - (self.used - self.ample) // READS_IN_ROOM)


class Charge:
    """One buffer's part of the memory. The bytes exist already, so they count past the limit."""

    __slots__ = ("_memory", "size")

    def __init__(self, memory: Quota, size: int = 0) -> None:
        self._memory, self.size = memory, size
        memory.used += size

    def resize(self, size: int) -> None:
        self._memory.used += size - self.size
        self.size = size

    def free(self) -> None:
        self.resize(0)


class Quotas:
    def __init__(self, limits: Limits) -> None:
        self.waiting = Quota(0)
        self.memory = Memory(0)
        self.disk = Quota(0)
        self.apply(limits)

    def apply(self, limits: Limits) -> None:
        self.limits = limits
        # A head of up to this size is within both of its limits, since a field takes four bytes.
        self.surely_fitting_head = min(limits.header_size, 4 * limits.header_count)
        self.waiting.limit = limits.waiting
        self.memory.resize(limits.buffer_memory)
        self.disk.limit = limits.buffer_disk
