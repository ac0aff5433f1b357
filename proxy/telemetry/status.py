"""The document behind `/status`, the status page and `retry-proxy status`."""

import json
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from heapq import nlargest
from typing import Any, NamedTuple

from proxy import __version__
from proxy.engine.route import Route
from proxy.engine.upstream.addresses import Addresses
from proxy.policy.durations import format_rate
from proxy.telemetry.addresses import standing_of
from proxy.telemetry.flights import Flights
from proxy.telemetry.history import STEP, STEPS
from proxy.telemetry.observer import RouteObserver
from proxy.telemetry.recent import Entry, listing
from proxy.telemetry.state import (
    Live,
    ProxyState,
    TcpCounts,
    budget_left,
    hedge_after,
    rate_limit,
    waiting,
)
from proxy.telemetry.troubles import troubles
from proxy.telemetry.troubles.trouble import Trouble
from proxy.telemetry.turns import in_turns

MOST_CHARTED = 24  # of the proxy's own choice, and as many again that are asked for
MOST_TROUBLES = 100

Document = dict[str, Any]


class Question(NamedTuple):
    with_paths: bool
    path: str  # list only the requests whose paths contain this
    charts: Sequence[str] | None  # the routes to chart in any case; None for no charts at all


async def status_text(state: ProxyState, question: Question) -> Iterator[bytes]:
    """JSON, a route at a time. A reload meanwhile does not change which routes it lists."""
    flights = state.flights()
    routes = state.live_routes(flights)
    charted = set() if question.charts is None else await _charted(routes, question.charts)
    head = await _all_but_routes(state, flights, question)

    def parts() -> Iterator[bytes]:
        yield json.dumps(head).encode().removesuffix(b"}") + b', "routes": ['
        for index, each in enumerate(routes):
            document = _route(*each)
            if each.route.name in charted:
                document["history"] = each.observer.history.series()
            yield b", " * bool(index) + json.dumps(document).encode()
        yield b"]}\n"

    return parts()


async def _all_but_routes(
    state: ProxyState, flights: Mapping[str, Flights], question: Question
) -> Document:
    fleet, with_paths = state.fleet, question.with_paths
    recent = await state.totals.recent()
    worst = (await troubles(state, flights, with_paths))[:MOST_TROUBLES]
    since_start, now = await state.totals.since_start(), state.loop.time()
    overdue = [one for each in flights.values() for one in each.overdue]
    all_flights = Flights(
        sum(each.total for each in flights.values()),
        max((each.oldest for each in flights.values()), default=0),
        sum(each.gave_up for each in flights.values()),
        overdue,
    )
    return {
        "ready": state.ready,
        "version": __version__,
        "time": round(time.time(), 3),
        "uptime": round(time.time() - state.started_at, 1),
        "paths": with_paths,
        "troubles": [_trouble(each, now) for each in worst],
        "totals": {
            "recent": _as_callers_saw(recent, all_flights),
            "since_start": _as_callers_saw(since_start, all_flights),
            "in_flight": _flights(all_flights),
        },
        "requests": [
            _request(each, now, with_paths)
            for each in listing(state.recent, overdue, question.path, now)
        ],
        "policy": {
            "version": state.policy_version,
            "age": round(time.time() - state.loaded_at, 1),
            "reloads": state.reloads,
            "error": state.reload_error,
            "needs_restart": state.needs_restart,
        },
        "fleet": fleet and {"connected": fleet.joined, "size": fleet.size, "error": fleet.error},
        "window": {"step": STEP, "steps": STEPS, "age": _age(state.stepped_at, now)},
        "upstreams": [
            *(_upstream(x, len(x.connections.queue), now) for x in state.upstreams.values()),
            *(_upstream(each, 0, now) for each in state.tcp_upstreams()),
        ],
        "tcp": [_tcp(each) for each in state.tcp],
        "deliveries": [{"route": name, **asdict(each)} for name, each in state.backlogs().items()],
        "deliveries_age": state.store.age if state.store and not state.store.works else None,
        "limits": {key: {"used": x.used, "limit": x.limit} for key, x in state.quotas().items()},
        "unrouted": state.unrouted.total(),
        "log_lines_dropped": sum(state.sink.dropped.values()),
    }


def _route(route: Route, observer: RouteObserver, flights: Flights) -> Document:
    tally, history, breaker = observer.tally, observer.history, route.gate.breaker
    budget = route.budget
    return {
        "name": route.name,
        "upstream": route.settings.upstream,
        "requests": tally.requests,
        "outcomes": tally.outcomes,
        "gave_up": tally.gave_up + flights.gave_up,
        "in_flight": _flights(flights),
        "retries": tally.retries,
        "stops": tally.stops,
        "hedges": tally.hedges,
        "hedge_after": hedge_after(route),
        "breaker": breaker
        and {"state": breaker.state, "openings": breaker.machine.streaks.openings},
        "waiting": waiting(route),
        "budget": budget and {"left": budget_left(route), "burst": budget.settings.burst},
        "rate_limit": rate_limit(route),
        "rate_limit_text": _rate(route),
        "inject": route.policy.inject and str(route.policy.inject),
        "recent": _as_callers_saw(history.counts(), flights) | history.latency(),
    }


def _as_callers_saw(counts: Mapping[str, int], flights: Flights) -> Document:
    """A caller who has gone has failed already, however long its request stays in flight."""
    seen = dict(counts)
    for key in ("requests", "caller_left", "gave_up"):
        seen[key] += flights.gave_up
    left_when_answered = seen["caller_left"] - seen["gave_up"]
    return seen | {
        "callers": seen["requests"] - seen["refused"],
        "succeeded": seen["ok"] + seen["saved"] + left_when_answered,
    }


def _flights(flights: Flights) -> Document:
    return {
        "requests": flights.total,
        "oldest_age": round(flights.oldest, 3),
        "overdue": len(flights.overdue),
        "gave_up": flights.gave_up,
    }


def _rate(route: Route) -> str | None:
    if (per_second := rate_limit(route)) is None:
        return None
    if route.policy.rate_limit and route.policy.rate_limit.per_second:
        return format_rate(per_second)
    return f"{float(f'{per_second:.2g}'):g}/s, as learnt"


async def _charted(routes: Sequence[Live], asked_for: Sequence[str]) -> set[str]:
    """Those in trouble, and then the busiest. Whoever names its charts gets no more busy ones."""
    interest = {each.route.name: _interest(each) async for each in in_turns(routes)}
    chosen = nlargest(MOST_CHARTED, interest, interest.__getitem__)
    kept = [each for each in asked_for if each in interest][: 2 * MOST_CHARTED]
    if len(routes) > MOST_CHARTED:
        chosen = [each for each in chosen if (interest[each][0] if kept else any(interest[each]))]
    return {*chosen, *kept}


def _interest(live: Live) -> tuple[bool, int]:
    """Whether it is in trouble, and how busy it is."""
    breaker, counts = live.route.gate.breaker, live.observer.history.counts()
    is_open = breaker is not None and breaker.state != "closed"
    harmed = counts["failed"] or counts["gave_up"] or live.flights.overdue
    return bool(is_open or harmed), counts["requests"]


def _trouble(trouble: Trouble, now: float) -> Document:
    ages = {"age": _age(trouble.since, now), "latest_age": _age(trouble.latest, now)}
    keys = "level", "text", "why", "advice", "quote", "command"
    return (
        {key: getattr(trouble, key) for key in keys}
        | ages
        | {"routes": trouble.routes[:MOST_CHARTED]}
    )


def _request(entry: Entry, now: float, with_paths: bool) -> Document:
    return {
        "age": _age(entry.at, now),
        "route": entry.kind.route,
        "method": entry.method,
        "path": entry.path if with_paths else None,
        "outcome": entry.kind.outcome,
        "status": entry.status,
        "seconds": entry.seconds and round(entry.seconds, 3),
        "attempts": entry.attempts,
        "results": entry.results,
        "times": entry.times,
        "first_age": _age(entry.first_at, now) if entry.times > 1 else None,
        **entry.kind.why._asdict(),
    }


def _tcp(port: TcpCounts) -> Document:
    return {
        "listen": str(port.listen),
        "upstream": port.upstream.name,
        "open": port.open,
        "waiting": port.waiting,
        "outcomes": port.outcomes,
    }


def _upstream(upstream: Addresses[Any], queued: int, now: float) -> Document:
    addresses = []
    for replica in upstream.replicas:
        opened, idle = replica.endpoint.connections
        standing = standing_of(upstream, replica, now)
        addresses.append(
            {
                "address": str(replica.address),
                "state": standing.state,
                "age": _age(standing.since, now),
                "down": standing.cause if standing.state == "down" else None,
                "left_out": upstream.why_left_out(replica),
                "failures": replica.failures,
                "last_failure": replica.last_failure,
                "open": opened,
                "idle": idle,
            }
        )
    return {
        "name": upstream.name,
        "waiting": queued,
        "failing_lookups": [url.address.host for url, x in upstream.names.items() if x.failing],
        "addresses": addresses,
    }


def _age(moment: float | None, now: float) -> float | None:
    return None if moment is None else round(now - moment, 3)
