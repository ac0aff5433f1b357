"""Plays a scenario with no proxy. Each call is sent once, as it arrives, so no clock is needed."""

from proxy.lab.calls import Call, draw_calls
from proxy.lab.faults import FaultyUpstream
from proxy.lab.scenario import Scenario


def play_directly(scenario: Scenario) -> list[Call]:
    calls, upstream = draw_calls(scenario), FaultyUpstream(scenario)
    for call in calls:
        if upstream.listening(call.at, replica := upstream.any_replica(call)):
            reply = upstream.receive(call, call.at, replica)
            call.connections = 1
            call.ok = reply.ok and reply.delay < call.callers.patience
            call.latency = min(reply.delay, call.callers.patience)
    return calls
