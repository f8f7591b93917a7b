from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hlopass.analysis import Constants, Effects, OpIndex, Phase, Role, Step, Trait, ops_with
from hlopass.dialects import stablehlo
from hlopass.ir import Module, Op, Value
from hlopass.pipeline import Context, Pass
from hlopass.rewrite import erase_dead_ops

_MOST_LAYERS = 256
_SLICE, _UPDATE = "stablehlo.dynamic_slice", "stablehlo.dynamic_update_slice"


@dataclass(frozen=True)
class UnrollLayers(Pass):
    """Write out a training step's loops over stacked layers, so that the other passes see through them.

    The gradient of a `scan` saves every value of every layer in stacks, attention's scores among them. Here
    each row of such a stack goes straight to its reader, and `roll-layers` makes loops again. A step that
    already recomputes its layers is left.

    Before:  %y, %saved = while { ... %saved[%i] = %h ... };  %dx = while { ... %saved[%n - %i] ... }
    After:   %h0 = ...;  %h1 = ...;  ...;  %dx1 = ... %h1 ...;  %dx0 = ... %h0 ...
    """

    def apply(self, module: Module, context: Context) -> bool:
        loops = [op for op in OpIndex.of(module).find("stablehlo.while") if op.parent == module.entry]
        if len(loops) < 2 or not (step := Step.of(module)).is_training:
            return False
        counts = {op: count for op in loops if _is_over_layers(op, step) and (count := trip_count(op))}
        is_backward = {any(step.depends_on(each, Phase.BACKWARD) for each in op.results) for op in counts}
        if is_backward != {False, True} or any(op.find("stablehlo.optimization_barrier") for op in counts):
            return False
        for loop, count in counts.items():
            context.remark(loop, f"wrote out {count} layers")
            _unroll(loop, count)
        _pass_rows_on(module)
        erase_dead_ops(module)
        return True


def _is_over_layers(loop: Op, step: Step) -> bool:
    """A loop over time or over chunks of data uses the same weights in each iteration."""
    stacks = (op.operands[0] for op in loop.find(_SLICE))
    has_own_weights = any(
        step.depends_on(each, Role.WEIGHT) and not step.depends_on(each, Role.DATA) for each in stacks
    )
    return (
        has_own_weights and bool(loop.find(*ops_with(Trait.MATMUL))) and loop not in Effects.of(loop.module)
    )


def _counter(loop: Op) -> Value | None:
    """Return the argument that the loop's condition holds below a limit."""
    test = loop.regions[0].returned[0].produced_by("stablehlo.compare")
    is_counted = (
        test
        and test.attributes["comparison_direction"] == "LT"
        and test.operands[0] in loop.regions[0].arguments
    )
    return test.operands[0] if test and is_counted else None


def trip_count(loop: Op) -> int | None:
    """Return the count of a loop that goes from 0 in steps of 1, if it could be one of layers."""
    if (counter := _counter(loop)) is None or counter.dtype.kind not in "iu":
        return None
    constants, body = Constants(loop.module), loop.regions[1]
    advance, test = (
        body.returned[counter.index].produced_by("stablehlo.add"),
        loop.regions[0].returned[0].producer,
    )
    if not advance or not test or advance.operands[0] != body.arguments[counter.index]:
        return None
    start, stride, limit = map(
        constants.element, (loop.operands[counter.index], advance.operands[1], test.operands[1])
    )
    return (
        int(limit) if start == 0 and stride == 1 and limit is not None and 0 < limit <= _MOST_LAYERS else None
    )


def _unroll(loop: Op, count: int) -> None:
    counter, state = _counter(loop), loop.operands
    assert counter is not None
    for index in range(count):
        state[counter.index] = loop.insert_constant(np.array(index, counter.dtype))
        state = loop.regions[1].copy_to(loop, state)
    loop.replace_with(*state)


def _pass_rows_on(module: Module) -> None:
    """Replace each read of a stack's row with what was written there, and a full stack with its rows."""
    constants, rows = Constants(module), dict[Value, dict[int, Value]]()
    for op in [op for op in module.find(_SLICE, _UPDATE) if op.parent == module.main]:
        is_read, stack = op.name == _SLICE, op.operands[0]
        part, first = (op.result, op.operands[1:2]) if is_read else (op.operands[1], op.operands[2:3])
        if part.shape != (1, *stack.shape[1:]) or (index := constants.element(first[0])) is None:
            continue
        row, known = min(max(int(index), 0), stack.shape[0] - 1), rows.setdefault(stack, {})
        with op.building():
            if is_read:
                if row not in known:
                    starts, limits = [row, *[0] * len(part.shape[1:])], [row + 1, *part.shape[1:]]
                    known[row] = module.value(stablehlo.slice(stack, starts, limits, [1] * len(starts)))
                op.replace_with(known[row])
                continue
            rows[op.result] = known = {**known, row: part}
            if len(known) == stack.shape[0]:
                whole = module.value(stablehlo.concatenate([known[each] for each in sorted(known)], 0))
                rows[whole] = known
                op.replace_with(whole)
