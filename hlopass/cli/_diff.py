from __future__ import annotations

import json

import click

import hlopass
from hlopass.cli._inputs import PATH, json_option, read_module


@click.command("diff")
@click.argument("a", type=PATH)
@click.argument("b", type=PATH)
@click.option(
    "--limit", default=20, show_default=True, type=click.IntRange(1), help="The most differences to list."
)
@json_option
def command(a: str, b: str, limit: int, as_json: bool) -> int:
    """Say why two modules hash differently.

    It lists the causes, and not the values that only follow from them. Exits 1 if there are any.
    """
    found = hlopass.diff(read_module(a), read_module(b))
    if as_json:
        entries = [
            {name: value and str(value) for name, value in each._asdict().items()} | {"message": str(each)}
            for each in found[:limit]
        ]
        click.echo(json.dumps({"same": not found, "count": len(found), "differences": entries}))
    else:
        more = [f"and {len(found) - limit} more"] if found[limit:] else []
        click.echo("\n".join([*map(str, found[:limit]), *more]) or "the modules are the same program")
    return int(bool(found))
