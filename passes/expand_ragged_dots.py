from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hlopass.analysis import OpIndex
from hlopass.dialects import chlo, ir, stablehlo
from hlopass.ir import Module, Op, Value, with_shape
from hlopass.pipeline import Context, Pass, Requires
from hlopass.rewrite import replace_op


@dataclass(frozen=True)
class ExpandRaggedDots(Pass):
    """Write each `chlo.ragged_dot` of a matrix as a matmul with every group, of masked copies.

    XLA has no ragged dot for a CPU, and for a GPU it expands one only after gathering its operands on every
    device. The FLOPs grow with the number of groups. For a TPU, which has the op, this does nothing.

    Before:  %y = chlo.ragged_dot %rows, %matrices, %sizes
    After:   %y = dot_general (select %is_in_group, %rows, 0), %matrices
    """

    requires = Requires.NOTHING

    def apply(self, module: Module, context: Context) -> bool:
        found = OpIndex.of(module).find("chlo.ragged_dot") if context.platform != "tpu" else []
        matrices = [op for op in found if len(op.operands[0].shape) == 2 and len(op.operands[2].shape) == 1]
        expanded = [op for op in matrices if not _dimensions(op).lhs_batching_dimensions]
        for op in expanded:
            with op.building():
                replace_op(op, [_expanded(op)])
        return bool(expanded)


def _dimensions(op: Op) -> chlo.RaggedDotDimensionNumbers:
    return chlo.RaggedDotDimensionNumbers(op.attributes.raw("ragged_dot_dimension_numbers"))


def _expanded(op: Op) -> ir.Value:
    """Return the matmul of masked copies. Their new first dimension is summed if the right has groups."""
    (left, right, sizes), dims = op.operands, _dimensions(op)
    shape, [ragged] = (*sizes.shape, *left.shape), dims.lhs_ragged_dimensions
    copies = stablehlo.broadcast_in_dim(with_shape(left.type, shape), left, [1, 2])
    zeros = op.insert_constant(np.broadcast_to(np.zeros((), left.dtype), shape))
    is_own = _is_in_group(op, sizes, left.shape[ragged])
    masked = stablehlo.select(
        stablehlo.broadcast_in_dim(with_shape(is_own.type, shape), is_own, [0, 1 + ragged]), copies, zeros
    )
    summed = [0] * len(dims.rhs_group_dimensions) + [1 + dim for dim in dims.lhs_contracting_dimensions]
    numbers = stablehlo.DotDimensionNumbers.get(
        [], [], summed, [*dims.rhs_group_dimensions, *dims.rhs_contracting_dimensions]
    )
    given = op.attributes.raw("precision_config") or []
    precision = [stablehlo.PrecisionAttr.get(chlo.PrecisionAttr(level).value) for level in given]
    return stablehlo.dot_general(
        op.result.type, masked, right, numbers, precision_config=ir.ArrayAttr.get(precision)
    )


def _is_in_group(op: Op, sizes: Value, count: int) -> ir.Value:
    """Return, for each group and each of `count` positions, whether the position is the group's."""
    whole = with_shape(sizes.type, (*sizes.shape, count))
    positions = stablehlo.iota(whole, 1)

    def compared(direction: str, diagonal: int) -> ir.Value:
        """Compare with where each group starts or ends, which is a triangle of ones times the sizes."""
        ones = op.insert_constant(np.tri(sizes.shape[0], k=diagonal, dtype=sizes.dtype))
        bounds = stablehlo.dot_general(
            sizes.type, ones, sizes, stablehlo.DotDimensionNumbers.get([], [], [1], [0])
        )
        spread = stablehlo.broadcast_in_dim(whole, bounds, [0])
        return stablehlo.compare(positions, spread, stablehlo.ComparisonDirectionAttr.get(direction))

    return stablehlo.and_(compared("GE", -1), compared("LT", 0))
