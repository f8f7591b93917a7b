"""Recognises positions that restart with each packed sequence, and the segment ids that are made of them.

If `ids` is the running count of the places where `positions` does not rise by 1, then two tokens with one id
are as far apart as their positions are. A mask that compares both is then a band within each segment.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlopass.analysis import Constants
from hlopass.ir import GatherDimensions, Op, Value
from hlopass.matching import op, value
from hlopass.passes.raise_attention._layouts import (
    Factor,
    Layout,
    View,
    covers,
    cut,
    edges_of,
    is_rearranging,
)

# This is `diff(positions, prepend=...) != step`, as long as the slices are one token apart.
_PREPENDED = op("concatenate", value(), value("positions"), capture="prepended")
_RISE = op("subtract", op("slice", _PREPENDED, capture="later"), op("slice", _PREPENDED, capture="earlier"))
_RESTARTS = op("compare", _RISE, value("step"), comparison_direction="NE")


class Segments(NamedTuple):
    """The claim that a query's id equals a key's, as it does within one of several packed sequences."""

    queries: View
    keys: View


class Tokens(NamedTuple):
    """Reads the values that have one integer for each query, or for each key."""

    constants: Constants
    queries: Factor
    keys: Factor

    def origin(self, value: Value, layout: Layout) -> View:
        """Go back through the ops that only rearrange, and through a lookup of each element in turn."""
        view = View(value, layout)
        return view.behind(lambda op: is_rearranging(op) or _takes_each_in_turn(op, self.constants))

    def sides(self, left: View, right: View) -> Segments | None:
        """Tell apart an integer for each query and one for each key."""
        axes = [[covers(view.layout, axis) for axis in (self.queries, self.keys)] for view in (left, right)]
        if left.value.dtype.kind not in "iu" or sorted(axes) != [[False, True], [True, False]]:
            return None
        return Segments(left, right) if axes[0][0] else Segments(right, left)

    def restart_with(self, positions: Segments, segments: Sequence[Segments]) -> bool:
        """Whether the ids of one of the segments count the restarts of these positions."""
        return any(
            all(map(self._counts, ids, positions, (self.queries, self.keys))) and self._is_one_list(ids)
            for ids in segments
        )

    def _is_one_list(self, ids: Segments) -> bool:
        as_keys = tuple(self.keys if own == self.queries else own for own in self.cut(ids.queries.layout))
        queries, keys = (_as_listed(view.value, self.constants) for view in ids)
        return as_keys == self.cut(ids.keys.layout) and queries == keys

    def _counts(self, ids: View, positions: View, axis: Factor) -> bool:
        counted, is_aligned = _as_listed(ids.value, self.constants), positions.layout == ids.layout
        is_along_the_axis = is_aligned and self.cut(ids.layout)[-1] == axis and counted.shape[-1] == axis.size
        found = _positions_behind(counted, self.constants) if is_along_the_axis else None
        return found is not None and found == _as_listed(positions.value, self.constants)

    def cut(self, layout: Layout) -> Layout:
        return cut(layout, edges_of([self.queries, self.keys]))


def _as_listed(value: Value, constants: Constants) -> Value:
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
    """Whether the op is a gather that gives each element of its operand once, in their order."""
    if op.name != "stablehlo.gather" or math.prod(op.operands[0].shape) != math.prod(op.result.shape):
        return False
    dims, shape, indices = op.dimensions, op.operands[0].shape, op.operands[1]
    assert isinstance(dims, GatherDimensions)
    # The indices are joined from one array for each dimension, and are read apart since they may be many.
    joined, last = indices.produced_by("stablehlo.concatenate"), len(indices.shape) - 1
    parts = joined.operands if joined and joined.attributes["dimension"] == last else [indices]
    if dims.offset_dims or dims.index_vector_dim != last or len(parts) != len(dims.start_index_map):
        return False
    by_dimension = {dim: _unexpanded(part, constants) for dim, part in zip(dims.start_index_map, parts)}
    # Along a batching dimension, the index is the position itself.
    counts = np.indices(op.result.shape, sparse=True)
    for dim, along in zip(dims.operand_batching_dims, dims.start_indices_batching_dims):
        by_dimension[dim] = np.broadcast_to(counts[along], op.result.shape)
    return all(part.shape[last] == 1 for part in parts) and all(
        (listed := by_dimension.get(dim)) is not None and (listed.reshape(shape) == wanted).all()
        for dim, wanted in enumerate(np.indices(shape, sparse=True))
    )


def _unexpanded(value: Value, constants: Constants) -> NDArray[Any] | None:
    """Return a constant of integers, as a view of the small one that it is broadcast from."""
    op = value.producer
    if op and op.name == "stablehlo.convert" and value.dtype.name in ("int32", "int64"):
        return _unexpanded(op.operands[0], constants) if op.operands[0].dtype.kind in "iu" else None
    if not op or op.name not in ("stablehlo.broadcast_in_dim", "stablehlo.reshape"):
        return constants[value]
    if (inner := _unexpanded(op.operands[0], constants)) is None or op.name == "stablehlo.reshape":
        return None if inner is None else inner.reshape(value.shape)
    places = op.attributes["broadcast_dimensions"]
    added = [dim for dim in range(len(value.shape)) if dim not in places]
    return np.broadcast_to(np.expand_dims(inner.transpose(np.argsort(places)), added), value.shape)


def _positions_behind(ids: Value, constants: Constants) -> Value | None:
    """Return the positions whose restarts these ids count along their last dimension."""
    counted, dim = constants.running_sum(ids) or (None, None)
    if counted is None or dim != len(ids.shape) - 1 or ids.shape[-1] > np.iinfo(ids.dtype).max:
        return None
    restarts = _as_listed(counted, constants).producer
    if not restarts or not (match := _RESTARTS.match(restarts)) or constants.element(match["step"]) != 1:
        return None
    corner = [0] * (len(ids.shape) - 1)
    starts = [list(match.op(name).attributes["start_indices"]) for name in ("later", "earlier")]
    is_shifted = starts == [[*corner, 1], [*corner, 0]] and match["prepended"].shape[-1] == ids.shape[-1] + 1
    is_whole = match["step"].shape == match["positions"].shape == ids.shape
    return _as_listed(match["positions"], constants) if is_shifted and is_whole else None
