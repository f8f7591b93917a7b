"""Matmuls in the forms that XLA hands to its library, YNNPACK, and matrix-vector products as plain loops."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np

from hlopass.ir import DotSide, Op
from hlopass.passes.tune_for_cpu._arrays import FLOATS, Array, is_plain

Dims = tuple[int, ...]
# With up to so many vectors, reading the matrix takes longer than multiplying by it.
_MOST_VECTORS = 4
_FEWEST_PRODUCTS = 1 << 14
# Sums that are shorter than this have good code of XLA's own, since its library stopped being strict.
_SHORT = 16


class _Operand(NamedTuple):
    """One side of a matmul, as it lies in memory."""

    array: Array
    batch: Dims
    free: Dims
    summed: Dims

    @staticmethod
    def of(side: DotSide, dot: Op) -> _Operand:
        array, order = Array(side.value, dot).untransposed()
        groups = (side.batch, side.free, side.summed)
        return _Operand(array, *(tuple(order[dim] for dim in dims) for dims in groups))

    def size(self, dims: Dims) -> int:
        return math.prod(self.array.shape[dim] for dim in dims)

    @property
    def sums_along_rows(self) -> bool:
        """Whether the elements that are summed are neighbours in memory."""
        wide = (dim for dim in (*self.free, *self.summed) if self.array.shape[dim] > 1)
        return max(wide, default=-1) in self.summed

    @property
    def elements_to_transpose(self) -> int:
        """What it costs to have the summed dimension last."""
        return 0 if self.sums_along_rows else math.prod(self.array.shape)

    def matrices(self, *, is_summed_last: bool) -> Array:
        """Return it as a stack of matrices. A strided transpose reads an array that is already in memory."""
        groups = (self.batch, *((self.free, self.summed) if is_summed_last else (self.summed, self.free)))
        array = self.array if is_summed_last == self.sums_along_rows else self.array.stored()
        order = [dim for group in groups for dim in group]
        wide = [dim for dim in order if array.shape[dim] > 1]
        return (array if wide == sorted(wide) else array.transpose(order)).reshape(*map(self.size, groups))


def lower_matmul(op: Op, *, is_library_strict: bool) -> Array | None:
    """Return the result of a `dot_general` in its fast form, or None if it has none.

    A strict library is fast only if the left operand sums along its rows, and the result is float32.
    """
    dtypes = [value.dtype.name for value in (*op.operands, op.result)] if is_plain(op) else ["", ""]
    if "algorithm" in op.attributes or dtypes[0] != dtypes[1] or not {*dtypes} <= FLOATS:
        return None
    left, right = (_Operand.of(side, op) for side in DotSide.both(op))
    depth, size, dtype = left.size(left.summed), math.prod(op.result.shape), op.result.dtype
    if depth == 1 or size * depth < _FEWEST_PRODUCTS:
        return None
    rows, columns = left.size(left.free), right.size(right.free)
    if min(rows, columns) <= _MOST_VECTORS:
        if depth < _SHORT and not is_library_strict:
            return None
        product = (
            _by_vectors(right, left) if rows <= columns else _by_vectors(left, right).transpose((0, 2, 1))
        )
    elif not is_library_strict:
        product = _by_library(left, right, left.sums_along_rows, dtype)
    elif right.elements_to_transpose + size < left.elements_to_transpose:
        product = _by_library(right, left, True, np.float32).astype(dtype).transpose((0, 2, 1))
    else:
        product = _by_library(left, right, True, np.float32)
    return product.astype(dtype).stored().reshape(*op.result.shape)


def _by_library(left: _Operand, right: _Operand, is_summed_last: bool, dtype: Any) -> Array:
    """Return [batch, rows, columns]. The library reads the right operand in either order at no cost.

    The result is stored, or XLA would fold a later transpose in, and then find that it cannot run the matmul.
    """
    first = left.matrices(is_summed_last=is_summed_last).stored()
    second = right.matrices(is_summed_last=right.sums_along_rows).stored()
    summed = [1 + is_summed_last], [1 + right.sums_along_rows]
    return first.dot(second, summed, [(0,), (0,)], dtype).stored()


def _by_vectors(matrix: _Operand, vectors: _Operand) -> Array:
    """Return [batch, vectors, rows], by a loop that reads the matrix once, as it lies, and makes no copy."""
    factors = vectors.matrices(is_summed_last=True).astype(np.float32).stored()
    elements = matrix.matrices(is_summed_last=matrix.sums_along_rows)
    is_repeated = (elements.source("reshape") or [elements])[0].source(
        "broadcast_in_dim"
    )  # As shared heads are.
    elements = (elements if is_repeated else elements.stored()).astype(np.float32)
    (batch, count, depth), rows = factors.shape, matrix.size(matrix.free)
    if matrix.sums_along_rows:
        shape = batch, rows, count, depth
        products = elements.broadcast(shape, (0, 1, 3)) * factors.broadcast(shape, (0, 2, 3))
        return products.reduce("add", 0, [3]).stored().transpose((0, 2, 1))
    shape = batch, count, depth, rows
    return (elements.broadcast(shape, (0, 2, 3)) * factors.broadcast(shape, (0, 1, 2))).reduce("add", 0, [2])
