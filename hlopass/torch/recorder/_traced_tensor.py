"""Traced tensors, and the elements that several of them may share.

A graph has only values, which never change. So a `BaseAlias` holds the latest value of a tensor that owns its
elements, and a `ViewAlias` says how to compute its own value from its parent's, and how to put a change back.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from hlopass.compat import dispatching
from hlopass.torch.recorder._graph import GraphNode, GraphValue, Recipe
from hlopass.torch.state import Geometry, dense


class BaseAlias:
    shows_the_elements = True

    def __init__(self, value: GraphValue, geometry: Geometry) -> None:
        self._value, self.geometry = value, geometry

    @property
    def base(self) -> BaseAlias:
        return self

    def read(self) -> GraphValue:
        return self._value

    def write(self, value: GraphValue) -> None:
        self._value = value


class ViewAlias:
    def __init__(
        self,
        parent: BaseAlias | ViewAlias,
        recipe: Recipe,
        put_back: Callable[[GraphValue, GraphValue], GraphValue],
        positions: Sequence[GraphValue] = (),
    ) -> None:
        """`put_back` takes the parent's value and the view's new one, and gives the parent's new one.

        The recipe takes the parent's value, and then any `positions`.
        """
        self._parent, self._recipe, self._put_back, self._positions = parent, recipe, put_back, positions
        self.base: BaseAlias = parent.base
        is_signed = recipe.name in ("_conj", "_neg_view")
        self.shows_the_elements: bool = parent.shows_the_elements and not is_signed
        """It is false where the view has other values than its base does."""
        self._derive(parent.read())

    def _derive(self, source: GraphValue) -> None:
        self._source = source
        self._value = GraphValue(GraphNode(self._recipe, [source, *self._positions], self._recipe.results), 0)

    def read(self) -> GraphValue:
        if (source := self._parent.read()) is not self._source:
            self._derive(source)
        return self._value

    def write(self, value: GraphValue) -> None:
        self._parent.write(self._put_back(self._parent.read(), value))
        self._source, self._value = self._parent.read(), value


class TracedTensor(torch.Tensor):  # type: ignore[misc]
    """What lowerings and decompositions are given. The user's code never meets one."""

    alias: BaseAlias | ViewAlias
    geometry: Geometry
    example: Any = None
    """If the tensor stands where an op takes a Python number, one of the values that this has had."""
    __torch_function__ = dispatching.NO_HANDLER

    @classmethod
    def __torch_dispatch__(cls, *_: Any) -> Any:
        raise NotImplementedError  # The recorder's mode comes first.

    def __repr__(self) -> str:
        return f"<traced tensor of {self.geometry.dtype}{list(self.geometry.shape)}>"


def traced(alias: BaseAlias | ViewAlias, geometry: Geometry) -> TracedTensor:
    tensor: TracedTensor = dispatching.without_data(TracedTensor, *geometry)
    tensor.alias, tensor.geometry = alias, geometry
    return tensor


def owning(value: GraphValue, geometry: Geometry | None = None) -> TracedTensor:
    """Return a tensor of this value that shares its elements with no other."""
    geometry = geometry or dense(value.type)
    return traced(BaseAlias(value, geometry), geometry)


def become(tensor: TracedTensor, other: TracedTensor) -> None:
    """Make a tensor another name for `other`. Its own aliases stay as they are."""
    if tensor.geometry != other.geometry:
        dispatching.take_metadata(tensor, other)
    tensor.alias, tensor.geometry = other.alias, other.geometry


def arguments_of(name: str, tensor: TracedTensor) -> Any:
    """Return the positional arguments of the op that gave a tensor its value, if the op has this name."""
    node = tensor.alias.read().node
    if isinstance(node.operation, Recipe) and node.operation.name == name and node.operation.arguments:
        return node.operation.arguments(list(map(owning, node.operands)))[0]
    return None
