"""Replaces a run with one `stablehlo.while`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from hlopass.dialects import ir, stablehlo
from hlopass.ir import Op, Value, clone_ops, has_dtype
from hlopass.passes.roll_layers._graph import Column, ValueColumn
from hlopass.passes.roll_layers._run import LayerRun
from hlopass.passes.roll_layers._stacked_ops import broadcast
from hlopass.rewrite import Span, Stacks, stack_type


class Loop:
    """The loop for a run. Its state is the counter, the carried values, the values of the last layer, and the
    stacks that it fills.
    """

    def __init__(self, run: LayerRun, stacks: Stacks) -> None:
        self._run, self._graph, self._stacks = run, run.graph, stacks
        self._carried = [values for values in run.inputs() if run.carried_from(values)]
        self.stacked = run.stacked_inputs()
        self._copied = _derived_from_outside(run)
        """Later ops go on reading these as they are, since they are cheaper to recompute than to stack."""
        moved = sorted(run.columns.keys() - self._copied)
        results = [values for column in moved for values in run.results_of(column)]
        self.filled = [values for values in results if any(map(run.readers_outside, values[:-1]))]
        self._updates = [run.carried_from(values) or () for values in self._carried]
        # A backward pass wants what went into each layer, so a carried value is stacked on its way in.
        entering = dict(zip(self._updates, self._carried))
        self.filled = [entering.get(values, values) for values in self.filled]
        self._last = [
            values
            for values in results
            if run.readers_outside(values[-1]) and values not in self.filled and values not in self._updates
        ]
        # A backward pass reads its stacks from the end. It then fills its own that way too.
        self._is_reversed = any(stacks.descends(self._values(values)) for values in self.stacked)

    @property
    def is_possible(self) -> bool:
        columns = (*self._carried, *self.stacked, *self.filled, *self._last)
        return all(has_dtype(self._example(values).type) for values in columns)

    def build(self) -> None:
        graph, run, end = self._graph, self._run, self._graph.function.terminator
        # The loop goes at the function's end, where all its inputs exist, but is located at the first layer.
        place = graph.ops[min(run.members)].insert_constant(np.int32(0)).producer
        assert place is not None
        place.move_before(end)
        columns = (*self.stacked, *self._last, *self.filled)
        anchors = {values: self._anchor(values, place) for values in dict.fromkeys(columns)}
        spans = [
            self._stacks.stack(self._values(values)[:: -1 if self._is_reversed else 1], anchors[values])
            for values in self.stacked
        ]
        state = [
            _index(0, place),
            *(graph.value_of(values[0]) for values in self._carried),
            *(_zeros(self._example(values), (), anchors[values]) for values in self._last),
            *(_zeros(self._example(values), (run.length,), anchors[values]) for values in self.filled),
        ]
        types = [value.type for value in state]
        loop = place.insert_before("stablehlo.while", state, types, regions=2)
        condition, body = loop.regions
        counter = condition.create_body(types)[0]
        limit = _index(run.length, condition.terminator)
        with condition.terminator.building():
            goes_on = stablehlo.compare(counter, limit, stablehlo.ComparisonDirectionAttr.get("LT"))
        condition.set_returned([goes_on])
        body.set_returned(self._step(body.create_body(types), spans, body.terminator))
        self._stacks.plumbing.update(loop.results)
        for anchor in anchors.values():
            anchor.move_before(place)
        self._hand_over(loop.results[1:], anchors)
        graph.erase_rolled(run.members.difference(*self._copied))
        graph.detach_from_rolled(node for column in self._copied for node in column)
        for anchor in (place, *anchors.values()):
            anchor.erase()

    def _step(self, state: list[Value], spans: list[Span], end: Op) -> list[Value]:
        """Build one iteration before `end`, and return the next state."""
        graph, run, counter = self._graph, self._run, state[0]
        known: dict[ValueColumn, Value] = dict(zip(self._carried, state[1:]))
        with end.building():
            position = (
                stablehlo.subtract(_index(run.length - 1, end), counter) if self._is_reversed else counter
            )
            for values, span in zip(self.stacked, spans):
                index = stablehlo.add(position, _index(span.start, end)) if span.start else position
                example = self._example(values)
                with self._location(values):
                    corner = _corner(span.stack, index, end)
                    layer = stablehlo.dynamic_slice(span.stack, corner, [1, *example.shape])
                    known[values] = stablehlo.reshape(example.type, layer)
            for column in sorted(run.columns):
                inputs = [
                    known[values] if values in known else graph.value_of(values[0])
                    for values in run.inputs_of(column)
                ]
                known.update(zip(run.results_of(column), _cloned(graph.ops[column[0]], inputs, end).results))
            filled = []
            for values, stack in zip(self.filled, state[len(state) - len(self.filled) :]):
                with self._location(values):
                    layer = stablehlo.reshape(stack_type(self._example(values).type, 1), known[values])
                    filled.append(stablehlo.dynamic_update_slice(stack, layer, _corner(stack, position, end)))
            return [
                stablehlo.add(counter, _index(1, end)),
                *(known[values] for values in (*self._updates, *self._last)),
                *filled,
            ]

    def _hand_over(self, results: list[Value], anchors: Mapping[ValueColumn, Op]) -> None:
        """Make what read the layers' results read the loop's."""
        graph, run, finals = self._graph, self._run, [*self._updates, *self._last]
        replacements = {values[-1]: result for values, result in zip(finals, results)}
        for values, stack in zip(self.filled, results[len(finals) :]):
            for layer, value in enumerate(values):
                # It comes from the stack, so that a later loop can read that instead.
                if run.readers_outside(value):
                    index = run.length - 1 - layer if self._is_reversed else layer
                    replacements[value] = self._stacks.take_out(stack, index, anchors[values])
        producer = max(run.members.difference(*self._copied))
        for value, replacement in replacements.items():
            # What enters the first layer has earlier readers too, which cannot wait for the loop.
            is_own = graph.producers[value] in run.members
            readers = [user for user in run.readers_outside(value) if is_own or user in run.dependents]
            graph.redirect(value, replacement, readers, producer)

    def _location(self, column: ValueColumn) -> ir.Location:
        """Return where a stack's rows are made, by which `estimate` names it. Its first may be an input."""
        return self._graph.value_of(column[-1]).location

    def _anchor(self, column: ValueColumn, before: Op) -> Op:
        """Insert a placeholder with a stack's location, which the ops that go before it then take."""
        with before.building(), self._location(column):
            anchor = before.module.value(stablehlo.create_token()).producer
        assert anchor is not None
        return anchor

    def _values(self, column: ValueColumn) -> list[Value]:
        return [self._graph.value_of(value) for value in column]

    def _example(self, column: ValueColumn) -> Value:
        return self._graph.value_of(column[0])


def _derived_from_outside(run: LayerRun) -> list[Column]:
    """Return the cheap columns that later ops need and that no layer's work feeds, as a weight's cast."""
    graph, carried = run.graph, set(map(run.carried_from, run.inputs()))
    columns: list[Column] = []
    derived: set[ValueColumn] = set()
    for column in sorted(run.columns):
        inputs, results = run.inputs_of(column), list(run.results_of(column))
        is_derived = all(values in derived or run.is_from_outside(values) for values in inputs)
        if is_derived and not graph.is_heavy(column) and carried.isdisjoint(results):
            columns.append(column)
            derived.update(results)
    kept: list[Column] = []
    wanted: set[ValueColumn] = set()
    for column in reversed(columns if len(columns) < len(run.columns) else []):
        readers = graph.users_of(column) - run.members - {graph.terminator}
        if readers or not wanted.isdisjoint(run.results_of(column)):
            kept.append(column)
            wanted.update(run.inputs_of(column))
    return kept


def _cloned(model: Op, inputs: Sequence[Value], before: Op) -> Op:
    count = len(model.operands)
    [clone] = clone_ops([model], before, dict(zip(model.captures, inputs[count:])))
    for slot in range(count):  # It goes by slot, as the first layer may read one value where others read two.
        clone.set_operand(slot, inputs[slot])
    return clone


def _index(number: int, before: Op) -> Value:
    return before.insert_constant(np.int32(number))


def _corner(stack: Value, index: Value, before: Op) -> list[Value]:
    return [index, *([_index(0, before)] * (stack.type.rank - 1) if stack.type.rank > 1 else ())]


def _zeros(like: Value, leading: tuple[int, ...], before: Op) -> Value:
    return broadcast(before.insert_constant(np.zeros((), like.dtype)), (*leading, *like.shape), [], before)
