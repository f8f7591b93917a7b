"""`hlopass.estimate`: ask the compiler what a program takes, without waiting for its code."""

from __future__ import annotations

import functools
import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from hlopass.compiling import (
    Cache,
    CompilerRefusal,
    Job,
    Program,
    cache_key,
    compiler_versions,
    digest_of,
    explain_failure,
    from_json,
    in_worker,
    job_for,
    to_json,
)
from hlopass.errors import DoesNotFitError, HlopassError
from hlopass.estimating._attribution import Attribution, ModelPlace, numbering_of, tagged_copy
from hlopass.estimating._figures import CollectiveCost, Estimate, LiveBuffer, describe_finding
from hlopass.estimating._findings import findings_of
from hlopass.estimating._kernels import kernel_flops
from hlopass.estimating._time import TimeModel
from hlopass.estimating.dumps import LEDGER_FORMAT, HloCollective, Ledger, Work
from hlopass.ir import Module, require_module
from hlopass.pipeline import Size
from hlopass.sharding import Mesh
from hlopass.support import format_bytes
from hlopass.targets import (
    CHIPS,
    Chip,
    Target,
    allocator_share,
    attached_devices,
    chip_of,
    host_memory_of,
    memory_of,
)

_LISTED_BUFFERS = 5


def estimate(
    module: Module,
    target: str,
    *,
    memory: int | str | None = None,
    host_memory: int | str | None = None,
    slices: int = 1,
    options: Mapping[str, bool | int | float | str] | None = None,
    cache: bool = True,
    verbose: bool = False,
) -> Estimate:
    """Say what takes the memory and the time on each chip of a target, whether or not the program fits.

    The memory is the compiler's own figure, and the time is a model. `memory` is what the program may use on
    each chip, and `host_memory` what a whole host has, as bytes or a size such as `"40G"`. The other
    arguments are those of `compile`.
    """
    require_module(module)
    chosen = Target.parse(target, slices)
    limits = _stated_limits(chosen, memory, host_memory)
    compiler_versions(chosen)
    program = Program(module, chosen)
    try:
        found = _estimate_job(program, job_for(program, options), cache=cache, verbose=verbose)
    except HlopassError as error:
        error.location = error.location or module.error("").location
        raise
    return replace(found, **limits)


def _stated_limits(target: Target, memory: int | str | None, host_memory: int | str | None) -> dict[str, Any]:
    """Return the fields of an estimate that the user's sizes replace."""
    limits: dict[str, Any] = {}
    if memory is not None:
        limits |= {"capacity_bytes": positive_size(memory), "allocator_share": None}
    if host_memory is not None:
        limits["host_capacity_bytes"] = host_memory_of(target, positive_size(host_memory))
    return limits


def positive_size(size: int | str) -> int:
    """Return the bytes of a size such as `"40G"`, which may not be 0."""
    if not (count := Size.parse(str(size))):
        raise HlopassError("a memory must have more than 0 bytes")
    return int(count)


def _estimate_job(program: Program, job: Job, *, cache: bool, verbose: bool) -> Estimate:
    target = program.target
    if (chip := chip_of(target)) is None:
        kind = attached_devices(target)[0].device_kind
        raise HlopassError(f"hlopass has no rates for the {kind}", notes=[f"it knows {', '.join(CHIPS)}"])
    ledger, state = ledger_for(program, job, cache=cache, verbose=verbose)
    return Explanation(ledger, program, target, chip).estimate(state)


def ledger_for(program: Program, job: Job, *, cache: bool, verbose: bool) -> tuple[Ledger, str]:
    """Return what the compiler's dump says, and whether that came from the cache."""
    target, (module, order) = program.target, program.for_xla()
    job = replace(job, device_order=order)

    def tally() -> Ledger:
        bytecode = tagged_copy(module)._native_bytecode()
        try:
            if target.is_offline or target.name == "cpu":
                return in_worker(_ledger_to_file, _read_ledger, job, bytecode, verbose=verbose)
            return _ledger_here(job, bytecode)
        except CompilerRefusal as refusal:
            raise explain_failure(program, refusal) from None

    if not cache or target.name == "cpu":  # The cores and the memory of a CPU are no part of the key.
        return tally(), "off"
    key = digest_of(cache_key(program, job), numbering_of(module), *order)
    entries = Cache()
    if ledger := entries.read_data(key, ".profile", Ledger, LEDGER_FORMAT):
        return ledger, "hit"
    ledger = tally()  # It takes only seconds, so no process waits for another.
    entries.write_data(key, ".profile", ledger, LEDGER_FORMAT, "the estimate")
    return ledger, "miss"


def _ledger_here(job: Job, bytecode: bytes) -> Ledger:
    """Compile in this process. It may own the attached accelerator already, which no worker could open."""
    from hlopass.estimating._partial_compile import ledger_of

    with tempfile.TemporaryDirectory(prefix="hlopass-") as folder:
        return ledger_of(job, bytecode, Path(folder), to_the_end=True)


def _ledger_to_file(job: Job, bytecode: bytes, path: Path) -> None:
    from hlopass.estimating._partial_compile import ledger_of

    path.write_text(json.dumps(to_json(ledger_of(job, bytecode, path.with_name("dump")))))


def _read_ledger(path: Path) -> Ledger:
    ledger: Ledger = from_json(Ledger, json.loads(path.read_text()))
    return ledger


def require_fit(program: Program, job: Job, *, cache: bool) -> None:
    """Refuse a program whose buffers do not fit. Their peak decides, as it does for `estimate`."""
    found = _estimate_job(program, job, cache=cache, verbose=False)
    if not found.fits:
        raise _misfit_error(program, found) from None


def _misfit_error(program: Program, found: Estimate) -> DoesNotFitError:
    where, need, have, buffers = "each device", found.peak_bytes, found.capacity_bytes, found.buffers
    if need <= have:
        where, buffers = "each device's share of the host", found.host_buffers
        need, have = found.host_bytes, found.host_capacity_bytes
    groups = defaultdict[object, list[LiveBuffer]](list)
    for buffer in buffers:
        groups[buffer.bytes, buffer.shape, buffer.category].append(buffer)
    lines = [_describe(*alike) for alike in list(groups.values())[:_LISTED_BUFFERS]]
    error = DoesNotFitError(
        f"the program does not fit on {found.target}: "
        f"it needs {format_bytes(need)} on {where}, which has {format_bytes(have)}",
        program.module.error("").location,
        ["\n".join(["the largest buffers at the peak:", *lines]), *map(describe_finding, found.findings)],
    )
    error._device_kind, error.estimate = found.device_kind, found
    return error


def _describe(first: LiveBuffer, *alike: LiveBuffer) -> str:
    scope, more = f" in {first.scope}" if first.scope else "", f" and {len(alike)} more" if alike else ""
    size = format_bytes(first.bytes)
    return f"{size:>11}  {first.shape} {first.category}: {first.name} at {first.location}{scope}{more}"


class Explanation:
    """A ledger beside the module whose ops its tags count."""

    def __init__(self, ledger: Ledger, program: Program, target: Target, chip: Chip) -> None:
        module, order = program.for_xla()
        self._ledger, self._target = ledger, target
        self._mesh = Mesh(program.mesh.axes) if order else program.mesh
        self.attribution, self.model = Attribution(module), TimeModel(target, chip, ledger.chip)
        self.work = _with_kernel_flops(ledger.work, self.attribution)

    def seconds(self) -> dict[str, float]:
        """Return the modelled time of each instruction, by its name."""
        collectives = {sent.name: self.model.collective_seconds(sent) for sent in self._ledger.collectives}
        return collectives | {work.name: self.model.work_seconds(work) for work in self.work}

    def estimate(self, cache: str) -> Estimate:
        """Return the estimate. `cache` says where the ledger came from."""
        ledger, attribution, model, target = self._ledger, self.attribution, self.model, self._target
        buffers = list(map(attribution.buffer, ledger.device.residents))
        capacity, workspace, share = ledger.chip.capacity, 0, None
        if target.is_offline and target.chip.gpu:
            workspace = ledger.device.workspace_bytes
            share = allocator_share(target.chip, target.device_count)
            capacity = max(1, (memory_of(target) or 0) - workspace)
        return Estimate(
            target=target.name,
            device_kind=ledger.chip.kind,
            num_devices=len(ledger.chip.places),
            cache=cache,
            peak_bytes=ledger.device.peak_bytes,
            capacity_bytes=capacity,
            buffers=_largest_first(buffers),
            course=ledger.device.course,
            time=model.step(self.work, ledger.collectives, ledger.transfers),
            unknown_loops=tuple(attribution.place(tags).location for tags in ledger.uncounted_loops),
            collectives=_collectives(ledger.collectives, attribution, model, self._mesh),
            findings=findings_of(ledger, attribution, buffers),
            host_bytes=ledger.host.peak_bytes,
            host_capacity_bytes=host_memory_of(target),
            host_buffers=_largest_first(map(attribution.buffer, ledger.host.residents)),
            workspace_bytes=workspace,
            allocator_share=share,
        )


def _largest_first(buffers: Iterable[LiveBuffer]) -> tuple[LiveBuffer, ...]:
    return tuple(sorted(buffers, key=lambda buffer: -buffer.bytes))


def _with_kernel_flops(work: Sequence[Work], attribution: Attribution) -> list[Work]:
    """Fill in each kernel's FLOPs from the module, since XLA cannot see into a kernel."""
    count = functools.cache(kernel_flops)

    def completed(instruction: Work) -> Work:
        op = attribution.op(instruction.tags) if instruction.is_kernel and not instruction.flops else None
        return replace(instruction, flops=count(op)) if op else instruction

    return list(map(completed, work))


def _collectives(
    collectives: Sequence[HloCollective], attribution: Attribution, model: TimeModel, mesh: Mesh
) -> tuple[CollectiveCost, ...]:
    coordinates = {axis.name: mesh.coordinates([axis]) for axis in mesh.whole_axes}
    groups: dict[tuple[str, tuple[str, ...], ModelPlace], list[HloCollective]] = {}
    for collective in collectives:
        axes = tuple(
            name for name, along in coordinates.items() if len(set(along[list(collective.group)])) > 1
        )
        groups.setdefault((collective.kind, axes, attribution.place(collective.tags)), []).append(collective)
    costs = (
        CollectiveCost(
            kind,
            sum(collective.count for collective in alike),
            sum(collective.count * collective.bytes for collective in alike),
            axes,
            *place,
            sum(map(model.collective_seconds, alike)),
        )
        for (kind, axes, place), alike in groups.items()
    )
    return tuple(sorted((cost for cost in costs if cost.count), key=lambda cost: -cost.seconds))
