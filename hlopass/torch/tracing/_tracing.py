"""Runs a PyTorch function on stand-ins, and returns the module that it builds."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from hlopass.analysis import Role
from hlopass.compat import pytorch, torch_tracing
from hlopass.errors import HlopassError
from hlopass.ir import Module
from hlopass.jax import NamedArguments
from hlopass.torch.state import Guards, State, Structure, Tree
from hlopass.torch.tracing._operands import Operands
from hlopass.torch.tracing._optimizers import OptimizerWatch
from hlopass.torch.tracing._places import Places
from hlopass.torch.tracing._refusals import locating_refusals
from hlopass.torch.tracing._signature import arrange_signature
from hlopass.torch.tracing._stand_ins import Input, StandIns
from hlopass.torch.tracing._tracer import Tracer
from hlopass.torch.tracing._training import TracedState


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
        self.trees = {name: self.tree_of(value, name) for name, value in self.arguments.values.items()}

    def tree_of(self, value: Any, name: str) -> Tree:
        """An object of the state is the same one wherever it appears, and its tensors are the state's."""
        return Tree(value, name, list(map(id, self.state.objects.values())))

    @property
    def objects(self) -> list[Any]:
        """The plain objects in the arguments, and then those of the state."""
        return [
            *(each for tree in self.trees.values() for _, each in tree.objects),
            *self.state.objects.values(),
        ]

    @property
    def given(self) -> list[Any]:
        """The tensors in the arguments."""
        return [leaf.value for tree in self.trees.values() for leaf in tree.tensors]


class Outcome(NamedTuple):
    """How to give a caller what the function gave."""

    returned: Structure
    changed_objects: list[tuple[int, Structure]]
    """The objects whose attributes the function replaced, by their number in `Call.objects`."""
    gradients: Structure
    """A dictionary of the gradients that the function replaced, by the number of their weight's input."""
    sources: list[int]
    """For each tensor in those, the number of its result. The inputs are numbered on after the results."""
    new_state: list[tuple[Any, Any]]
    scheduler_steps: list[Any]


class Traced(NamedTuple):
    module: Module
    inputs: list[Input]
    updates: dict[int, int]
    """For each input that is changed in place, the number of the result that is its new value."""
    outcome: Outcome


def trace(call: Call, tracer: Tracer) -> Traced:
    with tracer.session(
        [*call.given, *(each.tensor for each in call.state.entries())], call.state.optimizers
    ):
        return _trace(call, tracer)


def _trace(call: Call, tracer: Tracer) -> Traced:
    stand_ins, operands = StandIns(tracer), Operands(tracer, call.guards)
    places = Places(tracer, {id(each): path for path, each in reversed(list(call.state.modules()))})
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
    given = [pair for name, value in values.items() for pair in call.tree_of(value, name).objects]
    objects = [(each, Tree(each, name)) for name, each in (*given, *call.state.objects.items())]
    with (
        call.guards.recording([module for _, module in call.state.modules()]),
        locating_refusals(lambda error: tracer.refusal(error, operands.failed_call)),
        places.recording(),
        TracedState(call.state, stand_ins, operands) as state,
    ):
        state.swap_in(call.donated, call.varying, is_kept=call.keeps_state, is_frozen=call.freezes_weights)
        with (
            OptimizerWatch(call.state.optimizers, tracer.is_traced) as optimizers,
            _tracing_ordinary_code(tracer, places, operands),
        ):
            returned = call.tree_of(call.arguments.call(call.function, values), "result")
        losses = places.losses
        state.require_nothing_lost()
        gradients = Tree(state.replaced_gradients(), "gradients")
        finals, changed = stand_ins.last_values(), _changed(objects, operands)
        optimizers.require_state_among([*(leaf.value for leaf in returned.tensors), *finals])
    results, sources = _results(returned, [*changed.values(), gradients], finals, operands)
    if not (outputs := [*results.values(), *finals]):
        raise HlopassError("the function neither takes nor returns a tensor")
    structures = [(number, tree.structure) for number, tree in changed.items()]
    outcome = Outcome(
        returned.structure, structures, gradients.structure, sources, state.new_state, state.scheduler_steps
    )
    label = getattr(call.function, "__name__", type(call.function).__name__)
    module = tracer.module(list(map(operands.resolve, outputs)), label)
    module.attributes["sym_name"] = label
    is_loss = {name: any(each is loss for loss in losses) for name, each in results.items()}
    return Traced(module, *arrange_signature(module.main, stand_ins.inputs, is_loss), outcome)


@contextmanager
def _tracing_ordinary_code(tracer: Tracer, places: Places, operands: Operands) -> Iterator[None]:
    def is_activation(tensor: Any) -> bool:
        """A mask stays outside the barrier, so that a pass can still prove what it is."""
        return torch.is_tensor(tensor) and tracer.is_traced(tensor) and tensor.is_floating_point()

    def recompute(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Repeat a checkpoint behind a barrier, which keeps XLA from merging it with the forward pass.

        The barrier also takes the gradients that have just arrived, so it cannot be passed before they have.
        """
        # The barrier works in place, and the forward pass must keep its tensors as they were.
        args, kwargs = pytorch.pytree.tree_map_only(is_activation, torch.clone, (args, kwargs))
        leaves = pytorch.pytree.tree_leaves((args, kwargs, places.gradients))
        if held := {id(each): each for each in leaves if is_activation(each)}:
            tracer.barrier(list(held.values()))
        with places, operands:  # The backward pass runs outside every function mode.
            return function(*args, **kwargs)

    with (
        torch_tracing.as_if_compiling(),
        torch_tracing.autocasting_on(tracer.device),
        torch_tracing.recomputing_through(recompute),
        tracer.running(operands.resolve),
        places,
        operands,
    ):
        yield


def _role_of(argument: Any, call: Call) -> Role | None:
    """A function with no state may take its weights as arguments, and then the dataflow has to tell."""
    if isinstance(argument, torch.nn.Parameter):
        return Role.WEIGHT
    return (Role.DATA if argument.ndim else Role.OTHER) if call.state.roots else None


def _changed(objects: Sequence[tuple[Any, Tree]], operands: Operands) -> dict[int, Tree]:
    def contents(tree: Tree) -> list[tuple[str, int]]:
        return [(leaf.name, id(operands.substituted(leaf.value))) for leaf in tree.leaves]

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
        tensor = operands.substituted(leaf.value)
        if not leaf.is_in_object or id(tensor) not in numbers:
            numbers[id(tensor)] = len(results)
            results[leaf.name] = tensor
        sources.append(numbers[id(tensor)])
    return results, [each % (len(results) + len(finals)) for each in sources]
