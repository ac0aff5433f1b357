"""`retry-proxy check`"""

import os
import sys
from collections.abc import Iterator

import click

from proxy.cli.options import upstream_option
from proxy.config import Overrides, PolicyError, load_policy
from proxy.policy.settings import Settings


def load_as_run_would(path: str, upstreams: tuple[str, ...]) -> Settings:
    listen, admin = os.environ.get("RETRY_PROXY_LISTEN"), os.environ.get("RETRY_PROXY_ADMIN")
    return load_policy(path, Overrides(None, listen, admin).with_upstreams(upstreams))


@click.command("check")
@click.argument("policies", metavar="POLICY...", nargs=-1, required=True)
@upstream_option
def command(policies: tuple[str, ...], upstreams: tuple[str, ...]) -> None:
    """Report every mistake in each POLICY file. Exit 1 if there is any."""
    faulty = False
    for path in policies:
        try:
            settings = load_as_run_would(path, upstreams)
        except PolicyError as error:
            click.echo(str(error), err=True)
            faulty = True
        else:
            routes = len(settings.routes)
            found = f"{routes} route{'s' * (routes != 1)}"
            if services := len(settings.tcp):
                found += f", {services} TCP service{'s' * (services != 1)}"
            if settings.deliveries.endpoints:
                found += ", endpoints"
            click.echo(f"{click.format_filename(path)}: ok, {found}")
            for service in settings.tcp:
                click.echo(f"  {service.listen} leads to {service.upstream}")
            if fleet := settings.fleet:
                shared = ", ".join(each.name for each in settings.upstreams if each.is_shared)
                what = shared or "nothing; an upstream on this machine needs shared: on"
                click.echo(f"  the fleet {fleet.name} at {fleet.url} shares {what}")
            for route in settings.routes:
                if route.policy.inject is not None:
                    click.echo(f"  route {route.name} injects faults: {route.policy.inject}")
            for line in _ways_out(settings):
                click.echo(f"  {line}")
    sys.exit(1 if faulty else 0)


def _ways_out(settings: Settings) -> Iterator[str]:
    for upstream in settings.upstreams:
        for url in upstream.urls:
            if url.proxy_reason:
                way = f"through {url.proxy}" if url.proxy else "directly"
                yield f"{upstream.name}: {url} is reached {way} ({url.proxy_reason})"
