"""What is wrong now, worst first, each in a sentence with its next step."""

from collections.abc import Mapping

from proxy.telemetry.flights import Flights
from proxy.telemetry.state import ProxyState
from proxy.telemetry.troubles import callers, process, stores, upstreams
from proxy.telemetry.troubles.trouble import Level, Trouble


async def troubles(
    state: ProxyState, flights: Mapping[str, Flights], with_paths: bool
) -> list[Trouble]:
    """Within a level, causes come before what follows from them."""
    found = [
        *process.rehearsals(state),
        *upstreams.troubles(state),
        *await upstreams.open_breakers(state, with_paths),
        *stores.troubles(state),
        *callers.overdue(flights, with_paths, state.loop.time()),
        *await callers.harmed(state, with_paths),
        *await callers.held(state),
        *process.troubles(state),
    ]
    return sorted(found, key=lambda each: list(Level).index(each.level))
