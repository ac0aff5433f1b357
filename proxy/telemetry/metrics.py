"""`/metrics`. Labels come from the policy, a lookup or a fixed set, and never from a request."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from prometheus_client import Metric, ProcessCollector, generate_latest
from prometheus_client.registry import Collector

from proxy import __version__
from proxy.engine.upstream import Upstream
from proxy.engine.upstream.addresses import Addresses
from proxy.telemetry.addresses import standing_of
from proxy.telemetry.catalogue import CATALOGUE
from proxy.telemetry.route_metrics import OF_A_ROUTE, Sample, each_of, single
from proxy.telemetry.state import ProxyState, own_connections

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

# Series start at zero, or rate() would miss the first event. That is too dear for a huge policy,
# whose further routes appear with their first request.
MOST_IDLE_ROUTES = 100
SAMPLES_AT_ONCE = 100


@dataclass
class Family(Collector):
    metric: Metric

    def collect(self) -> list[Metric]:
        return [self.metric]


class Scrape:
    """The samples that belong to no route, which are few."""

    def __init__(self) -> None:
        self.samples: defaultdict[str, list[Sample]] = defaultdict(list)

    def put(self, name: str, value: float | None, **labels: str) -> None:
        self.samples[name] += _labelled(single(value), labels)

    def put_each(self, name: str, label: str, values: Mapping[str, float], **labels: str) -> None:
        self.samples[name] += _labelled(each_of(label, values), labels)


def render(state: ProxyState) -> Iterator[bytes]:
    scrape = Scrape()
    _process(scrape, state)
    _deliveries(scrape, state)
    _tcp(scrape, state)
    for name, upstream in state.upstreams.items():
        _upstream(scrape, upstream, name, state.loop.time())
    routes = [
        each
        for index, each in enumerate(state.live_routes(state.flights()))
        if index < MOST_IDLE_ROUTES or each.flights.total or each.tally.requests
    ]
    for name in CATALOGUE:
        samples: Iterator[Sample] = iter(scrape.samples[name])
        if read := OF_A_ROUTE.get(name):
            samples = chain.from_iterable(
                _labelled(read(each), {"route": each.route.name}) for each in routes
            )
        yield (heading := _text(name, []))
        while some := list(islice(samples, SAMPLES_AT_ONCE)):
            yield _text(name, some).removeprefix(heading)
    yield generate_latest(ProcessCollector(registry=None))


def _labelled(samples: Iterable[Sample], labels: dict[str, str]) -> list[Sample]:
    return [(suffix, labels | own, value) for suffix, own, value in samples]


def _text(name: str, samples: list[Sample]) -> bytes:
    kind, meaning = CATALOGUE[name]
    family = Metric(name.removesuffix("_total"), meaning, kind)
    for suffix, labels, value in samples:
        family.add_sample(name + suffix, labels, value)
    return generate_latest(Family(family))


def _upstream(scrape: Scrape, live: Upstream, upstream: str, now: float) -> None:
    if slots := own_connections(live):
        scrape.put("retry_pool_in_flight", slots.used, upstream=upstream)
        scrape.put("retry_pool_waiting_requests", len(slots.queue), upstream=upstream)
    _addresses(scrape, [live], upstream, now)


def _addresses(scrape: Scrape, sets: Sequence[Addresses[Any]], upstream: str, now: float) -> None:
    """URLs that differ only in scheme, user or path share addresses. A series must be unique."""
    names = {url.address.host: not x.failing for live in sets for url, x in live.names.items()}
    scrape.put_each("retry_upstream_lookup_successful", "host", names, upstream=upstream)
    left_out = {each: live.why_left_out(each) for live in sets for each in live.replicas}
    states = {x: standing_of(live, x, now).state for live in sets for x in live.replicas}
    for address in dict.fromkeys(each.address for each in left_out):
        replicas = [each for each in left_out if each.address == address]
        opened, idle = map(sum, zip(*(x.endpoint.connections for x in replicas), strict=True))
        labels = {"upstream": upstream, "address": str(address)}
        failures = sum(each.failures for each in replicas)
        known = {states[each] for each in replicas} - {"unknown"}
        scrape.put("retry_upstream_up", known != {"down"} if known else None, **labels)
        scrape.put("retry_upstream_left_out", all(map(left_out.get, replicas)), **labels)
        scrape.put("retry_upstream_address_failures_total", failures, **labels)
        scrape.put("retry_pool_connections", opened - idle, **labels, state="busy")
        scrape.put("retry_pool_connections", idle, **labels, state="idle")


def _tcp(scrape: Scrape, state: ProxyState) -> None:
    for port in state.tcp:
        labels = {"listen": str(port.listen), "upstream": port.upstream.name}
        scrape.put_each("retry_tcp_connections_total", "outcome", port.outcomes, **labels)
        scrape.put("retry_tcp_held_seconds_total", port.held_seconds, **labels)
        scrape.put("retry_tcp_open_connections", port.open, **labels)
        scrape.put("retry_tcp_waiting_connections", port.waiting, **labels)
    upstreams, now = state.tcp_upstreams(), state.loop.time()
    for name in dict.fromkeys(each.name for each in upstreams):
        _addresses(scrape, [each for each in upstreams if each.name == name], name, now)


def _deliveries(scrape: Scrape, state: ProxyState) -> None:
    for route, backlog in state.backlogs().items():
        scrape.put("retry_deliveries_waiting", backlog.waiting, route=route)
        scrape.put("retry_deliveries_oldest_age_seconds", backlog.oldest_age, route=route)
        scrape.put("retry_deliveries_dead", backlog.dead, route=route)
        scrape.put("retry_deliveries_delivered_total", backlog.delivered, route=route)
        scrape.put("retry_deliveries_orphaned", backlog.orphaned, route=route)
        scrape.put("retry_deliveries_failed_attempts_total", backlog.failed_attempts, route=route)
        scrape.put_each("retry_deliveries_attempts_total", "result", backlog.attempts, route=route)
    scrape.put("retry_key_store_up", state.keys_work() if state.keys_work else None)
    if state.store is not None:
        scrape.put("retry_deliveries_store_up", state.store.works)
        scrape.put("retry_deliveries_history_seconds", state.store.history)
        scrape.put("retry_deliveries_refused_total", state.store.refused)


def _process(scrape: Scrape, state: ProxyState) -> None:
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
    if state.fleet is not None:
        scrape.put("retry_fleet_connected", state.fleet.joined)
        scrape.put("retry_fleet_size", state.fleet.size)
    scrape.put("retry_proxy_stale_bytes", state.registry.stale.size)
    scrape.put_each("retry_proxy_log_lines_dropped_total", "reason", state.sink.dropped)
