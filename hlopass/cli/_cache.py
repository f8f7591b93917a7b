from __future__ import annotations

import json

import click

from hlopass.cli._options import json_option


@click.group("cache")
def command() -> None:
    """Look at or empty the executable cache.

    HLOPASS_CACHE_DIR moves it, and HLOPASS_CACHE_SIZE sets its limit, such as 500M.
    """


@command.command()
@json_option
def info(as_json: bool) -> None:
    """Print where the cache is and how full."""
    from hlopass.compiling import Cache
    from hlopass.support import format_bytes

    found = Cache().info()
    if as_json:
        click.echo(json.dumps(found._asdict(), default=str))
    else:
        size = f"{format_bytes(found.bytes)} of {format_bytes(found.limit)}"
        click.echo(f"folder:  {found.folder}\nentries: {found.entries}\nsize:    {size}")


@command.command()
def clear() -> None:
    """Delete every cached executable, estimate and result of the passes."""
    from hlopass.compiling import Cache

    cache = Cache()
    entries = cache.info().entries
    cache.clear()
    click.echo(f"deleted {entries} entries")
