"""How a scenario's upstream answers, whether over a socket or on the virtual clock."""

from dataclasses import dataclass
from random import Random

from proxy.lab.scenarios import Scenario

BURST = 0.1  # seconds of its capacity that an upstream which refuses the excess takes at once


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    delay: float
    retry_after: int | None = None


class FaultyUpstream:
    def __init__(self, scenario: Scenario, random: Random) -> None:
        self._scenario = scenario
        self._random = random
        self._free_at = 0.0  # when it will have got through all that it has accepted

    def receive(self, now: float) -> Reply:
        scenario = self._scenario
        if scenario.share and scenario.in_fault(now) and self._random.random() < scenario.share:
            return Reply(503, scenario.latency)
        if scenario.capacity is None:
            return Reply(200, scenario.latency)
        backlog = max(0.0, self._free_at - now)
        if backlog > BURST and scenario.excess == "throttle":
            return Reply(429, scenario.latency, retry_after=1)
        if backlog > BURST and scenario.excess == "shed":
            return Reply(503, scenario.latency)
        # The work stays in the queue even if its caller leaves, which is what feeds a retry storm.
        self._free_at = now + backlog + 1 / scenario.capacity
        return Reply(200, scenario.latency + (backlog if scenario.excess == "queue" else 0))
