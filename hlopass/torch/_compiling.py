"""Takes a part of a tape through the passes and XLA, under the names and shardings of the user's tensors."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from hlopass.analysis import Role
from hlopass.compiling import compiler_versions
from hlopass.executables import compile
from hlopass.ir import DONOR, NAME, ROLE, Module
from hlopass.pipeline import (
    ChooseSchedule,
    Context,
    PipelineSpec,
    PipelineStage,
    Showing,
    build_pipeline,
    memory_limit_of,
)
from hlopass.running import rewritten
from hlopass.runtime.checking import with_nan_check
from hlopass.targets import Target, chip_of, memory_of
from hlopass.torch._compile_log import CompileLog
from hlopass.torch._export import finish_module
from hlopass.torch._globs import Globs
from hlopass.torch._pass_cache import rewrite_through_cache
from hlopass.torch._program import Agreement, CompiledProgram
from hlopass.torch._residents import Residents
from hlopass.torch.calls import Recording
from hlopass.torch.recorder import build_module
from hlopass.torch.tape import COUNTER, Number, Request
from hlopass.torch.tracing import Input, Traced
from hlopass.transforms import mark_layers


class Settings(NamedTuple):
    """The options of `jit` that decide what a program becomes."""

    mesh: Any
    shardings: Globs
    pipeline: PipelineSpec
    target: Target
    cache: bool
    showing: Showing
    memory: int | str | None


class Names(NamedTuple):
    """What is known of the tensors of a call."""

    label: str
    tensors: Sequence[Input]
    slot_of: Callable[[Any], int | None]
    is_complete: bool
    """Whether these are all that a glob may name."""


def compile_program(
    request: Request, names: Names, kernels: Recording, settings: Settings, history: CompileLog
) -> CompiledProgram:
    """Write the request as a module, shard it, run the passes and compile it, with one line in the log."""
    target = settings.target
    _prepare_for(target)
    inputs, others = _inputs_of(request, names)
    with history.compiling(names.label, request, inputs) as hits:
        module = build_module(list(request.inputs), request.outputs, target.platform, names.label)
        module.attributes["sym_name"] = names.label
        _write_signature(module, inputs, request)
        unused = [input for input in others if names.slot_of(input.tensor) is None]
        residents = Residents(inputs, unused, request.updates, is_training=request.is_training)
        traced = Traced(module, [*inputs, *others], request.updates)
        _shard(traced, residents, names, kernels, settings)
        reserved, settings = _memory_of_others(residents, module, settings, is_training=request.is_training)
        module, nan_in = with_nan_check(module, by_location=True) if request.finds_nans else (module, None)
        COUNTER.programs += 1
        module, hits.passes = _rewrite(module, settings, reserved)
        executable = compile(module, target.name, cache=settings.cache)
        hits.executable = executable.report.cache == "hit"
    agreements = [
        Agreement(
            f"'{input.name}'" if input.names else "a number" if type(source) is Number else "a tensor",
            input.is_state,
            type(source) is Number and source.is_seed,
        )
        for input, source in zip(inputs, request.inputs.values())
    ]
    return CompiledProgram(executable, agreements, set(request.updates), len(request.outputs), nan_in)


def _shard(
    traced: Traced, residents: Residents, names: Names, kernels: Recording, settings: Settings
) -> None:
    """Give a module its shardings, and finish it."""
    module, target = traced.module, settings.target
    mesh = kernels.mesh if settings.shardings == "auto" else None
    if mesh:
        residents.write_earlier_choices(module, mesh)
    limit = memory_limit_of(settings.memory) or (memory_of(target) if target.name != "cpu" else None)
    share = residents.share_of(limit) if limit else None
    finish_module(traced, kernels, settings.shardings, target, is_complete=names.is_complete, memory=share)
    if mesh:
        residents.remember_choices(module, mesh)


def _memory_of_others(
    residents: Residents, module: Module, settings: Settings, *, is_training: bool
) -> tuple[int, Settings]:
    """Return the bytes that other programs hold on each device, and the settings that keep them to that.

    Where a backward pass has no room beside the optimizer's state, the update leaves all of it on the host.
    """
    chip, limit = chip_of(settings.target), memory_limit_of(settings.memory)
    memory = memory_of(settings.target) if limit is None else limit
    stages = build_pipeline(settings.pipeline)
    may_offload = chip and chip.host and any(isinstance(stage, ChooseSchedule) for stage in stages)
    if not (may_offload and memory) or residents.has_room_for_moments(module, memory):
        return residents.absent_bytes(module, with_moments=True), settings
    if not is_training:
        settings = settings._replace(pipeline=list(map(_offloading_state, stages)))
    return residents.absent_bytes(module, with_moments=False), settings


def _offloading_state(stage: PipelineStage) -> PipelineStage:
    if isinstance(stage, ChooseSchedule):
        return replace(stage, overrides=(("offload", "state", "1"), *stage.overrides))
    return stage


def _rewrite(module: Module, settings: Settings, reserved: int) -> tuple[Module, bool]:
    """Return the module after the passes, and whether it is the cache's. Passes that are watched do run."""
    context = Context(
        module, settings.target, requested_memory=memory_limit_of(settings.memory), reserved_memory=reserved
    )
    if settings.cache and settings.showing == Showing():
        return rewrite_through_cache(context, settings.pipeline)
    return settings.showing.around(
        lambda _: rewritten(context, settings.pipeline, cache=settings.cache), module
    ), False


def _prepare_for(target: Target) -> None:
    """Raise if XLA cannot compile for the target, and have it share a card with PyTorch."""
    compiler_versions(target)
    if target.name == "tpu" and "torch_xla" in sys.modules:
        from hlopass.torch.xla import require_free_tpu

        require_free_tpu()
    if target.name == "gpu" and torch.cuda.is_initialized():
        # JAX would take three quarters of the card at once, and the model is on it already.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def _inputs_of(request: Request, names: Names) -> tuple[list[Input], list[Input]]:
    """Return what each input of the program is, and the named tensors that it does not take."""
    by_slot = {names.slot_of(named.tensor): named for named in reversed(names.tensors)}
    inputs = [
        (type(source) is int and by_slot.get(source))
        or Input([], None, None if value.type.shape else Role.OTHER)
        for value, source in request.inputs.items()
    ]
    taken = set(map(id, inputs))
    return inputs, [named for named in names.tensors if id(named) not in taken]


def _write_signature(module: Module, inputs: Sequence[Input], request: Request) -> None:
    main = module.main
    with module.scope(), main.batch():
        results = main.outputs
        for port, input in zip(main.inputs, inputs):
            port.attributes.update({NAME: input.name or None, ROLE: input.role and input.role.value})
            if port.index in request.updates:
                port.attributes[DONOR] = True
                results[request.updates[port.index]].attributes[NAME] = input.name or None
        for number in request.losses:
            results[number].attributes[ROLE] = "loss"
        mark_layers(main)
