"""A PyTorch function as a self-contained module, and the finishing that `jit`'s modules get too."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch

from hlopass.analysis import Survey
from hlopass.dialects import ir
from hlopass.errors import HlopassError
from hlopass.ir import Module, Port
from hlopass.jax import NamedArguments, Selection
from hlopass.running import choose_shardings
from hlopass.sharding import SHARDY, Mesh, Sharding, Style, is_constraint, meshes_of, set_shardings
from hlopass.support import pausing_the_collector
from hlopass.targets import Target
from hlopass.torch._globs import Globs, shard_inputs
from hlopass.torch.calls import Recording, call_jax, mesh_or_global
from hlopass.torch.state import TURNS, State, interruptible, postponing_signals
from hlopass.torch.tape import NeedsTorchXla, Recorder
from hlopass.torch.tracing import Call, Traced, trace
from hlopass.transforms import normalize_shardings

_TYPICAL = {"cuda": Target.parse("h100:8")}
"""An export knows only its platform, so its shardings are chosen for such hardware."""


@pausing_the_collector()
def export(
    function: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    donate: Selection = (),
    mesh: Any = None,
    freeze_weights: bool = False,
    platform: str = "tpu",
    state: Any = None,
    shardings: Globs | None = None,
) -> Module:
    """Trace a function or an `nn.Module`. Each `call_jax` becomes a site and a kernel for `platform`.

    The module takes the tensors in the arguments, in order and under their names; then the parameters and
    buffers of an `nn.Module` and of `state`, unless `freeze_weights` makes them constants; then the state
    and the learning rates of the optimizers in `state`; then `rng_seed`, if the graph draws random numbers.
    It returns the function's tensors, then the new value of each input that was changed in place. Any other
    tensor that the function reads is baked in. Of an input, only the shape, dtype and sharding are read, so
    meta tensors will do.

    `state` holds the modules and optimizers that the function uses, and is donated. `donate` chooses other
    arguments and weights by name or number. `mesh` is a dict of axis sizes, and by default torch_xla's global
    mesh. `shardings` maps globs over the names of arguments and weights to their axes, or is `"auto"`.
    """
    members, arguments = State(state, function), named_arguments(function, args, kwargs or {})
    with TURNS.take(), postponing_signals(), interruptible():
        donated = arguments.select(donate, also=[entry.name for entry in members.entries()])
        call = Call(function, arguments, members, state is not None, donated, freezes_weights=freeze_weights)
        traced, recording = _trace(call, platform, mesh_or_global(mesh))
    finish_module(traced, recording, shardings or {}, _TYPICAL.get(platform))
    return traced.module


def _trace(call: Call, platform: str, mesh: Mesh | None) -> tuple[Traced, Recording]:
    """Record the function. If it turns out to use torch_xla's tensors or API, start again with torch_xla."""
    recording = Recording(recorder := Recorder(platform), platform, mesh)
    with suppress(NeedsTorchXla), recording.active():
        return trace(call, recorder), recording
    from hlopass.torch.xla import XlaTracer

    recording = Recording(tracer := XlaTracer(call_jax), platform, mesh)
    with recording.active():
        return trace(call, tracer), recording


def named_arguments(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> NamedArguments:
    """Return a call's arguments under their names. Those of a module are its `forward`'s."""
    own = function.forward if isinstance(function, torch.nn.Module) else function
    return NamedArguments(own, args, kwargs)


def finish_module(
    traced: Traced,
    recording: Recording,
    globs: Globs,
    target: Target | None,
    *,
    is_complete: bool = True,
    memory: int | None = None,
) -> None:
    """Give a recorded module its shardings, its donations and its kernels.

    `traced.inputs` may go on after the module's own. Unless they are complete, a glob need match none.
    """
    module = traced.module
    normalize_shardings(module, Style.SHARDY, recording.mesh)
    if globs == "auto":
        if recording.mesh is None:
            raise HlopassError('shardings="auto" chooses among the axes of a mesh, so it needs a mesh too')
        choose_shardings(module, recording.mesh, target, memory)
    else:
        shard_inputs(module, traced.inputs, globs, recording.mesh, is_complete=is_complete)
        if recording.mesh and is_complete and not (recording.kernels or globs):
            _warn_if_only_replicated(module, recording.mesh)
    _keep_state_in_place(module, traced.updates)
    _nest_kernels(module, recording.kernels)
    module.verify()


def _warn_if_only_replicated(module: Module, mesh: Mesh) -> None:
    if mesh.size > 1 and Survey.of(module).only_replicates:
        message = f'nothing is sharded, so the mesh {mesh} only replicates; try shardings="auto"'
        warnings.warn(message, stacklevel=1)


def _keep_state_in_place(module: Module, updates: Mapping[int, int]) -> None:
    """Give each new value its argument's sharding and buffer, so that the next call copies nothing.

    `updates` maps the arguments to those results.
    """
    main = module.main
    mesh = next((declared for declared in meshes_of(module).values() if declared.size > 1), None)
    with main.batch():
        inputs, outputs = main.inputs, main.outputs
        for index, result in {**_likely_updates(inputs, outputs, updates), **updates}.items():
            old, new = inputs[index], outputs[result]
            # torch_xla replicates what is unmarked.
            if mesh and old.is_donated and SHARDY not in old.attributes:
                everywhere = Sharding().with_rank(len(old.value.shape)).on(mesh)
                set_shardings(old, [everywhere], Style.SHARDY)
            if SHARDY in old.attributes:
                new.attributes[SHARDY] = old.attributes.raw(SHARDY)
            if old.is_donated and index in updates:
                old.donate(new)


def _likely_updates(
    inputs: Sequence[Port], outputs: Sequence[Port], known: Mapping[int, int]
) -> dict[int, int]:
    """Pair the other donors with results, in order, wherever a type has as many of each."""
    by_type: dict[ir.Type, tuple[list[int], list[int]]] = {}
    for port in inputs:
        if port.is_donated and port.index not in known:
            by_type.setdefault(port.type, ([], []))[0].append(port.index)
    taken = set(known.values())
    for port in outputs:
        if port.type in by_type and port.index not in taken and not _is_marked(port):
            by_type[port.type][1].append(port.index)
    return {
        donor: result
        for donors, results in by_type.values()
        if len(donors) == len(results)
        for donor, result in zip(donors, results)
    }


def _is_marked(result: Port) -> bool:
    producer = result.value.producer
    return SHARDY in result.attributes or (producer is not None and is_constraint(producer))


def _nest_kernels(module: Module, kernels: Mapping[str, Module]) -> None:
    for target in filter(module._custom_call_targets().__contains__, kernels):
        kernel = kernels[target].copy_into(module.context)
        kernel.attributes["sym_name"] = target
        kernel.op.raw.clone(ip=ir.InsertionPoint(module.body))
