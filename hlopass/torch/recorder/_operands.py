"""Makes the traced tensor of an operand, from its storage's tensor and its own geometry."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any

import torch
from jax import lax

from hlopass.torch.recorder._dispatch import Dispatch
from hlopass.torch.recorder._graph import GraphNode, GraphValue, Recipe
from hlopass.torch.recorder._strides import Way, storage_order, way_between
from hlopass.torch.recorder._traced_tensor import TracedTensor, ViewAlias, traced
from hlopass.torch.state import Geometry, Type, dense

aten = torch.ops.aten
POSITION = Type((), torch.int32)
_STAGES = {"permute": aten.permute.default, "reshape": aten.view.default, "expand": aten.expand.default}


def view_of(dispatch: Dispatch, base: TracedTensor, geometry: Geometry, starts: Sequence[GraphValue]) -> Any:
    """Return the view of `base` that has this geometry. `starts` replace those of its `Way`, if given."""
    if not geometry.count:
        return dispatch.call(aten.empty.memory_format, geometry.shape, dtype=geometry.dtype)
    if geometry.dtype != base.dtype:
        base = _reinterpreted(dispatch, base, geometry.dtype)
    if way := way_between(base.geometry, geometry):
        return traced(_follow(dispatch, base, way, starts).alias, geometry)
    if not base.geometry.is_dense:
        raise NotImplementedError("the memory around a tensor")
    flat = dispatch.call(aten.view.default, _in_storage_order(dispatch, base), [-1])
    return dispatch.record_view(aten.as_strided.default, flat, *geometry[::2], geometry.offset)


def _packed(tensor: TracedTensor) -> TracedTensor:
    """Return the same tensor with contiguous strides, since a value can be reshaped in any way."""
    geometry = dense(tensor.geometry.type)
    return tensor if tensor.geometry == geometry else traced(tensor.alias, geometry)


def _in_storage_order(dispatch: Dispatch, tensor: TracedTensor) -> TracedTensor:
    order = storage_order(tensor.geometry)
    return _packed(tensor if order == sorted(order) else dispatch.call(aten.permute.default, tensor, order))


def _reinterpreted(dispatch: Dispatch, base: TracedTensor, dtype: torch.dtype) -> TracedTensor:
    """Return a tensor of another dtype that fills the same storage."""
    if not base.geometry.is_dense:
        raise NotImplementedError("another dtype in a tensor with gaps")
    tensor = _in_storage_order(dispatch, base)
    with dispatch:
        if tensor.is_complex():
            tensor = torch.view_as_real(tensor)
        real = dtype.to_real()
        if not tensor.ndim or tensor.shape[-1] * tensor.itemsize % dtype.itemsize:
            tensor = tensor.view(-1)
        tensor = tensor if tensor.dtype == real else tensor.view(real)
        return torch.view_as_complex(tensor.unflatten(-1, (-1, 2))) if dtype.is_complex else tensor


def _follow(dispatch: Dispatch, tensor: TracedTensor, way: Way, starts: Sequence[GraphValue]) -> TracedTensor:
    remaining: Iterator[GraphValue | int] = iter(starts or way.starts)
    for kind, numbers in way.stages:
        tensor = _packed(tensor)
        if kind == "every":
            tensor = dispatch.call(aten.slice.Tensor, tensor, numbers[0], None, None, numbers[1])
        elif kind != "narrow":
            tensor = dispatch.call(_STAGES[kind], tensor, numbers)
        elif isinstance(start := next(remaining), int):
            tensor = dispatch.call(aten.slice.Tensor, tensor, numbers[0], start, start + numbers[1])
        else:
            tensor = _window(tensor, start, *numbers)
    return tensor


def _window(tensor: TracedTensor, start: GraphValue, dim: int, length: int) -> TracedTensor:
    """Return a slice whose start is an input of the program."""
    taking, putting = _window_recipes(tensor.geometry.type, dim, length)

    def put_back(old: GraphValue, new: GraphValue) -> GraphValue:
        return GraphValue(GraphNode(putting, [old, new, start], putting.results), 0)

    return traced(ViewAlias(tensor.alias, taking, put_back, [start]), dense(taking.results[0]))


@cache
def _window_recipes(whole: Type, dim: int, length: int) -> tuple[Recipe, Recipe]:
    part = whole._replace(shape=(*whole.shape[:dim], length, *whole.shape[dim + 1 :]))
    taking = Recipe(
        "narrow",
        [whole, POSITION],
        [part],
        lambda x, start: [lax.dynamic_slice_in_dim(x, start, length, dim, allow_negative_indices=False)],
        lambda x, start: [x.narrow(dim, int(start), length)],
    )
    putting = Recipe(
        "slice_scatter",
        [whole, part, POSITION],
        [whole],
        lambda x, new, start: [
            lax.dynamic_update_slice_in_dim(x, new, start, dim, allow_negative_indices=False)
        ],
        lambda x, new, start: [x.slice_scatter(new, dim, int(start), int(start) + length)],
    )
    return taking, putting
