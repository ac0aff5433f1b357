"""Troubles of the proxy itself: its policy, its fleet and its limits."""

from collections.abc import Iterator

from proxy.telemetry.state import ProxyState
from proxy.telemetry.troubles.trouble import Level, Trouble, on_routes

NEARLY_FULL = 0.9


def rehearsals(state: ProxyState) -> Iterator[Trouble]:
    """They come first, so that nobody is paged into a search for a fault that is faked."""
    for fault, routes in state.injections().items():
        text = f"{on_routes(routes)}, inject is faking faults: {fault}."
        advice = "To end the rehearsal, take inject out of the policy."
        yield Trouble(Level.REHEARSAL, text, advice, routes=routes)


def troubles(state: ProxyState) -> Iterator[Trouble]:
    if error := state.reload_error:
        text = "The last reload failed, and the previous policy is still in force."
        advice = "Mend the file. Until then a restart would fail."
        yield Trouble(Level.WARNING, text, advice, quote=error)
    if state.needs_restart:
        text = f"A restart is needed for: {', '.join(state.needs_restart)}."
        yield Trouble(Level.WARNING, text, "Restart the proxy. The rest of the policy is in force.")
    if state.fleet is not None and state.fleet.error:
        text = "The fleet's server cannot be used, so this proxy works alone."
        advice = "Look at that server. The proxy rejoins by itself."
        yield Trouble(Level.WARNING, text, advice, quote=state.fleet.error)
    # Stale responses fill spare memory, and give way.
    spare = {"buffer_memory": state.registry.stale.size}
    for name, quota in state.quotas().items():
        if (
            quota.limit
            and (share := (quota.used - spare.get(name, 0)) / quota.limit) >= NEARLY_FULL
        ):
            advice = f"If the upstream is not just slow, raise limits.{name}."
            yield Trouble(
                Level.WARNING, f"The proxy has used {share:.0%} of limits.{name}.", advice
            )
