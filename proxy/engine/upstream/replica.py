"""One address of an upstream, and what is known about it."""

from typing import Generic, Protocol, TypeVar

from proxy.engine.upstream.health import Health
from proxy.policy.outcome import Fault
from proxy.policy.settings import Address, Url

# Where a replica is: an address, and for a dual-stack name one of the other family as well.
Place = tuple[Address, ...]


class Contact:
    """How the latest connect ended, whoever made it. It is only ever shown, and decides nothing."""

    fault: Fault | None = None
    since: float | None = None  # when it began to work or to fail; None before the first connect

    def note(self, fault: Fault | None, now: float) -> None:
        if fault is Fault.EXHAUSTED:
            return  # which says nothing about the address
        if self.since is None or (fault is None) != (self.fault is None):
            self.since = now
        self.fault = fault


class Endpoint(Protocol):
    """The connections to one replica, whatever they carry."""

    nearby: bool
    contact: Contact

    @property
    def connections(self) -> tuple[int, int]:
        """How many are open, and how many of those are idle."""

    def serves(self, now: float) -> bool:
        """Whether it can do work with no new connection."""

    async def probe(self, timeout: float) -> Fault | None:
        """Open a connection and close it again. None means that it worked."""

    def retire(self) -> None:
        """Keep no more connections for reuse."""


E = TypeVar("E", bound=Endpoint)


class Replica(Generic[E]):
    """It is also the permit for each use of it."""

    def __init__(self, url: Url, place: Place, endpoint: E, unresolved: bool = False) -> None:
        self.url = url
        self.place = place
        self.address = place[0]
        self.endpoint = endpoint
        self.unresolved = unresolved  # it stands in for a name with no answer yet
        self.health = Health()
        self.in_flight = 0
        self.taken_at = -1.0
        self.failures = 0
        self.last_failure: str | None = None
        self.down: Fault | None = None  # why it accepts no connection
        self.fails_check = False
        self.out_since: float | None = None  # set while it is down or left out

    def take(self, now: float) -> None:
        self.in_flight += 1
        self.taken_at = now

    def free(self) -> None:
        self.in_flight -= 1

    def count_failure(self, cause: str) -> None:
        self.failures += 1
        self.last_failure = cause
