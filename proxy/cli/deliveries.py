"""`retry-proxy deliveries`"""

import asyncio
import json
import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from functools import wraps
from typing import Any

import click

from proxy.config import PolicyError, load_policy
from proxy.config.deliveries import parse_store
from proxy.config.mistakes import Invalid
from proxy.policy.durations import format_duration
from proxy.policy.settings import ENDPOINTS_ROUTE, NOTIFY_ROUTE
from proxy.store.database import StoreError
from proxy.store.finding import NEWEST, Record
from proxy.store.records import Declined, Filter, State
from proxy.store.store import Store, open_store

ROWS = 100
STEP = 500
BREATHER = 0.02  # between steps that write, as SQLite's lock has no queue
PLACEHOLDER_UPSTREAM = "http://upstream.invalid"
REFUSALS = {
    Declined.NO_DELIVERY: "no delivery has the id {!a}; `retry-proxy deliveries list` shows them",
    Declined.NO_REQUEST: "{} was delivered, and its request is no longer stored",
    Declined.NO_ENDPOINT: "{} is for an endpoint that has been deleted",
    Declined.DISABLED: "{} is for an endpoint that is disabled until its next PUT",
}
ROUTES = "routes"  # in the context's `meta`: those that deliver, where a policy named the store


def on_store(function: Callable[..., Awaitable[None]]) -> Callable[..., None]:
    """Adds the options that name the store, and runs the command on it."""

    async def run(location: str, options: dict[str, Any]) -> None:
        store = open_store(location, serving=False)
        try:
            await store.reach()
            await function(store, **options)
        finally:
            await store.close()

    @click.option("--store", metavar="FILE|URL", help="The store. It beats --policy.")
    @click.option(
        "--policy",
        metavar="FILE",
        envvar="RETRY_PROXY_POLICY",
        show_envvar=True,
        help="The policy whose deliveries.store to use.",
    )
    @click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    @wraps(function)
    def command(store: str | None, policy: str | None, **options: Any) -> None:
        try:
            asyncio.run(run(_location(store, policy), options))
        except (PolicyError, StoreError) as error:
            click.echo(str(error), err=True)
            sys.exit(1)

    return command


def _text(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
    """No name or id has other characters, and a database would refuse some."""
    return (
        tuple(map(_printable, value)) if isinstance(value, tuple) else value and _printable(value)
    )


route_option = click.option("--route", metavar="NAME", callback=_text, help="Only this route's.")
endpoint_option = click.option(
    "--endpoint", metavar="ID", callback=_text, help="Only this endpoint's."
)


@click.group("deliveries")
def command() -> None:
    """Inspect, retry and drop stored deliveries, whether or not the proxy is running."""


@command.command("list")
@click.option("--state", type=click.Choice([*map(str, State)], False), help="Only in this state.")
@click.option("--dead", is_flag=True, help="Short for --state dead.")
@route_option
@endpoint_option
@click.option("--key", metavar="KEY", help="Only those with this Idempotency-Key.")
@click.option(
    "--limit",
    metavar="N",
    type=click.IntRange(1, sys.maxsize),
    help=f"At most N. Default {ROWS}, or all with --json.",
)
@on_store
async def list_(
    store: Store, dead: bool, key: str | None, limit: int | None, as_json: bool, **only: Any
) -> None:
    """List deliveries, newest first."""
    only["state"] = State.DEAD.value if dead else only["state"]
    wanted = Filter(key=os.fsencode(key) if key else None, **only)
    routes = (await store.summarise()).routes
    routes = {name: each for name, each in routes.items() if wanted.route in (None, name)}
    if as_json:
        await _print_array(_pages(store, wanted, limit or sys.maxsize))
    else:
        most = limit or ROWS
        rows = [_row(each) async for page in _pages(store, wanted, most + 1) for each in page]
        _print_table("ID ROUTE STATE REQUEST ACCEPTED ATTEMPTS LAST NEXT", rows[:most])
        counts = (f"{sum(each.counts.get(x, 0) for each in routes.values())} {x}" for x in State)
        totals = f"{len(rows[:most])} found" if wanted.endpoint or key else ", ".join(counts)
        click.echo(totals + ("; raise --limit to see more" if rows[most:] else ""))
    delivering = click.get_current_context().meta.get(ROUTES, routes)
    for name, each in routes.items():
        if name not in delivering and (count := each.counts.get(State.WAITING)):
            warning = f"{count} waiting for route {name}, which does not deliver in this policy"
            click.echo(_printable(warning), err=True)


@command.command()
@click.argument("id", callback=_text)
@on_store
async def show(store: Store, id: str, as_json: bool) -> None:
    """Show one delivery, with the time, result and answer of each attempt."""
    if (record := await store.show(id)) is None:
        raise StoreError(REFUSALS[Declined.NO_DELIVERY].format(id))
    if as_json:
        click.echo(json.dumps(record, indent=2))
        return
    facts = {
        "id": record["id"],
        "route": record["route"],
        "state": _state(record),
        "request": f"{_request(record)}, {record['size']} bytes",
        "accepted": record["accepted_at"],
        "next attempt": record["next_attempt_at"],
        "finished": record["finished_at"],
    }
    _print_columns([(name, value) for name, value in facts.items() if value])
    click.echo("" if record["attempts"] else "\nNo attempt yet.")
    rows = [
        (x["number"], x["at"], format_duration(x["duration"]), x["result"], x["answer"].strip())
        for x in record["attempts"]
    ]
    _print_table("ATTEMPT TIME TOOK RESULT ANSWER", rows)


@command.command()
@click.argument("ids", metavar="[ID]...", nargs=-1, callback=_text)
@click.option("--dead", is_flag=True, help="Every dead letter.")
@route_option
@endpoint_option
@on_store
async def retry(store: Store, ids: Sequence[str], dead: bool, as_json: bool, **only: Any) -> None:
    """Make deliveries due now, with their time and backoff starting afresh."""
    if bool(ids) == dead or (any(only.values()) and not dead):
        raise click.UsageError("give either IDs, or --dead with an optional --route or --endpoint")
    ids = await _change(store, store.requeue, ids, Filter(state=State.DEAD.value, **only))
    click.echo(json.dumps({"retried": ids}) if as_json else f"{len(ids)} queued again")


@command.command()
@click.argument("ids", metavar="[ID]...", nargs=-1, callback=_text)
@click.option("--dead", is_flag=True, help="Only dead letters.")
@route_option
@endpoint_option
@on_store
async def drop(store: Store, ids: Sequence[str], dead: bool, as_json: bool, **only: Any) -> None:
    """Delete deliveries for good: those named, dead letters, or all of a route or an endpoint."""
    if bool(ids) == (dead or any(only.values())):
        raise click.UsageError("give either IDs, or any of --dead, --route and --endpoint")
    wanted = Filter(state=State.DEAD.value if dead else None, **only)
    ids = await _change(store, store.drop, ids, wanted)
    click.echo(json.dumps({"dropped": ids}) if as_json else f"{len(ids)} dropped")


async def _change(
    store: Store,
    change: Callable[[Sequence[str], bool], Awaitable[dict[str, Declined]]],
    ids: Sequence[str],
    otherwise: Filter,
) -> list[str]:
    """All of `ids` or none. With no `ids`, all that can be of those that fit. Gives which."""
    changed = [*dict.fromkeys(ids)]
    if changed:
        for id, reason in (await change(changed, True)).items():
            raise StoreError(REFUSALS[reason].format(id))
        return changed
    async for page in _pages(store, otherwise, sys.maxsize):
        refused = await change(ids := [each["id"] for each in page], False)
        changed += (id for id in ids if id not in refused)
        await asyncio.sleep(BREATHER)
    return changed


async def _pages(store: Store, wanted: Filter, most: int) -> AsyncIterator[list[Record]]:
    """In short steps, since there may be millions and a proxy must not wait."""
    before: int | None = NEWEST
    while before is not None and most > 0:
        page, before = await store.find(wanted, min(most, STEP), 1, before)
        most -= len(page)
        yield [{name: x for name, x in each.items() if name != "attempts"} for each in page]


def _location(store: str | None, policy: str | None) -> str:
    if store:
        try:
            return parse_store(store)
        except Invalid as problem:
            raise StoreError(f"--store {problem}") from None
    if policy:
        settings = load_policy(policy, assumed_upstream=PLACEHOLDER_UPSTREAM)
        routes = {route.name for route in settings.routes if route.policy.deliver}
        if endpoints := settings.deliveries.endpoints:
            routes |= {ENDPOINTS_ROUTE, NOTIFY_ROUTE} if endpoints.notify else {ENDPOINTS_ROUTE}
        click.get_current_context().meta[ROUTES] = routes
        store = settings.deliveries.store
    if not store:
        raise StoreError("no store: give --store FILE, or a --policy with deliveries.store")
    return store


def _request(record: Record) -> str:
    return f"{record['method']} {record['path'] or record['endpoint'] or ''}".strip()


def _state(record: Record) -> str:
    return f"{record['state']} ({record['reason']})" if record["reason"] else str(record["state"])


def _row(record: Record) -> Sequence[object]:
    request = _request(record)
    later = ("accepted_at", "attempt_count", "last_result", "next_attempt_at")
    return record["id"], record["route"], _state(record), request, *(record[x] for x in later)


async def _print_array(pages: AsyncIterator[list[Record]]) -> None:
    separator = ""
    click.echo("[", nl=False)
    async for page in pages:
        for record in page:
            click.echo(f"{separator}\n  {json.dumps(record)}", nl=False)
            separator = ","
    click.echo("\n]")


def _print_table(headings: str, rows: Sequence[Sequence[object]]) -> None:
    if rows:
        _print_columns([headings.split(), *rows])


def _print_columns(rows: Sequence[Sequence[object]]) -> None:
    """Never wrapped or cut to the terminal's width, so that ids can be copied and piped."""
    cells = [["-" if cell is None else _printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        click.echo("  ".join(map(str.ljust, row, widths)).rstrip())


def _printable(text: str) -> str:
    return text if text.isprintable() else ascii(text)
