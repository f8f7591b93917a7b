"""Replaces a run of independent layers, such as an optimizer's updates, with ops on stacks.

A loop would have to fill new stacks. Plain ops can overwrite the donated ones.
"""

from __future__ import annotations

from collections.abc import Sequence

from hlopass.ir import Op, Value, with_shape
from hlopass.passes.roll_layers._graph import ValueColumn
from hlopass.passes.roll_layers._run import LayerRun
from hlopass.rewrite import Stacks, stack_type, stacked_sharding
from hlopass.sharding import Style, set_shardings, shardings_of

_DIMENSION_LISTS = {
    "stablehlo.broadcast_in_dim": "broadcast_dimensions",
    "stablehlo.reduce": "dimensions",
    "stablehlo.transpose": "permutation",
}
_TAKING_SCALARS = ("stablehlo.clamp", "stablehlo.select")


def can_batch(run: LayerRun) -> bool:
    return all(map(run.graph.is_batchable, run.columns)) and not any(map(run.carried_from, run.inputs()))


def batch(run: LayerRun, stacks: Stacks) -> None:
    graph, end = run.graph, run.graph.function.terminator
    known: dict[ValueColumn, Value] = {}

    def stacked(values: ValueColumn) -> Value:
        if values not in known:
            layers = [graph.value_of(value) for value in values]
            known[values] = (
                _repeated(layers[0], run.length, end) if len(set(values)) == 1 else stacks.whole(layers, end)
            )
        return known[values]

    for column in sorted(run.columns):
        op, inputs = graph.ops[column[0]], list(run.inputs_of(column))
        operands = list(map(stacked, inputs[:1] if op.name == "stablehlo.reduce" else inputs))
        if op.name in _TAKING_SCALARS:  # Each layer's scalar goes to all of that layer's elements.
            shape = (run.length, *op.result.shape)
            operands = [
                value if value.shape == shape else broadcast(value, shape, [0], end) for value in operands
            ]
        [results] = run.results_of(column)
        known[results] = _batched(op, operands, run.length, end)
        stacks.plumbing.add(known[results])
    for column in sorted(run.columns):
        [results] = run.results_of(column)
        for layer, value in enumerate(results):
            if readers := run.readers_outside(value):
                graph.redirect(value, stacks.take_out(known[results], layer, end), readers, column[layer])
    graph.erase_rolled(run.members)


def _batched(model: Op, operands: Sequence[Value], count: int, before: Op) -> Value:
    shardings, op = shardings_of(model), model.clone(before)
    for index, operand in enumerate(operands):
        op.set_operand(index, operand)
    op.result.change_type(stack_type(model.result.type, count))
    op.attributes.discard("xla_shape", "result_layout")
    if name := _DIMENSION_LISTS.get(op.name):
        shifted = [dim + 1 for dim in model.attributes[name]]
        op.attributes[name] = shifted if op.name == "stablehlo.reduce" else [0, *shifted]
    if shardings:
        set_shardings(op, list(filter(None, map(stacked_sharding, shardings))), Style.SHARDY)
    return op.result


def _repeated(value: Value, count: int, before: Op) -> Value:
    return broadcast(value, (count, *value.shape), list(range(1, len(value.shape) + 1)), before)


def broadcast(value: Value, shape: Sequence[int], dims: list[int], before: Op) -> Value:
    """Insert a broadcast to a shape, in which the value's own dimensions are `dims`."""
    type, attributes = with_shape(value.type, shape), {"broadcast_dimensions": dims}
    return before.insert_before("stablehlo.broadcast_in_dim", [value], [type], attributes).result
