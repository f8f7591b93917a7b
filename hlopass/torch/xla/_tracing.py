"""Runs a PyTorch function on stand-ins, and returns the graph that it builds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from hlopass.analysis import Role
from hlopass.compat import pytorch, torch_tracing
from hlopass.errors import HlopassError
from hlopass.jax import NamedArguments
from hlopass.torch.state import Guards, State, Structure, Tree
from hlopass.torch.xla._call_jax import call_jax
from hlopass.torch.xla._decompositions import decomposing
from hlopass.torch.xla._operands import Operands
from hlopass.torch.xla._optimizers import OptimizerWatch
from hlopass.torch.xla._places import Places
from hlopass.torch.xla._refusals import locating_refusals
from hlopass.torch.xla._seeds import restart_sequence
from hlopass.torch.xla._stand_ins import Input, StandIns
from hlopass.torch.xla._training import TracedState


@dataclass
class Call:
    """A function with what it is traced on."""

    function: Callable[..., Any]
    arguments: NamedArguments
    state: State
    keeps_state: bool
    """The state is donated, since the caller keeps it on the devices."""
    donated: Collection[str] = ()
    varying: Collection[str] = ()
    """The hyperparameters, other than learning rates, that are arguments."""
    freezes_weights: bool = False
    trees: dict[str, Tree] = field(init=False)
    guards: Guards = field(init=False, default_factory=Guards)
    """Tracing fills these."""

    def __post_init__(self) -> None:
        self.trees = {name: Tree(value, name) for name, value in self.arguments.values.items()}


class Outcome(NamedTuple):
    """How to give a caller what the function gave."""

    returned: Structure
    changed_objects: list[tuple[int, Structure]]
    """The objects among the arguments whose attributes the function replaced, by their number."""
    gradients: Structure
    """A dictionary of the gradients that the function replaced, by the number of their weight's input."""
    sources: list[int]
    """For each tensor in those, the number of its result. The inputs are numbered on after the results."""
    new_state: list[tuple[Any, Any]]
    scheduler_steps: list[Any]


class Traced(NamedTuple):
    bytecode: bytes
    """It returns the function's results, and then each stand-in as the function left it."""
    inputs: list[Input]
    result_names: list[str]
    losses: list[int]
    """The numbers of the results that a backward pass started from."""
    data: list[tuple[int, Any]]
    """The id and tensor behind each of its arguments."""
    first_seed: int
    outcome: Outcome


def trace(call: Call, places: Places) -> Traced:
    stand_ins, operands = StandIns(), Operands(call.guards)
    values = {
        name: tree.structure.build(
            stand_ins.add(
                Input(
                    [leaf.name, name],
                    pytorch.plain_tensor(leaf.value),
                    _role_of(leaf.value, call),
                    name in call.donated,
                )
            )
            for leaf in tree.tensors
        )
        for name, tree in call.trees.items()
    }
    objects = [
        (each, Tree(each, name)) for pair in values.items() for name, each in Tree(pair[1], pair[0]).objects
    ]
    with (
        call.guards.recording([module for _, module in call.state.modules()]),
        locating_refusals(operands),
        TracedState(call.state, stand_ins, operands) as state,
    ):
        state.swap_in(call.donated, call.varying, is_kept=call.keeps_state, is_frozen=call.freezes_weights)
        first_seed = restart_sequence()
        with OptimizerWatch() as optimizers, _tracing_ordinary_code(places, operands):
            returned = Tree(call.arguments.call(call.function, values), "result")
        state.require_nothing_lost()
        gradients = Tree(state.replaced_gradients(), "gradients")
        finals = stand_ins.last_values()
        optimizers.require_state_among([*(leaf.value for leaf in returned.tensors), *finals])
    changed = _changed(objects)
    results, sources = _results(returned, [*changed.values(), gradients], finals, operands)
    outputs = list(map(pytorch.as_graph_output, [*results.values(), *finals]))
    if not outputs:
        raise HlopassError("the function neither takes nor returns a tensor")
    structures = [(number, tree.structure) for number, tree in changed.items()]
    outcome = Outcome(
        returned.structure, structures, gradients.structure, sources, state.new_state, state.scheduler_steps
    )
    bytecode, data = pytorch.graph_bytecode(outputs), pytorch.graph_inputs(outputs)
    losses = [
        index for index, each in enumerate(results.values()) if any(each is loss for loss in places.losses)
    ]
    return Traced(bytecode, stand_ins.inputs, list(results), losses, data, first_seed, outcome)


@contextmanager
def _tracing_ordinary_code(places: Places, operands: Operands) -> Iterator[None]:
    @contextmanager
    def modes() -> Iterator[None]:
        with places, operands:
            yield

    with (
        torch_tracing.as_if_compiling(),
        torch_tracing.autocasting_as_on_the_cpu(),
        torch_tracing.checkpoints_that_recompute(modes, lambda: places.gradients),
        torch_tracing.kernels_for_a_tpu(call_jax),
        decomposing(),
        modes(),
    ):
        yield


def _role_of(argument: Any, call: Call) -> Role | None:
    """A function with no state may take its weights as arguments, and then the dataflow has to tell."""
    if isinstance(argument, torch.nn.Parameter):
        return Role.WEIGHT
    return (Role.DATA if argument.ndim else Role.OTHER) if call.state.roots else None


def _changed(objects: Sequence[tuple[Any, Tree]]) -> dict[int, Tree]:
    def contents(tree: Tree) -> list[tuple[str, int]]:
        return [(leaf.name, id(leaf.value)) for leaf in tree.leaves]

    pairs = ((before, Tree(each, before.objects[0][0])) for each, before in objects)
    return {
        number: after for number, (before, after) in enumerate(pairs) if contents(before) != contents(after)
    }


def _results(
    returned: Tree, changed: list[Tree], finals: list[Any], operands: Operands
) -> tuple[dict[str, Any], list[int]]:
    """Return the results by name, and the source of each tensor.

    One inside an object leaves the graph only once.
    """
    for leaf in returned.leaves:
        if not leaf.is_in_object and not isinstance(leaf.value, torch.Tensor | None):
            raise HlopassError(
                f"{leaf.name} is a {type(leaf.value).__name__}, and a module can return only tensors"
            )
    leaves = [leaf for tree in (returned, *changed) for leaf in tree.tensors]
    results: dict[str, Any] = {}
    # Counted from the end, an input's number does not depend on how many results there are.
    numbers = {id(each): index - len(finals) for index, each in enumerate(finals)}
    sources = []
    for leaf in leaves:
        if not leaf.is_in_object or id(leaf.value) not in numbers:
            numbers[id(leaf.value)] = len(results)
            results[leaf.name] = operands.stand_ins.get(id(leaf.value), leaf.value)
        sources.append(numbers[id(leaf.value)])
    return results, [each % (len(results) + len(finals)) for each in sources]
