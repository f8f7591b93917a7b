"""Shortens chains of ops that only rearrange elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from hlopass.analysis import Trait, ops_with, result_dimensions
from hlopass.dialects import ir, stablehlo
from hlopass.ir import Op, Value, with_shape
from hlopass.matching import Match, op
from hlopass.passes.simplify._expressions import (
    X,
    element_of,
    inner,
    is_only_read_by_root,
    is_simple,
    keeps_type,
    plain,
    root,
    without_shape_notes,
)
from hlopass.rewrite import pattern, rule

_PIECES_PER_SOURCE = 4
_REARRANGING = "reshape transpose broadcast_in_dim"
_ELEMENTWISE = " ".join(sorted(ops_with(Trait.ELEMENTWISE)))


def _placement(op: Op) -> list[int | None] | None:
    """Do as `result_dimensions` does, but let no dimension of size 1 become any."""
    dims = result_dimensions(op)
    return dims and [None if size == 1 else dim for size, dim in zip(op.operands[0].shape, dims)]


def _keeps_order(placement: Sequence[int | None]) -> bool:
    dims = [dim for dim in placement if dim is not None]
    return dims == sorted(dims)


def _is_reshape(op: Op) -> bool:
    """Whether the op leaves the elements as they lie, whatever it is called."""
    if op.name == "stablehlo.reshape":
        return True
    keeps_size = math.prod(op.operands[0].shape) == math.prod(op.result.shape)
    return keeps_size and _keeps_order(_placement(op) or [])


def _placed(value: Value, placement: Sequence[int | None], like: Op) -> ir.Value | None:
    """Return the one op that puts the value's dimensions at these places of the result of `like`."""
    shape, type = like.result.shape, like.result.type
    keeps_size = math.prod(value.shape) == math.prod(shape)
    if keeps_size and _keeps_order(placement):
        return _reshaped(value, like)
    if len(placement) > len(shape):
        return None
    # The dimensions of size 1 take the free places, those of size 1 first.
    free = iter(sorted(set(range(len(shape))) - set(placement), key=lambda dim: (shape[dim] != 1, dim)))
    dims = [next(free) if dim is None else dim for dim in placement]
    if keeps_size and len(dims) == len(shape):
        return stablehlo.transpose(value, np.argsort(dims).tolist())
    if dims != sorted(dims):  # XLA would split such a broadcast in two again.
        return None
    return stablehlo.broadcast_in_dim(type, value, dims)


def _reshaped(value: Value, like: Op) -> Value:
    type = with_shape(value.type, like.result.shape)
    return value if value.type == type else like.insert_before("stablehlo.reshape", [value], [type]).result


@pattern("stablehlo.reshape", "stablehlo.transpose", "stablehlo.broadcast_in_dim")
def _drop_idle_rearrangement(op: Op) -> Value | None:
    return op.operands[0] if keeps_type(op) and _is_reshape(op) else None


@rule(root(_REARRANGING, inner(_REARRANGING, X)), where=lambda match: 0 not in match.root.result.shape)
def _join_rearrangements(match: Match) -> ir.Value | None:
    last, first = match.ops
    if _is_reshape(last) and _is_reshape(first):
        return _reshaped(match["x"], last)
    if (later := _placement(last)) is None or (earlier := _placement(first)) is None:
        return None
    return _placed(match["x"], [None if dim is None else later[dim] for dim in earlier], last)


@rule(op("reshape", inner(_ELEMENTWISE)), where=is_only_read_by_root)
def _cancel_reshapes(match: Match) -> Value | None:
    """Compute an elementwise op in the shape that its operands came from, if the result goes back to that."""
    op, inner = match.ops
    if any(operand.shape != inner.result.shape for operand in inner.operands):
        return None
    sources = [
        reshape.operands[0] if (reshape := plain(operand, "reshape")) else None for operand in inner.operands
    ]
    elements = list(map(element_of, inner.operands))
    fitting = [source is not None and source.shape == op.result.shape for source in sources]
    if not any(fitting) or not all(fits or element is not None for fits, element in zip(fitting, elements)):
        return None
    operands = [
        source if element is None else op.insert_constant(np.broadcast_to(element, op.result.shape))
        for source, element in zip(sources, elements)
    ]
    return _redone(inner, operands, op)


def _redone(model: Op, operands: Sequence[ir.Value], like: Op) -> Value:
    return like.insert_before(model.name, operands, like.result_types, without_shape_notes(model)).result


@rule(root("broadcast_in_dim", inner("iota")), where=is_only_read_by_root)
def _widen_iota(match: Match) -> ir.Value | None:
    dim = (_placement(match.root) or [])[match.ops[1].attributes["iota_dimension"]]
    return None if dim is None else stablehlo.iota(match.root.result.type, dim)


@pattern("stablehlo.slice", "stablehlo.convert")
def _drop_idle_op(op: Op) -> Value | None:
    return op.operands[0] if keeps_type(op) else None


@rule(root("slice", inner("slice")), where=lambda match: 0 not in match.root.result.shape)
def _join_slices(match: Match) -> ir.Value:
    op, inner = match.ops
    first, step = (np.array(inner.attributes[name]) for name in ("start_indices", "strides"))
    start, strides = first + step * op.attributes["start_indices"], step * op.attributes["strides"]
    limit = start + strides * (np.array(op.result.shape) - 1) + 1
    return stablehlo.slice(inner.operands[0], start.tolist(), limit.tolist(), strides.tolist())


@pattern("stablehlo.concatenate")
def _drop_empty_pieces(op: Op) -> Value | None:
    if not is_simple(op):
        return None
    pieces = [piece for piece in op.operands if piece.shape[op.attributes["dimension"]]]
    if len(pieces) == 1:
        return pieces[0]
    return _redone(op, pieces, op) if 0 < len(pieces) < len(op.operands) else None


@pattern("stablehlo.concatenate")
def _rejoin_slices(op: Op) -> ir.Value | None:
    """Replace consecutive slices of one value with one slice of it."""
    if not is_simple(op):
        return None
    dim, runs = op.attributes["dimension"], list[list[Value]]()
    for piece in op.operands:
        if runs and _continues(runs[-1][-1], piece, dim):
            runs[-1].append(piece)
        else:
            runs.append([piece])
    if len(runs) == len(op.operands):
        return None

    def joined(run: list[Value]) -> ir.Value:
        first, last = plain(run[0], "slice"), plain(run[-1], "slice")
        if not first or not last or first == last:
            return run[0]
        starts, limits = first.attributes["start_indices"], last.attributes["limit_indices"]
        return stablehlo.slice(first.operands[0], starts, limits, [1] * len(starts))

    return _redone(op, list(map(joined, runs)), op)


def _continues(before: Value, after: Value, dim: int) -> bool:
    first, second = plain(before, "slice"), plain(after, "slice")
    if not first or not second or first.operands != second.operands or first == second:
        return False
    expected = list(first.attributes["start_indices"])
    expected[dim] = first.attributes["limit_indices"][dim]
    is_dense = {*first.attributes["strides"], *second.attributes["strides"]} == {1}
    return is_dense and list(second.attributes["start_indices"]) == expected


@pattern("stablehlo.concatenate")
def _gather_pieces(op: Op) -> Value | None:
    """Pick many elements of a few vectors at once, as clipping does with the norms of rolled layers."""
    if len(op.result.shape) != 1 or op.result.shape[0] != len(op.operands) or not is_simple(op):
        return None
    cuts = (plain(piece, "slice") for piece in op.operands)
    picks = [
        (cut.operands[0], cut.attributes["start_indices"][0]) if cut else (piece, 0)
        for piece, cut in zip(op.operands, cuts)
    ]
    sources = list(dict.fromkeys(source for source, _ in picks))
    *starts, size = itertools.accumulate((source.shape[0] for source in sources), initial=0)
    is_regular = all(piece.shape == (1,) for piece in op.operands) and size <= len(picks)
    if not is_regular or len(sources) * _PIECES_PER_SOURCE > len(picks):
        return None
    start_of = dict(zip(sources, starts))
    indices = op.insert_constant(np.array([[start_of[source] + index] for source, index in picks], np.int32))
    dimensions = stablehlo.GatherDimensionNumbers.get([], [0], [], [], [0], 1)
    return op.module.value(stablehlo.gather(stablehlo.concatenate(sources, 0), indices, dimensions, [1]))


@pattern("stablehlo.pad")
def _drop_idle_padding(op: Op) -> Value | None:
    amounts = (op.attributes[name] for name in ("edge_padding_low", "edge_padding_high", "interior_padding"))
    return op.operands[0] if is_simple(op) and not any(map(any, amounts)) else None


SHAPE_RULES = [
    _drop_idle_rearrangement,
    _join_rearrangements,
    _cancel_reshapes,
    _widen_iota,
    _drop_idle_op,
    _join_slices,
    _drop_empty_pieces,
    _rejoin_slices,
    _gather_pieces,
    _drop_idle_padding,
]
