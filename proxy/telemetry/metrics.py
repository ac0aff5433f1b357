"""`/metrics`. Labels come from the policy, a lookup or a fixed set, and never from a request."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Any

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

from proxy import __version__
from proxy.engine.route import Route
from proxy.engine.upstream import Upstream
from proxy.engine.upstream.addresses import Addresses
from proxy.policy.outcome import Fault, Stop
from proxy.telemetry.catalogue import CATALOGUE
from proxy.telemetry.state import State, budget_left, hedge_after, rate_limit, waiting
from proxy.telemetry.tally import STATUS_CLASSES, Histogram, Tally

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
BREAKER_STATES = ("closed", "open", "releasing")

# Series start at zero, or rate() would miss the first event. That is too dear for a huge policy,
# whose further routes appear with their first request.
MOST_IDLE_ROUTES = 100
ROUTES_AT_ONCE = 4


@dataclass
class Family(Collector):
    metric: Metric

    def collect(self) -> list[Metric]:
        return [self.metric]


class Scrape:
    """Samples turn into text a few routes at a time, as objects take ten times the memory."""

    def __init__(self) -> None:
        self.families = {
            name: Metric(name.removesuffix("_total"), meaning, kind)
            for name, (kind, meaning) in CATALOGUE.items()
        }
        self._texts = {name: [generate_latest(Family(x))] for name, x in self.families.items()}

    def condense(self) -> None:
        for name, family in self.families.items():
            if family.samples:
                texts = self._texts[name]
                texts.append(generate_latest(Family(family)).removeprefix(texts[0]))
                family.samples.clear()

    def text(self) -> bytes:
        self.condense()
        process = generate_latest(ProcessCollector(registry=None))
        return b"".join([*chain.from_iterable(self._texts.values()), process])

    def put(self, name: str, value: float | None, **labels: str) -> None:
        if value is not None:
            self.families[name].add_sample(name, labels, value)

    def put_each(self, name: str, label: str, values: Mapping[str, float], **labels: str) -> None:
        for key, value in values.items():
            self.put(name, value, **labels, **{label: str(key)})

    def put_histogram(self, name: str, histogram: Histogram, **labels: str) -> None:
        family, bounds = self.families[name], (*histogram.bounds, float("inf"))
        for bound, count in zip(bounds, accumulate(histogram.counts), strict=True):
            family.add_sample(f"{name}_bucket", {**labels, "le": floatToGoString(bound)}, count)  # type: ignore[no-untyped-call]
        family.add_sample(f"{name}_count", labels, sum(histogram.counts))
        family.add_sample(f"{name}_sum", labels, histogram.sum)


async def render(state: State) -> bytes:
    scrape = Scrape()
    _process(scrape, state)
    _deliveries(scrape, state)
    _tcp(scrape, state)
    for name, upstream in state.upstreams.items():
        _upstream(scrape, upstream, name)
    routes = [(route, state.observers[name].tally) for name, route in state.routes.items()]
    for index, (route, tally) in enumerate(routes, 1):
        if index <= MOST_IDLE_ROUTES or tally.requests:
            _counts(scrape, route, tally)
            _protection(scrape, route)
        if index % ROUTES_AT_ONCE == 0:
            scrape.condense()
            await asyncio.sleep(0)  # traffic goes on meanwhile
    return scrape.text()


def _counts(scrape: Scrape, live: Route, tally: Tally) -> None:
    route, retry = live.name, live.policy.retry
    statuses = map(str, sorted(retry.statuses | retry.unprocessed_statuses))
    faults = (fault.name.lower() for fault in Fault if fault.kind in retry.errors)
    causes = dict.fromkeys((*statuses, *faults), 0)
    stops = dict.fromkeys(map(str, Stop), 0)
    classes = {f"{each}xx": tally.by_status_class[each] for each in STATUS_CLASSES}
    outcomes = {str(outcome): count for outcome, count in tally.outcomes.items()}

    scrape.put_each("retry_requests_total", "outcome", outcomes, route=route)
    scrape.put_each("retry_responses_total", "class", classes, route=route)
    scrape.put_histogram("retry_request_duration_seconds", tally.durations, route=route)
    scrape.put_each("retry_attempts_total", "cause", causes | tally.retries, route=route)
    scrape.put_histogram("retry_delay_seconds", tally.delays, route=route)
    scrape.put_each("retry_retried_requests_total", "result", tally.retried, route=route)
    scrape.put_each("retry_stops_total", "reason", stops | tally.stops, route=route)
    scrape.put("retry_upstream_requests_total", tally.sent, route=route)
    scrape.put_each("retry_upstream_failures_total", "cause", causes | tally.failures, route=route)
    scrape.put("retry_held_requests_total", tally.held, route=route)
    scrape.put("retry_held_seconds_total", tally.held_seconds, route=route)
    scrape.put("retry_unknown_outcomes_total", tally.unknown_outcomes, route=route)
    scrape.put("retry_bodies_not_kept_total", tally.bodies_not_kept, route=route)
    if live.hedging is not None:
        scrape.put_each("retry_hedges_total", "result", tally.hedges, route=route)


def _protection(scrape: Scrape, live: Route) -> None:
    route, breaker, bulkhead = live.name, live.gate.breaker, live.gate.bulkhead
    scrape.put_each("retry_waiting_requests", "line", waiting(live), route=route)
    scrape.put("retry_budget_tokens", budget_left(live), route=route)
    scrape.put("retry_rate_limit_per_second", rate_limit(live), route=route)
    scrape.put("retry_hedge_after_seconds", hedge_after(live), route=route)
    if live.budget is not None:
        scrape.put("retry_budget_max_tokens", live.budget.settings.burst, route=route)
    if breaker is not None:
        states = {state: state == breaker.state for state in BREAKER_STATES}
        scrape.put_each("retry_breaker_state", "state", states, route=route)
        scrape.put("retry_breaker_openings_total", breaker.machine.streaks.openings, route=route)
    if bulkhead is not None:
        scrape.put("retry_bulkhead_in_flight", bulkhead.used, route=route)


def _upstream(scrape: Scrape, live: Upstream, upstream: str) -> None:
    scrape.put("retry_pool_in_flight", live.connections.used, upstream=upstream)
    scrape.put("retry_pool_waiting_requests", len(live.connections.queue), upstream=upstream)
    _addresses(scrape, [live], upstream)


def _addresses(scrape: Scrape, sets: Sequence[Addresses[Any]], upstream: str) -> None:
    """URLs that differ only in scheme, user or path share addresses. A series must be unique."""
    names = {url.address.host: not x.failing for live in sets for url, x in live.names.items()}
    scrape.put_each("retry_upstream_lookup_successful", "host", names, upstream=upstream)
    left_out = {each: live.why_left_out(each) for live in sets for each in live.replicas}
    for address in dict.fromkeys(each.address for each in left_out):
        replicas = [each for each in left_out if each.address == address]
        opened, idle = map(sum, zip(*(x.endpoint.connections for x in replicas), strict=True))
        labels = {"upstream": upstream, "address": str(address)}
        failures = sum(each.failures for each in replicas)
        scrape.put("retry_upstream_up", not all(each.down for each in replicas), **labels)
        scrape.put("retry_upstream_left_out", all(map(left_out.get, replicas)), **labels)
        scrape.put("retry_upstream_address_failures_total", failures, **labels)
        scrape.put("retry_pool_connections", opened - idle, **labels, state="busy")
        scrape.put("retry_pool_connections", idle, **labels, state="idle")


def _tcp(scrape: Scrape, state: State) -> None:
    for port in state.tcp:
        labels = {"listen": str(port.listen), "upstream": port.upstream.name}
        scrape.put_each("retry_tcp_connections_total", "outcome", port.outcomes, **labels)
        scrape.put("retry_tcp_held_seconds_total", port.held_seconds, **labels)
        scrape.put("retry_tcp_open_connections", port.open, **labels)
        scrape.put("retry_tcp_waiting_connections", port.waiting, **labels)
    upstreams = state.tcp_upstreams()
    for name in dict.fromkeys(each.name for each in upstreams):
        _addresses(scrape, [each for each in upstreams if each.name == name], name)


def _deliveries(scrape: Scrape, state: State) -> None:
    for route, backlog in state.backlogs().items():
        scrape.put("retry_deliveries_waiting", backlog.waiting, route=route)
        scrape.put("retry_deliveries_oldest_age_seconds", backlog.oldest_age, route=route)
        scrape.put("retry_deliveries_dead", backlog.dead, route=route)
        scrape.put("retry_deliveries_delivered_total", backlog.delivered, route=route)
        scrape.put("retry_deliveries_orphaned", backlog.orphaned, route=route)


def _process(scrape: Scrape, state: State) -> None:
    quotas = state.registry.quotas
    unrouted = {"400": 0, "404": 0} | {str(status): n for status, n in state.unrouted.items()}
    scrape.put("retry_proxy_info", 1, version=__version__, policy=state.policy_version or "")
    scrape.put("retry_proxy_ready", state.ready)
    scrape.put_each("retry_proxy_reloads_total", "result", state.reloads)
    scrape.put("retry_proxy_last_reload_successful", state.reload_error is None)
    scrape.put("retry_proxy_restart_needed", bool(state.needs_restart))
    scrape.put_each("retry_proxy_unrouted_requests_total", "status", unrouted)
    scrape.put("retry_proxy_waiting_requests", quotas.waiting.used)
    scrape.put("retry_proxy_waiting_requests_limit", quotas.waiting.limit)
    for store, quota in (("memory", quotas.memory), ("disk", quotas.disk)):
        scrape.put("retry_proxy_buffer_bytes", quota.used, store=store)
        scrape.put("retry_proxy_buffer_limit_bytes", quota.limit, store=store)
    scrape.put("retry_proxy_stale_bytes", state.registry.stale.size)
    scrape.put_each("retry_proxy_log_lines_dropped_total", "reason", state.sink.dropped)
