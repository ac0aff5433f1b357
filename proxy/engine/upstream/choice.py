"""The choice among addresses that are equally healthy."""

from collections.abc import Callable, Sequence
from random import Random

from proxy.engine.upstream.replica import E, Replica

# An address with no connection to spare costs a handshake. Spreading a quiet sidecar's requests
# evenly would cost one for most of them, so only this share goes out of its way, and a few at once.
SPREAD_SHARE = 0.02
SPREAD_AT_ONCE = 4.0


class Choice:
    def __init__(self, random: Random) -> None:
        self._random = random
        self._handshakes = SPREAD_AT_ONCE

    def address_added(self) -> None:
        """It gets a turn at once."""
        self._handshakes = min(SPREAD_AT_ONCE, self._handshakes + 1)

    def among(
        self, replicas: Sequence[Replica[E]], is_ready: Callable[[E], bool] | None
    ) -> Replica[E]:
        """`is_ready` says whether an endpoint can do without a handshake."""
        chosen = self._less_busy(replicas)
        self._handshakes = min(SPREAD_AT_ONCE, self._handshakes + SPREAD_SHARE)
        if is_ready is None or len(replicas) == 1 or is_ready(chosen.endpoint):
            return chosen
        ready = [each for each in replicas if is_ready(each.endpoint)]
        if not ready:
            return chosen
        if self._handshakes < 1:
            return self._less_busy(ready)
        self._handshakes -= 1
        return min(replicas, key=lambda each: (each.in_flight, each.taken_at, each is not chosen))

    def _less_busy(self, replicas: Sequence[Replica[E]]) -> Replica[E]:
        """Of two. The least busy of all would be the same one for a whole fleet."""
        if len(replicas) == 1:
            return replicas[0]
        one, other = self._random.sample(replicas, 2)
        return one if one.in_flight <= other.in_flight else other
