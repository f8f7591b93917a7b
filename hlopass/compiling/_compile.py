"""`hlopass.compile`: check the module, look in the cache, and only then start XLA."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace

from hlopass.compat.forks import is_in_a_job
from hlopass.compiling._cache import Cache
from hlopass.compiling._environment import compiler_versions, machine_digest
from hlopass.compiling._estimate import estimate_job, misfit_error
from hlopass.compiling._executable import Executable
from hlopass.compiling._jobs import cache_key, job_for
from hlopass.compiling._program import Program
from hlopass.compiling._refusals import check_fit, check_partial_sums, explain_failure, is_out_of_hbm
from hlopass.compiling._settings import asks_for_a_dump, note_flags_were_read
from hlopass.errors import HlopassError
from hlopass.ir import Module, require_module
from hlopass.reports import Artifact, CompilerRefusal, Job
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
    """Compile for `cpu`, `gpu`, the attached `tpu`, or a topology such as `v5e:2x4`, which needs no TPU.

    `options` are XLA's compiler options. `verbose` lets the TPU compiler's log through. A program that is too
    big for the device raises `DoesNotFitError`.
    """
    require_module(module)
    chosen = Target.parse(target, slices)
    compiler_versions(chosen)  # A missing compiler is refused before the module is read.
    program = Program(module, chosen)
    job = job_for(program, chosen, options)

    def build() -> Artifact:
        return _build(program, job, cache=cache, verbose=verbose)

    # The ids of a job's CPU devices depend on the job, and no process can open them while another waits.
    is_shareable = not program.process_tie and not (chosen.name == "cpu" and is_in_a_job())
    try:
        if cache and is_shareable and not asks_for_a_dump(chosen, job.options):
            artifact, is_hit = Cache().get_or_compile(cache_key(program, job), build)
            state = "hit" if is_hit else "miss"
        else:
            artifact, state = build(), "off"
    except HlopassError as error:
        error.location = error.location or module.error("").location
        raise
    report = replace(program.with_own_names(artifact.report), cache=state)
    return Executable(artifact._replace(report=report), module.copy())


def _build(program: Program, job: Job, *, cache: bool, verbose: bool) -> Artifact:
    target, (module, order) = Target(job.target, job.slices), program.for_xla()
    job = replace(job, device_order=order)
    try:
        if target.is_topology:
            from hlopass.compiling._worker import run_job_in_worker

            artifact = run_job_in_worker(job, module._native_bytecode(), verbose=verbose)
        else:
            from hlopass.backend import run_job

            note_flags_were_read()
            artifact = run_job(job, module._native_bytecode())
    except CompilerRefusal as refusal:
        error = explain_failure(program, target, refusal)
        if target.is_topology and is_out_of_hbm(refusal):
            _require_fit(program, job, cache=cache)
        raise error from None
    check_partial_sums(program, artifact.report)
    if not target.is_topology:
        check_fit(program, target, artifact.report)
    elif artifact.report.memory.total > (artifact.report.memory.capacity or math.inf):
        _require_fit(program, job, cache=cache)
    return artifact._replace(environment=artifact.environment or machine_digest(target))


def _require_fit(program: Program, job: Job, *, cache: bool) -> None:
    """The peak of the compiler's buffer assignment decides, as it does for `estimate`."""
    found = estimate_job(program, job, cache=cache, verbose=False)
    if not found.fits:
        raise misfit_error(program, found) from None
