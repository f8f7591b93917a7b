from __future__ import annotations

from typing import Any

import click

import hlopass
from hlopass.cli._inputs import is_executable, keep_jax_to, read_module, require_compilers
from hlopass.cli._options import PATH, verbose_option
from hlopass.errors import HlopassError
from hlopass.support import progress
from hlopass.targets import Target


@click.command("exec")
@click.argument("program", type=PATH, metavar="IN|OUT.hlox")
@click.option("--target", help="cpu, gpu or tpu.  [default: the .hlox's own, or cpu for a module]")
@click.option("--inputs", type=PATH, metavar="IN.npz", help="The arguments, as arg0, arg1, ...")
@click.option("-o", "--output", required=True, type=PATH, metavar="OUT.npz", help="Gets out0, out1, ...")
@click.option(
    "--recompile", is_flag=True, help="If the .hlox is for another target or compiler, compile it again."
)
@click.option("--find-nans", is_flag=True, help="Fail at the first op that makes a NaN, and name its line.")
@click.option("--coordinator", metavar="HOST:PORT", help="Run across processes, which meet here.")
@click.option("--num-processes", type=click.IntRange(1), help="How many processes take part.")
@click.option("--process-id", type=click.IntRange(0), help="Which this one is. Process 0 is the coordinator.")
@click.option(
    "--timeout", default=300, show_default=True, type=click.IntRange(1), help="Seconds to wait for them."
)
@verbose_option
def command(
    program: str,
    target: str | None,
    inputs: str | None,
    output: str,
    recompile: bool,
    find_nans: bool,
    verbose: bool,
    **of_cluster: Any,
) -> None:
    """Run a module or an .hlox on the arrays in an .npz file.

    bf16 and fp8 are stored as float32, and int4 as int8.
    An .hlox holds machine code: run only those you trust.
    """
    from hlopass.analysis import Survey
    from hlopass.compiling import read_artifact
    from hlopass.runtime import write_outputs
    from hlopass.runtime.devices import Cluster, to_host

    name = target or (read_artifact(program).report.target if is_executable(program) else "cpu")
    chosen = Target.parse(name)
    require_compilers(chosen.name)
    platform = chosen.attached.name
    keep_jax_to(platform)
    cluster = Cluster.from_flags(**of_cluster)
    with progress(lambda: f"running {program}"):
        module = read_module(program) if cluster or find_nans or not is_executable(program) else None
        if module and find_nans:
            from hlopass.runtime.checking import with_nan_check

            module, nan_error = with_nan_check(module)
        if module is None:
            executable = hlopass.load_executable(program, target, recompile=recompile)
        elif cluster:  # Device ids depend on the cluster, so it compiles for itself.
            cluster.join(Survey(module).device_count if platform == "cpu" else None)
            executable = hlopass.compile(module, platform, cache=False)
        else:
            executable = hlopass.compile(module, chosen.name, verbose=verbose)
        arguments = executable.report.arguments
        if arguments and not inputs:
            raise HlopassError(f"{program} takes {len(arguments)} arguments; pass them with --inputs")
        results = to_host(executable(*(executable._read_inputs(inputs) if inputs else ())))
    error = nan_error(results.pop()) if find_nans else None
    if error is None:
        write_outputs(output, results)
    if cluster:
        cluster.leave()
    if error:
        raise error
