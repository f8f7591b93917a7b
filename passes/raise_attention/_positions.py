"""Recognises positions that restart with each packed sequence, and the segment ids that are made of them.

If `ids` is the running count of the places where `positions` does not rise by 1, then two tokens with one id
are as far apart as their positions are. A mask that compares both is then a band within each segment.
"""

from __future__ import annotations

import math

import numpy as np

from hlopass.analysis import Constants
from hlopass.ir import Op, Value


def as_listed(value: Value, constants: Constants) -> Value:
    """Go back through the ops that keep all integers in their order, such as a lookup of each in turn."""
    while (
        (op := value.producer) and op.operands and math.prod(op.operands[0].shape) == math.prod(value.shape)
    ):
        is_widened = (
            op.name == "stablehlo.convert"
            and op.operands[0].dtype.kind in "bi"
            and np.can_cast(op.operands[0].dtype, value.dtype)
        )
        if not (is_widened or op.name == "stablehlo.reshape" or _takes_each_in_turn(op, constants)):
            break
        value = op.operands[0]
    return value


def _takes_each_in_turn(op: Op, constants: Constants) -> bool:
    if op.name != "stablehlo.gather" or (indices := constants[op.operands[1]]) is None:
        return False
    shape, dims = op.operands[0].shape, op.dimensions
    is_by_element = list(dims.start_index_map) == list(dims.collapsed_slice_dims) == list(range(len(shape)))
    if not is_by_element or dims.index_vector_dim != indices.ndim - 1:
        return False
    return bool(np.array_equal(indices.reshape(-1, len(shape)).T, np.indices(shape).reshape(len(shape), -1)))


def positions_behind(ids: Value, constants: Constants) -> Value | None:
    """Return the positions whose restarts these ids count along their last dimension."""
    counting = ids.produced_by("stablehlo.reduce_window")
    if not counting or not _is_a_running_sum(counting, constants):
        return None
    restarts = as_listed(counting.operands[0], constants).produced_by("stablehlo.compare")
    if (
        not restarts
        or restarts.attributes["comparison_direction"] != "NE"
        or constants.element(restarts.operands[1]) != 1
    ):
        return None
    rise = restarts.operands[0].produced_by("stablehlo.subtract")
    later, earlier = (each.produced_by("stablehlo.slice") for each in rise.operands) if rise else (None, None)
    if (
        not later
        or not earlier
        or later.operands != earlier.operands
        or rise is None
        or rise.result.shape != ids.shape
    ):
        return None
    joined, corner = later.operands[0].produced_by("stablehlo.concatenate"), [0] * (len(ids.shape) - 1)
    starts = [list(each.attributes["start_indices"]) for each in (later, earlier)]
    is_prepended = joined and len(joined.operands) == 2 and joined.operands[1].shape == ids.shape
    if (
        not joined
        or not is_prepended
        or joined.result.shape[-1] != ids.shape[-1] + 1
        or starts != [[*corner, 1], [*corner, 0]]
    ):
        return None
    return as_listed(joined.operands[1], constants)


def _is_a_running_sum(op: Op, constants: Constants) -> bool:
    *others, length = op.operands[0].shape
    [body], attributes = op.regions, op.attributes
    added, ones = body.returned[0].produced_by("stablehlo.add"), [1] * (len(others) + 1)
    return (
        bool(added and set(added.operands) == set(body.arguments))
        and op.operands[0].dtype.kind == "i"
        and length <= np.iinfo(op.operands[0].dtype).max
        and constants.element(op.operands[1]) == 0
        and list(attributes["window_dimensions"]) == [*ones[1:], length]
        and np.array_equal(attributes.get("padding"), [*[[0, 0]] * len(others), [length - 1, 0]])
        and all(
            list(attributes.get(name, ones)) == ones
            for name in ("window_strides", "base_dilations", "window_dilations")
        )
    )
