"""Proves that a mask is a band around the diagonal, less padding and what is of other segments."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlopass.analysis import Constants
from hlopass.ir import Module, Op, Value
from hlopass.passes.raise_attention._layouts import (
    Factor,
    Layout,
    Obstacle,
    Test,
    View,
    covers,
    is_rearranging,
    is_rounding,
    operand_layout,
)
from hlopass.passes.raise_attention._positions import Segments, Tokens

_LARGEST_WRITTEN_MASK = 1 << 24
_LARGEST_COMPUTED_MASK = 1 << 20
# A score that could outweigh this is itself rounded by more than 1, so its softmax is noise either way.
_LEAST_PENALTY = -1e8
_LINEAR: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "subtract": np.subtract,
    "negate": np.negative,
    "convert": np.positive,
}
_KEEPING_FLAGS = ("stablehlo.and", "stablehlo.convert", "stablehlo.multiply", "stablehlo.or")
_SIGNS = {"stablehlo.add": 1, "stablehlo.subtract": -1}
_OPPOSITES = {"LT": "GE", "GE": "LT", "GT": "LE", "LE": "GT", "EQ": "NE", "NE": "EQ"}


class Mask(NamedTuple):
    """A query sees a key if `lowest <= query - key <= highest`, and each test passes."""

    lowest: float = -math.inf
    highest: float = math.inf
    tests: tuple[Test, ...] = ()
    """Each is the same for all queries, or the same for all keys."""
    segments: tuple[Segments, ...] = ()
    positions: tuple[Segments, ...] = ()
    """Run-time positions that were taken for the tokens' places.

    That holds only if they restart with the segments.
    """

    def __and__(self, other: Mask) -> Mask:
        tests = tuple(dict.fromkeys(self.tests + other.tests))
        segments = tuple(dict.fromkeys(self.segments + other.segments))
        positions = tuple(dict.fromkeys(self.positions + other.positions))
        lowest, highest = max(self.lowest, other.lowest), min(self.highest, other.highest)
        return Mask(lowest, highest, tests, segments, positions)


NOTHING_SEEN = Mask(math.inf, -math.inf)


class MaskReader:
    def __init__(self, module: Module, queries: Factor, keys: Factor, dtype: np.dtype[Any]) -> None:
        self._queries, self._keys = queries, keys
        self.least_penalty = float(np.finfo(dtype).min) if dtype == np.float16 else _LEAST_PENALTY
        """A penalty that is this or lower makes a weight vanish. No float16 score reaches the usual one."""
        # These are the positions and all else that is smaller than a mask.
        self._constants = Constants(module, largest=min(queries.size * keys.size - 1, _LARGEST_WRITTEN_MASK))
        self._masks: dict[Test, Mask] = {}
        self.tokens = Tokens(self._constants, queries, keys)

    def bias(self, value: Value, layout: Layout, scale: float) -> list[tuple[Mask, float]]:
        """Return the masks that a value stands for when it is added to the scores, each with its penalty."""
        op = value.producer
        if op and (is_rearranging(op) or is_rounding(op)):
            found = self.bias(op.operands[0], operand_layout(op, layout), scale)
            with np.errstate(over="ignore"):  # A narrower type may round the penalty to infinity.
                return [
                    (mask, scale * float(np.array(penalty / scale).astype(value.dtype)))
                    for mask, penalty in found
                ]
        if self._constants.element(value) == 0:
            return []
        if op and op.name == "stablehlo.add":
            return [found for summand in op.operands for found in self.bias(summand, layout, scale)]
        if op and op.name == "stablehlo.select" and op.operands[0].shape:
            condition, *branches = op.operands
            for holds, (kept, other) in ((True, branches), (False, branches[::-1])):
                fill = self._constants.element(other)
                if fill is not None and (penalty := scale * float(fill)) <= self.least_penalty:
                    mask = self.mask(Test.of(condition, layout, holds))
                    return [(mask, penalty), *self.bias(kept, layout, scale)]
        if op and op.name == "stablehlo.multiply":
            for flags, factor in (op.operands, op.operands[::-1]):
                if (element := self._constants.element(factor)) is not None and self._is_flag(flags):
                    return self._penalty(Test.of(flags, layout, holds=False), scale * float(element))
        if self._is_flag(value) and scale <= self.least_penalty:
            return self._penalty(Test.of(value, layout, holds=False), scale)
        if (array := self._array(value, layout)) is not None:
            seen, level = array == 0, array.min() if scale > 0 else array.max()
            if seen.all():
                return []
            if scale * float(level) <= self.least_penalty and (seen | (array == level)).all():
                is_padding = not (covers(layout, self._queries) and covers(layout, self._keys))
                mask = self.mask(Test.of(value, layout, holds=False)) if is_padding else self._band(seen)
                return [(mask, scale * float(level))]
        raise Obstacle("it adds a bias to its scores, or a mask whose values are not known or not low enough")

    def _penalty(self, test: Test, penalty: float) -> list[tuple[Mask, float]]:
        """Return the mask of a flag times a penalty. That has to be finite, since 0 times infinity is NaN."""
        if not -math.inf < penalty <= self.least_penalty:
            raise Obstacle("it adds a mask whose values are not low enough")
        return [(self.mask(test), penalty)]

    def mask(self, test: Test) -> Mask:
        if test not in self._masks:
            self._masks[test] = self._within_scores(self._prove(test))
        return self._masks[test]

    def _within_scores(self, mask: Mask) -> Mask:
        """Return the mask without the bounds that every query and key meet."""
        return mask._replace(
            lowest=mask.lowest if mask.lowest > 1 - self._keys.size else -math.inf,
            highest=mask.highest if mask.highest < self._queries.size - 1 else math.inf,
        )

    def _prove(self, test: Test) -> Mask:
        value, layout, holds = test
        if (element := self._constants.element(value)) is not None:
            return Mask() if bool(element) == holds else NOTHING_SEEN
        if not (covers(layout, self._queries) and covers(layout, self._keys)):
            return Mask(tests=(test,))
        op = value.producer
        name, operands = (op.name.removeprefix("stablehlo."), op.operands) if op else ("", [])
        if name in ("and", "or", "multiply") and all(map(self._is_flag, operands)):
            left, right = (self.mask(Test.of(operand, layout, holds)) for operand in operands)
            if (name != "or") == holds:
                return left & right
            if {left, right} & {Mask(), NOTHING_SEEN}:
                return Mask() if Mask() in (left, right) else right if left == NOTHING_SEEN else left
        if name == "select" and operands[0].shape and self._constants.element(operands[2]) == 0 and holds:
            condition, kept = (self.mask(Test.of(operand, layout, holds)) for operand in operands[:2])
            return condition & kept
        if name == "convert" and self._is_flag(value):
            return self.mask(Test.of(operands[0], layout, holds))
        if name == "subtract" and self._is_flag(value):
            return self.mask(Test.of(operands[1], layout, not holds))
        if op and name == "compare" and (found := self._compared(op, layout, holds)):
            return found
        if (array := self._array(value, layout)) is not None:
            return self._band((array != 0) == holds)
        raise Obstacle(f"its mask at {(op or value.region.op).location} is not provably a band with padding")

    def _is_flag(self, value: Value) -> bool:
        """Whether the value is 0 or 1, so that bitwise ops on it are logical ones."""
        op = value.producer
        if value.dtype == np.bool_ or self._constants.element(value) in (0, 1):
            return True
        if op and op.name == "stablehlo.subtract":
            return self._constants.element(op.operands[0]) == 1 and self._is_flag(op.operands[1])
        is_passed_on = op and (is_rearranging(op) or op.name in _KEEPING_FLAGS)
        return bool(op and is_passed_on and all(map(self._is_flag, op.operands)))

    def _compared(self, op: Op, layout: Layout, holds: bool) -> Mask | None:
        direction = op.attributes["comparison_direction"]
        if direction in ("EQ", "NE") and self._constants.element(op.operands[1]) == 0:
            return self.mask(Test.of(op.operands[0], layout, holds == (direction == "NE")))
        wanted = direction if holds else _OPPOSITES[direction]
        distance = self.tokens.origin(op.operands[0], layout)
        if (absolute := distance.value.produced_by("stablehlo.abs")) and wanted in ("LT", "LE"):
            inner = self._affine(absolute.operands[0], distance.layout)
            limit = self._affine(op.operands[1], layout)
            if inner is None or limit is None or self._checked(-inner, absolute.result) is None:
                return None
            sides = [self._bounded(side - limit, wanted) for side in (inner, -inner)]
            return sides[0] & sides[1] if sides[0] and sides[1] else None
        left, right = (self._affine(operand, layout) for operand in op.operands)
        if left is not None and right is not None:
            return self._bounded(left - right, wanted)
        origins = [self.tokens.origin(operand, layout) for operand in op.operands]
        if wanted == "EQ" and (ids := self.tokens.sides(*origins)):
            return Mask(segments=(ids,))
        return self._between_positions(origins, wanted)

    def _between_positions(self, compared: list[View], wanted: str) -> Mask | None:
        """Return the band that a comparison of run-time positions gives, each perhaps moved by a constant."""

        def unmoved(view: View) -> tuple[View, int]:
            op = view.value.producer
            if op and op.name in _SIGNS and (amount := self._constants.element(op.operands[1])) is not None:
                return self.tokens.origin(op.operands[0], view.layout), _SIGNS[op.name] * int(amount)
            return view, 0

        (left, left_offset), (right, right_offset) = map(unmoved, compared)
        if (sides := self.tokens.sides(left, right)) is None or left.value.dtype not in ("int32", "int64"):
            return None
        sign = 1 if sides.queries == left else -1
        band = self._bounded(_exact(sign, -sign, left_offset - right_offset), wanted)
        return band and band._replace(positions=(sides,))

    def _bounded(self, difference: NDArray[Any], wanted: str) -> Mask | None:
        """Return the mask of the places where an affine value compares with zero in the `wanted` way."""
        by_query, by_key, offset = difference.tolist()
        # These are the least and the most that the value may be.
        bounds = {
            "LT": (-math.inf, -1),
            "LE": (-math.inf, 0),
            "EQ": (0, 0),
            "GE": (0, math.inf),
            "GT": (1, math.inf),
        }
        if by_query == by_key == 0:
            passes = offset != 0 if wanted == "NE" else bounds[wanted][0] <= offset <= bounds[wanted][1]
            return Mask() if passes else NOTHING_SEEN
        if wanted == "NE" or (by_query, by_key) not in ((1, -1), (-1, 1)):
            return None
        lowest, highest = sorted((bound - offset) * by_query for bound in bounds[wanted])
        return Mask(lowest, highest)

    def _affine(self, value: Value, layout: Layout) -> NDArray[Any] | None:
        """Return a, b and c if the value is a whole number that equals `a * query + b * key + c`."""
        if value.dtype.kind not in "iu" and value.dtype != np.float32:
            return None
        value, layout, _ = self.tokens.origin(value, layout)
        if (element := self._constants.element(value)) is not None:
            return self._checked(_exact(0, 0, element), value) if float(element).is_integer() else None
        op = value.producer
        name = op.name.removeprefix("stablehlo.") if op else ""
        if op and name == "iota":
            counted = View(value, layout).dims[op.attributes["iota_dimension"]]
            slopes = [counted == (axis,) for axis in (self._queries, self._keys)]
            return self._checked(_exact(*slopes, 0), value) if any(slopes) or not counted else None
        if op and name in _LINEAR:
            operands = [self._affine(operand, layout) for operand in op.operands]
            if all(form is not None for form in operands):
                return self._checked(_LINEAR[name](*operands), value)
        if (array := self._array(value, layout)) is None or not np.isfinite(array).all():
            return None
        rows, columns = array[0, :2, 0].tolist(), array[0, 0, :2].tolist()
        found = self._checked(_exact(rows[-1] - rows[0], columns[-1] - columns[0], rows[0]), value)
        if found is None or np.abs(array).max() >= 2**53:
            return None
        query, key = np.ogrid[: array.shape[1], : array.shape[2]]
        return found if (array == found[0] * query + found[1] * key + found[2]).all() else None

    def _checked(self, affine: NDArray[Any], value: Value) -> NDArray[Any] | None:
        """Return the affine form if the value's type holds it everywhere, and so neither wraps nor rounds."""
        corners = itertools.product((0, self._queries.size - 1), (0, self._keys.size - 1), (1,))
        limits = np.iinfo(value.dtype) if value.dtype.kind in "iu" else None
        low, high = (limits.min, limits.max) if limits else (-(2**24), 2**24)
        return affine if all(low <= affine.dot(_exact(*corner)) <= high for corner in corners) else None

    def _array(self, value: Value, layout: Layout) -> NDArray[Any] | None:
        """Return a constant by batch, query and key. An axis that it does not vary along has the size 1."""
        axes = (self._queries, self._keys)
        factors = self.tokens.cut(layout)
        array = self._constants[value]
        # A mask is computed only if it is small, or if the module already holds a constant as large.
        if array is None and math.prod(value.shape) <= (largest := _affordable_size(value)):
            array = Constants(value.module, largest=largest)[value]
        if array is None or any(covers(factors, axis) and axis not in factors for axis in axes):
            return None
        if self._constants.element(value) is not None:
            return array.flat[:1].reshape(1, 1, 1)
        order = sorted(range(len(factors)), key=lambda at: [factors[at] == axis for axis in reversed(axes)])
        spread = array.reshape([factor.size for factor in factors]).transpose(order)
        return spread.reshape(-1, *(axis.size if axis in factors else 1 for axis in axes))

    def _band(self, seen: NDArray[Any]) -> Mask:
        """Return the band that a constant is. It varies along both axes, or is one element throughout."""
        if seen.size == 1:
            return Mask() if seen.all() else NOTHING_SEEN
        keys = self._keys.size
        # The first row and the first column cross every diagonal, from the lowest `query - key` on.
        diagonals = np.concatenate([seen[0, 0, :0:-1], seen[0, :, 0]])
        distances = np.flatnonzero(diagonals) - (keys - 1)
        lowest, highest = (int(distances[0]), int(distances[-1])) if distances.size else (1, 0)
        is_toeplitz = (seen == np.lib.stride_tricks.sliding_window_view(diagonals, keys)[:, ::-1]).all()
        if not is_toeplitz or distances.size != highest - lowest + 1:
            raise Obstacle("its constant mask is not a band around the diagonal")
        return self._within_scores(Mask(lowest, highest))


def _exact(*numbers: Any) -> NDArray[Any]:
    """Return an array of Python's integers, which cannot overflow."""
    return np.array(list(map(int, numbers)), object)


def _affordable_size(value: Value) -> int:
    """Return how many elements an array may have in computing the value, or 0 if it is no constant."""
    largest, seen, pending = _LARGEST_COMPUTED_MASK, {value}, [value]
    while pending:
        if (op := (current := pending.pop()).producer) is None:
            if current.region.op.name == "func.func":
                return 0
            continue
        if op.name == "stablehlo.constant" and Constants(value.module, largest=0).element(current) is None:
            largest = max(largest, min(math.prod(current.shape), _LARGEST_WRITTEN_MASK))
        pending += set(op.operands) - seen
        seen.update(op.operands)
    return largest
