"""The real engine on a virtual clock, in front of scripted upstream addresses."""

import asyncio
import functools
from dataclasses import dataclass, field
from random import Random

from proxy.engine.exchange import Exchange
from proxy.engine.problems import own_response
from proxy.engine.registry import Registry
from proxy.engine.route import Route
from proxy.engine.upstream import Upstream
from proxy.lab.clock import run_virtually
from proxy.lab.model import ModelEndpoint, ModelServer, make_request
from proxy.policy import settings
from proxy.policy.outcome import Fault, Stop

HANG = float("inf")
STEADY = settings.Backoff(jitter="none", stretch=False)


def virtual(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        run_virtually(test(*args, **kwargs))

    return run


def now():
    return asyncio.get_running_loop().time()


async def until(moment):
    await asyncio.sleep(moment - now())


@dataclass
class Reply:
    result: int | Fault = 200
    after: float = 0.001
    headers: dict = field(default_factory=dict)


def script(*steps):
    """One step for each copy that arrives; the last repeats."""
    remaining = list(steps)
    return lambda attempt: remaining.pop(0) if len(remaining) > 1 else remaining[0]


def down_until(moment, failure=503, healthy=200):
    return lambda attempt: failure if now() < moment else healthy


@dataclass
class Call:
    exchange: object
    began: float
    ended: float = HANG
    response: object = None
    record: object = None

    @property
    def status(self):
        return self.response and self.response.status

    @property
    def says(self):
        return self.response.headers.joined("proxy-status")

    @property
    def attempts(self):
        return self.exchange.tries.attempts

    @property
    def copies(self):
        return [each for each in self.attempts if each.sent]


class Rig:
    def __init__(
        self,
        answer,
        *,
        addresses=1,
        limits=None,
        max_connections=4096,
        seed=1,
        fleet=None,
        **policy,
    ):
        self.answer = answer
        self.received = []
        self.busy = self.most_busy = 0
        self.listening = [lambda: True] * addresses
        self.registry = Registry(limits or settings.Limits(), Random(seed))
        urls = tuple(settings.Url(settings.Address("app", n)) for n in range(addresses))
        upstream = settings.Upstream("default", urls, max_connections=max_connections)
        self.upstream = Upstream(upstream, self._endpoint, self.registry.random)
        route = settings.Route("test", policy=settings.Policy(**policy))
        self.route = Route(route, {"default": self.upstream}, self.registry, fleet=fleet)
        self.registry.commit()

    @property
    def breaker(self):
        return self.route.gate.breaker

    @property
    def times(self):
        return [round(each.started_at, 6) for each in self.received]

    async def call(self, method="GET", path="/items", headers=None, patience=None, **attributes):
        request = make_request(method, path, headers)
        for name, value in attributes.items():
            setattr(request, name, value)
        call = Call(Exchange(self.route, request), now())
        try:
            async with asyncio.timeout(patience):
                call.response = await call.exchange.run()
        except TimeoutError:
            pass
        finally:
            call.ended = now()
            stop = None if call.response else Stop.CALLER_LEFT
            call.exchange.close(stop)
            call.record = call.exchange.record(stop)
        return call

    async def traffic(self, rate, seconds, make=lambda number: {}):
        """Evenly spaced callers. `make` gives the arguments of each one's `call`."""
        began, tasks = now(), []
        for number in range(round(rate * seconds)):
            await until(began + number / rate)
            tasks.append(asyncio.create_task(self.call(**make(number))))
        return await asyncio.gather(*tasks)

    def _endpoint(self, url, place):
        return ModelEndpoint(ModelServer(self._receive, lambda: self.listening[url.address.port]()))

    def _receive(self, attempt):
        self.received.append(attempt)
        reply = self.answer(attempt)
        reply = reply if isinstance(reply, Reply) else Reply(reply)
        self.busy += 1
        self.most_busy = max(self.most_busy, self.busy)
        timer = None

        def hang_up():
            attempt.abort = None
            self.busy -= 1
            if timer:
                timer.cancel()

        def end():
            hang_up()
            if isinstance(reply.result, Fault):
                attempt.fail(reply.result)
            else:
                fields = [(name.encode(), text.encode()) for name, text in reply.headers.items()]
                attempt.answer(own_response(reply.result, fields, b"%d" % len(self.received)))

        attempt.abort = hang_up
        if reply.after != HANG:
            timer = asyncio.get_running_loop().call_later(reply.after, end)
