"""The experiment of AWS's article "Exponential Backoff And Jitter", with our own backoff.

Clients start together, and each must update one versioned row once: it reads the version, writes
if that is unchanged, and on a conflict backs off and starts again.
"""

import heapq
from collections.abc import Callable
from dataclasses import dataclass
from random import Random
from statistics import fmean

from proxy.policy.backoff import delay
from proxy.policy.settings import Backoff

MESSAGE_MEAN, MESSAGE_DEVIATION = 0.010, 0.002
BASE, CAP = 0.010, 2.0

BACKOFFS = {
    "immediate": Backoff(base=0, max=CAP, jitter="none"),
    "none": Backoff(base=BASE, max=CAP, jitter="none"),
    "additive": Backoff(base=BASE, max=CAP, jitter="additive"),
    "equal": Backoff(base=BASE, max=CAP, jitter="equal"),
    "full": Backoff(base=BASE, max=CAP, jitter="full"),
    "decorrelated": Backoff(base=BASE / 2, max=CAP, jitter="decorrelated"),
}
LABELS = {name: f"{name} jitter" for name in BACKOFFS} | {
    "immediate": "immediate retries",
    "none": "no jitter",
}

READ = -1  # in place of the version that a write expects


@dataclass(frozen=True)
class Cost:
    calls: float  # writes
    seconds: float  # until the last client has finished


def trial(backoff: Backoff, clients: int, random: Random) -> Cost:
    def message() -> float:
        return abs(random.gauss(MESSAGE_MEAN, MESSAGE_DEVIATION))

    # What is on its way to the row: arrival, expected version, the client's retries and last wait.
    arrivals = sorted((message(), READ, 0, 0.0) for _ in range(clients))
    version = writes = 0
    finished = 0.0
    while arrivals:
        now, expected, retries, wait = heapq.heappop(arrivals)
        answered = now + message()
        if expected == READ:
            heapq.heappush(arrivals, (answered + message(), version, retries, wait))
            continue
        writes += 1
        if expected == version:
            version += 1
            finished = max(finished, answered)
        else:
            wait = delay(backoff, retries, wait or None, random.random())
            heapq.heappush(arrivals, (answered + wait + message(), READ, retries + 1, wait))
    return Cost(writes, finished)


def contend(
    clients: int, trials: int, seed: int, progress: Callable[[float], object] = lambda _: None
) -> dict[str, Cost]:
    """The mean cost of each backoff."""
    means: dict[str, Cost] = {}
    for name, backoff in BACKOFFS.items():
        random, costs = Random(seed), []
        for number in range(1, trials + 1):
            costs.append(trial(backoff, clients, random))
            progress((len(means) + number / trials) / len(BACKOFFS))
        calls, seconds = fmean(each.calls for each in costs), fmean(each.seconds for each in costs)
        means[name] = Cost(round(calls, 2), round(seconds, 4))
    return means
