from __future__ import annotations

import click

from hlopass.cli._inputs import load_plugins
from hlopass.cli._options import plugin_option


@click.command("passes")
@click.argument("names", nargs=-1, metavar="[NAME]...")
@plugin_option
def command(names: tuple[str, ...], plugins: tuple[str, ...]) -> None:
    """List the passes and pipelines, or describe some in full."""
    from hlopass.pipeline import describe, overview

    load_plugins(plugins)
    click.echo("\n\n".join(map(describe, names)) or overview())
