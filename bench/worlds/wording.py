"""A random world in words."""

import math

from bench.worlds.drawing import World
from proxy.lab.figures import latency
from proxy.lab.scenario import Callers, Capacity, Incident, Throughput, Workers


def describe_world(world: World) -> str:
    """One line."""
    scenario, fault = world.scenario, world.fault
    streams = scenario.callers
    rate = sum(each.rate for each in streams)
    usual = [each for each in streams if not each.name]
    parts = [f"{scenario.sidecars} x {rate / scenario.sidecars:.3g}/s"]
    if fault is None:
        parts.append("no fault")
    else:
        hit = sum(each.rate for each in streams if fault.scope.covers(each)) / rate
        parts.append(describe_incident(fault) + (f" ({hit:.0%} of calls)" if hit < 1 else ""))
    if scenario.replicas.count > 1:
        parts.append(f"{scenario.replicas.count} replicas behind a {scenario.replicas.behind}")
    if scenario.capacity:
        parts.append(describe_capacity(scenario.capacity))
    parts.append("answers " + _range([each.answer_time for each in usual]))
    parts.append("patience " + _range([each.patience for each in usual]))
    if writes := sum(each.rate for each in streams if each.methods[0] in ("POST", "PATCH")):
        parts.append(f"{writes / rate:.0%} unrepeatable")
    parts += sorted({each.name for each in streams if each.name})
    if world.attempt_timeout:
        parts.append(f"timeout {latency(world.attempt_timeout)}")
    return "; ".join(parts)


def describe_incident(incident: Incident) -> str:
    after = f" after {latency(incident.delay)}" if 0.1 < incident.delay < math.inf else ""
    text = {
        "error": f"{incident.status}{after}",
        "slow": f"{incident.factor:.1f}x slower",
        "surge": f"{incident.factor:.1f}x surge",
        "closed": "closed port",
    }.get(incident.kind, incident.kind + after)
    if incident.share < 1:
        text = f"{100 * incident.share:.2g}% {text}"
    text += f" for {latency(incident.length)}" if incident.length < math.inf else " throughout"
    scope = incident.scope
    for part in filter(None, (scope.path, scope.method, scope.tenant and f"tenant {scope.tenant}")):
        text += f" on {part}"
    return text if incident.replica is None else f"{text} at one replica"


def describe_capacity(capacity: Capacity) -> str:
    match capacity:
        case Workers(count, excess):
            return f"{count} workers, then {excess}"
        case Throughput(per_second, excess):
            return f"{per_second:.0f}/s, then {excess}"
    return f"{capacity.requests} in each {latency(capacity.window)}"


def describe_callers(callers: Callers) -> str:
    path = callers.path.replace("{tenant}", callers.tenant)
    words = ["/".join(callers.methods), path, *(f"{x}:{y}" for x, y in callers.headers)]
    return " ".join(words) + (f" ({callers.name})" if callers.name else "")


def _range(seconds: list[float]) -> str:
    return "-".join(dict.fromkeys((latency(min(seconds)), latency(max(seconds)))))
