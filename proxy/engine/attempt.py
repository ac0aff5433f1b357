"""One try at the upstream."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from proxy.engine.gate.claim import Permit
from proxy.engine.lag import Lag, Timer
from proxy.message.heads import Request, Response
from proxy.message.login import Login
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Failure, Fault, blames_replica
from proxy.policy.settings import Address, Field, Timeout, Url

# After a stall of this many seconds, an upstream may have lost patience with a new connection.
LONG_STALL = 0.5
# How often that is a reason to connect again. Under constant lag, a real fault must still show.
SECOND_CHANCES = 2


class Target(Permit, Protocol):
    """The replica that an attempt goes to."""

    url: Url
    address: Address

    @property
    def endpoint(self) -> object: ...


class Deadline:
    """`timeout.total`. It starts afresh while the caller is uploading, as that is not our time.

    A gRPC call's own deadline never moves.
    """

    def __init__(self, request: Request, started: float, seconds: float) -> None:
        self._request = request
        self._started = started
        self._seconds = seconds
        self._latest = request.call.ends_at if request.call else FOREVER

    @property
    def at(self) -> float:
        return min(self._latest, self._request.waits_since(self._started) + self._seconds)

    def postpone(self, seconds: float) -> None:
        self._seconds += seconds


@dataclass(slots=True)
class Timing:
    """An attempt's times as the breaker gets them: moved up, so that our lag is no part of them."""

    started_at: float
    written_at: float | None
    ended_at: float | None


@dataclass(slots=True, eq=False, repr=False)
class Attempt:
    loop: asyncio.AbstractEventLoop
    request: Request
    timeout: Timeout
    target: Target
    _permits: tuple[Permit, ...]
    cautious: bool  # it cannot be repeated, so it must not risk a stale connection
    login: Login | None = None  # it gets the connection afterwards, in place of the pool

    # What it is
    retry: int = 0  # how many retries this makes; a connect that the breaker held makes none
    hedge: bool = False
    delay: float = 0.0  # the backoff before it
    earlier: Sequence["Attempt"] = ()  # the request's other attempts
    fields: Sequence[Field] = ()  # replace the request's fields of the same names
    hides_credentials: bool = False  # the caller's

    # How far it has got
    started_at: float = 0.0
    link: object = None  # the connection that it was sent on
    stale_link: object = None  # one that it took though the upstream may have been done with it
    sent: bool = False
    written_at: float | None = None
    ended_at: float | None = None  # by a response's head, a fault or being dropped
    lag: float = 0.0  # once it has ended: for how much of its time the proxy may have stalled

    # How it has ended
    response: Response | None = None
    broken: Response | None = None  # one whose body broke off
    fault: Fault | None = None
    failure: Failure | None = None

    # For `inject`
    injected: bool = False  # it has made the result, or delayed it
    faked: bool = False  # and has kept it from the upstream, even if it counts as `sent`
    intercept: Callable[[Response], None] | None = None  # gets the response in its place
    withheld: bool = False  # that has it, so a later fault of the connection is only the body's

    on_end: Callable[[], object] | None = None  # called once, at its end or on `wake_after`
    abort: Callable[[], object] | None = None
    _alarm: Timer | None = None
    _timer: Timer | None = None
    _deadline_timer: Timer | None = None
    _stalls: Lag | None = None
    _stalls_before: float = 0.0
    _second_chances: int = SECOND_CHANCES

    def __post_init__(self) -> None:
        self.started_at = self.loop.time()

    @property
    def url(self) -> Url:
        return self.target.url

    @property
    def result(self) -> str:
        """A status, the name of a fault, or `cancelled`."""
        if self.failure is not None:
            return self.failure.cause
        if self.fault is not None:
            return self.fault.name.lower()
        if self.response is None:
            return "cancelled"
        return self.response.grpc_status or str(self.response.status)

    @property
    def blames_replica(self) -> bool:
        return blames_replica(self.failure, self.response.status if self.response else 0)

    @property
    def met_idle_close(self) -> bool:
        return self.fault is Fault.RESET and self.sent and self.link is self.stale_link

    @property
    def lag_so_far(self) -> float:
        return self._stalls.total(self.loop.time()) - self._stalls_before if self._stalls else 0

    def excused(self, usual: float | None) -> float:
        """The part of its time that lag explains. The upstream works on while the proxy stalls."""
        took = (self.ended_at or self.started_at) - self.started_at
        return 0.0 if usual is None else max(0.0, min(self.lag, took - usual))

    def timing(self, usual: float | None) -> Timing:
        """For an attempt that has ended, as though it had only just done so."""
        assert self.ended_at is not None
        now = self.loop.time()
        since, started_at = now - self.ended_at, self.started_at
        if self.response is not None:
            started_at += since + self.excused(usual)
        return Timing(started_at, self.written_at and self.written_at + since + self.lag, now)

    def track_lag(self, stalls: Lag) -> None:
        """For an endpoint that runs in real time."""
        if self._stalls is None:
            self._stalls, self._stalls_before = stalls, stalls.begin(self.started_at)

    def take_second_chance(self) -> bool:
        """Whether a failure before the first byte may be the proxy's doing."""
        self._second_chances -= 1
        return self.lag_so_far >= LONG_STALL and self._second_chances >= 0

    def follow(self, earlier: Sequence["Attempt"]) -> None:
        self.earlier = tuple(earlier)

    def send_to(self, target: Target) -> None:
        self.target = target
        self.hold(target)

    def recall(self) -> None:
        """Stops connecting, so that it can be sent elsewhere."""
        self._abort()

    def hold(self, permit: Permit) -> None:
        self._permits += (permit,)

    def make_retry(self, retry: int, hedge: bool, delay: float, fields: Sequence[Field]) -> None:
        self.retry, self.hedge, self.delay = retry, hedge, delay
        self.add_fields(((b"Retry-Attempt", b"%d" % retry), *fields))

    def add_fields(self, fields: Sequence[Field]) -> None:
        self.fields = (*self.fields, *fields)

    def written(self) -> None:
        self.written_at = self.loop.time()
        if self.timeout.attempt:
            self._restart_timer(Fault.TIMEOUT)

    def blocked(self) -> None:
        """The upstream is not taking the body. That gets as long as an answer does."""
        self._restart_timer(Fault.STALLED)

    def unblocked(self) -> None:
        self._restart_timer(None)

    def answer(self, response: Response) -> None:
        if self.intercept is not None:
            self.intercept(response)
        elif self.ended_at is None:
            self.response = response
            if self.request.call is not None:
                response.note_grpc_status()
            self._end()

    def fail(self, fault: Fault) -> None:
        if not self.withheld:
            self.cut_off(fault)

    def cut_off(self, fault: Fault) -> None:
        """As `fail`, for a fault that does not come from its connection."""
        if self.ended_at is None:
            self.fault = fault
            self._end()
            self._abort()

    def broke_off(self, fault: Fault) -> None:
        """The response's head came, but not all of its body."""
        self.broken, self.response, self.fault = self.response, None, fault
        self._abort()

    def judged(self, failure: Failure) -> None:
        self.failure = failure

    def wake_after(self, seconds: float) -> None:
        """Whoever waits for its end is woken then at the latest, while it goes on."""
        if self.ended_at is None:
            self._alarm = Timer(self.loop, seconds, self._wake)

    def watch(self, deadline: Deadline) -> None:
        left = deadline.at - self.loop.time()
        if left > 1e-6:
            self._deadline_timer = Timer(self.loop, max(left, 0.001), partial(self.watch, deadline))
        else:
            # In a gRPC call it may well be the server's turn.
            body = self.request.body if self.request.call is None else None
            self.cut_off(Fault.CALLER_STALLED if body and body.starved else Fault.DEADLINE)

    def give_up(self) -> None:
        """Ends it with neither an answer nor a fault. It must still be closed."""
        if self.ended_at is None:
            self._end()

    def close(self) -> None:
        """Frees all that it holds, at any stage. It may be called again."""
        if self.ended_at is None:
            self._end()
        if self.abort is not None:
            self._abort()
        permits, self._permits = self._permits, ()
        for permit in permits:
            permit.free()

    def _abort(self) -> None:
        abort, self.abort = self.abort, None
        if abort is not None:
            abort()

    def _end(self) -> None:
        self.ended_at = now = self.loop.time()
        if self._stalls is not None:
            self.lag = self._stalls.end(now) - self._stalls_before
        if self._timer is not None:
            self._restart_timer(None)
        if self._deadline_timer is not None:
            self._deadline_timer.cancel()
            self._deadline_timer = None
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None
        self._wake()

    def _wake(self) -> None:
        on_end, self.on_end = self.on_end, None
        if on_end is not None:
            on_end()

    def _restart_timer(self, fault: Fault | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        if fault and self.timeout.attempt and self.ended_at is None:
            self._timer = Timer(self.loop, self.timeout.attempt, partial(self.cut_off, fault))


async def any_end(attempts: Sequence[Attempt]) -> None:
    if any(each.ended_at is not None for each in attempts):
        return
    waiter: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def wake() -> None:
        if not waiter.done():
            waiter.set_result(None)

    for each in attempts:
        each.on_end = wake
    await waiter
