"""`retry-proxy explain`"""

import re
import sys

import click

from proxy.cli.check import load_as_run_would
from proxy.cli.explanation import Question, explain
from proxy.cli.options import upstream_option
from proxy.config import PolicyError
from proxy.config.http_values import HEADER_NAME, METHOD
from proxy.config.mistakes import Invalid


@click.command("explain")
@click.argument("policy")
@click.argument("method")
@click.argument("target")
@click.option(
    "-H", "--header", "lines", metavar="'Name: value'", multiple=True, help="A request header."
)
@upstream_option
def command(
    policy: str, method: str, target: str, lines: tuple[str, ...], upstreams: tuple[str, ...]
) -> None:
    """Show what POLICY does with a request, such as: explain policy.yaml POST /orders

    For a gRPC call: explain policy.yaml grpc shop.Orders/Get
    """
    question = _question(method, target, lines)
    try:
        settings = load_as_run_would(policy, upstreams)
    except PolicyError as error:
        click.echo(str(error), err=True)
        sys.exit(1)
    for heading, rows in explain(settings, question):
        click.secho(heading, bold=True)
        width = max(len(label) for label, _ in rows)
        for label, text in rows:
            click.echo(f"  {label:{width}}  {text}".encode(errors="replace").decode())


def _question(method: str, target: str, lines: tuple[str, ...]) -> Question:
    if method.lower() == "grpc":
        method, lines = "POST", (*lines, "content-type: application/grpc")
        target = target if "://" in target else "/" + target.removeprefix("/")
    try:
        method = METHOD.parse(method)
    except Invalid as problem:
        raise click.UsageError(f"METHOD {problem}") from None
    headers: dict[str, str] = {}
    for line in lines:
        name, colon, value = line.partition(":")
        try:
            headers.setdefault(HEADER_NAME.parse(name if colon else ""), value.strip())
        except Invalid:
            raise click.UsageError("-H takes a header as 'Name: value'.") from None
    # A whole URL is read as a client would send it: a Host, and the rest as the target.
    if url := re.fullmatch(r"(?i)https?://(?:[^/?#]*@)?([^/?#]*)/?(.*)", target):
        headers.setdefault("host", url[1])
        target = "/" + url[2]
    if not target.startswith("/") or not target.isprintable():
        raise click.UsageError("TARGET is a path such as /orders/7, or a whole http:// URL.")
    return Question(method, target.partition("#")[0], headers)
