"""`hlopass.profile`: run a module on the attached devices, and say where its time goes."""

from __future__ import annotations

import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hlopass.compiling import CompilerRefusal, Program, explain_failure, job_for
from hlopass.errors import HlopassError
from hlopass.estimating._attribution import Attribution, ModelPlace, tagged_copy
from hlopass.estimating._estimate import Explanation
from hlopass.estimating._figures import Estimate, module_of, totals
from hlopass.estimating._traces import shared_out, traced_intervals
from hlopass.estimating.dumps import Ledger
from hlopass.ir import Module, require_module
from hlopass.runtime import Executable
from hlopass.support import StrPath
from hlopass.targets import Target, chip_of

_FEWEST_RUNS, _MOST_RUNS, _ENOUGH_SECONDS, _TRACED_RUNS = 3, 50, 2.0, 2
# The profiler cannot tell which instruction a kernel in a CUDA graph is from.
_WITHOUT_GRAPHS = {"xla_gpu_enable_command_buffer": ""}


@dataclass(frozen=True)
class Timing:
    """The `measured` and `modelled` seconds of a step in the instructions from one `location` and `scope`."""

    scope: str
    location: str
    measured: float
    modelled: float
    flops: int = 0
    """Those of its matmuls and convolutions."""
    bytes: int = 0
    """What it reads and writes."""


@dataclass(frozen=True)
class Profile:
    """A step that was measured on `num_devices` of a `device_kind` in a `target`, beside the model's.

    `timings` are those of each place, which `by_line` adds up by location. `runs` counts the calls, and
    `to_json()` gives what `hlopass profile --json` prints.
    """

    target: str
    device_kind: str
    num_devices: int
    step_seconds: float
    """The median of `runs` calls, each until its results are ready, with the profiler off."""
    runs: int
    timings: tuple[Timing, ...]
    estimate: Estimate | None
    """It is None for a chip whose rates hlopass does not know."""

    @property
    def by_module(self) -> dict[str, float]:
        """The measured seconds of each scope, with the layers taken together."""
        return totals((module_of(timing.scope), timing.measured) for timing in self.timings)

    @property
    def by_line(self) -> dict[str, float]:
        return totals((timing.location, timing.measured) for timing in self.timings)

    def to_json(self) -> dict[str, Any]:
        facts = ("target", "device_kind", "num_devices", "step_seconds", "runs", "by_module", "by_line")
        return {name: getattr(self, name) for name in facts} | {
            "modelled_step_seconds": self.estimate and self.estimate.step_seconds,
            "timings": [vars(timing) for timing in self.timings],
        }


def profile(
    module: Module,
    target: str = "cpu",
    inputs: Sequence[Any] | StrPath | None = None,
    *,
    options: Mapping[str, bool | int | float | str] | None = None,
) -> Profile:
    """Run a module on `cpu`, or on the attached `gpu` or `tpu`, and measure where its time goes.

    `inputs` are the arguments or an `.npz` file of them, and by default are random.
    """
    from hlopass.runtime.checking import arguments_for

    require_module(module)
    chosen = Target.parse(target)
    if chosen.is_offline:
        raise HlopassError(
            f"a profile runs the module, so it needs cpu, gpu or tpu, not '{target}'",
            notes=["`hlopass estimate` needs no hardware"],
        )
    program = Program(module, chosen)
    executable, ledger = _compiled(program, options or {})
    step = _RepeatedCall(executable, arguments_for(executable, inputs))
    times = step.times()
    tags = {work.name: work.tags for work in ledger.work}
    tags |= {collective.name: collective.tags for collective in ledger.collectives}
    measured = shared_out(traced_intervals(lambda: [step.run() for _ in range(_TRACED_RUNS)], tags))
    explained = Explanation(ledger, program, chosen, chip) if (chip := chip_of(chosen)) else None
    attribution = explained.attribution if explained else Attribution(program.for_xla()[0])
    modelled = explained.seconds() if explained else {}
    done = {work.name: (work.count * work.flops, work.count * work.bytes) for work in ledger.work}
    by_place = defaultdict[ModelPlace, list[tuple[Any, ...]]](list)
    for name, own in tags.items():
        figures = measured.get(name, 0) / _TRACED_RUNS, modelled.get(name, 0), *done.get(name, (0, 0))
        by_place[attribution.place(own)].append(figures)
    timings = (Timing(place.scope, place.location, *map(sum, zip(*rows))) for place, rows in by_place.items())
    return Profile(
        chosen.name,
        executable.report.device_kind,
        executable.report.num_devices,
        statistics.median(times),
        len(times),
        tuple(sorted(timings, key=lambda timing: -timing.measured)),
        explained.estimate("off") if explained else None,
    )


def _compiled(program: Program, options: Mapping[str, bool | int | float | str]) -> tuple[Executable, Ledger]:
    """Compile the module with its ops tagged, so that one compile gives the code and what it is made of."""
    from hlopass.compiling.xla import run_job
    from hlopass.estimating._partial_compile import read_dump

    module, order = program.for_xla()
    with tempfile.TemporaryDirectory(prefix="hlopass-") as folder:
        own = {**(_WITHOUT_GRAPHS if program.target.platform == "cuda" else {}), **options}
        job = replace(job_for(program, {**own, "xla_dump_to": folder}), device_order=order)
        try:
            artifact = run_job(job, tagged_copy(module)._native_bytecode())
        except CompilerRefusal as refusal:
            raise explain_failure(program, refusal) from None
        report = replace(program.with_own_names(artifact.report), options=own)
        return Executable(artifact._replace(report=report), program.module), read_dump(job, Path(folder))


class _RepeatedCall:
    """Calls an executable on the same arguments again and again, although it may consume them."""

    def __init__(self, executable: Executable, arrays: Sequence[Any]) -> None:
        self._executable, self._arrays = executable, arrays
        self._placed = executable.place(*arrays)

    def run(self) -> float:
        import jax

        if any(array.is_deleted() for array in self._placed):
            self._placed.clear()
            self._placed += self._executable.place(*self._arrays)
        jax.block_until_ready(self._placed)
        start = time.perf_counter()
        jax.block_until_ready(self._executable(*self._placed))
        return time.perf_counter() - start

    def times(self) -> list[float]:
        self.run()  # The first call loads the code.
        times = list[float]()
        while len(times) < _FEWEST_RUNS or (len(times) < _MOST_RUNS and sum(times) < _ENOUGH_SECONDS):
            times.append(self.run())
        return times
