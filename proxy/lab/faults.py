"""How a scenario's upstream answers, whether over a socket or on the virtual clock.

The luck of a call's nth copy depends on the seed, the call and n, and on nothing else. So two runs
of a scenario, say with and without the proxy, can be compared caller by caller.

Work that was accepted is done even if its caller leaves, which is what feeds a retry storm.
"""

import heapq
import math
from dataclasses import dataclass
from statistics import NormalDist
from typing import Literal

from proxy.lab.calls import Call, luck
from proxy.lab.scenario import QUICK, Allowance, Callers, Incident, Scenario, Throughput, Workers

MOST_DEVIATIONS = 3  # where a long tail ends

_deviations = NormalDist().inv_cdf


@dataclass(frozen=True, slots=True)
class Reply:
    status: int  # 0 if not even a head is sent
    delay: float  # may be infinite
    retry_after: int | None = None
    broken: Literal["reset", "cut"] | None = None

    @property
    def ok(self) -> bool:
        return self.status == 200 and not self.broken


def slowest_answer(callers: Callers) -> float:
    """While all is well."""
    return callers.answer_time * (1 + callers.spread) * math.exp(callers.skew * MOST_DEVIATIONS)


class FaultyUpstream:
    def __init__(self, scenario: Scenario) -> None:
        self._scenario = scenario
        self._closures = scenario.closures
        self._free_at = 0.0  # for Throughput: when it will have got through all it has accepted
        self._busy_until: list[float] = []  # for Workers: a heap
        self._window_ends, self._used = 0.0, 0  # for Allowance

    def listening(self, now: float, replica: int = 0) -> bool:
        return not any(each.lasts(now) and each.reaches(replica) for each in self._closures)

    def any_replica(self, call: Call, earlier_attempts: int = 0) -> int:
        """The one that a new connection leads to, where that is up to chance."""
        seed, count = self._scenario.seed, self._scenario.replicas.count
        return int(luck(seed, call.number, earlier_attempts, "replica") * count) if count > 1 else 0

    def receive(self, call: Call, now: float, replica: int = 0) -> Reply:
        """Also notes on the call that a copy arrived."""
        call.hits.append(now)
        paused, slowdown = 0.0, 1.0
        for index, incident in enumerate(self._scenario.incidents):
            if not (incident.reaches(replica) and self._strikes(incident, index, call, now)):
                continue
            match incident.kind:
                case "error":
                    return Reply(incident.status, incident.delay)
                case "reset":
                    return Reply(0, incident.delay, broken="reset")
                case "cut":
                    return Reply(200, self._answer_time(call), broken="cut")
                case "hang":
                    return Reply(200, incident.delay)
                case "pause":
                    paused = max(paused, incident.end - now)
                case "slow":
                    slowdown *= incident.factor
        if call.callers.long_poll:
            return Reply(200, max(paused, self._answer_time(call)))
        seconds = paused + slowdown * self._answer_time(call)
        match self._scenario.capacity:
            case Throughput() as throughput:
                return self._pass_through(throughput, now, seconds, slowdown)
            case Workers() as workers:
                return self._give_to_worker(workers, now, seconds)
            case Allowance() as allowance:
                return self._count_against(allowance, now, seconds)
        return Reply(200, seconds)

    def _luck(self, call: Call, matter: object) -> float:
        return luck(self._scenario.seed, call.number, len(call.hits), matter)

    def _strikes(self, incident: Incident, index: int, call: Call, now: float) -> bool:
        return (
            incident.lasts(now)
            and incident.scope.covers(call.callers)
            and incident.scope.method in (None, call.method)
            and (incident.share == 1 or self._luck(call, index) < incident.share)
        )

    def _answer_time(self, call: Call) -> float:
        callers, seconds = call.callers, call.callers.answer_time
        if callers.spread:
            seconds *= 1 + callers.spread * (2 * self._luck(call, "time") - 1)
        if callers.skew:
            size = _deviations(luck(self._scenario.seed, call.number, "size"))
            seconds *= math.exp(callers.skew * min(size, MOST_DEVIATIONS))
        return seconds

    def _pass_through(self, limit: Throughput, now: float, seconds: float, cost: float) -> Reply:
        backlog = max(0.0, self._free_at - now)
        if backlog > limit.burst and limit.excess == "throttle":
            return Reply(429, limit.refusal_time, retry_after=1)
        if backlog > limit.burst and limit.excess == "shed":
            return Reply(503, limit.refusal_time)
        self._free_at = now + backlog + cost / limit.per_second
        return Reply(200, seconds + (backlog if limit.excess == "queue" else 0))

    def _give_to_worker(self, workers: Workers, now: float, seconds: float) -> Reply:
        begins = now
        if len(self._busy_until) == workers.count:
            if self._busy_until[0] > now and workers.excess == "shed":
                return Reply(503, QUICK)
            begins = max(now, heapq.heappop(self._busy_until))
        heapq.heappush(self._busy_until, begins + seconds)
        return Reply(200, begins - now + seconds)

    def _count_against(self, allowance: Allowance, now: float, seconds: float) -> Reply:
        if now >= self._window_ends:
            self._window_ends, self._used = (now // allowance.window + 1) * allowance.window, 0
        if self._used >= allowance.requests:
            return Reply(429, QUICK, retry_after=math.ceil(self._window_ends - now))
        self._used += 1
        return Reply(200, seconds)
