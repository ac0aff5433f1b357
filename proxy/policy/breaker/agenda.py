"""When each thing is next to be looked at."""

import heapq
from collections.abc import Iterator
from itertools import count
from typing import Generic, TypeVar

from proxy.policy.durations import FOREVER

T = TypeVar("T")


class Agenda(Generic[T]):
    def __init__(self) -> None:
        self._times: dict[T, float] = {}
        self._heap: list[tuple[float, int, T]] = []  # it may hold times that no longer apply
        self._order = count()

    @property
    def next_at(self) -> float:
        return self._heap[0][0] if self._times else FOREVER

    def no_later_than(self, item: T, at: float) -> None:
        if at < self._times.get(item, FOREVER):
            self._times[item] = at
            heapq.heappush(self._heap, (at, next(self._order), item))

    def cancel(self, item: T) -> None:
        if self._times.pop(item, None) is not None and not self._times:
            self._heap.clear()

    def due(self, now: float) -> Iterator[T]:
        while self.next_at <= now:
            at, _, item = heapq.heappop(self._heap)
            if self._times.get(item) == at:
                self.cancel(item)
                yield item
