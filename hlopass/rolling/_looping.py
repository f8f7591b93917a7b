"""Replaces a run with one `stablehlo.while`."""

from __future__ import annotations

import numpy as np
from jaxlib.mlir import ir

from hlopass.dialects import stablehlo
from hlopass.ir import Op
from hlopass.ir._constants import from_array
from hlopass.ir._types import dtype_of, has_dtype, is_static, types_of
from hlopass.ir._walk import inputs_of, remap_inputs
from hlopass.rolling._run import Column, Run
from hlopass.rolling._stacks import Span, Stacks, stack_type


class Loop:
    """Its state is the counter, the carried values, the values of the last layer, and the stacks it fills."""

    def __init__(self, run: Run, stacks: Stacks) -> None:
        self._run, self._graph, self._stacks = run, run.graph, stacks
        inputs = run.inputs()
        self._carried = [values for values in inputs if run.carried_from(values)]
        self.stacked = [values for values in inputs if run.is_from_outside(values) and len(set(values)) > 1]
        results = [values for column in sorted(run.columns) for values in run.results_of(column)]
        self.filled = [values for values in results if any(map(run.readers_outside, values[:-1]))]
        self._updates = [run.carried_from(values) or () for values in self._carried]
        self._last = [
            values
            for values in results
            if run.readers_outside(values[-1]) and values not in self.filled and values not in self._updates
        ]
        # A backward pass reads its stacks from the end. It then fills its own that way too.
        self._is_reversed = any(stacks.descends(self._values(values)) for values in self.stacked)

    @property
    def is_possible(self) -> bool:
        types = (self._type(values) for values in (*self._carried, *self.stacked, *self.filled, *self._last))
        return all(is_static(type) and has_dtype(type) for type in types)

    def build(self) -> None:
        graph, run, end = self._graph, self._run, self._graph.function.terminator
        with end.building(), graph.ops[min(run.members)].location:
            spans = [
                self._stacks.stack(self._values(values)[:: -1 if self._is_reversed else 1], end)
                for values in self.stacked
            ]
            state = [
                _index(0),
                *(graph.values[values[0]] for values in self._carried),
                *(_zeros(self._type(values)) for values in self._last),
                *(_zeros(stack_type(self._type(values), run.length)) for values in self.filled),
            ]
            loop = stablehlo.WhileOp(types_of(state), state)
            condition, body = (region.blocks.append(*types_of(state)) for region in loop.regions)
            with ir.InsertionPoint(condition):
                less = stablehlo.ComparisonDirectionAttr.get("LT")
                stablehlo.return_([stablehlo.compare(condition.arguments[0], _index(run.length), less)])
            with ir.InsertionPoint(body):
                stablehlo.return_(self._step(list(body.arguments), spans))
            self._stacks.glue.update(loop.results)
            self._hand_over(list(loop.results)[1:])
        for node in sorted(run.dependents - run.members - {graph.terminator}):
            graph.ops[node].move_before(end.raw)
        for node in sorted(run.members, reverse=True):
            Op(graph.ops[node], end.module).erase()

    def _step(self, state: list[ir.Value], spans: list[Span]) -> list[ir.Value]:
        graph, run, counter = self._graph, self._run, state[0]
        position = stablehlo.subtract(_index(run.length - 1), counter) if self._is_reversed else counter
        known: dict[Column, ir.Value] = dict(zip(self._carried, state[1:]))
        for values, span in zip(self.stacked, spans):
            index = stablehlo.add(position, _index(span.start)) if span.start else position
            layer = stablehlo.dynamic_slice(
                span.stack, _corner(span.stack, index), [1, *self._type(values).shape]
            )
            known[values] = stablehlo.reshape(self._type(values), layer)
        for column in sorted(run.columns):
            model = graph.ops[column[0]]
            inputs = [
                known[values] if values in known else graph.values[values[0]]
                for values in run.inputs_of(column)
            ]
            clone, count = model.clone().operation, len(model.operands)
            remap_inputs(clone, dict(zip(inputs_of(model)[count:], inputs[count:])))
            for slot in range(count):  # By slot: the first layer may read one value where others read two.
                clone.operands[slot] = inputs[slot]
            known.update(zip(run.results_of(column), clone.results))
        filled = [
            stablehlo.dynamic_update_slice(
                stack,
                stablehlo.reshape(stack_type(self._type(values), 1), known[values]),
                _corner(stack, position),
            )
            for values, stack in zip(self.filled, state[len(state) - len(self.filled) :])
        ]
        return [
            stablehlo.add(counter, _index(1)),
            *(known[values] for values in (*self._updates, *self._last)),
            *filled,
        ]

    def _hand_over(self, results: list[ir.Value]) -> None:
        graph, run, finals = self._graph, self._run, [*self._updates, *self._last]
        replacements = {values[-1]: result for values, result in zip(finals, results)}
        for values, stack in zip(self.filled, results[len(finals) :]):
            for layer, value in enumerate(values):
                if run.readers_outside(value):  # From the stack, so that a later loop can read that instead.
                    replacements[value] = self._stacks.take_out(
                        stack, run.length - 1 - layer if self._is_reversed else layer
                    )
        for value, replacement in replacements.items():
            graph.values[value].replace_all_uses_with(replacement)

    def _values(self, column: Column) -> list[ir.Value]:
        return [self._graph.values[value] for value in column]

    def _type(self, column: Column) -> ir.Type:
        return self._graph.values[column[0]].type


def _index(number: int) -> ir.Value:
    return stablehlo.constant(from_array(np.int32(number), ir.Context.current))


def _corner(stack: ir.Value, index: ir.Value) -> list[ir.Value]:
    return [index, *([_index(0)] * (stack.type.rank - 1) if stack.type.rank > 1 else ())]


def _zeros(type: ir.Type) -> ir.Value:
    zero = stablehlo.constant(from_array(np.zeros((), dtype_of(type)), ir.Context.current))
    return stablehlo.broadcast_in_dim(type, zero, [])
