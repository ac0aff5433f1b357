"""`retry-proxy recipes`"""

import click

from proxy.config import recipes
from proxy.config.mistakes import Invalid


@click.command("recipes")
@click.argument("name", required=False)
def command(name: str | None) -> None:
    """List the policies for well-known services, or print the one called NAME."""
    if name is None:
        shipped = recipes.shipped()
        width = max(map(len, shipped))
        for each, file in shipped.items():
            about = file.read_text("utf-8").partition("\n")[0].removeprefix("# ")
            click.echo(f"{each:{width}}  {about}")
        return
    try:
        click.echo(recipes.find(name).read_bytes(), nl=False)
    except Invalid as problem:
        raise click.UsageError(f"NAME {problem}") from None
