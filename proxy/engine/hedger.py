"""The race between a slow read and a second copy of it."""

from typing import TYPE_CHECKING

from proxy.engine import buffering
from proxy.engine.attempt import Attempt
from proxy.policy.hedge import Hedging
from proxy.policy.outcome import Stop
from proxy.policy.settings import Hedge

if TYPE_CHECKING:
    from proxy.engine.exchange import Exchange


class Hedger:
    def __init__(self, hedge: Hedge) -> None:
        self.hedging = Hedging(hedge)

    async def race(self, exchange: "Exchange") -> Attempt:
        """Gives the winner, judged. A failure wins only when nothing else is running."""
        route, request = exchange.route, exchange.request
        first = exchange.launch()
        running, timer, lost = [first], None, None
        eligible = request.method in ("GET", "HEAD") and not (request.body or request.upgrade)
        if eligible and self.hedging.after is not None:
            timer = route.loop.call_later(self.hedging.after, self._hedge, exchange, running)
        try:
            while True:
                attempt = await self._first_to_end(exchange, running)
                running.remove(attempt)
                if attempt.response is not None and attempt.response.stream is not None:
                    await buffering.hold(attempt, route.policy.retry)
                exchange.judge(attempt)
                good = not attempt.failure and attempt.response and attempt.response.status < 500
                if good or not running:
                    break
                lost = attempt.failure
                if lost and lost.unreachable and attempt.hedge and route.gate.breaker:
                    exchange.ledger.unbook(first.retry)  # the upstream has seen nothing
                await exchange.set_aside(attempt, 0)
        finally:
            if timer is not None:
                timer.cancel()
            for loser in running:
                loser.close()
        if lost is not None and attempt.failure is not None:
            attempt.failure.floor = max(attempt.failure.floor, lost.floor)
            if lost.final is Stop.CHAIN:
                attempt.failure.final = lost.final
        if good and eligible and attempt.ended_at is not None:
            self.hedging.finished(attempt.ended_at - first.started_at, attempt.hedge)
        return attempt

    async def _first_to_end(self, exchange: "Exchange", running: list[Attempt]) -> Attempt:
        while True:
            for attempt in running:
                if attempt.ended_at is not None:
                    return attempt
            if running[0].waiter.done():
                running[0].waiter = exchange.route.loop.create_future()
            await running[0].waiter

    def _hedge(self, exchange: "Exchange", running: list[Attempt]) -> None:
        ledger = exchange.ledger
        if not running or running[0].ended_at is not None or exchange.caller_left():
            return
        allowed = ledger.traits.repeatable and ledger.retries < ledger.max_retries
        if allowed and self.hedging.affordable and exchange.route.gate.try_enter(exchange):
            self.hedging.sent()
            ledger.retries += 1
            exchange.hedges += 1
            exchange.eventful = True
            running.append(hedge := exchange.launch(hedge=True))
            hedge.waiter = running[0].waiter
            if hedge.ended_at is not None and not hedge.waiter.done():
                hedge.waiter.set_result(None)
