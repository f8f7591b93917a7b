from __future__ import annotations

import json
from collections.abc import Hashable
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import click

import hlopass
from hlopass.cli._batch import for_each_class, make_parent, output_paths
from hlopass.cli._inputs import keep_jax_to, read_module, require_compilers
from hlopass.cli._options import PATH, compiler_options, jobs_option, json_option
from hlopass.errors import DoesNotFitError
from hlopass.support import progress
from hlopass.targets import Target

if TYPE_CHECKING:
    from hlopass.compiling import Report
    from hlopass.ir import Module

    Outcomes = dict[str, Report | dict[str, Any]]


@click.command("compile")
@click.argument("inputs", nargs=-1, required=True, type=PATH, metavar="IN...")
@click.option(
    "--target",
    "targets",
    multiple=True,
    required=True,
    help="cpu, gpu, tpu, or hardware such as v5e:2x4 or h100:16. Repeat it for a comparison.",
)
@click.option(
    "-o", "--output", type=PATH, metavar="OUT.hlox", help="Save the executable; a folder, for several inputs."
)
@json_option
@compiler_options
@jobs_option
def command(
    inputs: tuple[str, ...],
    targets: tuple[str, ...],
    output: str | None,
    as_json: bool,
    jobs: int | None,
    **settings: Any,
) -> int:
    """Compile for a target, and report memory, FLOPs and collectives.

    Hardware that is named need not be attached. Exits 1 if the program does not fit.
    JSON is one line for each input and target.
    """
    names = [Target.parse(target, settings["slices"]).name for target in targets]
    if output and len(targets) > 1:
        raise click.UsageError("-o saves one target's executable, so it takes one --target")
    require_compilers(*names)
    keep_jax_to(*names)
    is_batch = len(inputs) > 1
    outputs: dict[str, str] = {}
    if output:
        outputs = output_paths(inputs, output, ".hlox") if is_batch else {inputs[0]: output}

    def compile_class(paths: list[str]) -> dict[str, Outcomes]:
        modules = {path: read_module(path) for path in paths}
        outcomes: dict[str, Outcomes] = {path: {} for path in paths}
        for name in names:
            try:
                with nullcontext() if is_batch else progress(lambda: f"compiling for {name}"):  # noqa: B023
                    first = hlopass.compile(modules[paths[0]], name, **settings)
            except DoesNotFitError as error:
                for path in paths:
                    outcomes[path][name] = _misfit(error, modules[path], name, cache=settings["cache"])
                continue
            for path in paths:
                executable = first if path == paths[0] else first._as_compiled_from(modules[path])
                outcomes[path][name] = executable.report
                if path in outputs:
                    if is_batch:
                        make_parent(outputs[path])
                    executable.save(outputs[path])
        return outcomes

    def identity(module: Module) -> Hashable:
        from hlopass.compiling import Program

        return Program(module, Target(names[0])).identity

    if is_batch:
        classes, status = for_each_class(inputs, identity, compile_class, jobs, "compiling")
    else:
        classes, status = [compile_class(list(inputs))], 0
    by_path = {path: outcomes for group in classes for path, outcomes in group.items()}
    for path in filter(by_path.__contains__, inputs):
        status = max(status, _print(path, by_path[path], as_json=as_json))
    return status


def _misfit(error: DoesNotFitError, module: Module, target: str, *, cache: bool) -> dict[str, Any]:
    """Return as much of a report as there is without an executable."""
    from hlopass.compiling import Program

    program = Program(module, Target(target))
    facts = {"device_kind": error._device_kind, "num_devices": program.device_count, "hash": program.hash}
    if error.estimate:
        estimated = error.estimate.to_json()
        facts |= {name: estimated[name] for name in ("peak_bytes", "capacity_bytes", "buffers")}
    return {"target": target, **facts, "cache": "miss" if cache else "off", "error": str(error)}


def _print(path: str, outcomes: Outcomes, *, as_json: bool) -> int:
    misfits = [outcome for outcome in outcomes.values() if isinstance(outcome, dict)]
    if as_json:
        for outcome in outcomes.values():
            fields = outcome if isinstance(outcome, dict) else outcome.to_json()
            click.echo(json.dumps({"input": path, "fits": "error" not in fields, **fields}))
    elif len(outcomes) > 1 or not misfits:
        from hlopass.render import report_text

        reports = {
            target: None if isinstance(outcome, dict) else outcome for target, outcome in outcomes.items()
        }
        click.echo(report_text(path, reports))
    for misfit in misfits:
        click.echo(misfit["error"], err=True)
    return int(bool(misfits))
