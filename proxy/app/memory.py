"""Keeping the collector out of the way of requests, and the process no larger than it need be."""

import asyncio
import gc

GIVE_BACK_EVERY = 10.0


def tune_memory() -> None:
    # Requests in flight outnumber the default threshold, and are freed by reference counts.
    gc.freeze()
    gc.set_threshold(10_000, 5, 5)
    asyncio.get_running_loop().call_later(GIVE_BACK_EVERY, _give_back)


def _give_back() -> None:
    """Left alone, glibc keeps the heap that the largest burst of bodies needed."""
    import ctypes

    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
        asyncio.get_running_loop().call_later(GIVE_BACK_EVERY, _give_back)
