"""The race between a slow read and a second copy of it."""

from typing import Protocol

from proxy.engine.attempt import Attempt, any_end
from proxy.policy.hedge import Hedging


class Runner(Protocol):
    def launch_hedge(self) -> Attempt | None: ...

    async def examine(self, attempt: Attempt) -> None:
        """Judges an attempt that has ended."""

    async def drop(self, loser: Attempt, rival: Attempt) -> None:
        """Ends an attempt that has failed while its rival is still running."""


async def race(first: Attempt, hedging: Hedging, runner: Runner) -> Attempt:
    """Gives the winner, judged. A failure wins only when nothing else is running."""
    running, lost = [first], None
    try:
        await any_end(running, hedging.after)
        if first.ended_at is None and hedging.affordable and (hedge := runner.launch_hedge()):
            hedging.sent()
            running.append(hedge)
        while True:
            await any_end(running)
            attempt = next(each for each in running if each.ended_at is not None)
            running.remove(attempt)
            await runner.examine(attempt)
            good = not attempt.failure and attempt.response and attempt.response.status < 500
            if good or not running:
                break
            lost = attempt
            await runner.drop(lost, running[0])
    finally:
        for loser in running:
            loser.close()
    if lost and lost.failure and attempt.failure:
        attempt.failure.heed(lost.failure)
    if good and attempt.ended_at is not None:
        took = attempt.ended_at - first.started_at - first.excused(hedging.after)
        hedging.finished(took, attempt.hedge)
    return attempt
