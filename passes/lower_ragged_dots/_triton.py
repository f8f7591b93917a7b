"""Grouped matmuls in Pallas on Triton. Each program of the grid owns one tile of the result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from hlopass.passes.lower_attention import triton_settings

_ROWS, _COLUMNS, _DEPTH = 64, 128, 64


@dataclass(frozen=True)
class GroupedMatmul:
    """`ends` has the number of the row after each group's last.

    Rows after the last group count for nothing.
    """

    dtype: str
    expected_rows: int
    """How many rows the groups have if the routing is even. It serves only to state the FLOPs."""
    interprets: bool

    def product(self, rows: Any, matrices: Any, ends: Any) -> Any:
        (count, depth), width = rows.shape, matrices.shape[2]
        rows, matrices = _padded(rows, _ROWS, _DEPTH), _padded(matrices, _DEPTH, _COLUMNS)
        tiles, bounds = _ROWS * jnp.arange(len(rows) // _ROWS), jnp.pad(ends, (1, 0))
        # A tile of rows meets the groups that end after its first row and start before its end.
        reach = [
            (ends <= tiles[:, None]).sum(1),
            (bounds[:-1] < jnp.minimum(tiles + _ROWS, ends[-1])[:, None]).sum(1),
        ]
        shape, grid = (len(rows), matrices.shape[2]), (len(tiles), matrices.shape[2] // _COLUMNS)
        tile = pl.BlockSpec((_ROWS, _COLUMNS), lambda row, column: (row, column))
        operands = [rows, matrices, bounds, *(each.astype(jnp.int32) for each in reach)]
        return self._call(_product, operands, shape, grid, tile, depth * width)[:count, :width]

    def gradient(self, left: Any, right: Any, ends: Any) -> Any:
        depth, width = left.shape[1], right.shape[1]
        left, right = _padded(left, _ROWS, _DEPTH), _padded(right, _ROWS, _COLUMNS)
        shape = (len(ends), left.shape[1], right.shape[1])
        grid = (len(ends), shape[1] // _DEPTH, shape[2] // _COLUMNS)
        tile = pl.BlockSpec((None, _DEPTH, _COLUMNS), lambda *place: place)
        operands = [left, right, jnp.pad(ends, (1, 0))]
        return self._call(_gradient, operands, shape, grid, tile, depth * width)[:, :depth, :width]

    def _call(
        self,
        body: Callable[..., None],
        operands: Sequence[Any],
        shape: Any,
        grid: Any,
        tile: Any,
        matrix_size: int,
    ) -> Any:
        return pl.pallas_call(
            body,
            out_shape=jax.ShapeDtypeStruct(shape, self.dtype),
            grid=grid,
            out_specs=tile,
            name=f"grouped{body.__name__}",
            metadata={"flops": str(2 * self.expected_rows * matrix_size)},
            **triton_settings(interprets=self.interprets),
        )(*operands)


def _padded(array: Any, *multiples: int) -> Any:
    more = [(0, -size % multiple) for size, multiple in zip(array.shape[-2:], multiples)]
    return jnp.pad(array, [(0, 0)] * (array.ndim - 2) + more)


def _part(number: Any, size: int) -> Any:
    return pl.ds(number * size, size)


def _is_of(group: Any, tile: Any, bounds_ref: Any) -> Any:
    rows = tile * _ROWS + lax.broadcasted_iota(jnp.int32, (_ROWS, 1), 0)
    return (rows >= bounds_ref[group]) & (rows < bounds_ref[group + 1])


def _product(
    rows_ref: Any, matrices_ref: Any, bounds_ref: Any, first_ref: Any, end_ref: Any, out_ref: Any
) -> None:
    tile, columns, zeros = (
        pl.program_id(0),
        _part(pl.program_id(1), _COLUMNS),
        jnp.zeros(out_ref.shape, jnp.float32),
    )

    def with_group(group: Any, result: Any) -> Any:
        def add(step: Any, total: Any) -> Any:
            rows = rows_ref[_part(tile, _ROWS), _part(step, _DEPTH)]
            return total + lax.dot(
                rows, matrices_ref[group, _part(step, _DEPTH), columns], preferred_element_type=jnp.float32
            )

        steps = jnp.minimum(bounds_ref[group + 1] - bounds_ref[group], 1) * (rows_ref.shape[1] // _DEPTH)
        return jnp.where(
            _is_of(group, tile, bounds_ref),
            lax.fori_loop(0, steps, add, zeros),
            result,
        )

    out_ref[...] = lax.fori_loop(first_ref[tile], end_ref[tile], with_group, zeros).astype(out_ref.dtype)


def _gradient(left_ref: Any, right_ref: Any, bounds_ref: Any, out_ref: Any) -> None:
    group, parts = pl.program_id(0), (_part(pl.program_id(1), _DEPTH), _part(pl.program_id(2), _COLUMNS))

    def add(tile: Any, total: Any) -> Any:
        left, right = (
            jnp.where(_is_of(group, tile, bounds_ref), each[_part(tile, _ROWS), part], 0)
            for each, part in zip((left_ref, right_ref), parts)
        )
        return total + lax.dot_general(
            left, right, (((0,), (0,)), ((), ())), preferred_element_type=jnp.float32
        )

    first, end = (
        lax.div(each, jnp.int32(_ROWS)) for each in (bounds_ref[group], bounds_ref[group + 1] + _ROWS - 1)
    )
    out_ref[...] = lax.fori_loop(first, end, add, jnp.zeros(out_ref.shape, jnp.float32)).astype(out_ref.dtype)
