"""Pools as elementwise ops on strided slices. XLA's own loop over a window takes one element at a time."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from hlopass.analysis import Trait, ops_with
from hlopass.ir import Op, Region, Value, with_shape
from hlopass.passes.tune_for_cpu._arrays import Array, combiner_of, is_plain, operands_of

_MOST_TAPS = 27
# These only choose among their operands, so they give the same in a wider dtype, and need no rounding there.
_CHOICES = {f"stablehlo.{name}" for name in ("and", "compare", "maximum", "minimum", "or", "select")}
_SETTINGS = ("window_strides", "window_dilations", "base_dilations")


def unroll_window(op: Op) -> list[Array] | None:
    """Return the results of a `reduce_window` with a small window, by one copy of its body for each tap."""
    sizes, [body] = list(op.attributes["window_dimensions"]), op.regions
    if not is_plain(op) or not 1 < math.prod(sizes) <= _MOST_TAPS or len(sizes) < 3 or op.captures:
        return None
    operands, count, shape = operands_of(op), len(op.results), op.results[0].shape
    keeps_dtypes = all(array.dtype == result.dtype for array, result in zip(operands, op.results))
    if not keeps_dtypes or any(inner.name not in ops_with(Trait.ELEMENTWISE) for inner in body.ops[:-1]):
        return None
    # The padding would count an initial value once more for each tap, which XLA's own loop does not.
    if not _is_harmless(combiner_of(op), op.operands[-1]):
        return None
    strides, gaps, spreads = (list(map(int, op.attributes.get(name, [1] * len(sizes)))) for name in _SETTINGS)
    padding = op.attributes.get("padding", [(0, 0)] * len(sizes))
    edges = [(low, high, spread - 1) for (low, high), spread in zip(padding, spreads)]
    padded = [array.pad(initial, edges) for array, initial in zip(operands[:count], operands[count:])]
    initials = operands[count:]
    if all(inner.name in _CHOICES for inner in body.ops[:-1]):
        padded, initials = list(map(_widened, padded)), list(map(_widened, initials))
    totals = [initial.broadcast(shape) for initial in initials]
    for tap in itertools.product(*map(range, sizes)):
        covered = [array.slice(np.multiply(tap, gaps).tolist(), shape, strides) for array in padded]
        totals = _applied(body, [*totals, *covered], op)
    return [total.astype(result.dtype) for total, result in zip(totals, op.results)]


def widen_extreme(op: Op) -> Array | None:
    """Return a bfloat16 `maximum` or `minimum`, such as a ReLU, by way of float32, which has vector code."""
    if not is_plain(op) or op.result.dtype.name != "bfloat16" or not op.result.shape:
        return None
    left, right = map(_widened, operands_of(op))
    return left.apply(op.name.removeprefix("stablehlo."), right).astype(op.result.dtype)


def _widened(array: Array) -> Array:
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _is_harmless(combiner: str | None, initial: Value) -> bool:
    """Whether a sum starts from 0, or a product from 1. A maximum may take its start any number of times."""
    neutral = {"add": 0, "multiply": 1}.get(combiner or "")
    return neutral is None or (initial.constant is not None and bool(initial.constant == neutral))


def _applied(body: Region, arrays: Sequence[Array], before: Op) -> list[Array]:
    """Apply a region that is written for scalars to whole arrays."""
    values = {argument: array.value for argument, array in zip(body.arguments, arrays)}
    for op in body.ops[:-1]:
        operands = [values[operand] for operand in op.operands]
        # The region's own types are narrower than the arrays', if those were widened.
        gives_an_operand = op.name in _CHOICES and op.name != "stablehlo.compare"
        type = operands[-1].type if gives_an_operand else with_shape(op.result.type, arrays[0].shape)
        values[op.result] = before.insert_before(op.name, operands, [type], op.attributes.raw_items()).result
    return [Array(values[value], before) for value in body.returned]
