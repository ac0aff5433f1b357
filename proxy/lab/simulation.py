"""Plays a scenario through the real engine, on the virtual clock."""

import asyncio
import logging
from collections.abc import Callable
from random import Random

from proxy.engine.attempt import Attempt
from proxy.engine.message import Request, Response
from proxy.engine.quota import Quotas
from proxy.engine.route import Commons, Route
from proxy.engine.upstream import Upstream
from proxy.lab.clock import run_virtually
from proxy.lab.contenders import Contender
from proxy.lab.faults import FaultyUpstream, Reply
from proxy.lab.figures import IDEMPOTENT
from proxy.lab.model import ModelEndpoint, make_request
from proxy.lab.scenarios import Call, Scenario
from proxy.policy.outcome import Stop
from proxy.policy.settings import UpstreamFallback

Progress = Callable[[float], object]  # is told the share that is done

REPORT_EVERY = 500  # requests


def simulate(
    scenario: Scenario, contender: Contender, progress: Progress = lambda _: None
) -> list[Call]:
    """A seed gives every contender the same callers."""
    silenced = logging.root.manager.disable
    logging.disable(logging.WARNING)  # a thousand breakers would each report that they opened
    try:
        return run_virtually(_play(scenario, contender, progress))
    finally:
        logging.disable(silenced)


async def _play(scenario: Scenario, contender: Contender, progress: Progress) -> list[Call]:
    world = World(scenario, contender)
    calls = world.calls
    fleet = [world.sidecar() for _ in range(min(scenario.sidecars, len(calls)))]
    async with asyncio.TaskGroup() as group:
        for number, call in enumerate(calls):
            if call.at > world.loop.time():
                await asyncio.sleep(call.at - world.loop.time())
            group.create_task(world.send(call, fleet[number % len(fleet)]))
            if number % REPORT_EVERY == 0:
                progress(number / len(calls))
    progress(1)
    return calls


class World:
    """All that surrounds the engine: the callers, and one upstream that every sidecar shares."""

    def __init__(self, scenario: Scenario, contender: Contender) -> None:
        random = Random(scenario.seed)
        self.loop = asyncio.get_running_loop()
        self.calls = scenario.calls(random)
        self._scenario = scenario
        self._contender = contender
        self._upstream = FaultyUpstream(scenario, random)
        self._engine_random = Random(random.getrandbits(64))
        self._under_way: dict[Request, Call] = {}

    def sidecar(self) -> Route:
        """A route with a budget, a breaker and limits of its own."""
        settings, route = self._contender.settings, self._contender.route
        fallback = route.policy.fallback
        upstreams = {}
        for each in settings.upstreams:
            if each.name == route.upstream:
                endpoint = ModelEndpoint(self._receive, self._listening)
            elif isinstance(fallback, UpstreamFallback) and each.name == fallback.upstream:
                endpoint = ModelEndpoint(self._receive_at_fallback)
            else:
                continue
            endpoint.nearby = each.urls[0].nearby
            upstreams[each.name] = Upstream(each, [endpoint] * len(each.urls), self._engine_random)
        return Route(route, upstreams, Commons(Quotas(settings.limits), self._engine_random))

    async def send(self, call: Call, route: Route) -> None:
        keyed = {} if call.method in IDEMPOTENT else {"Idempotency-Key": "simulated"}
        request = make_request(call.method, call.path, keyed)
        self._under_way[request] = call
        exchange, stop = route.open(request), None
        try:
            async with asyncio.timeout(self._scenario.patience):
                call.ok = (await exchange.run()).status < 400
        except TimeoutError:
            stop = Stop.CALLER_LEFT
        finally:
            exchange.close(stop)
            del self._under_way[request]
        call.latency = self.loop.time() - call.at
        call.fell_back = exchange.fell_back is not None

    def _listening(self) -> bool:
        return self._scenario.listening(self.loop.time())

    def _receive(self, attempt: Attempt) -> None:
        now = self.loop.time()
        self._under_way[attempt.request].hits.append(now)
        self._answer(attempt, self._upstream.receive(now))

    def _receive_at_fallback(self, attempt: Attempt) -> None:
        self._answer(attempt, Reply(200, self._scenario.latency))

    def _answer(self, attempt: Attempt, reply: Reply) -> None:
        fields = []
        if reply.retry_after and self._contender.sees_retry_after:
            fields.append((b"Retry-After", b"%d" % reply.retry_after))
        response = Response.of(reply.status, b"", fields)
        attempt.abort = self.loop.call_later(reply.delay, attempt.answer, response).cancel
