"""A PyTorch function or module as a self-contained StableHLO module."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch_xla import runtime

from hlopass.compat import pytorch
from hlopass.dialects import ir
from hlopass.formats import parse
from hlopass.ir import Module
from hlopass.jax import NamedArguments, Selection
from hlopass.passes.normalize_shardings import normalize
from hlopass.sharding import Style
from hlopass.torch._donation import keep_state_in_place
from hlopass.torch._globs import Spec, shard_inputs
from hlopass.torch.state import State, postponing_signals, turn
from hlopass.torch.xla import (
    Call,
    Input,
    Outcome,
    Places,
    Recording,
    arrange_signature,
    mesh_or_global,
    protecting_live_tensors,
    trace,
)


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
    shardings: Mapping[str, Spec] | None = None,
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
    mesh. `shardings` maps globs over the names of arguments and weights to their axes.
    """
    members, arguments = state_of(function, state), named_arguments(function, args, kwargs or {})
    with turn():
        donated = arguments.select(donate, also=[each.name for each in members.entries()])
        call = Call(function, arguments, members, state is not None, donated, freezes_weights=freeze_weights)
        return export_call(call, mesh, shardings or {}, platform).module


def state_of(function: Callable[..., Any], state: Any, *, has_gradients: bool = False) -> State:
    return State(
        state, function if isinstance(function, torch.nn.Module) else None, has_gradients=has_gradients
    )


def named_arguments(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> NamedArguments:
    return NamedArguments(
        function.forward if isinstance(function, torch.nn.Module) else function, args, kwargs
    )


class Exported(NamedTuple):
    module: Module
    inputs: list[Input]
    updates: dict[int, int]
    """For each input that is changed in place, the number of the result that is its new value."""
    outcome: Outcome


def export_call(call: Call, mesh: Any, globs: Mapping[str, Spec], platform: str) -> Exported:
    pytorch.require_exact_dtypes()
    _keep_off_the_tpu()
    recording = Recording(platform, mesh_or_global(mesh))
    places = Places({id(each): path for path, each in reversed(list(call.state.modules()))})
    given = [
        *(leaf.value for tree in call.trees.values() for leaf in tree.tensors),
        *(each.tensor for each in call.state.entries()),
    ]
    with (
        postponing_signals(),
        recording.active(),
        protecting_live_tensors(given, call.state.optimizers),
        places.recording(),
    ):
        traced = trace(call, places)
    call.guards.forget_temporaries()
    label = getattr(call.function, "__name__", type(call.function).__name__)
    module = parse(traced.bytecode, label)
    places.write_to(module)
    module.attributes["sym_name"] = label
    for call_op in module.find("stablehlo.custom_call"):
        call_op.attributes["call_target_name"] = pytorch.untagged(str(call_op.target))
    inputs, updates = arrange_signature(module.main, traced)
    normalize(module, Style.SHARDY, recording.mesh)
    shard_inputs(module, inputs, globs, recording.mesh)
    keep_state_in_place(module, updates)
    _nest_kernels(module, recording.kernels)
    module.verify()
    return Exported(module, inputs, updates, traced.outcome)


def _keep_off_the_tpu() -> None:
    """Tracing needs no accelerator, and a TPU serves one runtime at a time."""
    if runtime.device_type() == "TPU" and not pytorch.has_started():
        logging.getLogger("hlopass.torch").warning(
            "warning: torch_xla stays on the CPU in this process, since tracing must not open the TPU; "
            "to run torch_xla itself there, call torch_xla.device() first"
        )
        runtime.set_device_type("CPU")


def _nest_kernels(module: Module, kernels: Mapping[str, Module]) -> None:
    for target in filter(module._custom_call_targets().__contains__, kernels):
        kernel = kernels[target].copy_into(module.context)
        kernel.attributes["sym_name"] = target
        kernel.op.raw.clone(ip=ir.InsertionPoint(module.body))
