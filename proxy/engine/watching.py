"""How those who hold callers learn that an upstream accepts connections again."""

from typing import Protocol


class Watcher(Protocol):
    @property
    def waiting(self) -> int: ...

    def reachable(self) -> None: ...


class Watched(Protocol):
    down_since: float | None  # set while no address accepts a connection

    def tell_when_up(self, watcher: Watcher) -> None:
        """It is told once."""
