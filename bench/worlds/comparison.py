"""What the proxy did for a world's callers, and to them, set against no proxy."""

from dataclasses import dataclass

from bench.direct import play_directly
from bench.worlds.drawing import OVERLOADS, World
from proxy.lab.calls import Call
from proxy.lab.contenders import default_policy
from proxy.lab.faults import slowest_answer
from proxy.lab.figures import load_during, quantile
from proxy.lab.simulation import simulate
from proxy.policy.settings import Breaker, Retry

HARMLESS = 0.01  # a world is harmed if this share of its sound callers fails, or more
TIME_TO_NOTICE = 1.0  # that a fault is over; a caller with less to spare could not be saved


def play_both_ways(world: World) -> tuple[list[Call], list[Call]]:
    """The same calls with no proxy, and then with it."""
    proxied = simulate(world.scenario, default_policy(world.attempt_timeout))
    return play_directly(world.scenario), proxied


@dataclass(frozen=True)
class Comparison:
    """A sound caller is one who succeeds with no proxy."""

    requests: int
    sound: int
    lost: int  # sound callers who fail with the proxy
    saved: int  # the others who succeed with it
    extra_wait: float  # at p99, of those who succeed either way
    savable: int  # failed by a short fault that the proxy could have hidden from them
    not_hidden: int  # those of them who fail with it too
    load: float
    load_in_fault: float

    @classmethod
    def of(cls, world: World, direct: list[Call], proxied: list[Call]) -> "Comparison":
        pairs = list(zip(direct, proxied, strict=True))
        sound = [(without, call) for without, call in pairs if without.ok]
        failed = [call for without, call in pairs if not without.ok]
        savable = [call for call in failed if could_be_saved(world, call)]
        waits = [call.latency - without.latency for without, call in sound if call.ok]
        lost, saved = sum(not call.ok for _, call in sound), sum(call.ok for call in failed)
        if world.fault is not None and world.fault.replica is not None:
            swapped = min(lost, sum(call.ok and not call.repeatable for call in failed))
            lost, saved = lost - swapped, saved - swapped  # who meets the sick one is mere chance
        return cls(
            requests=len(pairs),
            sound=len(sound),
            lost=lost,
            saved=saved,
            extra_wait=max(0.0, quantile(waits, 0.99)),
            savable=len(savable),
            not_hidden=sum(not call.ok for call in savable),
            load=load_during(proxied, lambda _: True),
            load_in_fault=load_during(proxied, world.fault.lasts) if world.fault else 0,
        )

    @property
    def lost_share(self) -> float:
        return self.lost / (self.sound or 1)

    @property
    def net_lost_share(self) -> float:
        """Where capacity is the limit, one caller's gain is another's loss. This cancels them."""
        return (self.lost - self.saved) / (self.sound or 1)

    @property
    def harmed(self) -> bool:
        return self.lost_share >= HARMLESS

    @property
    def net_harmed(self) -> bool:
        return self.net_lost_share >= HARMLESS


def could_be_saved(world: World, call: Call) -> bool:
    """Whether waiting out a fault shorter than `max_wait` was safe, and in time for this caller.

    Overloads are left out: when there is room again depends on what the proxy did.
    """
    fault = world.fault
    if fault is None or world.kind in OVERLOADS or fault.length >= Breaker().max_wait:
        return False
    if not (fault.lasts(call.at) and fault.scope.covers(call.callers)):
        return False
    if call.hits and not call.repeatable:
        return call.ok  # it was held until it could succeed, or else it must not be sent again
    if fault.kind == "error" and fault.status not in Retry().statuses:
        return False
    # An attempt that starts just before the end has to fail before the next can start.
    last_failure = min(fault.delay, world.attempt_timeout or fault.delay)
    answered = fault.end + last_failure + TIME_TO_NOTICE + slowest_answer(call.callers)
    return answered <= call.at + call.callers.patience
