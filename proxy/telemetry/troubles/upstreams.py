"""Which address or prefix is failing, and since when."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from proxy.engine.upstream.addresses import Addresses
from proxy.telemetry.addresses import Standing, standing_of
from proxy.telemetry.state import ProxyState
from proxy.telemetry.troubles.trouble import Level, Trouble, listed, on_routes
from proxy.telemetry.turns import in_turns

SICK = "Look at that replica. It comes back by itself once it works."


def troubles(state: ProxyState) -> Iterator[Trouble]:
    for upstream in (*state.upstreams.values(), *state.tcp_upstreams()):
        yield from _addresses(upstream, state.loop.time())
        if names := [url.address.host for url, x in upstream.names.items() if x.failing]:
            text = f"Lookups of {listed('the name', 'the names', names)} fail."
            advice = "Check the name and DNS. Any earlier answer stays in use."
            yield Trouble(Level.WARNING, text, advice)


def _addresses(upstream: Addresses[Any], now: float) -> Iterator[Trouble]:
    standings = {each: standing_of(upstream, each, now) for each in upstream.replicas}
    alike = defaultdict[Standing, list[str]](list)
    for replica, standing in standings.items():
        if standing.since is not None:
            alike[standing._replace(since=None)].append(str(replica.address))
    none_works = all(each.since is not None for each in standings.values())
    for standing, names in alike.items():
        since = min(x.since or now for x in standings.values() if x[:2] == standing[:2])
        where = f"{listed('address', 'addresses', names)} {'is' if len(names) == 1 else 'are'}"
        text = f"Upstream {upstream.name}: {where} {_state(standing)}."
        if none_works:
            advice = "Check that it runs, and that its address is right and can be reached."
            yield Trouble(Level.FAILING, text, advice, since, why="No address works.")
        else:
            yield Trouble(Level.WARNING, text, SICK, since, why="The others carry the load.")


def _state(standing: Standing) -> str:
    state = "down" if standing.state == "down" else "left out"
    return f"{state} ({standing.cause})"


async def open_breakers(state: ProxyState, with_paths: bool) -> list[Trouble]:
    """A breaker that is open only for a closed port has its address's trouble."""
    found = defaultdict[str, dict[str, float]](dict)  # by prefix, and then by route
    async for name, route in in_turns(state.routes_with_callers().items()):
        if (breaker := route.gate.breaker) is None or not breaker.machine.streaks.open_now:
            continue
        for streak in breaker.machine.streaks.table.values():
            if streak.opening is not None:
                began = found[_requests(streak.opening.prefix, with_paths)]
                began[name] = min(streak.began, began.get(name, streak.began))
    return [_open_breaker(requests, began) for requests, began in found.items()]


def _open_breaker(requests: str, began: Mapping[str, float]) -> Trouble:
    text = f"{on_routes([*began])}, {requests} keep failing, so the breaker is open."
    advice = "Mend the upstream. Callers are held for breaker.max_wait, and then fail at once."
    return Trouble(Level.FAILING, text, advice, min(began.values()), routes=[*began])


def _requests(prefix: str, with_paths: bool) -> str:
    if not prefix:
        return "the requests of other proxies in the fleet"
    if prefix == "/":
        return "requests"
    return f"requests to {prefix[:100]}" if with_paths else "requests to some paths"
