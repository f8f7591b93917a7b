"""Runs a PyTorch function once on tensors without values, and returns the module that it builds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from hlopass.analysis import Role
from hlopass.compat import pytorch, torch_tracing
from hlopass.errors import HlopassError
from hlopass.ir import Module
from hlopass.jax import NamedArguments
from hlopass.torch.state import State, Tree
from hlopass.torch.tracing._optimizers import OptimizerWatch, TensorFactors
from hlopass.torch.tracing._refusals import locating_refusals
from hlopass.torch.tracing._rehearsal import TracedState
from hlopass.torch.tracing._signature import arrange_signature
from hlopass.torch.tracing._tracer import Input, Tracer


@dataclass
class Call:
    """A function with what it is traced on."""

    function: Callable[..., Any]
    arguments: NamedArguments
    state: State
    keeps_state: bool
    """The state is donated, since the caller keeps it on the devices."""
    donated: Collection[str] = ()
    freezes_weights: bool = False
    trees: dict[str, Tree] = field(init=False)

    def __post_init__(self) -> None:
        self.trees = {name: self.state.tree_of(value, name) for name, value in self.arguments.values.items()}


class Traced(NamedTuple):
    module: Module
    inputs: list[Input]
    updates: dict[int, int]
    """For each input that is changed in place, the number of the result that is its new value."""


def trace(call: Call, tracer: Tracer) -> Traced:
    given = [leaf.value for tree in call.trees.values() for leaf in tree.tensors]
    with tracer.session([*given, *(entry.tensor for entry in call.state.entries())], call.state.optimizers):
        label = getattr(call.function, "__name__", type(call.function).__name__)
        with locating_refusals(tracer.refusal), TracedState(call.state, tracer) as state:
            results = _run(call, state)
            if not (outputs := [*results.values(), *state.last_values()]):
                raise HlopassError("the function neither takes nor returns a tensor")
            is_loss = {name: tracer.is_loss(tensor) for name, tensor in results.items()}
            module = tracer.module(outputs, label)
    module.attributes["sym_name"] = label
    return Traced(module, *arrange_signature(module.main, state.inputs, is_loss))


def _run(call: Call, state: TracedState) -> dict[str, Any]:
    """Call the function, and return the module's results by name, but for the inputs' last values."""
    tracer, values = state.tracer, {}
    for name, tree in call.trees.items():
        stand_ins = []
        for leaf in tree.tensors:
            role = role_of_argument(leaf.value, has_model=bool(call.state.roots))
            input = Input([leaf.name, name], pytorch.plain_tensor(leaf.value), role, name in call.donated)
            stand_ins.append(state.add(input))
        values[name] = tree.structure.build(iter(stand_ins))
    given = [pair for name, value in values.items() for pair in call.state.tree_of(value, name).objects]
    objects = [(owner, Tree(owner, name)) for name, owner in (*given, *call.state.objects.items())]
    state.make_inputs(call.donated, is_kept=call.keeps_state, is_frozen=call.freezes_weights)
    with (
        OptimizerWatch(call.state, tracer.is_traced) as optimizers,
        torch_tracing.as_if_compiling(),
        tracer.running(call.state.module_paths()),
        TensorFactors() as factors,
    ):
        returned = call.state.tree_of(call.arguments.call(call.function, values), "result")
    state.require_nothing_lost(factors.gradients_read)
    finals = state.last_values()
    optimizers.require_state_among([*(leaf.value for leaf in returned.tensors), *finals])
    return _results(returned, _changed(objects), finals)


def role_of_argument(argument: torch.Tensor, *, has_model: bool) -> Role | None:
    """Return an argument's role, or None with no model: the weights may then be among the arguments."""
    if isinstance(argument, torch.nn.Parameter):
        return Role.WEIGHT
    return (Role.DATA if argument.ndim else Role.OTHER) if has_model else None


def _changed(objects: Sequence[tuple[Any, Tree]]) -> list[Tree]:
    """Return what the objects hold whose attributes the function has replaced."""

    def contents(tree: Tree) -> list[tuple[str, int]]:
        return [(leaf.name, id(leaf.value)) for leaf in tree.leaves]

    pairs = ((before, Tree(owner, before.objects[0][0])) for owner, before in objects)
    return [after for before, after in pairs if contents(before) != contents(after)]


def _results(returned: Tree, changed: list[Tree], finals: list[Any]) -> dict[str, Any]:
    """Return the results by name. A tensor inside an object leaves the graph only once."""
    for leaf in returned.leaves:
        if not leaf.is_in_object and not isinstance(leaf.value, torch.Tensor | None):
            raise HlopassError(
                f"{leaf.name} is a {type(leaf.value).__name__}, and a module can return only tensors"
            )
    results, seen = dict[str, Any](), set(map(id, finals))
    for leaf in (leaf for tree in (returned, *changed) for leaf in tree.tensors):
        if not leaf.is_in_object or id(leaf.value) not in seen:
            seen.add(id(leaf.value))
            results[leaf.name] = leaf.value
    return results
