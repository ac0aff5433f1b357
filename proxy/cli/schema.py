"""`retry-proxy schema`"""

import json

import click

from proxy.config.schema import policy_schema


@click.command("schema")
def command() -> None:
    """Print the policy file's JSON Schema, for editors."""
    click.echo(json.dumps(policy_schema(), indent=2))
