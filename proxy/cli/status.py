"""`retry-proxy status`"""

import contextlib
import http.client
import json
import os
import socket
import sys
from urllib.parse import urlencode

import click

from proxy.config import Overrides, PolicyError, load_policy, parse_admin
from proxy.policy.settings import Address

PATIENCE = 3.0
LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "127.0.0.1"}  # `::` serves both families


@click.command("status")
@click.option(
    "--admin",
    metavar="ADDR",
    envvar="RETRY_PROXY_ADMIN",
    show_envvar=True,
    help="The proxy's admin address. Default: that of the policy in RETRY_PROXY_POLICY, "
    "or 127.0.0.1:9901.",
)
@click.option("--path", metavar="TEXT", help="List only the requests whose paths contain this.")
@click.option(
    "--token",
    metavar="TOKEN",
    envvar="RETRY_PROXY_API_TOKEN",
    show_envvar=True,
    help="The value of deliveries.api_token. From another machine, paths are shown only with it.",
)
@click.option("--quiet", "-q", is_flag=True, help="Print no table; only set the exit status.")
def command(admin: str | None, path: str | None, token: str | None, quiet: bool) -> None:
    """Show what is wrong, the routes, and recent requests. Exit 0 if the proxy is ready, else 1."""
    address = _find(admin)
    try:
        if quiet:
            ready = _get(address, "/readyz", None) == b"ready\n"
        else:
            from proxy.cli.status_report import report

            query = urlencode({"history": "off", "path": os.fsencode(path or "")})
            status = json.loads(_get(address, f"/status?{query}", token))
            ready = status["ready"]
            click.echo("\n".join(report(status, path)))
    except OSError as error:
        cause = error.strerror or error
        sys.exit(f"no proxy answers at {address}: {cause}; name its admin address with --admin")
    except (http.client.HTTPException, ValueError, LookupError, TypeError):
        sys.exit(f"{address} is not a retry-proxy's admin address; name that with --admin")
    if not ready:
        sys.exit(f"the proxy at {address} is not ready")


def _find(admin: str | None) -> Address:
    try:
        address = parse_admin(admin or "on")
    except PolicyError as error:
        sys.exit(str(error))
    if not admin and (policy := os.environ.get("RETRY_PROXY_POLICY")):
        with contextlib.suppress(PolicyError):  # a proxy that refused this file is still healthy
            upstreams = [os.environ.get("RETRY_PROXY_UPSTREAM", "")]
            address = load_policy(policy, Overrides().with_upstreams(upstreams)).admin
    if address is None:
        sys.exit("admin is off, so there is no status to ask for; give the proxy an admin address")
    return address


def _get(address: Address, target: str, token: str | None) -> bytes:
    """`http.client` knows nothing of HTTP_PROXY, and takes any socket."""
    if address.socket_path:
        sock = socket.socket(socket.AF_UNIX)
    else:
        host = LOOPBACK_FOR.get(address.host, address.host)
        sock = socket.create_connection((host, address.port), PATIENCE)
    with contextlib.closing(http.client.HTTPConnection("localhost")) as connection:
        connection.sock = sock
        if address.socket_path:
            sock.settimeout(PATIENCE)
            sock.connect(address.socket_path)
        login = {"Authorization": f"Bearer {token.strip()}"} if token else {}
        connection.request("GET", target, headers=login)
        response = connection.getresponse()
        if response.status == 403 and response.getheader("WWW-Authenticate") == "Bearer":
            sys.exit(
                "--path works only on the proxy's own machine, or with its API token as --token"
            )
        return response.read()
