"""Puts a rolled body back into its loop over micro-batches, which then carries its totals as stacks."""

from __future__ import annotations

from collections.abc import Sequence

from hlopass.ir import Op, Port, Value
from hlopass.passes.micro_batch import Accumulation
from hlopass.passes.roll_layers._signature import STACKED_FROM
from hlopass.passes.roll_layers._stacks import Stacks
from hlopass.rewrite import erase_dead_ops


class _Grouping:
    """Says which of a list of values go into stacks. As in a stacked signature, the stacks come last."""

    def __init__(self, groups: Sequence[Sequence[int]], count: int) -> None:
        self.groups = groups
        self._single = sorted(set(range(count)).difference(*groups))

    @classmethod
    def of(cls, ports: Sequence[Port], count: int) -> _Grouping:
        return cls([list(group) for port in ports if (group := port.attributes.get(STACKED_FROM))], count)

    def packed(self, values: Sequence[Value], stacks: Stacks, before: Op) -> list[Value]:
        wholes = [stacks.whole([values[each] for each in group], before) for group in self.groups]
        return [*(values[each] for each in self._single), *wholes]

    def unpacked(self, values: Sequence[Value], stacks: Stacks, before: Op) -> list[Value]:
        found = dict(zip(self._single, values))
        for group, stack in zip(self.groups, values[len(self._single) :]):
            found |= {each: stacks.take_out(stack, row, before) for row, each in enumerate(group)}
        return [found[each] for each in sorted(found)]


def close_with_stacks(accumulation: Accumulation) -> Stacks:
    """Return the stacks that the entry has afterwards."""
    call, function, outside, inside = accumulation.call, accumulation.imported(), Stacks(), Stacks()
    old, body = call.region.op, call.region
    taken, given = (
        _Grouping.of(function.inputs, len(call.operands)),
        _Grouping.of(function.outputs, len(call.results)),
    )
    places = {each: index for index, each in enumerate(body.arguments)}
    totals = [[places.get(call.operands[each], -1) for each in group] for group in taken.groups]
    carried = _Grouping([group for group in totals if min(group) >= 0], len(places))

    starts = carried.packed(old.operands, outside, old)
    types = [each.type for each in starts]
    loop = old.insert_before("stablehlo.while", starts, types, old.attributes.raw_items(), regions=2)
    condition, new = loop.regions
    rows = carried.unpacked(condition.create_body(types), inside, condition.terminator)
    condition.set_returned(old.regions[0].copy_to(condition.terminator, rows))

    values = dict(zip(body.arguments, carried.unpacked(new.create_body(types), inside, new.terminator)))
    for group, total in zip(taken.groups, totals):
        if max(total) < 0:  # These are the same in each iteration, as the weights are.
            layers = [call.operands[each] for each in group]
            inside.know(outside.whole(layers, loop), layers)
    operands = taken.packed([values.get(each, each) for each in call.operands], inside, new.terminator)
    stacked_call = new.terminator.insert_call(function, operands)
    values |= zip(call.results, given.unpacked(stacked_call.results, inside, new.terminator))
    new.set_returned(
        carried.packed([values.get(each, each) for each in body.returned], inside, new.terminator)
    )

    old.replace_with(*carried.unpacked(loop.results, outside, old))
    accumulation.close(stacked_call, function)
    erase_dead_ops(loop.module)
    outside.forget_erased()
    return outside
