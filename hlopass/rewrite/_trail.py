"""Follows a value back through the ops that only pass it on, and keeps track of its dimensions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hlopass.ir import Op, Value, is_static, rank_of
from hlopass.rewrite._match import Through
from hlopass.sharding import is_constraint, shardings_of

# These stand for a dimension of a value that became none of the root's.
REDUCED, UNKNOWN = -1, -2

_PASSING_ON = {
    "stablehlo.reshape": Through.RESHAPES,
    "stablehlo.transpose": Through.TRANSPOSES,
    "stablehlo.broadcast_in_dim": Through.BROADCASTS,
    "stablehlo.convert": Through.CONVERTS,
}
_ELEMENTWISE = frozenset(
    f"stablehlo.{name}"
    for name in """
        abs add and atan2 cbrt ceil clamp compare convert cosine divide exponential exponential_minus_one
        floor is_finite log log_plus_one logistic maximum minimum multiply negate not or power
        reduce_precision remainder round_nearest_afz round_nearest_even rsqrt select sign sine sqrt subtract
        tan tanh xor
    """.split()  # noqa: SIM905
)


class Spot(NamedTuple):
    """A value as the root sees it."""

    value: Value
    dims: tuple[int, ...]
    """For each dimension of the value, the dimension of the root that it becomes."""
    calls: tuple[Op, ...] = ()
    """The calls that were entered on the way to it."""

    @property
    def is_aligned(self) -> bool:
        sizes = self.value.type.shape if self.dims else ()
        return all(
            size == 1 or dim in (index, REDUCED) for index, (dim, size) in enumerate(zip(self.dims, sizes))
        )

    def operand(self, op: Op, value: Value) -> Spot:
        """Return the spot of an operand of `op`, which produces this spot's value."""
        return Spot(value, _operand_dims(op, self, value), self.calls)


def trail(spot: Spot, through: Through) -> Iterator[tuple[Spot, tuple[Op, ...]]]:
    """Yield the spot and each that lies behind it, with the ops that were passed to get there."""
    skipped: tuple[Op, ...] = ()
    while True:
        yield spot, skipped
        op = spot.value.producer
        if op is None:
            if not spot.calls or spot.value.region.op.name != "func.func":
                return
            spot = Spot(spot.calls[-1].operands[spot.value.index], spot.dims, spot.calls[:-1])
            continue
        if op.name == "func.call" and Through.CALLS in through and op not in spot.calls:
            callee = op.module.function(str(op.target))
            if callee is None or not callee.has_body:
                return
            spot = Spot(callee.body.returned[spot.value.index], spot.dims, (*spot.calls, op))
        elif through & _kind_of(op):
            spot = spot.operand(op, op.operands[0])
        else:
            return
        skipped += (op,)


def _kind_of(op: Op) -> Through:
    if not is_constraint(op):
        return _PASSING_ON.get(op.name, Through.NOTHING)
    # A constraint to an unreduced sharding changes what its operand's producer computes.
    is_partial = any(each.unreduced or each.fully_unreduced for each in shardings_of(op))
    return Through.NOTHING if is_partial else Through.CONSTRAINTS


def _operand_dims(op: Op, result: Spot, operand: Value) -> tuple[int, ...]:
    name, rank, dims = op.name, rank_of(operand.type), result.dims
    if not rank:
        return ()
    if (
        name in _ELEMENTWISE
        or is_constraint(op)
        or (name.startswith("chlo.") and len(op.operands) == 1 == len(op.results))
    ):
        return dims
    if name == "stablehlo.broadcast_in_dim":
        return tuple(dims[dim] for dim in op.attributes["broadcast_dimensions"])
    if name == "stablehlo.transpose":
        return tuple(dims[op.attributes["permutation"].index(dim)] for dim in range(rank))
    if name == "stablehlo.reduce":
        kept, reduced = iter(dims), op.attributes["dimensions"]
        return tuple(REDUCED if dim in reduced else next(kept) for dim in range(rank))
    if name == "stablehlo.reshape" and is_static(operand.type):
        wide = [(size, dim) for size, dim in zip(result.value.shape, dims) if size != 1]
        if [size for size, _ in wide] == [size for size in operand.shape if size != 1]:
            kept = iter([dim for _, dim in wide])
            return tuple(UNKNOWN if size == 1 else next(kept) for size in operand.shape)
    return (UNKNOWN,) * rank
