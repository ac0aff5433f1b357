"""Stores that fail or are full, deliveries that do not arrive, and dead letters."""

import shlex
from collections.abc import Iterator

from proxy.engine.backlog import Backlog
from proxy.policy import stores
from proxy.policy.durations import format_duration
from proxy.policy.settings import ENDPOINTS_ROUTE
from proxy.telemetry.state import ProxyState
from proxy.telemetry.troubles.trouble import Level, Trouble, counted

DEATHS = {
    "refused": "the receiver gave a status in give_up_on",
    "expired": "their time ran out",
    "damaged": "the stored request failed its checksum",
    "deleted": "their endpoint was deleted",
}
MOST_DEATHS_NAMED = 2


def troubles(state: ProxyState) -> Iterator[Trouble]:
    if state.keys_work is not None and state.keys_work() is False:
        text = "A store of deduplicate does not answer, so writes with a key get 503."
        yield Trouble(Level.FAILING, text, 'The log\'s line "key store failed" says why.')
    if (store := state.store) is None:
        return
    if not store.works:
        text = "The delivery store does not answer, so new deliveries get 503."
        yield Trouble(Level.FAILING, text, 'The log\'s line "delivery store failing" says why.')
    elif store.refusal:
        advice = "Raise deliveries.max_size, free the disk, or drop a dead receiver's deliveries."
        text = f"New deliveries get 503. {store.refusal}"
        yield Trouble(Level.FAILING, text, advice, command=_command(state, "list"))
    for route, backlog in store.backlogs.items():
        yield from _backlog(state, route, backlog)


def _backlog(state: ProxyState, route: str, backlog: Backlog) -> Iterator[Trouble]:
    # Some customer's endpoint is always down.
    level = Level.NOTE if route == ENDPOINTS_ROUTE else Level.WARNING
    if backlog.dead:
        text = f"Route {route} has {counted(backlog.dead, 'dead letter')}."
        advice = "They are not sent again by themselves. Mend the cause, and then run this:"
        command = _command(state, "retry", "--dead", f"--route={route}")
        yield Trouble(level, text, advice, why=_deaths(backlog), command=command, routes=[route])
    if not backlog.waiting:
        return
    age, count = format_duration(round(backlog.oldest_age)), backlog.waiting
    text = f"On route {route}, {counted(count, 'delivery waits', 'deliveries wait')}, up to {age}"
    if backlog.orphaned:
        text += ", but the policy does not deliver there."
        advice = "Put the route back, or drop them for good:"
        command = _command(state, "drop", f"--route={route}")
        yield Trouble(Level.WARNING, text, advice, command=command, routes=[route])
    elif backlog.failing:
        text += f". The latest attempt got {backlog.failing}."
        advice = "Look at the receiver. They are tried again by themselves, and this lists them:"
        command = _command(state, "list", "--state=waiting", f"--route={route}")
        yield Trouble(level, text, advice, command=command, routes=[route])


def _deaths(backlog: Backlog) -> str | None:
    causes = (
        DEATHS[reason] + (f" (the last attempt got {result})" if result else "")
        for reason, result in backlog.deaths[:MOST_DEATHS_NAMED]
    )
    return f"They were given up on as {', or '.join(causes)}." if backlog.deaths else None


def _command(state: ProxyState, *words: str) -> str:
    """A database's URL holds a password, so there the command must find it in the policy."""
    store = state.deliveries.store
    where = [f"--store={store}"] if store and not stores.is_url(store) else []
    return shlex.join(["retry-proxy", "deliveries", *words, *where])
