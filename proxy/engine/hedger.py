"""The race between a slow read and a second copy of it."""

from typing import Protocol

from proxy.engine.attempt import Attempt, any_end
from proxy.message.heads import Request
from proxy.message.login import Login
from proxy.policy.hedge import Hedging


class Runner(Protocol):
    def launch_hedge(self) -> Attempt | None: ...

    async def examine(self, attempt: Attempt) -> None:
        """Judges an attempt that has ended."""

    async def drop(self, loser: Attempt, rival: Attempt) -> None:
        """Ends an attempt that has failed while its rival is still running."""


async def race(first: Attempt, hedging: Hedging, runner: Runner) -> Attempt:
    """Once `first` has ended or is late. Gives the winner, judged.

    A failure wins only when nothing else is running.
    """
    running, lost = [first], None
    try:
        if first.ended_at is None and hedging.affordable and (hedge := runner.launch_hedge()):
            hedging.sent()
            running.append(hedge)
        while True:
            await any_end(running)
            attempt = next(each for each in running if each.ended_at is not None)
            running.remove(attempt)
            await runner.examine(attempt)
            if _is_good(attempt) or not running:
                break
            lost = attempt
            await runner.drop(lost, running[0])
    finally:
        for loser in running:
            loser.close()
    if lost and lost.failure and attempt.failure:
        attempt.failure.merge(lost.failure)
    learn(hedging, first, attempt)
    return attempt


def suits(request: Request, login: Login | None) -> bool:
    bound = request.body or request.upgrade or login  # to one connection
    return request.method in ("GET", "HEAD") and not bound


def learn(hedging: Hedging, first: Attempt, winner: Attempt) -> None:
    if _is_good(winner) and winner.ended_at is not None:
        took = winner.ended_at - first.started_at - first.excused(hedging.after)
        hedging.finished(took, winner.hedge)


def _is_good(attempt: Attempt) -> bool:
    return not attempt.failure and attempt.response is not None and attempt.response.status < 500
