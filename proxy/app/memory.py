"""Keeping the collector and the allocator out of the way of requests."""

import asyncio
import ctypes
import gc

from proxy.policy.settings import MIB

GIVE_BACK_EVERY = 10.0
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def tune_memory() -> None:
    # Requests in flight outnumber the default threshold, and are freed by reference counts.
    gc.freeze()
    gc.set_threshold(10_000, 5, 5)
    libc = ctypes.CDLL(None)
    if hasattr(libc, "malloc_trim"):
        # Or glibc hands each large chunk of a body back to the kernel, and faults the next one in.
        libc.mallopt(M_MMAP_THRESHOLD, 4 * MIB)
        libc.mallopt(M_TRIM_THRESHOLD, 16 * MIB)
        _give_back(libc)


def _give_back(libc: ctypes.CDLL) -> None:
    """Left alone, glibc keeps the heap that the largest burst of bodies needed."""
    libc.malloc_trim(0)
    asyncio.get_running_loop().call_later(GIVE_BACK_EVERY, _give_back, libc)
