from __future__ import annotations

import json
from typing import Any

import click

import hlopass
from hlopass.cli._inputs import keep_jax_to, read_module
from hlopass.cli._options import PATH, inputs_option, json_option, option_option, verbose_option
from hlopass.support import progress


@click.command("profile")
@click.argument("path", type=PATH, metavar="IN")
@click.option("--target", required=True, help="Where it runs: cpu, gpu or tpu.")
@inputs_option
@click.option("--html", type=PATH, metavar="OUT.html", help="Write estimate's page, with the measurements.")
@json_option
@option_option
@verbose_option
def command(path: str, target: str, html: str | None, as_json: bool, verbose: bool, **settings: Any) -> None:
    """Run a module on the attached devices, and measure its time by module and by line.

    The time that `estimate` models stands beside each figure.
    """
    from hlopass.render import profile_text, summarize, write_page

    keep_jax_to(target)
    module = read_module(path)
    with progress(lambda: f"compiling and running {path}"):
        found = hlopass.profile(module, target, **settings)
    if html:
        write_page(html, summarize(module), None, found.estimate, found)
    click.echo(json.dumps({"input": path, **found.to_json()}) if as_json else profile_text(path, found))
