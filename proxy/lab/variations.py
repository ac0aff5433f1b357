"""Applies the user's options to a scenario, and refuses a run that would mislead or not end."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from proxy.lab.contenders import CannotSimulate
from proxy.lab.scenarios import Scenario
from proxy.policy.durations import format_duration

MOST_REQUESTS = 2_000_000  # each is kept in memory
MOST_STEPS = 400_000


def vary(usual: Scenario, options: Mapping[str, Any]) -> Scenario:
    """`options` holds a scenario's fields, and None or nothing for those that stay."""
    given = {key: value for key, value in options.items() if value not in (None, ())}
    scenario = replace(usual, **given)
    if scenario.closed and "share" in given:
        raise CannotSimulate(f"--share does not apply to {usual.name}, whose port is closed")
    if usual.crowd and "sidecars" not in given:
        scenario = replace(scenario, sidecars=scenario.crowd)
    if scenario.length is not None and "seconds" not in given:
        # A longer fault makes a longer run, so that the recovery still shows.
        recovery = usual.seconds - usual.end if usual.length else 2
        scenario = replace(scenario, seconds=max(usual.seconds, scenario.end + recovery))
    if scenario.start >= scenario.seconds:
        raise CannotSimulate(
            f"the fault starts at {format_duration(scenario.start)}, when the run is over; "
            "raise --duration or lower --fault-start"
        )
    if scenario.length is None and scenario.start:
        scenario = replace(scenario, length=scenario.seconds - scenario.start)
    surging = min(scenario.end, scenario.seconds) - scenario.start
    requests = scenario.rate * (scenario.seconds + surging * (scenario.surge - 1))
    if requests > MOST_REQUESTS:
        raise CannotSimulate(
            f"that is {requests:,.0f} requests, and the limit is {MOST_REQUESTS:,}; "
            "lower --rate or --duration"
        )
    if (scenario.seconds + scenario.patience) / scenario.step > MOST_STEPS:
        raise CannotSimulate(f"the timeline would have over {MOST_STEPS:,} steps; raise --step")
    return scenario
