from __future__ import annotations

from typing import Any

import click

from hlopass.cli._inputs import keep_jax_to, read_module
from hlopass.cli._options import PATH, inputs_option
from hlopass.errors import HlopassError
from hlopass.support import progress


@click.command("check")
@click.argument("before", type=PATH)
@click.argument("after", type=PATH)
@inputs_option
@click.option(
    "--seed", default=0, show_default=True, type=click.IntRange(0), help="Seeds the random arguments."
)
@click.option("--rtol", type=click.FloatRange(0), help="The relative tolerance.  [default: by dtype]")
@click.option(
    "--atol", type=click.FloatRange(0), help="The absolute tolerance.  [default: by each result's size]"
)
@click.option("--target", default="cpu", show_default=True, help="Where both run: cpu, gpu or tpu.")
def command(before: str, after: str, inputs: str | None, target: str, **options: Any) -> int:
    """Run two modules, and compare their results.

    If they differ, it names the first line at which the modules part.
    Exits 1 if a result differs, also from that of another of XLA's code paths.
    Exits 2 if the comparison says nothing, as when a result is all NaN.
    """
    from hlopass.runtime.checking import compare, compile_afresh
    from hlopass.targets import Target

    keep_jax_to(Target.parse(target).attached.name)
    modules = [read_module(before), read_module(after)]
    with progress(lambda: "compiling and running both modules"):
        old, new = (compile_afresh(module, target) for module in modules)
        arrays = old._read_inputs(inputs) if inputs else None
        comparison = compare(old, new, arrays, **options)
    click.echo(str(comparison))
    if comparison.says_nothing:
        raise HlopassError(
            "the comparison says nothing", notes=["pass --inputs that keep the results finite"]
        )
    return int(comparison.differs)
