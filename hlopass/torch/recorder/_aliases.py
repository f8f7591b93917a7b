"""Traced tensors, and the memory that several of them may share.

A graph has only values, which never change. So a `Memory` holds the latest value of a tensor that owns its
elements, and a `View` says how to compute its own value from its parent's, and how to put a change back.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from hlopass.compat import dispatching, tensors, torch_tracing
from hlopass.errors import HlopassError
from hlopass.torch.recorder._graph import Node, Recipe, Type, Value, evaluated
from hlopass.torch.tracing import changed_outer_tensor, map_tensors, needed_value


class Geometry(NamedTuple):
    """All that a tensor tells about itself. The strides decide only which later ops give views."""

    shape: tuple[int, ...]
    dtype: Any
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def of(tensor: Any) -> Geometry:
        return Geometry(tuple(tensor.shape), tensor.dtype, tensor.stride(), tensor.storage_offset())

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)


@lru_cache(maxsize=4096)
def dense(type: Type, strides: tuple[int, ...] = ()) -> Geometry:
    """Return a geometry with no gap or overlap, whose dimensions are in the order of these strides."""
    order = range(len(type.shape))[::-1]
    is_repeated = any(size > 1 and not stride for size, stride in zip(type.shape, strides))
    packed, step = [0] * len(order), 1
    for dim in sorted(order, key=strides.__getitem__) if strides and not is_repeated else order:
        packed[dim], step = step, step * max(type.shape[dim], 1)
    return Geometry(*type, tuple(packed))


class Memory:
    shows_the_elements = True

    def __init__(self, value: Value, geometry: Geometry, *, is_outer: bool = False) -> None:
        self._value, self.geometry, self._is_outer = value, geometry, is_outer
        self.has_own_strides = True
        """It is false where it stands for a tensor whose elements lie otherwise."""

    @property
    def memory(self) -> Memory:
        return self

    def read(self) -> Value:
        return self._value

    def write(self, value: Value) -> None:
        if self._is_outer:
            raise changed_outer_tensor()
        self._value = value


class View:
    def __init__(
        self, parent: Memory | View, recipe: Recipe, put_back: Callable[[Value, Value], Value]
    ) -> None:
        """`put_back` takes the parent's value and the view's new one, and gives the parent's new one."""
        self._parent, self._recipe, self._put_back = parent, recipe, put_back
        self.memory: Memory = parent.memory
        self.shows_the_elements: bool = parent.shows_the_elements and recipe.name not in (
            "_conj",
            "_neg_view",
        )
        """It is false where the view has other values than its memory does."""
        self._source = parent.read()
        self._value = Value(Node(recipe, [self._source], recipe.results), 0)

    def read(self) -> Value:
        if (source := self._parent.read()) is not self._source:
            self._source, self._value = source, Value(Node(self._recipe, [source], self._recipe.results), 0)
        return self._value

    def write(self, value: Value) -> None:
        self._parent.write(self._put_back(self._parent.read(), value))
        self._source, self._value = self._parent.read(), value


class TracedTensor(torch.Tensor):  # type: ignore[misc]
    alias: Memory | View
    geometry: Geometry
    __torch_function__ = dispatching.NO_HANDLER

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Only a tensor that has outlived its trace gets here. A cached constant goes on working."""
        if op is torch.ops.aten.detach.default:
            return traced(args[0].alias, args[0].geometry)
        if dispatching.schema_of(op).is_mutable and isinstance(args[0], TracedTensor):
            raise escaped()
        args, kwargs = map_tensors(_outside_its_trace, (args, kwargs or {}))
        return op(*args, **kwargs)

    @property
    def data(self) -> Any:
        return torch.Tensor.data.__get__(self)

    @data.setter
    def data(self, other: Any) -> None:
        become(self, other.detach())

    def data_ptr(self) -> int:
        """Libraries test this for alignment and for aliases. It is negative, so that it is no address."""
        return -(id(self.alias.memory) << 48) + self.geometry.offset * int(self.geometry.dtype.itemsize)

    def tolist(self) -> Any:
        with tensors.as_plain(), torch_tracing.outside_dispatch_modes():
            return _real(self, "tolist").tolist()

    def numpy(self, *, force: bool = False) -> Any:
        with tensors.as_plain(), torch_tracing.outside_dispatch_modes():
            array = _real(self, "numpy").numpy()
        array.flags.writeable = False  # A change to it would not reach the graph.
        return array

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.detach().clone().requires_grad_(self.requires_grad)

    def __repr__(self) -> str:
        return f"<traced tensor of {self.geometry.dtype}{list(self.geometry.shape)}>"


def traced(alias: Memory | View, geometry: Geometry) -> TracedTensor:
    tensor: TracedTensor = dispatching.without_data(TracedTensor, *geometry)
    tensor.alias, tensor.geometry = alias, geometry
    return tensor


def owning(value: Value, geometry: Geometry | None = None) -> TracedTensor:
    """Return a tensor of this value that shares its memory with no other."""
    geometry = geometry or dense(value.type)
    return traced(Memory(value, geometry), geometry)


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


def escaped() -> HlopassError:
    return HlopassError(
        "this tensor was made while a function was traced, and has no value outside that trace",
        notes=["return it from the function, or keep it in a buffer of the state"],
    )


def _outside_its_trace(tensor: Any) -> Any:
    if not isinstance(tensor, TracedTensor):
        return tensor
    if not tensor.alias.read().node.is_constant:
        raise escaped()
    return _real(tensor, "")


def _real(tensor: TracedTensor, call: str) -> Any:
    if not (value := tensor.alias.read()).node.is_constant:
        raise needed_value(call, None)
    return evaluated([value])[0]
