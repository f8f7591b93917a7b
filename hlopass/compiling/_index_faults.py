"""Finds the indices that XLA mistreats, and rewrites them. `_faults` has the table."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from hlopass.analysis import Calls, Constants, Survey
from hlopass.compiling._origins import REARRANGING, Range, Ranges, upstream_of
from hlopass.dialects import stablehlo
from hlopass.ir import Op, Use, Value, is_static, tensor_type

_SLICES = ("stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice")
_RESHAPING = ("stablehlo.broadcast_in_dim", "stablehlo.reshape", "stablehlo.transpose")
_NEVER_FUSED = ("stablehlo.convolution", "stablehlo.custom_call", "stablehlo.dot_general", "stablehlo.while")


def _index_operands(op: Op) -> range:
    count = len(op.raw.operands)
    if op.name in _SLICES:
        return range(1 + _SLICES.index(op.name), count)
    return range(count // 2, count // 2 + 1)  # A gather's are last, and a scatter's in the middle.


def odd_indices(survey: Survey) -> list[Op]:
    """Return the ops that take a narrow index, or an unsigned constant that would be negative if signed.

    Other unsigned indices stay as they are, since the partitioner looks for the iotas among them.
    """
    constants = Constants(survey.module)

    def is_odd_index(index: Value) -> bool:
        known = constants[index] if index.dtype.kind == "u" and is_static(index.type) else None
        is_huge = known is not None and known.max(initial=0) > Range.of_type(index).high // 2
        return index.dtype.itemsize < 4 or is_huge

    def is_odd(op: Op) -> bool:
        operands = op.operands
        return any(is_odd_index(operands[position]) for position in _index_operands(op))

    return list(filter(is_odd, survey.index.find(*_SLICES, "stablehlo.gather", "stablehlo.scatter")))


def make_indices_signed(ops: Sequence[Op]) -> None:
    """Convert each index to a signed integer of 32 bits or more. One that is too large saturates."""
    for op in ops:
        for position in _index_operands(op):
            index = op.operands[position]
            signed = np.dtype(f"i{max(index.dtype.itemsize, 4)}")
            wanted = tensor_type(index.shape, signed, op.module.context)
            with op.building():
                if index.dtype.itemsize == signed.itemsize:
                    largest = np.broadcast_to(np.array(np.iinfo(signed).max, index.dtype), index.shape)
                    index = stablehlo.minimum(index, op.insert_constant(largest))
                op.set_operand(position, stablehlo.convert(wanted, index))


def unclamped_slices(survey: Survey) -> list[Op]:
    """Return the dynamic slices and updates with a start that may be out of range.

    A loop's counter is proved to be in range, because XLA's optimizations of loops look for it as it is.
    """
    ranges = Ranges(survey)
    return [op for op in survey.index.find(*_SLICES) if any(_unclamped_starts(op, ranges))]


def clamp_starts(ops: Sequence[Op]) -> None:
    """Clamp the starts as the ops themselves are specified to."""
    ranges = Ranges(Survey.of(ops[0].module))
    for use, last in [start for op in ops for start in _unclamped_starts(op, ranges)]:
        start = use.op.operands[use.position]
        low, high = (use.op.insert_constant(np.array(bound, start.dtype)) for bound in (0, last))
        with use.op.building():
            use.set(stablehlo.clamp(low, start, high))


def _unclamped_starts(op: Op, ranges: Ranges) -> Iterator[tuple[Use, int]]:
    """Yield each start that may be out of range, with the greatest value that it may have."""
    operands = op.operands
    whole, part = operands[0], op.result if op.name == _SLICES[0] else operands[1]
    if is_static(whole.type) and is_static(part.type):
        for position, size, length in zip(_index_operands(op), whole.shape, part.shape):
            last = min(size - length, Range.of_type(operands[position]).high)
            if not ranges[operands[position]].is_within(Range(0, last)):
                yield Use(op, position), last


def sharded_updates(survey: Survey) -> list[Op]:
    return survey.index.find("stablehlo.dynamic_update_slice") if survey.device_count > 1 else []


def reshaped_self_updates(survey: Survey) -> list[Op]:
    """Return the updates of one window that are computed from their own operand, and are beside a reshape."""
    calls = Calls(survey.module, survey.index)

    def is_reshaped(value: Value) -> bool:
        def is_handed_to_a_reshape(op: Op, position: int) -> bool:
            callers = calls.callers(op.function.symbol) if op.name == "func.return" else []
            return any(is_reshaped(call.results[position]) for call in callers if call.name == "func.call")

        return any(use.op.name in _RESHAPING or is_handed_to_a_reshape(*use) for use in value.readers)

    def is_at_risk(op: Op) -> bool:
        base, second, *rest = op.operands
        is_scatter = op.name == "stablehlo.scatter"
        if len(op.results) > 1 or not is_static(base.type) or not base.shape:
            return False
        if is_scatter and second.type.rank > 1 and max(second.shape[:-1]) > 1:  # It has several windows.
            return False
        same = upstream_of(base, calls, lambda op: op.name in REARRANGING)
        is_of_a_reshape = any(value.produced_by(name) for value in same for name in _RESHAPING[1:])
        if not (is_of_a_reshape or is_reshaped(op.result)):
            return False
        read = upstream_of(rest[0] if is_scatter else second, calls, lambda op: op.name not in _NEVER_FUSED)
        return not same.isdisjoint(read)

    return list(filter(is_at_risk, survey.index.find("stablehlo.dynamic_update_slice", "stablehlo.scatter")))


def update_copies(ops: Sequence[Op]) -> None:
    """Have each op update a copy of its operand. XLA keeps a `select` whose condition it cannot fold."""
    for op in ops:
        base = op.operands[0]
        absent = op.insert_constant(np.broadcast_to(np.int32(-1), base.shape))
        zeros = op.insert_constant(np.broadcast_to(np.zeros((), base.dtype), base.shape))
        with op.building():
            positions = stablehlo.iota(absent.type, int(np.argmax(base.shape)))
            always = stablehlo.compare(positions, absent, stablehlo.ComparisonDirectionAttr.get("NE"))
            op.set_operand(0, stablehlo.select(always, base, zeros))
