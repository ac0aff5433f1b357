"""Long work for the admin port shares the event loop with traffic."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

AT_ONCE = 250  # routes, which take a millisecond or two


async def in_turns(items: Iterable[T]) -> AsyncIterator[T]:
    """Gives the items as they were at the start. A few come with no pause, so at one moment."""
    for number, item in enumerate(list(items), 1):
        yield item
        if number % AT_ONCE == 0:
            await asyncio.sleep(0)
