"""What callers are meeting. Routes that suffer for one reason share a trouble."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from proxy.engine.record import Outcome, Unanswered
from proxy.policy.breaker.marks import common_path
from proxy.policy.outcome import Line
from proxy.telemetry.flights import Flights
from proxy.telemetry.history import WINDOW
from proxy.telemetry.observer import RouteObserver
from proxy.telemetry.reasons import LINES, Why
from proxy.telemetry.recent import GAVE_UP_OUTCOME, Entry, in_flight
from proxy.telemetry.state import ProxyState, own_connections, waiting
from proxy.telemetry.troubles.trouble import Level, Trouble, counted, on_routes
from proxy.telemetry.turns import in_turns

ONGOING_FOR = 30.0  # since the latest failure
NOTED_SHARE = 0.05  # of callers who had to be saved
PERIOD = f"in the last {WINDOW // 60} min"


class Harm(NamedTuple):
    outcomes: tuple[str, ...]
    verb: str
    level: Level  # while it goes on
    afterwards: Level


HARMS = (
    Harm((Outcome.FAILED, GAVE_UP_OUTCOME), "failed", Level.FAILING, Level.WARNING),
    Harm((Outcome.FALLBACK,), "got a fallback", Level.WARNING, Level.NOTE),
    Harm((Outcome.SAVED,), "met a fault that was hidden", Level.NOTE, Level.NOTE),
)


class Harmed(NamedTuple):
    callers: int
    of: int
    route: str
    failing_since: float
    entries: Sequence[Entry]


def overdue(flights: Mapping[str, Flights], with_paths: bool, now: float) -> Iterator[Trouble]:
    by_reason = defaultdict[Why, list[Unanswered]](list)
    for late in filter(None, (each.overdue for each in flights.values())):
        oldest = min(late, key=lambda each: (not each.given_up, each.since))
        by_reason[in_flight(oldest, now).kind.why] += late
    for reason, some in sorted(by_reason.items(), key=lambda each: -len(each[1])):
        routes = [name for name, _ in Counter(each.route for each in some).most_common()]
        where = _under([each.request.path for each in some]) if with_paths else ""
        count = counted(len(some), "request is", "requests are")
        text = f"{on_routes(routes)}, {count} in flight with no answer{where}"
        if gone := sum(each.given_up for each in some):
            text += f", and {counted(gone, 'caller has', 'callers have')} gone"
        level, since = Level.FAILING if gone else Level.WARNING, min(x.since for x in some)
        yield Trouble(level, f"{text}.", reason.advice, since, why=reason.reason, routes=routes)


async def harmed(state: ProxyState, with_paths: bool) -> list[Trouble]:
    now, observers, by_route = state.loop.time(), state.observers, defaultdict(list)
    for entry in state.recent:
        if now - entry.ended_at < WINDOW and entry.kind.route in observers:
            by_route[entry.kind.route or ""].append(entry)
    return [
        _harm(harm, reason, some, with_paths, now)
        for harm in HARMS
        for reason, some in await _by_reason(harm, by_route, observers)
    ]


async def _by_reason(
    harm: Harm, by_route: Mapping[str, Sequence[Entry]], observers: Mapping[str, RouteObserver]
) -> list[tuple[Why, list[Harmed]]]:
    """Each route goes under its commonest reason. What harms most callers comes first."""
    groups = defaultdict(list)
    async for route, entries in in_turns(by_route.items()):
        if not (entries := [each for each in entries if each.kind.outcome in harm.outcomes]):
            continue
        counts, reasons = observers[route].history.counts(), Counter[Why]()
        callers, of = sum(counts[each] for each in harm.outcomes), counts["requests"]
        if not callers or (harm.level is Level.NOTE and callers < NOTED_SHARE * of):
            continue
        for entry in entries:
            reasons[entry.kind.why] += entry.times
        since = observers[route].tally.failing_since
        groups[reasons.most_common(1)[0][0]].append(Harmed(callers, of, route, since, entries))
    return sorted(groups.items(), key=lambda group: -sum(each.callers for each in group[1]))


def _harm(harm: Harm, reason: Why, some: list[Harmed], with_paths: bool, now: float) -> Trouble:
    routes = [each.route for each in sorted(some, key=lambda each: -each.callers)]
    entries = [entry for each in some for entry in each.entries]
    callers, of = sum(each.callers for each in some), sum(each.of for each in some)
    where = _under([each.path or "" for each in entries]) if with_paths else ""
    mostly = "Mostly: " if any(each.kind.why != reason for each in entries) else ""
    text = f"{callers:,} of {counted(of, 'caller')} {harm.verb} {PERIOD}{where}"
    latest, since = max(each.ended_at for each in entries), None
    if harm.level is Level.FAILING:
        since = min(each.failing_since for each in some)
    level = harm.level if now - latest < ONGOING_FOR else harm.afterwards
    text, why = f"{on_routes(routes)}, {text}.", mostly + reason.reason
    return Trouble(level, text, reason.advice, since, latest, why, routes=routes)


async def held(state: ProxyState) -> list[Trouble]:
    lines: dict[Line, Counter[str]] = {each: Counter() for each in Line}
    async for name, route in in_turns(state.routes_with_callers().items()):
        for line, count in waiting(route).items():
            if count:
                lines[line][name] = count
    for name, upstream in state.upstreams.items():
        if (slots := own_connections(upstream)) and slots.queue:
            lines[Line.CONNECTIONS][name] = len(slots.queue)
    return [_held_in(line, counts) for line, counts in lines.items() if counts]


def _held_in(line: Line, counts: Counter[str]) -> Trouble:
    names = [name for name, _ in counts.most_common()]
    routes = [] if line is Line.CONNECTIONS else names
    where = on_routes(routes) if routes else f"For upstream {', '.join(names)}"
    who = counted(counts.total(), "caller is", "callers are")
    text = f"{where}, {who} held by {LINES[line].reason}."
    return Trouble(Level.WARNING, text, LINES[line].advice, routes=routes)


def _under(paths: Sequence[str]) -> str:
    prefix = common_path(paths)
    return "" if prefix == "/" else f", at {prefix[:100]}"
