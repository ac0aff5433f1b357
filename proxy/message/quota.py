"""What all routes of one process share, and may not exceed."""

import mmap

from proxy.policy.settings import KIB, MIB, Limits

# Reads shrink with the square of the room that is left between these shares of the memory. So a
# hundred streams that stall slow the others only a little, and thousands leave the last quarter to
# heads and small bodies. The least read lets each stream go on, whatever the others hold.
SHRINK_FROM, SHRINK_UNTIL = 0.25, 0.75
LARGEST_SHARE = 1 / 128  # of one read
LEAST_READ = 2 * KIB
MOST_READ = 256 * KIB  # of bytes that may need parsing, which takes time from all other callers
# The middle of a large body needs none. It is read in larger pieces while the memory is all but
# empty, which spares a fifth of its cost.
BULK_READ, BULK_SHARE, BULK_UNTIL = MIB, 1 / 64, 1 / 16
# An HTTP/2 window is worth a few reads, and each takes only a part of what is left to promise.
READS_AHEAD = 4
PROMISED_SHARE, PROMISES = 0.5, 32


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

    __slots__ = ("ample", "buffer", "promised", "scratch")

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        # Every read passes through it. Its pages take no memory until a read has reached them.
        self.buffer = mmap.mmap(-1, BULK_READ, mmap.MAP_PRIVATE)
        self.promised = 0  # to HTTP/2 senders, in windows that have grown
        self.resize(limit)

    def resize(self, limit: int) -> None:
        self.limit = limit
        self.ample = int(limit * SHRINK_FROM)  # up to this much in use, a read may fill `scratch`
        size = min(MOST_READ, max(LEAST_READ, int(limit * LARGEST_SHARE)))
        self.scratch = memoryview(self.buffer)[:size]

    @property
    def tight(self) -> bool:
        """Reads have shrunk so far that any which can wait should."""
        return 8 * self.read_size() < len(self.scratch)

    def read_size(self) -> int:
        """How much one stream may take in before it has passed any of it on."""
        if self.used <= self.ample:
            return len(self.scratch)
        full = self.limit * SHRINK_UNTIL
        room = (full - self.used) / (full - self.ample) if self.used < full else 0
        return max(LEAST_READ, int(len(self.scratch) * room * room))

    def room_for(self, expected: int) -> memoryview:
        """The start of `buffer`, for a read whose first `expected` bytes need no parsing."""
        bulk = min(expected, int(self.limit * BULK_SHARE))
        is_spare = self.used <= self.limit * BULK_UNTIL
        return memoryview(self.buffer)[: max(bulk * is_spare, self.read_size())]

    def window_size(self) -> int:
        """How far one sender may be ahead of its reader. It cannot be taken back, as a read can."""
        unpromised = int(self.limit * PROMISED_SHARE) - self.promised
        return min(READS_AHEAD * self.read_size(), max(LEAST_READ, unpromised // PROMISES))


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
