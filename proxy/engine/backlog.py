"""What the delivery queue tells telemetry, as neither may import the other."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Backlog:
    """One route's stored deliveries."""

    waiting: int
    oldest_age: float  # in seconds; 0 while none waits
    dead: int
    delivered: int  # since the process began
    orphaned: bool  # the route has left the policy
