"""Shortens chains of ops that only rearrange elements."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from hlopass.dialects import stablehlo
from hlopass.ir import Op, Value, with_shape
from hlopass.passes.simplify._looking import element_of, is_simple, plain, without_shape_notes
from hlopass.rewrite import pattern
from hlopass.sharding import has_sharding

_PIECES_PER_SOURCE = 4
_REARRANGING = ("reshape", "transpose", "broadcast_in_dim")
_ELEMENTWISE = """
    abs add and compare convert divide exponential log logistic maximum minimum multiply negate not or power
    rsqrt select sqrt subtract tanh xor
"""


def _placement(op: Op) -> list[int | None] | None:
    """Return, for each dimension of the operand, the dimension of the result that it becomes.

    A dimension of size 1 becomes none. A reshape that splits or joins dimensions has no placement.
    """
    shape = op.operands[0].shape
    if op.name == "stablehlo.reshape":
        wide = [dim for dim, size in enumerate(op.result.shape) if size != 1]
        if [op.result.shape[dim] for dim in wide] != [size for size in shape if size != 1]:
            return None
        remaining = iter(wide)
        return [None if size == 1 else next(remaining) for size in shape]
    is_transpose = op.name == "stablehlo.transpose"
    dims = (
        np.argsort(op.attributes["permutation"]).tolist()
        if is_transpose
        else op.attributes["broadcast_dimensions"]
    )
    return [None if size == 1 else dim for size, dim in zip(shape, dims)]


def _keeps_order(placement: Sequence[int | None]) -> bool:
    dims = [dim for dim in placement if dim is not None]
    return dims == sorted(dims)


def _is_reshape(op: Op) -> bool:
    """Whether the op leaves the elements as they lie, whatever it is called."""
    if op.name == "stablehlo.reshape":
        return True
    return math.prod(op.operands[0].shape) == math.prod(op.result.shape) and _keeps_order(
        _placement(op) or []
    )


def _placed(value: Value, placement: Sequence[int | None], like: Op) -> Value | None:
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
        return like.insert_before(
            "stablehlo.transpose", [value], [type], {"permutation": np.argsort(dims).tolist()}
        ).result
    if dims != sorted(dims):  # XLA would split such a broadcast in two again.
        return None
    return like.insert_before(
        "stablehlo.broadcast_in_dim", [value], [type], {"broadcast_dimensions": dims}
    ).result


def _reshaped(value: Value, like: Op) -> Value:
    type = with_shape(value.type, like.result.shape)
    return value if value.type == type else like.insert_before("stablehlo.reshape", [value], [type]).result


@pattern(*(f"stablehlo.{name}" for name in _REARRANGING), name="_join-rearrangements")
def _join_rearrangements(op: Op) -> Value | None:
    [operand] = op.operands
    inner, keeps_type = plain(operand, *_REARRANGING), operand.type == op.result.type
    if not (inner or keeps_type) or not is_simple(op) or 0 in op.result.shape:
        return None
    if keeps_type and _is_reshape(op):
        return operand
    if not inner:
        return None
    if _is_reshape(op) and _is_reshape(inner):
        return _reshaped(inner.operands[0], op)
    if (placement := _placement(op)) is None or (first := _placement(inner)) is None:
        return None
    return _placed(inner.operands[0], [None if dim is None else placement[dim] for dim in first], op)


@pattern("stablehlo.reshape", name="_cancel-reshapes")
def _cancel_reshapes(op: Op) -> Value | None:
    """Compute an elementwise op in the shape that its operands came from, if the result goes back to that."""
    inner = plain(op.operands[0], *_ELEMENTWISE.split())
    if (
        inner is None
        or inner.result.users != [op]
        or any(each.shape != inner.result.shape for each in inner.operands)
    ):
        return None
    sources = [
        reshape.operands[0] if (reshape := plain(each, "reshape")) else None for each in inner.operands
    ]
    elements = list(map(element_of, inner.operands))
    fitting = [each is not None and each.shape == op.result.shape for each in sources]
    if not any(fitting) or not all(fits or element is not None for fits, element in zip(fitting, elements)):
        return None
    operands = [
        source if element is None else op.insert_constant(np.broadcast_to(element, op.result.shape))
        for source, element in zip(sources, elements)
    ]
    return _redone(inner, operands, op)


def _redone(model: Op, operands: Sequence[Any], like: Op) -> Value:
    return like.insert_before(model.name, operands, like.result_types, without_shape_notes(model)).result


@pattern("stablehlo.broadcast_in_dim", name="_widen-iota")
def _widen_iota(op: Op) -> Value | None:
    iota = plain(op.operands[0], "iota")
    if iota is None or not is_simple(op) or iota.result.users != [op]:
        return None
    dim = (_placement(op) or [])[iota.attributes["iota_dimension"]]
    return None if dim is None else op.module.value(stablehlo.iota(op.result.type, dim))


@pattern("stablehlo.slice", name="_join-slices")
def _join_slices(op: Op) -> Value | None:
    if not is_simple(op):
        return None
    [operand] = op.operands
    if operand.type == op.result.type:
        return operand
    if not (inner := plain(operand, "slice")) or 0 in op.result.shape:
        return None
    first, step = (np.array(inner.attributes[name]) for name in ("start_indices", "strides"))
    start, strides = first + step * op.attributes["start_indices"], step * op.attributes["strides"]
    limit = start + strides * (np.array(op.result.shape) - 1) + 1
    return op.module.value(
        stablehlo.slice(inner.operands[0], start.tolist(), limit.tolist(), strides.tolist())
    )


@pattern("stablehlo.concatenate", name="_drop-empty-pieces")
def _drop_empty_pieces(op: Op) -> Value | None:
    pieces = [each for each in op.operands if each.shape[op.attributes["dimension"]]] if is_simple(op) else []
    if len(pieces) == 1:
        return pieces[0]
    return _redone(op, pieces, op) if 0 < len(pieces) < len(op.operands) else None


@pattern("stablehlo.concatenate", name="_gather-pieces")
def _gather_pieces(op: Op) -> Value | None:
    """Pick many elements of a few vectors at once, as clipping does with the norms of rolled layers."""
    if len(op.result.shape) != 1 or op.result.shape[0] != len(op.operands) or not is_simple(op):
        return None
    cuts = (plain(each, "slice") for each in op.operands)
    picks = [
        (cut.operands[0], cut.attributes["start_indices"][0]) if cut else (each, 0)
        for each, cut in zip(op.operands, cuts)
    ]
    sources = list(dict.fromkeys(source for source, _ in picks))
    *starts, size = itertools.accumulate((each.shape[0] for each in sources), initial=0)
    is_regular = all(each.shape == (1,) for each in op.operands) and size <= len(picks)
    if not is_regular or len(sources) * _PIECES_PER_SOURCE > len(picks):
        return None
    start_of = dict(zip(sources, starts))
    indices = op.insert_constant(np.array([[start_of[source] + index] for source, index in picks], np.int32))
    dimensions = stablehlo.GatherDimensionNumbers.get([], [0], [], [], [0], 1)
    return op.module.value(stablehlo.gather(stablehlo.concatenate(sources, 0), indices, dimensions, [1]))


@pattern("stablehlo.pad", name="_drop-idle-padding")
def _drop_idle_padding(op: Op) -> Value | None:
    amounts = (op.attributes[name] for name in ("edge_padding_low", "edge_padding_high", "interior_padding"))
    return op.operands[0] if is_simple(op) and not any(map(any, amounts)) else None


@pattern("stablehlo.get_tuple_element", name="_unpack-tuple")
def _unpack_tuple(op: Op) -> Value | None:
    packed = op.operands[0].produced_by("stablehlo.tuple")
    return packed.operands[op.attributes["index"]] if packed and not has_sharding(packed) else None


SHAPE_RULES = [
    _join_rearrangements,
    _cancel_reshapes,
    _widen_iota,
    _join_slices,
    _drop_empty_pieces,
    _gather_pieces,
    _drop_idle_padding,
    _unpack_tuple,
]
