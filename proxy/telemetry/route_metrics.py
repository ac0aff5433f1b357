"""How each metric of a route is read, so that a scrape can go through them one at a time."""

from collections.abc import Callable, Iterable, Mapping
from itertools import accumulate
from math import nan
from typing import Any

from prometheus_client.utils import floatToGoString

from proxy.engine.record import Repeat
from proxy.engine.route import Route
from proxy.policy.outcome import Fault, Stop
from proxy.telemetry.durations import Histogram
from proxy.telemetry.state import Live, budget_left, hedge_after, rate_limit, waiting
from proxy.telemetry.tally import STATUS_CLASSES

Sample = tuple[str, dict[str, str], float]  # what follows the metric's name, labels, and the value

BREAKER_STATES = ("closed", "open", "releasing")
QUANTILES = {"p50": "0.5", "p99": "0.99", "peak": "1"}


def single(value: float | None) -> list[Sample]:
    return [] if value is None else [("", {}, value)]


def each_of(label: str, values: Mapping[Any, float]) -> list[Sample]:
    return [("", {label: str(key)}, value) for key, value in values.items()]


def _histogram(histogram: Histogram) -> list[Sample]:
    bounds = map(floatToGoString, (*histogram.bounds, float("inf")))
    counts = zip(bounds, accumulate(histogram.counts), strict=True)
    buckets = [("_bucket", {"le": bound}, count) for bound, count in counts]
    return [*buckets, ("_count", {}, sum(histogram.counts)), ("_sum", {}, histogram.sum)]


def _quantiles(latency: Mapping[str, float | None]) -> list[Sample]:
    """With no request they are NaN, as a summary's are."""
    return each_of(
        "share", {QUANTILES[name]: nan if x is None else x for name, x in latency.items()}
    )


def _by_cause(route: Route, counts: dict[str, int]) -> list[Sample]:
    retry = route.policy.retry
    statuses = map(str, sorted(retry.statuses | retry.unprocessed_statuses))
    faults = (fault.name.lower() for fault in Fault if fault.kind in retry.errors)
    return each_of("cause", dict.fromkeys((*statuses, *faults), 0) | counts)


def _breaker_state(route: Route) -> list[Sample]:
    if (breaker := route.gate.breaker) is None:
        return []
    return each_of("state", {state: state == breaker.state for state in BREAKER_STATES})


OF_A_ROUTE: dict[str, Callable[[Live], Iterable[Sample]]] = {
    "retry_requests_total": lambda x: each_of(
        "outcome", {str(outcome): count for outcome, count in x.tally.outcomes.items()}
    ),
    "retry_callers_gave_up_total": lambda x: single(x.tally.gave_up),
    "retry_responses_total": lambda x: each_of(
        "class", {f"{each}xx": x.tally.by_status_class[each] for each in STATUS_CLASSES}
    ),
    "retry_request_duration_seconds": lambda x: _histogram(x.tally.durations.histogram()),
    "retry_recent_duration_seconds": lambda x: _quantiles(x.observer.history.latency()),
    "retry_in_flight_requests": lambda x: single(x.flights.total),
    "retry_in_flight_oldest_age_seconds": lambda x: single(x.flights.oldest),
    "retry_overdue_requests": lambda x: single(len(x.flights.overdue)),
    "retry_attempts_total": lambda x: _by_cause(x.route, x.tally.retries),
    "retry_delay_seconds": lambda x: _histogram(x.tally.delays),
    "retry_retried_requests_total": lambda x: each_of("result", x.tally.retried),
    "retry_stops_total": lambda x: each_of(
        "reason", dict.fromkeys(map(str, Stop), 0) | x.tally.stops
    ),
    "retry_upstream_requests_total": lambda x: single(x.tally.sent),
    "retry_upstream_failures_total": lambda x: _by_cause(x.route, x.tally.failures),
    "retry_held_requests_total": lambda x: single(x.tally.held),
    "retry_held_seconds_total": lambda x: single(x.tally.held_seconds),
    "retry_unknown_outcomes_total": lambda x: single(x.tally.unknown_outcomes),
    "retry_bodies_not_kept_total": lambda x: single(x.tally.bodies_not_kept),
    "retry_repeated_keys_total": lambda x: each_of(
        "found",
        dict.fromkeys(map(str, Repeat), 0) | x.tally.repeats if x.route.policy.deduplicate else {},
    ),
    "retry_hedges_total": lambda x: each_of("result", x.tally.hedges if x.route.hedging else {}),
    "retry_injected_attempts_total": lambda x: single(
        x.tally.injected if x.tally.injected or x.route.policy.inject else None
    ),
    "retry_inject_on": lambda x: single(1 if x.route.policy.inject else None),
    "retry_waiting_requests": lambda x: each_of("line", waiting(x.route)),
    "retry_budget_tokens": lambda x: single(budget_left(x.route)),
    "retry_budget_max_tokens": lambda x: single(
        x.route.budget.settings.burst if x.route.budget else None
    ),
    "retry_rate_limit_per_second": lambda x: single(rate_limit(x.route)),
    "retry_hedge_after_seconds": lambda x: single(hedge_after(x.route)),
    "retry_breaker_state": lambda x: _breaker_state(x.route),
    "retry_breaker_openings_total": lambda x: single(
        x.route.gate.breaker.machine.streaks.openings if x.route.gate.breaker else None
    ),
    "retry_bulkhead_in_flight": lambda x: single(
        x.route.gate.bulkhead.used if x.route.gate.bulkhead else None
    ),
}
