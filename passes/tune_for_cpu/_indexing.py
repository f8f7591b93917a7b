"""Gathers and scatters that move whole rows, or else have one index for each element."""

from __future__ import annotations

import math

import numpy as np

from hlopass.dialects import stablehlo
from hlopass.ir import GatherDimensions, Op, ScatterDimensions
from hlopass.passes.tune_for_cpu._arrays import FLOATS, Array, Dims, combiner_of, is_plain, operands_of

# With fewer elements in a slice, there is no vector to move.
_SHORTEST_ROW = 16


def gather_rows(op: Op) -> Array | None:
    """Return the result of a `gather` along the last dimensions, as in upsampling, by one along the first."""
    numbers = op.dimensions
    assert isinstance(numbers, GatherDimensions)
    if not is_plain(op) or numbers.operand_batching_dims:
        return None
    (array, indices), indexed = operands_of(op), numbers.start_index_map
    orders = _row_orders(
        array.shape, indexed, numbers.collapsed_slice_dims, op.result.shape, numbers.offset_dims
    )
    if not orders:
        return None
    order, moved = orders
    rows = array.transpose(order).apply(
        "gather",
        indices,
        shape=[op.result.shape[dim] for dim in moved],
        dimension_numbers=numbers._replace(
            offset_dims=tuple(map(moved.index, numbers.offset_dims)),
            collapsed_slice_dims=tuple(range(len(indexed))),
            start_index_map=tuple(range(len(indexed))),
        ),
        slice_sizes=[op.attributes["slice_sizes"][dim] for dim in order],
    )
    return rows.transpose(np.argsort(moved).tolist())


def scatter_rows(op: Op) -> Array | None:
    """Return the result of a `scatter` that adds along the last dimensions, by one along the first."""
    numbers = op.dimensions
    assert isinstance(numbers, ScatterDimensions)
    if not is_plain(op) or combiner_of(op) != "add" or numbers.input_batching_dims:
        return None
    (array, indices, updates), indexed = operands_of(op), numbers.scattered_dims_to_operand_dims
    orders = _row_orders(
        array.shape, indexed, numbers.inserted_window_dims, updates.shape, numbers.update_window_dims
    )
    if not orders:
        return None
    order, moved = orders
    sums = array.transpose(order).combining(
        "scatter",
        "add",
        indices,
        updates.transpose(moved),
        shape=[array.shape[dim] for dim in order],
        scatter_dimension_numbers=numbers._replace(
            update_window_dims=tuple(map(moved.index, numbers.update_window_dims)),
            inserted_window_dims=tuple(range(len(indexed))),
            scattered_dims_to_operand_dims=tuple(range(len(indexed))),
        ),
    )
    return sums.transpose(np.argsort(order).tolist())


def _row_orders(
    table: Dims, indexed: Dims, collapsed: Dims, slices: Dims, within: Dims
) -> tuple[list[int], list[int]] | None:
    """Return the orders of dimensions in which each slice is a row: the table's, and that of the slices.

    Return None if the slices are rows already, or too few or too short to pay for transposing the table.
    """
    if sorted(indexed) != list(collapsed) or len(table) - 1 not in indexed:
        return None
    if math.prod(slices[dim] for dim in within) < _SHORTEST_ROW or math.prod(slices) < math.prod(table):
        return None
    others = [dim for dim in range(len(table)) if dim not in indexed]
    return [*indexed, *others], [*(dim for dim in range(len(slices)) if dim not in within), *within]


def flatten_scatter(op: Op) -> Array | None:
    """Return the result of a `scatter` that adds along one dimension, as a max pool's gradient does.

    It gets one index for each element. XLA would write one for each dimension, by a loop without vectors.
    """
    if not is_plain(op) or combiner_of(op) != "add" or op.result.dtype.name not in FLOATS:
        return None
    (array, indices, updates), rank = operands_of(op), len(op.result.shape)
    assert isinstance(op.dimensions, ScatterDimensions)
    along, size = op.dimensions.scattered_dims_to_operand_dims, math.prod(array.shape)
    batches = tuple(dim for dim in range(rank) if (dim,) != along)
    if not batches or op.dimensions != ScatterDimensions((), along, batches, batches, along, rank):
        return None
    if indices.dtype != np.int32 or size >= 2**31:
        return None
    indices, shape = indices.reshape(*updates.shape).stored(), updates.shape
    steps = [math.prod(array.shape[dim + 1 :]) for dim in range(rank)]
    flat = indices.indices(shape, [steps[dim] if dim in batches else 0 for dim in range(rank)])
    # An index that is out of range drops its update, and must not land in the next row.
    clamped = indices.filled(0, shape).apply(
        "clamp", indices, indices.filled(array.shape[along[0]] - 1, shape)
    )
    equal = stablehlo.ComparisonDirectionAttr.get("EQ", op.module.context)
    is_valid = clamped.apply("compare", indices, dtype=np.bool_, comparison_direction=equal)
    flat += indices * indices.filled(steps[along[0]], shape)
    flat = is_valid.apply("select", flat, flat.filled(-1, shape), dtype=np.int32).stored()
    sums = (
        array.reshape(size)
        .astype(np.float32)
        .combining(
            "scatter",
            "add",
            flat.reshape(-1, 1),
            updates.astype(np.float32).stored().reshape(-1),
            shape=[size],
            scatter_dimension_numbers=ScatterDimensions((), (0,), (), (), (0,), 1),
        )
    )
    return sums.reshape(*array.shape).astype(array.dtype)
