from __future__ import annotations

import json
import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import hlopass
from hlopass.cli._inputs import read_module
from hlopass.cli._options import PATH, json_option


@click.command("diff")
@click.argument("a", type=PATH)
@click.argument("b", type=PATH, required=False)
@click.option(
    "--limit", default=20, show_default=True, type=click.IntRange(1), help="The most differences to list."
)
@json_option
def command(a: str, b: str | None, limit: int, as_json: bool) -> int:
    """Say why two modules hash differently.

    It lists the causes, and not the values that only follow from them. Exits 1 if there are any.

    Given one folder that XLA or JAX dumped, it explains each time that a function was compiled again.
    """
    if b is not None:
        found = hlopass.diff(read_module(a), read_module(b))
        click.echo(json.dumps(_as_json(found, limit)) if as_json else _as_text(found, limit))
        return int(bool(found))
    if not Path(a).is_dir():
        raise click.UsageError("diff takes two modules, or one folder of dumps")
    from hlopass.hashing import recompiles_in

    recompiles = list(recompiles_in(a))
    if as_json:
        entries = [recompile._asdict() | _as_json(recompile.differences, limit) for recompile in recompiles]
        click.echo(json.dumps({"recompiles": entries}))
    else:
        parts = (
            f"{name}: {earlier} -> {later}\n{textwrap.indent(_as_text(found, limit), '  ')}"
            for name, earlier, later, found in recompiles
        )
        click.echo("\n".join(parts) or "no function was compiled twice")
    return int(any(recompile.differences for recompile in recompiles))


def _as_json(found: Sequence[hlopass.Difference], limit: int) -> dict[str, Any]:
    entries = [
        {name: value and str(value) for name, value in difference._asdict().items()}
        | {"message": str(difference)}
        for difference in found[:limit]
    ]
    return {"same": not found, "count": len(found), "differences": entries}


def _as_text(found: Sequence[hlopass.Difference], limit: int) -> str:
    more = [f"and {len(found) - limit} more"] if found[limit:] else []
    return "\n".join([*map(str, found[:limit]), *more]) or "the modules are the same program"
