from __future__ import annotations

import json
from typing import Any

import click

import hlopass
from hlopass.cli._inputs import keep_jax_to
from hlopass.cli._options import host_memory_option, json_option
from hlopass.support import progress


@click.command("fit")
@click.argument("model")
@click.option("--target", required=True, help="Hardware such as l4:1, h100:8 or v5e:2x4; or cpu, gpu or tpu.")
@click.option(
    "--length", type=int, metavar="N", help="Tokens in an example.  [default: 2048, or the most it takes]"
)
@click.option("--dtype", metavar="DTYPE", help="bfloat16, float16 or float32.  [default: bfloat16]")
@click.option(
    "--optimizer", default="adamw", metavar="NAME", show_default=True, help="adamw, momentum or sgd."
)
@click.option(
    "--lora", type=int, metavar="RANK", help="Train only adapters of this rank, on each linear layer."
)
@click.option("--memory", metavar="SIZE", help="What the step may use on each chip; default: what it has.")
@host_memory_option
@json_option
def command(model: str, target: str, as_json: bool, **options: Any) -> int:
    """Say whether a model trains on a target, with how large a batch, and how fast.

    MODEL is a Hub name, a folder or a config.json of transformers. It needs no weights and no card, and never
    runs a repository's code. If the model does not fit, it says what would, and exits 1.
    """
    from hlopass.render import fit_text

    keep_jax_to(target)
    stages = ["starting"]
    with progress(lambda: stages[-1]):
        found = hlopass.fit(model, target, report=stages.append, **options)
    click.echo(json.dumps(found.to_json()) if as_json else fit_text(found))
    return int(not found.fits)
