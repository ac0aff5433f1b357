"""`retry-proxy run`"""

import signal
import sys

import click


@click.command("run")
@click.argument("policy", required=False, envvar="RETRY_PROXY_POLICY")
@click.option(
    "--upstream",
    metavar="URL",
    envvar="RETRY_PROXY_UPSTREAM",
    show_envvar=True,
    help="The service to protect. With it, no policy file is needed.",
)
@click.option(
    "--listen",
    metavar="ADDR",
    envvar="RETRY_PROXY_LISTEN",
    show_envvar=True,
    help="Where callers connect: a port, host:port or unix:/path. Default 127.0.0.1:8080.",
)
@click.option(
    "--admin",
    metavar="ADDR",
    envvar="RETRY_PROXY_ADMIN",
    show_envvar=True,
    help="Health, metrics and the status page, or 'off'. Default 127.0.0.1:9901.",
)
def command(
    policy: str | None, upstream: str | None, listen: str | None, admin: str | None
) -> None:
    """Serve, by the POLICY file (or RETRY_PROXY_POLICY), the flags, or both."""
    # The imports take most of the start. A signal with no handler yet would be lost on PID 1, and
    # would kill any other process.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, signal.SIGHUP))
    from proxy.app.process import run_loop, serve
    from proxy.app.runtime import SetupError
    from proxy.config import Overrides, PolicyError

    try:
        run_loop(serve(policy, Overrides(upstream=upstream, listen=listen, admin=admin)))
    except (PolicyError, SetupError) as error:
        click.echo(str(error), err=True)
        sys.exit(1)
