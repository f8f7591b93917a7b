"""Lets a matmul read its operands as they lie, in place of transposed or flattened copies.

PyTorch flattens each matmul to two or three dimensions, which costs ops and hides the batch and the heads
from sharding propagation. The dimensions that are summed over, and their order, stay as they are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate

from hlopass.ir import DotDimensions, DotSide, Op, Value, with_shape
from hlopass.matching import Match, op
from hlopass.passes.simplify._expressions import inner, is_only_read_by_root, plain, without_shape_notes
from hlopass.rewrite import pattern, rule


@pattern("stablehlo.dot_general")
def _absorb_transposed_operand(op: Op) -> Value | None:
    if not plain(op.result, "dot_general"):
        return None
    sides = DotSide.both(op)
    for index, side in enumerate(sides):
        if transpose := plain(side.value, "transpose"):
            order = transpose.attributes["permutation"]
            batch, summed, free = (
                [order[dim] for dim in dims] for dims in (side.batch, side.summed, side.free)
            )
            if free == sorted(free):
                sides[index] = DotSide(transpose.operands[0], batch, summed)
                return _dot(op, *sides)
    return None


@rule(op("transpose", inner("dot_general")), where=is_only_read_by_root)
def _swap_operands(match: Match) -> Value | None:
    op, dot = match.ops
    if "algorithm" in dot.attributes:
        return None
    if len(set(map(str, dot.attributes.get("precision_config", ())))) > 1:
        return None
    left, right = DotSide.both(dot)
    first, second = len(left.batch), len(left.batch) + len(left.free)
    swapped = [*range(first), *range(second, len(op.result.shape)), *range(first, second)]
    return _dot(dot, right, left) if op.attributes["permutation"] == swapped else None


@pattern("stablehlo.dot_general")
def _unflatten_operands(op: Op) -> Value | None:
    """Multiply the operands as they were before a reshape. The reshape that this adds joins the readers'."""
    if not plain(op.result, "dot_general") or any(
        user.name != "stablehlo.reshape" for user in op.result.users
    ):
        return None
    left, right = sides = DotSide.both(op)
    parts = [_parts(side.value) for side in sides]
    for side, own in zip(sides, parts):
        for dim in side.summed:
            own[dim] = [side.value.shape[dim]]
    both_are_reshaped = all(plain(side.value, "reshape") for side in sides)
    for left_dim, right_dim in zip(left.batch, right.batch):
        shared = parts[0][left_dim] if both_are_reshaped else [left.value.shape[left_dim]]
        parts[0][left_dim] = parts[1][right_dim] = shared
    if all(len(sizes) == 1 for own in parts for sizes in own):
        return None
    unflattened = _dot(op, *(_split(side, own, op) for side, own in zip(sides, parts)))
    return op.insert_before("stablehlo.reshape", [unflattened], op.result_types).result


def _split(side: DotSide, parts: Sequence[Sequence[int]], before: Op) -> DotSide:
    """Return the operand with each dimension split into its parts."""
    starts = [0, *accumulate(map(len, parts))]
    type = with_shape(side.value.type, [size for sizes in parts for size in sizes])
    batch, summed = (
        [new for dim in dims for new in range(starts[dim], starts[dim + 1])]
        for dims in (side.batch, side.summed)
    )
    return DotSide(before.insert_before("stablehlo.reshape", [side.value], [type]).result, batch, summed)


def _parts(value: Value) -> list[list[int]]:
    """For each dimension, return those that a reshape joined into it, or else just its own size."""
    whole = [[size] for size in value.shape]
    if not (reshape := plain(value, "reshape")) or 0 in value.shape:
        return whole
    remaining, parts = [size for size in reshape.operands[0].shape if size != 1], []
    for size in value.shape:
        joined: list[int] = []
        while remaining and math.prod(joined) < size:
            joined.append(remaining.pop(0))
        if math.prod(joined) != size:
            return whole
        parts.append(joined or [1])
    return parts


def _dot(model: Op, left: DotSide, right: DotSide) -> Value:
    shape = [left.value.shape[dim] for dim in (*left.batch, *left.free)]
    type = with_shape(model.result.type, shape + [right.value.shape[dim] for dim in right.free])
    numbers = DotDimensions(*map(tuple, (left.batch, right.batch, left.summed, right.summed)))
    attributes = without_shape_notes(model) | {"dot_dimension_numbers": numbers}
    return model.insert_before(model.name, [left.value, right.value], [type], attributes).result


DOT_RULES = [_absorb_transposed_operand, _swap_operands, _unflatten_operands]
