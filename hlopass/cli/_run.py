from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import click

from hlopass.cli._inputs import keep_jax_to, load_plugins, require_compilers
from hlopass.cli._options import PATH, compiler_options, jobs_option, plugin_option

_FOR_THE_PASSES = ("bind", "mesh", "device_ids", "sharding", "default_memory_kind", "arg_types", "memory")


def _bindings(_: click.Context, __: click.Parameter, texts: Iterable[str]) -> dict[str, str]:
    bindings: dict[str, str] = {}
    for text in texts:
        name, _equals, kernel = text.partition("=")
        if not name or not kernel:
            raise click.BadParameter(
                f"'{text}' is not NAME=FILE.py:FN, NAME=package.module:FN or NAME=KERNEL.mlir"
            )
        if bindings.setdefault(name, kernel) != kernel:
            raise click.BadParameter(f"'{name}' is bound twice")
    return bindings


def _device_ids(_: click.Context, __: click.Parameter, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(number) for number in text.split(",")]
    except ValueError:
        raise click.BadParameter("write them as 3,6,1,4,7,0,5,2") from None


@click.command("run")
@click.argument("inputs", nargs=-1, required=True, type=PATH, metavar="IN...")
@click.option("--pipeline", metavar="NAME", help="A named pipeline, such as bridge.")
@click.option("--passes", metavar="LIST", help="Passes, as in 'a,b{option=value}'. They follow any pipeline.")
@click.option(
    "-o",
    "--output",
    type=PATH,
    metavar="OUT",
    help="The file to write; a folder, for several inputs. An .hlox gets the executable.",
)
@click.option(
    "--bind",
    multiple=True,
    metavar="NAME=KERNEL",
    callback=_bindings,
    help="Give call sites a kernel: FILE.py:FN, package.module:FN or a module's file. Repeatable.",
)
@click.option("--mesh", metavar="data=2,model=4", help="The mesh to write shardings on.  [default: inferred]")
@click.option(
    "--device-ids", metavar="3,6,1,...", callback=_device_ids, help="The device at each place in the mesh."
)
@click.option("--sharding", metavar="shardy|gspmd", help="The style to write.  [default: shardy]")
@click.option("--default-memory-kind", metavar="KIND", help="The kind that the producer meant as 'device'.")
@click.option(
    "--arg-types", metavar="TYPES", help="Make a shape-polymorphic module static: 'tensor<5x8xf32>,...'."
)
@click.option("--target", help="Lower kernels for this target and compile for it. The report goes to stderr.")
@click.option(
    "--memory",
    metavar="least|SIZE",
    help="What optimize may use on each chip, as in 40G.  [default: what the target has]",
)
@plugin_option
@click.option("--bytecode", is_flag=True, help="Write portable bytecode, as -o does for .mlirbc.")
@click.option("--locations", is_flag=True, help="Print source locations.")
@click.option(
    "--print-ir-after", multiple=True, metavar="PASS", help="Print to stderr after this pass, or 'all'."
)
@click.option("--timing", is_flag=True, help="Print the time that each pass takes.")
@click.option(
    "--check", is_flag=True, help="Run the module after each pass, and name the first that changes a result."
)
@click.option(
    "--inputs",
    "check_inputs",
    type=PATH,
    metavar="IN.npz",
    help="The arguments for --check.  [default: random]",
)
@click.option(
    "--split-input-file", is_flag=True, help="Treat the parts between '// -----' lines as separate inputs."
)
@click.option(
    "--verify-diagnostics", is_flag=True, help="Compare errors with the '// expected-error' comments."
)
@compiler_options
@jobs_option
def command(
    inputs: tuple[str, ...],
    pipeline: str | None,
    passes: str | None,
    output: str | None,
    plugins: tuple[str, ...],
    split_input_file: bool,
    verify_diagnostics: bool,
    jobs: int | None,
    **flags: Any,
) -> int:
    """Run passes on a module, and print or save it.

    IN is MLIR text or bytecode, a jax.export file, HLO, a torch_xla export folder, or - for stdin.
    """
    from hlopass.cli._runner import Runner, users_output_to_stderr

    is_test = split_input_file or verify_diagnostics
    if len(inputs) > 1 and (is_test or not (output or flags["target"])):
        raise click.UsageError("several inputs need -o FOLDER or --target, and cannot be split or verified")
    require_compilers(flags["target"])
    keep_jax_to(flags["target"])
    with users_output_to_stderr():
        load_plugins(plugins)
    settings = {name: flags.pop(name) for name in _FOR_THE_PASSES}
    runner = Runner([text for text in (pipeline, passes) if text], settings, **flags)
    runner.check_output(output, is_test=is_test)
    if len(inputs) > 1:
        return runner.run_many(inputs, output, jobs)
    if is_test:
        return runner.run_test(inputs[0], output, split=split_input_file, verify=verify_diagnostics)
    return runner.run_one(inputs[0], output)
