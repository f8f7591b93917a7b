"""Reductions as loops that XLA fuses with what feeds them, and that LLVM turns into vector code.

That happens to a reduction over the last dimensions, and to one over a few rows, which LLVM unrolls. Every
other is cut into *stages* of those two kinds. Short stages also keep the rounding errors of a sum small.
"""

from __future__ import annotations

import itertools
import math
from typing import Any

import numpy as np

from hlopass.ir import Op
from hlopass.passes.tune_for_cpu._arrays import FLOATS, Array, combiner_of, is_plain, operands_of

_LONGEST_ROW, _MOST_ROWS = 8192, 16
# LLVM unrolls a row of such a length, and then gathers its vectors from several rows, element by element.
_SHORT_ROWS, _LANES = range(17, 80), 8
# An array of so few elements is not worth a stage, unless it must be widened: in bfloat16, 256 + 1 is 256.
_FEW = 1024
_DTYPES = {
    *FLOATS,
    "float64",
    "complex64",
    "complex128",
    "bool",
    *(f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)),
}
_COMBINERS = ("add", "and", "maximum", "minimum", "multiply", "or")


def stage_reduction(op: Op) -> Array | None:
    """Return the result of a `reduce` by stages, or None if it is good as it is."""
    if not is_plain(op) or (combiner := combiner_of(op)) not in _COMBINERS:
        return None
    array, initial = operands_of(op)
    if array.dtype.kind == "c" and combiner not in ("add", "multiply"):
        return None
    is_narrow_total = (
        array.dtype.name in FLOATS and array.dtype.itemsize < 4 and combiner in ("add", "multiply")
    )
    if array.dtype.name not in _DTYPES or (math.prod(array.shape) <= _FEW and not is_narrow_total):
        return None
    array, order = array.untransposed()  # XLA would fold a transpose in, and so move the dimensions.
    kept = [order[dim] for dim in range(len(order)) if dim not in op.attributes["dimensions"]]
    runs, wide = _runs(array.shape, kept), np.float32 if array.dtype.name in FLOATS else array.dtype
    count = math.prod(array.shape) // math.prod(op.result.shape)
    # LLVM turns the maximum of masked elements into a branch, and then uses no vectors.
    is_masked = combiner in ("maximum", "minimum") and (array.source("convert") or [array])[0].source(
        "select"
    )
    is_one_stage = len(runs) == 1 and count <= _longest(array, runs[0]) and not _is_short(array, runs[0])
    # Nor does it in a reduction that XLA has fused into the next.
    is_nested = any(user.name == op.name for user in op.result.users)
    if not runs or (is_one_stage and array.dtype == wide and not is_masked and not is_nested):
        return None
    array = (array.stored() if is_masked else array).astype(wide)
    for number, run in enumerate(reversed(runs)):
        array = _reduced(array.stored() if number else array, run, combiner)
    array = array.reshape(*(op.result.shape[kept.index(dim)] for dim in sorted(kept)))
    array = array.transpose([sorted(kept).index(dim) for dim in kept])
    array = array.apply(combiner, initial.astype(wide).broadcast(array.shape)).astype(op.result.dtype)
    return array.stored() if is_nested else array


def _runs(shape: tuple[int, ...], kept: list[int]) -> list[range]:
    """Return the runs of neighbouring dimensions that are reduced. One of size 1 does not end a run."""
    ends = [-1, *(dim for dim in sorted(kept) if shape[dim] > 1), len(shape)]
    runs = (range(start + 1, end) for start, end in itertools.pairwise(ends))
    return [run for run in runs if math.prod(shape[dim] for dim in run) > 1]


def _longest(array: Array, run: range) -> int:
    """Return how many elements one stage may combine."""
    return _LONGEST_ROW if math.prod(array.shape[run.stop :]) == 1 else _MOST_ROWS


def _is_short(array: Array, run: range) -> bool:
    """Whether the run is one of many short rows."""
    rows, length = math.prod(array.shape[: run.start]), math.prod(array.shape[run.start : run.stop])
    return rows * length == math.prod(array.shape) > _FEW and length in _SHORT_ROWS


def _reduced(array: Array, run: range, combiner: str) -> Array:
    outer, inner = array.shape[: run.start], array.shape[run.stop :]
    count, most = math.prod(array.shape[run.start : run.stop]), _longest(array, run)
    neutral, place = _neutral(combiner, array.dtype), run.start
    is_short = _is_short(array, run)
    if count <= most and not is_short:
        return array.reduce(combiner, neutral, run)
    size = (
        _LANES if is_short else next((size for size in range(most, most // 8, -1) if count % size == 0), most)
    )
    rows, whole, starts = (
        array.reshape(*outer, count, *inner),
        count - count % size,
        [0] * (len(outer) + 1 + len(inner)),
    )
    blocks = rows.slice(starts, (*outer, whole, *inner)).reshape(*outer, -1, size, *inner)
    # The blocks of a short row are combined with each other, as vectors. Any other is reduced by itself.
    parts = blocks.reduce(combiner, neutral, [place if is_short else place + 1]).stored()
    is_column_sum = (
        combiner == "add" and array.dtype == np.float32 and math.prod(outer) == 1 < math.prod(inner)
    )
    if is_column_sum and _MOST_ROWS < whole // size <= _LONGEST_ROW:
        # One product with a row of ones takes the place of all the later stages.
        total = parts.filled(1, [whole // size]).dot(parts.reshape(whole // size, -1), [(0,), (0,)])
        total = total.reshape(*outer, *inner)
    else:
        total = _reduced(parts, range(place, place + 1), combiner)
    if whole == count:
        return total
    starts[place] = whole
    rest = rows.slice(starts, (*outer, count - whole, *inner))
    return total.apply(combiner, rest.reduce(combiner, neutral, [place]))


def _neutral(combiner: str, dtype: np.dtype[Any]) -> Any:
    """Return the element that changes nothing."""
    if dtype == np.bool_:
        return combiner in ("and", "minimum", "multiply")
    if combiner not in ("maximum", "minimum"):
        return np.array({"multiply": 1, "and": -1}.get(combiner, 0)).astype(dtype)
    lowest, highest = (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return lowest if combiner == "maximum" else highest
