"""`hlopass.compile` and `hlopass.load_executable`, which join the compiler, its estimates and the runtime."""

from __future__ import annotations

from collections.abc import Mapping

from hlopass.compiling import (
    Artifact,
    Job,
    Program,
    artifact_for,
    compiler_versions,
    machine_digest,
    read_artifact,
)
from hlopass.errors import HlopassError, SourceLocation
from hlopass.formats import parse
from hlopass.ir import Module, require_module
from hlopass.runtime import Executable
from hlopass.support import StrPath
from hlopass.targets import Target


def compile(
    module: Module,
    target: str = "cpu",
    *,
    slices: int = 1,
    options: Mapping[str, bool | int | float | str] | None = None,
    cache: bool = True,
    verbose: bool = False,
) -> Executable:
    """Compile for `cpu`, the attached `gpu` or `tpu`, or hardware by name, such as `v5e:2x4` or `h100:16`.

    `options` are XLA's compiler options. `verbose` lets the compiler's log through. A program that is too
    big for the device raises `DoesNotFitError`.
    """

    def ask_the_estimate(program: Program, job: Job) -> None:
        from hlopass.estimating import require_fit

        require_fit(program, job, cache=cache)

    require_module(module)
    chosen = Target.parse(target, slices)
    artifact = artifact_for(
        module, chosen, options, cache=cache, verbose=verbose, require_fit=ask_the_estimate
    )
    return Executable(artifact, module.copy())


def load_executable(path: StrPath, target: str | None = None, *, recompile: bool = False) -> Executable:
    """Read an `.hlox` file, for its own target or for `target`.

    One that was compiled for another target, compiler version or CPU is refused, unless `recompile` allows
    compiling the module inside again. Code that a known fault of XLA's may have spoiled is always compiled
    again. The file holds machine code, which runs when the result is called.
    """
    artifact = read_artifact(path)
    module, report = parse(artifact.module, str(path)), artifact.report
    built_for = Target(report.target, report.slices)
    wanted = Target.parse(target) if target else built_for
    if wanted.name == built_for.name or wanted == built_for.attached:
        problem = _staleness(artifact, built_for)
    else:
        problem = f"it was compiled for {built_for}, not {wanted}"
    if problem is None and not _may_be_miscompiled(artifact, Program(module, built_for)):
        return Executable(artifact._replace(module=b""), module)
    if problem and not recompile:
        raise HlopassError(
            problem, SourceLocation(str(path)), ["--recompile compiles the module inside again"]
        )
    if problem is None or wanted.name == built_for.name:
        return compile(module, built_for.name, slices=built_for.slices, options=report.options)
    return compile(module, wanted.name)


def _may_be_miscompiled(artifact: Artifact, program: Program) -> bool:
    """Whether it was compiled without a remedy that the module needs, or without a row for each rank."""
    report = artifact.report
    needed = {fault.name for fault in program.faults}
    return not needed <= set(report.avoided_faults or ()) or report.ranks != program.ranks


def _staleness(artifact: Artifact, target: Target) -> str | None:
    for name, installed in compiler_versions(target).items():
        if (used := artifact.report.compiler.get(name)) != installed:
            return f"it was compiled by {name} {used}, and {installed} is installed"
    if target.name == "cpu" and artifact.environment != machine_digest(target):
        return "it was compiled for a CPU with other instructions than this one's"
    return None
