"""A ragged dot that stays one op for a CPU, where JAX would multiply every row by every group's matrix."""

from __future__ import annotations

from typing import Any

from jax import Array, core, lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from hlopass.dialects import chlo, ir

_RAGGED_DOT = Primitive("ragged_dot")


def ragged_dot(left: Array, right: Array, sizes: Array, precision: str | None, dtype: Any) -> Array:
    """Multiply a matrix by a stack, which groups its rows, or by a matrix, which groups what is summed."""
    return _RAGGED_DOT.bind(left, right, sizes, precision=precision, dtype=dtype)


def _dimensions(right: Any) -> tuple[list[int], list[int], list[int]]:
    """Return the right operand's summed dimension, the left's ragged one, and the right's of groups."""
    return ([1], [0], [0]) if right.ndim == 3 else ([0], [1], [])


def _result_type(left: Any, right: Any, sizes: Any, *, precision: str | None, dtype: Any) -> Any:
    groups = () if right.ndim == 3 else sizes.shape
    return core.ShapedArray((*groups, left.shape[0], right.shape[-1]), dtype)


def _as_jax_does(left: Array, right: Array, sizes: Array, *, precision: str | None, dtype: Any) -> Array:
    summed, *grouping = _dimensions(right)
    numbers = lax.RaggedDotDimensionNumbers((([1], summed), ((), ())), *grouping)
    return lax.ragged_dot_general(left, right, sizes, numbers, precision, dtype)


def _as_one_op(context: Any, *operands: Any, precision: str | None, dtype: Any) -> list[Any]:
    numbers = chlo.RaggedDotDimensionNumbers.get([], [], [1], *_dimensions(context.avals_in[1]))
    levels = ir.ArrayAttr.get([chlo.PrecisionAttr.get("HIGHEST" if precision else "DEFAULT")] * 2)
    result = ir.RankedTensorType.get(context.avals_out[0].shape, mlir.dtype_to_ir_type(dtype))
    return [chlo.ragged_dot(result, *operands, numbers, precision_config=levels)]


_RAGGED_DOT.def_abstract_eval(_result_type)
mlir.register_lowering(_RAGGED_DOT, mlir.lower_fun(_as_jax_does, multiple_results=False))
mlir.register_lowering(_RAGGED_DOT, _as_one_op, platform="cpu")
