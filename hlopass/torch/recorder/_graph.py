"""The graph that is recorded, and the seeds of its draws. Nothing in it changes once it is made."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import torch

from hlopass.analysis import reachable
from hlopass.runtime import from_torch
from hlopass.torch.state import Type
from hlopass.torch.tracing import Place

PLACE: ContextVar[Place | None] = ContextVar("place", default=None)
"""The place that new nodes get."""
_NUMBERS = itertools.count()
SEED = Type((), torch.int64)
_MULTIPLIER = 6364136223846793005  # Knuth's, for a linear congruential generator of 64 bits.


@dataclass(eq=False)
class Recipe:
    """How to compute an op on operands of given types, with its other arguments filled in."""

    name: str
    operands: Sequence[Type]
    results: Sequence[Type]
    lower: Callable[..., Sequence[Any]]
    """It takes and returns JAX arrays."""
    evaluate: Callable[..., Sequence[Any]] | None = None
    """It takes and returns real tensors. A random draw has none."""
    arguments: Callable[[Sequence[Any]], tuple[Any, Any]] | None = None
    """It gives the op's positional and named arguments, with these in the places of the operands."""


class Verbatim(NamedTuple):
    """A StableHLO op that is written as it is."""

    name: str
    attributes: Mapping[str, Any]


class Constant(NamedTuple):
    tensor: torch.Tensor


class GraphNode:
    """One op of the graph. Nodes are numbered in the order that they are made."""

    __slots__ = ("is_constant", "number", "operands", "operation", "place", "types")

    def __init__(
        self,
        operation: Recipe | Verbatim | Constant | None,
        operands: Sequence[GraphValue],
        types: Sequence[Type],
    ) -> None:
        """An input has no operation."""
        self.operation, self.operands, self.types = operation, operands, types
        self.number, self.place = next(_NUMBERS), PLACE.get()
        self.is_constant: bool = self.can_be_evaluated and all(value.node.is_constant for value in operands)

    @property
    def can_be_evaluated(self) -> bool:
        """Whether PyTorch can compute the node from its operands."""
        operation = self.operation
        return isinstance(operation, Constant) or (isinstance(operation, Recipe) and bool(operation.evaluate))

    @property
    def results(self) -> list[GraphValue]:
        return [GraphValue(self, index) for index in range(len(self.types))]


class GraphValue(NamedTuple):
    """One result of a node."""

    node: GraphNode
    position: int

    @property
    def type(self) -> Type:
        return self.node.types[self.position]


def new_input(type: Type) -> GraphValue:
    return GraphValue(GraphNode(None, (), [type]), 0)


def new_constant(tensor: torch.Tensor) -> GraphValue:
    return GraphValue(GraphNode(Constant(tensor), (), [Type(tuple(tensor.shape), tensor.dtype)]), 0)


def nodes_before(values: Iterable[GraphValue], known: Container[GraphValue] = ()) -> list[GraphNode]:
    """Return the nodes that compute these values from the `known` ones, in the order of the program."""
    found = reachable(
        (value.node for value in values if value not in known),
        lambda node: [value.node for value in node.operands if value not in known],
    )
    return sorted(found, key=lambda node: node.number)


def evaluated(values: Sequence[GraphValue], given: Mapping[GraphValue, Any] | None = None) -> list[Any]:
    """Compute values with PyTorch, from the tensors that are `given` for the inputs."""
    known = dict(given or {})
    for node in nodes_before(values, known):
        if isinstance(node.operation, Recipe) and node.operation.evaluate:
            results = node.operation.evaluate(*(known[value] for value in node.operands))
        else:
            assert isinstance(node.operation, Constant)
            results = [node.operation.tensor]
        for value, tensor in zip(node.results, results, strict=True):
            known[value] = tensor.to(value.type.dtype).reshape(value.type.shape).contiguous()
    return [known[value] for value in values]


def lowered(inputs: Sequence[GraphValue], values: Sequence[GraphValue], *arrays: Any) -> list[Any]:
    """Compute values with JAX, from an array for each of the inputs."""
    known = dict(zip(inputs, arrays, strict=True))
    for node in nodes_before(values):
        if isinstance(node.operation, Recipe):
            known.update(zip(node.results, node.operation.lower(*(known[value] for value in node.operands))))
        elif isinstance(node.operation, Constant):
            known[GraphValue(node, 0)] = from_torch(node.operation.tensor)
    return [known[value] for value in values]


class Seeds:
    """A sequence in which each seed comes from the one before, so that equal layers have equal ops."""

    def __init__(self, depth: int = 0) -> None:
        """The draws within one decomposed op have a sequence of their own, one level deeper."""
        self._depth = depth
        self.first = self._last = new_input(SEED)

    @property
    def is_used(self) -> bool:
        return self._last is not self.first

    def take(self) -> GraphValue:
        [self._last] = GraphNode(_advancing(self._depth), [self._last], [SEED]).results
        return self._last


@cache
def _advancing(depth: int) -> Recipe:
    return Recipe("seed", [SEED], [SEED], lambda seed: [seed * _MULTIPLIER + (2 * depth + 1)])
