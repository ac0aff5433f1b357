"""What accepting and sending share: the store, the way to its thread, and the time it goes by."""

from collections.abc import Callable
from dataclasses import dataclass

from proxy.deliveries.committer import Committer
from proxy.deliveries.store import Store


@dataclass(slots=True)
class Storage:
    store: Store
    committer: Committer
    clock: Callable[[], float]  # the wall clock, since schedules outlast the process
