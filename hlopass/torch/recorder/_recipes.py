"""Makes the recipe of an op: from its lowering, or by recording its decomposition."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch

from hlopass.compat import dispatching, pytorch
from hlopass.compat.pytorch import pytree
from hlopass.support import replacing_value
from hlopass.torch.recorder._graph import SEED, GraphNode, Recipe, Seeds, lowered, new_input
from hlopass.torch.recorder._traced_tensor import TracedTensor, owning
from hlopass.torch.recorder.lowerings import PRECISIONS, Lowering, Result, cast, key_from
from hlopass.torch.state import CPU, Geometry, Type, dense_like, map_tensors
from hlopass.torch.tracing import numpy_dtype

_HOLE = object()
# Every traced tensor is on the CPU.
_OVERRIDDEN = {"device": CPU, "non_blocking": False, "pin_memory": False}


class OpUse(NamedTuple):
    """One call of an op, with the tensors taken out of its arguments."""

    op: Any
    args: Sequence[Any]
    kwargs: dict[str, Any]
    tensors: list[TracedTensor]
    key: Hashable
    """Calls with equal keys share a plan."""

    @staticmethod
    def of(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> OpUse:
        tensors: list[TracedTensor] = []
        kwargs = {name: _OVERRIDDEN.get(name, value) for name, value in kwargs.items()}
        key = (op, _key(args, tensors), *[(name, _key(value, tensors)) for name, value in kwargs.items()])
        return OpUse(op, args, kwargs, tensors, (key, torch.get_default_dtype(), PRECISIONS.get()))

    def filler(self) -> Callable[[Sequence[Any]], tuple[Any, Any]]:
        """Return a function that gives the arguments with other operands. It keeps no tensor alive."""
        template = map_tensors(lambda _: _HOLE, (list(self.args), self.kwargs))
        return lambda operands: _filled(template, iter(operands))

    def inferred(self) -> Any:
        """Return what the op gives for fake tensors, which have the dtypes and strides that a CPU would."""
        with dispatching.inferring_shapes():
            fakes = [
                torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
                if tensor.example is None
                else tensor.example
                for tensor in self.tensors
            ]
            args, kwargs = self.filler()(fakes)
            return (_grouped_matmul_like if self.op == pytorch.GROUPED_MATMUL else self.op)(*args, **kwargs)


def _grouped_matmul_like(
    left: Any, right: Any, ends: Any = None, _bias: Any = None, dtype: Any = None
) -> Any:
    """Return a tensor like a grouped matmul's result. PyTorch's own rule takes only what a GPU's does."""
    groups = left.shape[:1] if left.ndim == right.ndim == 3 else ()
    if left.ndim == right.ndim == 2 and ends is not None:
        groups = (len(ends),)
    return left.new_empty((*groups, left.shape[-2], right.shape[-1]), dtype=dtype or left.dtype)


def _key(value: Any, tensors: list[TracedTensor]) -> Hashable:
    kind: Any = type(value)
    if kind is TracedTensor:
        tensors.append(value)
        return value.geometry, type(value.example).__name__
    if isinstance(value, list | tuple):
        return tuple([_key(item, tensors) for item in value])
    return (kind, repr(value)) if kind in (float, complex, bool) else value


def _filled(template: Any, operands: Iterator[Any]) -> Any:
    return pytree.tree_map(lambda leaf: next(operands) if leaf is _HOLE else leaf, template)


class OpPlan(NamedTuple):
    """A recipe, and how to give its results to the caller as the op would."""

    recipe: Recipe
    geometries: Sequence[Geometry]
    """Those of the new tensors, which are the first results."""
    assemble: Callable[[Sequence[Any], Sequence[Any]], Any]
    """It makes the op's own return value of the new tensors and the operands."""
    changed: Sequence[int] = ()
    """The numbers of the operands that are changed in place. Their new values are the other results."""
    takes_a_seed: bool = False

    def deliver(self, node: GraphNode, operands: Sequence[TracedTensor]) -> Any:
        results = node.results
        for number, value in zip(self.changed, results[len(self.geometries) :]):
            operands[number].alias.write(value)
        return self.assemble(list(map(owning, results, self.geometries)), operands)


def assembler(returned: Any, operands: Sequence[Any]) -> tuple[list[Any], Callable[..., Any]]:
    """Return the new tensors in what an op returned, and a function that puts others in their places."""
    if isinstance(returned, torch.Tensor) and not operands:
        return [returned], lambda made, _: made[0]
    leaves, tree = pytree.tree_flatten(returned)
    numbers = {id(operand): number for number, operand in enumerate(operands)}
    new = {id(leaf): leaf for leaf in leaves if torch.is_tensor(leaf) and id(leaf) not in numbers}
    numbers |= {key: len(operands) + number for number, key in enumerate(new)}
    sources = [(numbers[id(leaf)], None) if torch.is_tensor(leaf) else (None, leaf) for leaf in leaves]

    def assemble(made: Sequence[Any], given: Sequence[Any]) -> Any:
        tensors = [*given[: len(operands)], *made]
        return tree.unflatten([other if number is None else tensors[number] for number, other in sources])

    return list(new.values()), assemble


def _evaluator(use: OpUse) -> Callable[..., Sequence[Any]] | None:
    op, fill, are_numbers = use.op, use.filler(), [tensor.example is not None for tensor in use.tensors]

    def evaluate(*tensors: torch.Tensor) -> Sequence[Any]:
        operands = [tensor.item() if is_number else tensor for tensor, is_number in zip(tensors, are_numbers)]
        args, kwargs = fill(operands)
        return list(filter(torch.is_tensor, pytree.tree_leaves(op(*args, **kwargs))))

    return None if op.namespace == "hlopass" else evaluate


def short_name(op: Any) -> str:
    return str(op.overloadpacket.__name__)


def recipe_of(use: OpUse, lowering: Lowering, results: Sequence[Type]) -> Recipe:
    fill, name, precisions = use.filler(), short_name(use.op), PRECISIONS.get()
    wanted = [Result(result.shape, numpy_dtype(result.dtype)) for result in results]

    def lower(*arrays: jax.Array) -> Sequence[Any]:
        if not any(math.prod(result.shape) for result in wanted):
            return [jnp.zeros(*result) for result in wanted]
        args, kwargs = fill(list(map(jnp.asarray, arrays)))
        kwargs.pop("generator", None)
        key = [key_from(arrays[-1])] if lowering.draws else []
        with replacing_value(PRECISIONS, precisions):
            found = lowering.function(wanted[0], *key, *args, **kwargs)
        made = found if isinstance(found, tuple | list) else [found]
        present = [array for array in made if array is not None]
        return [_conformed(*pair) for pair in zip(present, wanted, strict=True)]

    operands = [*(tensor.geometry.type for tensor in use.tensors), *([SEED] if lowering.draws else [])]
    return Recipe(name, operands, results, lower, None if lowering.draws else _evaluator(use), fill)


def _conformed(array: jax.Array, wanted: Result) -> jax.Array:
    """Round, reshape or broadcast what a lowering gave to the type that PyTorch gives."""
    array = cast(array, wanted.dtype)
    if array.shape == wanted.shape:
        return array
    is_whole = array.size == math.prod(wanted.shape)
    return array.reshape(wanted.shape) if is_whole else jnp.broadcast_to(array, wanted.shape)


def plan_lowering(use: OpUse, lowering: Lowering) -> OpPlan:
    made, assemble = assembler(use.inferred(), ())
    geometries = list(map(dense_like, made))
    recipe = recipe_of(use, lowering, [geometry.type for geometry in geometries])
    return OpPlan(recipe, geometries, assemble, takes_a_seed=lowering.draws)


def plan_decomposition(use: OpUse, decomposition: Callable[..., Any], seeds: Seeds) -> OpPlan:
    """Record the decomposition on inputs of its own. Its draws must take their seeds from `seeds`."""
    inputs = [new_input(tensor.geometry.type) for tensor in use.tensors]
    operands = [owning(value, dense_like(tensor)) for value, tensor in zip(inputs, use.tensors)]
    args, kwargs = use.filler()(operands)
    returned = decomposition(*args, **kwargs)
    if returned is NotImplemented:
        raise NotImplementedError
    is_mutable = dispatching.schema_of(use.op).is_mutable
    made, assemble = assembler(returned, operands if is_mutable else ())
    changed = [
        number for number, operand in enumerate(operands) if operand.alias.read() is not inputs[number]
    ]
    outputs = [tensor.alias.read() for tensor in (*made, *(operands[number] for number in changed))]
    if seeds.is_used:
        inputs.append(seeds.first)
    recipe = Recipe(
        short_name(use.op),
        [value.type for value in inputs],
        [value.type for value in outputs],
        partial(lowered, inputs, outputs),
        None if changed or seeds.is_used else _evaluator(use),
        use.filler(),
    )
    return OpPlan(recipe, _as_eager_lays_out(made, use), assemble, changed, seeds.is_used)


def _as_eager_lays_out(results: Sequence[Any], use: OpUse) -> list[Geometry]:
    """Return the geometries of a decomposition's results, with the strides that the op itself gives.

    They decide which later ops give views, and so which changes in place are shared.
    """
    own, eager = list(map(dense_like, results)), []
    is_in_order = all(tensor.is_contiguous() for tensor in (*use.tensors, *results))
    if not is_in_order or "linalg" in short_name(use.op):
        with suppress(Exception):  # Many ops have no rule for fake tensors.
            eager = list(map(dense_like, assembler(use.inferred(), ())[0]))
    return eager if [geometry.type for geometry in eager] == [geometry.type for geometry in own] else own


def pull_back(
    function: Callable[..., Any], operands: Sequence[TracedTensor], gradient: TracedTensor
) -> list[Any]:
    """Return the gradients of a function's operands, as JAX derives them from its lowering."""
    types = [operand.geometry.type for operand in operands]
    inputs = list(map(new_input, types))
    forward = partial(lowered, inputs, [function(*map(owning, inputs)).alias.read()])

    def lower(cotangent: jax.Array, *arrays: jax.Array) -> Sequence[Any]:
        # For complex numbers, PyTorch's gradient is the conjugate of JAX's.
        return [gradient.conj() for gradient in jax.vjp(forward, *arrays)[1]([cotangent.conj()])]

    recipe = Recipe("pull_back", [gradient.geometry.type, *types], types, lower)
    values = [tensor.alias.read() for tensor in (gradient, *operands)]
    return list(map(owning, GraphNode(recipe, values, types).results))
