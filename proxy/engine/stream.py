"""A body as it arrives."""

from typing import Protocol

from proxy.policy.outcome import Fault


class Broken(Exception):
    """A body ended before it was whole."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.detail)
        self.fault = fault


class Stream(Protocol):
    async def read(self) -> bytes:
        """What has arrived, or nothing at the end. Raises `Broken`. Safe to cancel."""
