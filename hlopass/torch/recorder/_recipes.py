"""Makes the recipe of an op: from its lowering, or by recording its decomposition."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

from hlopass.compat import dispatching
from hlopass.compat.pytorch import pytree
from hlopass.torch.recorder._aliases import Geometry, TracedTensor, dense, owning
from hlopass.torch.recorder._draws import SEED, Seeds
from hlopass.torch.recorder._graph import Node, Recipe, Type, Value, lowered, new_input
from hlopass.torch.recorder.lowerings import Lowering, Result, cast, key_from
from hlopass.torch.tracing import map_tensors, numpy_dtype

_GENERATOR = torch.Generator  # While a function is traced, that name stands for a subclass.
# Every traced tensor is on the CPU, and a draw gets a seed in its generator's place.
_OVERRIDDEN = {"device": torch.device("cpu"), "generator": None, "non_blocking": False, "pin_memory": False}


def generator_in(args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    return next((each for each in (*args, *kwargs.values()) if isinstance(each, _GENERATOR)), None)


class Use(NamedTuple):
    """One call of an op, with the tensors taken out of its arguments."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    tensors: list[TracedTensor]
    key: Hashable
    """Calls with equal keys share a plan."""

    @staticmethod
    def of(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Use:
        tensors: list[TracedTensor] = []
        kwargs = {name: _OVERRIDDEN.get(name, each) for name, each in kwargs.items()}
        args = [None if isinstance(each, _GENERATOR) else each for each in args]
        key = (op, _key(args, tensors), *[(name, _key(each, tensors)) for name, each in kwargs.items()])
        return Use(op, args, kwargs, tensors, (key, torch.get_default_dtype()))

    def filler(self) -> Callable[[Sequence[Any]], tuple[Any, Any]]:
        """Return a function that gives the arguments with other operands. It keeps no tensor alive."""
        template = map_tensors(lambda _: _HOLE, (list(self.args), self.kwargs))
        return lambda operands: _filled(template, iter(operands))


_HOLE = object()


def _key(value: Any, tensors: list[TracedTensor]) -> Hashable:
    kind: Any = type(value)
    if kind is TracedTensor:
        tensors.append(value)
        return value.geometry  # type: ignore[no-any-return]
    if isinstance(value, list | tuple):
        return tuple([_key(each, tensors) for each in value])
    return (kind, repr(value)) if kind in (float, complex, bool) else value


def _filled(template: Any, operands: Iterator[Any]) -> Any:
    return pytree.tree_map(lambda each: next(operands) if each is _HOLE else each, template)


class Plan(NamedTuple):
    """A recipe, and how to give its results to the caller as the op would."""

    recipe: Recipe
    geometries: Sequence[Geometry]
    """Those of the new tensors, which are the first results."""
    assemble: Callable[[Sequence[Any], Sequence[Any]], Any]
    """It makes the op's own return value of the new tensors and the operands."""
    changed: Sequence[int] = ()
    """The numbers of the operands that are changed in place. Their new values are the other results."""
    takes_a_seed: bool = False

    def deliver(self, node: Node, operands: Sequence[TracedTensor]) -> Any:
        results = node.results
        for number, value in zip(self.changed, results[len(self.geometries) :]):
            operands[number].alias.write(value)
        return self.assemble(list(map(owning, results, self.geometries)), operands)


def _assembler(returned: Any, operands: Sequence[Any]) -> tuple[list[Any], Callable[..., Any]]:
    """Return the new tensors in what an op returned, and a function that puts others in their places."""
    if isinstance(returned, torch.Tensor) and not operands:
        return [returned], lambda made, _: made[0]
    leaves, tree = pytree.tree_flatten(returned)
    numbers = {id(each): number for number, each in enumerate(operands)}
    new = {id(each): each for each in leaves if torch.is_tensor(each) and id(each) not in numbers}
    numbers |= {key: len(operands) + number for number, key in enumerate(new)}
    sources = [(numbers[id(each)], None) if torch.is_tensor(each) else (None, each) for each in leaves]

    def assemble(made: Sequence[Any], given: Sequence[Any]) -> Any:
        tensors = [*given[: len(operands)], *made]
        return tree.unflatten([other if number is None else tensors[number] for number, other in sources])

    return list(new.values()), assemble


def _packed(tensor: Any) -> Geometry:
    return dense(Type(tuple(tensor.shape), tensor.dtype), tensor.stride())


def _evaluator(use: Use) -> Callable[..., Sequence[Any]] | None:
    op, fill = use.op, use.filler()

    def evaluate(*tensors: Any) -> Sequence[Any]:
        args, kwargs = fill(tensors)
        return list(filter(torch.is_tensor, pytree.tree_leaves(op(*args, **kwargs))))

    return None if op.namespace == "hlopass" else evaluate


def short_name(op: Any) -> str:
    return str(op.overloadpacket.__name__)


def recipe_of(use: Use, lowering: Lowering, results: Sequence[Type]) -> Recipe:
    fill, name = use.filler(), short_name(use.op)
    wanted = [Result(each.shape, numpy_dtype(each.dtype)) for each in results]

    def lower(*arrays: Any) -> Sequence[Any]:
        if not any(math.prod(each.shape) for each in wanted):
            return [jnp.zeros(*each) for each in wanted]
        args, kwargs = fill(list(map(jnp.asarray, arrays)))
        kwargs.pop("generator", None)
        key = [key_from(arrays[-1])] if lowering.draws else []
        found = lowering.function(wanted[0], *key, *args, **kwargs)
        made = found if isinstance(found, tuple | list) else [found]
        return [
            _conformed(*pair)
            for pair in zip([each for each in made if each is not None], wanted, strict=True)
        ]

    operands = [*(each.geometry.type for each in use.tensors), *[SEED] * lowering.draws]
    return Recipe(name, operands, results, lower, None if lowering.draws else _evaluator(use), fill)


def _conformed(array: Any, wanted: Result) -> Any:
    """A lowering may leave rounding, broadcasting and dimensions of size 1 to this."""
    array = cast(array, wanted.dtype)
    if array.shape == wanted.shape:
        return array
    is_whole = array.size == math.prod(wanted.shape)
    return array.reshape(wanted.shape) if is_whole else jnp.broadcast_to(array, wanted.shape)


def plan_lowering(use: Use, lowering: Lowering) -> Plan:
    with dispatching.inferring_shapes():
        fakes = [
            torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="cpu")
            for each in use.tensors
        ]
        args, kwargs = use.filler()(fakes)
        made, assemble = _assembler(use.op(*args, **kwargs), ())
    geometries = list(map(_packed, made))
    recipe = recipe_of(use, lowering, [each.type for each in geometries])
    return Plan(recipe, geometries, assemble, takes_a_seed=lowering.draws)


def plan_decomposition(use: Use, decomposition: Callable[..., Any], seeds: Seeds) -> Plan:
    """Record the decomposition on inputs of its own. Its draws must take their seeds from `seeds`."""
    inputs = [new_input(each.geometry.type) for each in use.tensors]
    operands = [owning(value, _packed(each)) for value, each in zip(inputs, use.tensors)]
    args, kwargs = use.filler()(operands)
    returned = decomposition(*args, **kwargs)
    if returned is NotImplemented:
        raise NotImplementedError
    is_mutable = dispatching.schema_of(use.op).is_mutable
    made, assemble = _assembler(returned, operands if is_mutable else ())
    changed = [number for number, each in enumerate(operands) if each.alias.read() is not inputs[number]]
    outputs = [each.alias.read() for each in (*made, *(operands[number] for number in changed))]
    inputs += [seeds.first] * seeds.is_used
    recipe = Recipe(
        short_name(use.op),
        [each.type for each in inputs],
        [each.type for each in outputs],
        _interpreter(inputs, outputs),
        None if changed or seeds.is_used else _evaluator(use),
        use.filler(),
    )
    return Plan(recipe, list(map(_packed, made)), assemble, changed, seeds.is_used)


def _interpreter(inputs: Sequence[Value], outputs: Sequence[Value]) -> Callable[..., Sequence[Any]]:
    return lambda *arrays: lowered(dict(zip(inputs, arrays, strict=True)), outputs)


def pull_back(
    function: Callable[..., Any], operands: Sequence[TracedTensor], gradient: TracedTensor
) -> list[Any]:
    """Return the gradients of a function's operands, as JAX derives them from its lowering."""
    types = [each.geometry.type for each in operands]
    inputs = list(map(new_input, types))
    forward = _interpreter(inputs, [function(*map(owning, inputs)).alias.read()])

    def lower(cotangent: Any, *arrays: Any) -> Sequence[Any]:
        # For complex numbers, PyTorch's gradient is the conjugate of JAX's.
        return [each.conj() for each in jax.vjp(forward, *arrays)[1]([cotangent.conj()])]

    recipe = Recipe("pull_back", [gradient.geometry.type, *types], types, lower)
    return list(
        map(owning, Node(recipe, [each.alias.read() for each in (gradient, *operands)], types).results)
    )
