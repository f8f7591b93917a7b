"""From a checked program to its code: look in the cache, and only then start XLA."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from hlopass.compat.forks import is_in_a_job
from hlopass.compiling._artifact import Artifact, read_artifact, write_artifact
from hlopass.compiling._cache import Cache, cache_key
from hlopass.compiling._environment import compiler_versions, machine_digest
from hlopass.compiling._job import Job, job_for
from hlopass.compiling._program import Program, process_tie
from hlopass.compiling._refusals import CompilerRefusal, check_fit, check_partial_sums, explain_failure
from hlopass.compiling._settings import Setting, asks_for_a_dump, note_flags_were_read
from hlopass.compiling._worker import in_worker
from hlopass.errors import HlopassError
from hlopass.ir import Module
from hlopass.support import return_freed_memory
from hlopass.targets import Target


def artifact_for(
    module: Module,
    target: Target,
    options: Mapping[str, Setting] | None = None,
    *,
    cache: bool,
    verbose: bool = False,
    require_fit: Callable[[Program, Job], None] = lambda *_: None,
) -> Artifact:
    """Compile a module. If it seems too large for hardware that is not attached, `require_fit` decides."""
    compiler_versions(target)  # A missing compiler is refused before the module is read.
    program = Program(module, target)
    job = job_for(program, options)
    build = partial(_build, program, job, require_fit, verbose=verbose)
    # The ids of a job's CPU devices depend on the job, and no process can open them while another waits.
    is_shareable = not process_tie(program.module) and not (target.name == "cpu" and is_in_a_job())
    try:
        if cache and is_shareable and not asks_for_a_dump(target, job.options):
            artifact, is_hit = Cache().get_or_compile(cache_key(program, job), build)
            state = "hit" if is_hit else "miss"
        else:
            artifact, state = build(), "off"
    except HlopassError as error:
        error.location = error.location or module.error("").location
        raise
    return artifact._replace(report=replace(program.with_own_names(artifact.report), cache=state))


def _build(
    program: Program, job: Job, require_fit: Callable[[Program, Job], None], *, verbose: bool
) -> Artifact:
    target, (module, order) = program.target, program.for_xla()
    job = replace(job, device_order=order)
    try:
        if target.is_offline:
            bytecode = module._native_bytecode()
            artifact = in_worker(_compile_to_file, read_artifact, job, bytecode, verbose=verbose)
        else:
            from hlopass.compiling.xla import run_job

            note_flags_were_read()
            artifact = run_job(job, module._native_bytecode())
            return_freed_memory()  # The compiler leaves hundreds of MiB in the heaps of its threads.
    except CompilerRefusal as refusal:
        error = explain_failure(program, refusal)
        if target.is_offline and refusal.is_out_of_hbm:
            require_fit(program, job)
        raise error from None
    check_partial_sums(program, artifact.report)
    if not target.is_offline:
        check_fit(program, artifact.report)
    elif artifact.report.memory.total > (artifact.report.memory.capacity or math.inf):
        require_fit(program, job)
    return artifact._replace(environment=artifact.environment or machine_digest(target))


def _compile_to_file(job: Job, bytecode: bytes, path: Path) -> None:
    from hlopass.compiling.xla import run_job

    write_artifact(path, run_job(job, bytecode))
