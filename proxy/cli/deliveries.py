"""`retry-proxy deliveries`"""

import contextlib
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import click

from proxy.config import PolicyError, load_policy
from proxy.deliveries.file import StoreError
from proxy.deliveries.records import BadId, Record, Records, open_records
from proxy.deliveries.schema import State
from proxy.policy.durations import format_duration

ROWS = 100
PLACEHOLDER_UPSTREAM = "http://upstream.invalid"


def common_options(function: Callable[..., None]) -> Callable[..., None]:
    store = click.option("--store", metavar="FILE", help="The store. It beats --policy.")
    policy = click.option(
        "--policy",
        metavar="FILE",
        envvar="RETRY_PROXY_POLICY",
        show_envvar=True,
        help="The policy whose deliveries.store to use.",
    )
    as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
    return store(policy(as_json(function)))


@click.group("deliveries")
def command() -> None:
    """Inspect, retry and drop stored deliveries, whether or not the proxy is running."""


@command.command("list")
@click.option("--state", type=click.Choice([*map(str, State)], False), help="Only in this state.")
@click.option("--dead", is_flag=True, help="Short for --state dead.")
@click.option("--route", metavar="NAME", help="Only this route's.")
@click.option(
    "--limit",
    metavar="N",
    type=click.IntRange(1, sys.maxsize),
    help=f"At most N. Default {ROWS}, or all with --json.",
)
@common_options
def list_(
    state: str | None, dead: bool, route: str | None, limit: int | None, as_json: bool, **where: Any
) -> None:
    """List deliveries, newest first."""
    with _opened(**where) as (records, routes):
        found = records.newest_first(route, State.DEAD if dead else state)
        totals = records.totals(route)
        if as_json:
            _print_array(map(_dated, islice(found, limit)))
        else:
            rows = [_row(_dated(each)) for each in islice(found, limit or ROWS)]
            _print_table("ID ROUTE STATE REQUEST ACCEPTED ATTEMPTS LAST NEXT", rows)
            counts = (f"{sum(n for (_, s), n in totals.items() if s == x)} {x}" for x in State)
            more = "; raise --limit to see more" if next(found, None) else ""
            click.echo(", ".join(counts) + more)
    for (name, each), count in totals.items():
        if routes is not None and name not in routes and each == State.WAITING:
            warning = f"{count} waiting for route {name}, which does not deliver in this policy"
            click.echo(_printable(warning), err=True)


@command.command()
@click.argument("id")
@common_options
def show(id: str, as_json: bool, **where: Any) -> None:
    """Show one delivery, with the time and result of each attempt."""
    with _opened(**where) as (records, _):
        record = _dated(records.show(id))
    record["attempts"] = attempts = [_dated(each) for each in record["attempts"]]
    if as_json:
        click.echo(json.dumps(record, indent=2))
        return
    facts = {
        "id": record["id"],
        "route": record["route"],
        "state": _state(record),
        "request": f"{record['method']} {record['path']}, {record['size']} bytes",
        "accepted": record["accepted_at"],
        "next attempt": record["next_attempt_at"],
        "finished": record["finished_at"],
    }
    _print_columns([(name, value) for name, value in facts.items() if value])
    click.echo("" if attempts else "\nNo attempt yet.")
    rows = [(x["number"], x["at"], format_duration(x["duration"]), x["result"]) for x in attempts]
    _print_table("ATTEMPT TIME TOOK RESULT", rows)


@command.command()
@click.argument("ids", metavar="[ID]...", nargs=-1)
@click.option("--dead", is_flag=True, help="Every dead letter.")
@click.option("--route", metavar="NAME", help="With --dead, only this route's.")
@common_options
def retry(ids: Sequence[str], dead: bool, route: str | None, as_json: bool, **where: Any) -> None:
    """Make dead or waiting deliveries due now, with their time and backoff starting afresh."""
    if bool(ids) == dead or (route and not dead):
        raise click.UsageError("give either IDs, or --dead with an optional --route")
    with _opened(**where) as (records, _):
        if dead:
            ids = records.retry_dead(route, time.time())
        else:
            records.retry(ids := [*dict.fromkeys(ids)], time.time())
    click.echo(json.dumps({"retried": ids}) if as_json else f"{len(ids)} queued again")


@command.command()
@click.argument("ids", metavar="ID...", nargs=-1, required=True)
@common_options
def drop(ids: Sequence[str], as_json: bool, **where: Any) -> None:
    """Delete deliveries for good."""
    with _opened(**where) as (records, _):
        records.drop(ids := [*dict.fromkeys(ids)])
    click.echo(json.dumps({"dropped": ids}) if as_json else f"{len(ids)} dropped")


@contextlib.contextmanager
def _opened(store: str | None, policy: str | None) -> Iterator[tuple[Records, set[str] | None]]:
    """The records and, where a policy named them, its routes that deliver."""
    routes = None
    try:
        if not store and policy:
            settings = load_policy(policy, assumed_upstream=PLACEHOLDER_UPSTREAM)
            store = settings.deliveries.store
            routes = {route.name for route in settings.routes if route.policy.deliver}
        if not store:
            raise StoreError("no store: give --store FILE, or a --policy with deliveries.store")
        with open_records(store) as records:
            yield records, routes
    except (PolicyError, StoreError, BadId) as error:
        click.echo(str(error), err=True)
        sys.exit(1)


def _dated(record: Record) -> Record:
    for name, value in record.items():
        if value is not None and (name == "at" or name.endswith("_at")):
            moment = datetime.fromtimestamp(value, UTC).isoformat(timespec="milliseconds")
            record[name] = moment.replace("+00:00", "Z")
    return record


def _state(record: Record) -> str:
    return f"{record['state']} ({record['reason']})" if record["reason"] else str(record["state"])


def _row(record: Record) -> Sequence[object]:
    request = f"{record['method']} {record['path']}"
    later = ("accepted_at", "attempt_count", "last_result", "next_attempt_at")
    return record["id"], record["route"], _state(record), request, *(record[x] for x in later)


def _print_array(records: Iterable[Record]) -> None:
    """A record at a time, since there may be millions."""
    click.echo("[", nl=False)
    for index, record in enumerate(records):
        click.echo(f"{',' if index else ''}\n  {json.dumps(record)}", nl=False)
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
