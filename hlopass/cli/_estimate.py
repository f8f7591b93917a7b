from __future__ import annotations

import json
from typing import Any

import click

import hlopass
from hlopass.cli._inputs import keep_jax_to, read_module, require_compilers
from hlopass.cli._options import PATH, compiler_options, host_memory_option, json_option
from hlopass.support import progress


@click.command("estimate")
@click.argument("path", type=PATH, metavar="IN")
@click.option("--target", required=True, help="cpu, gpu, tpu, or hardware such as v5e:4x4 or h100:16.")
@click.option("--memory", metavar="SIZE", help="What the program may use on each chip; default: what it has.")
@host_memory_option
@click.option("--html", type=PATH, metavar="OUT.html", help="Write one page, which needs no network.")
@json_option
@compiler_options
def command(path: str, target: str, html: str | None, as_json: bool, **settings: Any) -> int:
    """Say what takes the memory and the time on each chip, without a whole compile.

    The memory is the compiler's own figure, and the time is a model. Exits 1 if the program does not fit.
    """
    from hlopass.render import estimate_text, summarize, write_page

    require_compilers(target)
    keep_jax_to(target)
    module = read_module(path)
    with progress(lambda: f"assigning buffers for {target}"):
        found = hlopass.estimate(module, target, **settings)
    if html:
        write_page(html, summarize(module), None, found)
    click.echo(json.dumps({"input": path, **found.to_json()}) if as_json else estimate_text(path, found))
    return int(not found.fits)
