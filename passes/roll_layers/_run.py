"""A run of equal layers: what makes it sound, how it is matched, and how it grows to hold all their work."""

from __future__ import annotations

import itertools
from collections.abc import Container, Hashable, Iterable, Iterator, Sequence

from hlopass.analysis import NodeId, Spine, ValueId
from hlopass.ir import has_dtype
from hlopass.passes.roll_layers._graph import NO_OP, Column, Dependents, LayerGraph, ValueColumn


class LayerRun:
    """Layers in a row, as columns. It can be a loop if each input of each column is one of three things.

    It is *computed* by a column in the same layer; or *carried* from a column in the layer before; or comes
    from *outside* and depends on no op of the run. Nothing else that finds or grows a run bears on soundness.
    """

    def __init__(self, graph: LayerGraph, columns: Iterable[Column]) -> None:
        self.graph = graph
        self.columns: dict[Column, None] = {}
        self.members: set[NodeId] = set()
        self.column_of: dict[NodeId, Column] = {}
        self._computed: set[ValueColumn] = set()
        self._by_head: dict[ValueColumn, ValueColumn] = {}
        for column in columns:
            self.add(column)
        self.dependents = Dependents(graph, self.members)
        self.length = len(next(iter(self.columns)))

    def add(self, column: Column) -> None:
        self.columns[column] = None
        self.members.update(column)
        self.column_of.update(dict.fromkeys(column, column))
        for values in self.results_of(column):
            self._computed.add(values)
            self._by_head[values[:-1]] = values

    def remove(self, column: Column) -> None:
        del self.columns[column]
        self.members.difference_update(column)
        for values in self.results_of(column):
            self._computed.remove(values)
            del self._by_head[values[:-1]]

    def inputs_of(self, column: Column) -> Iterator[ValueColumn]:
        return zip(*map(self.graph.inputs.__getitem__, column))

    def results_of(self, column: Column) -> Iterator[ValueColumn]:
        return zip(*map(self.graph.results.__getitem__, column))

    def is_computed(self, values: ValueColumn) -> bool:
        return values in self._computed

    def carried_from(self, values: ValueColumn) -> ValueColumn | None:
        return self._by_head.get(values[1:])

    def is_from_outside(self, values: ValueColumn) -> bool:
        return not self.is_computed(values) and not self.carried_from(values)

    def first_fault(self, column: Column) -> int | None:
        """Return the first layer in which the column reads a value that a loop could not give it."""
        faults = (
            layer
            for values in self.inputs_of(column)
            if not self.is_computed(values)
            for layer, value in enumerate(values[:1] if self.carried_from(values) else values)
            if self.graph.producers[value] in self.dependents
        )
        return min(faults, default=None)

    def can_add(self, column: Column) -> bool:
        labels = set(map(self.graph.labels.__getitem__, column))
        is_free = NO_OP not in column and len(set(column)) == self.length and self.members.isdisjoint(column)
        return is_free and len(labels) == 1 and self.first_fault(column) is None

    def splits_partial_sums(self, column: Column) -> bool:
        """Whether a loop would have to carry or stack an unreduced value that the column reads or makes."""
        partial = self.graph.partial_sums
        read = (values for values in self.inputs_of(column) if not partial.isdisjoint(values))
        made = (value for values in self.results_of(column) for value in values if value in partial)
        return bool(partial) and (
            not all(map(self.is_computed, read)) or any(map(self.readers_outside, made))
        )

    def readers_outside(self, value: ValueId) -> list[NodeId]:
        return [user for user in self.graph.users[value] if user not in self.members]

    def inputs(self) -> list[ValueColumn]:
        """Each value column that the run reads and does not compute in the same layer, in order of use."""
        read = (values for column in sorted(self.columns) for values in self.inputs_of(column))
        return [values for values in dict.fromkeys(read) if not self.is_computed(values)]

    def stacked_inputs(self) -> list[ValueColumn]:
        """Return the inputs from outside that differ between layers, which a loop must read from stacks."""
        return [values for values in self.inputs() if self.is_from_outside(values) and len(set(values)) > 1]

    def is_leaf(self, column: Column) -> bool:
        """Whether no op of the run reads the column."""
        return self.members.isdisjoint(self.graph.users_of(column))


Layer = list[NodeId]
"""Its ops, in the template's order."""


def match_layers(graph: LayerGraph, spine: Spine, cuts: Sequence[int], fewest: int) -> LayerRun | None:
    """Return the longest run of equal layers. Try three as the template, in case one differs."""
    best: list[Layer] = []
    quartiles = dict.fromkeys(max(1, len(cuts) * quarters // 4) for quarters in (2, 1, 3))
    models = [index for index in quartiles if index < len(cuts)]
    # What only feeds the chain may differ between layers, as `weights[i]` does. It then stays outside.
    for is_chain_only, index in itertools.product((False, True), models):
        if 2 * len(best) < len(cuts):
            eligible = Dependents(graph, [spine.path[cuts[0]]]) if is_chain_only else graph.flow.body.nodes
            template = _TemplateLayer(graph, spine, cuts[index - 1], cuts[index], eligible)
            layers = [template.match(spine.path[cut]) for cut in cuts]
            best = max(best, _longest_chain(graph, layers), key=len)
    while len(best) >= fewest:
        run = LayerRun(graph, zip(*best))
        fault = min((layer for layer in map(run.first_fault, run.columns) if layer is not None), default=None)
        if fault is None:
            return run
        best = best[:fault] if fault >= fewest else best[max(fault, 1) :]
    return None


class _TemplateLayer:
    """The ops that one layer's end needs and the end of the layer before does not."""

    def __init__(
        self, graph: LayerGraph, spine: Spine, after: int, end: int, eligible: Container[NodeId]
    ) -> None:
        self._graph = graph
        self._nodes = [spine.path[end]]
        self._index = {spine.path[end]: 0}
        for node in self._nodes:
            for producer in map(graph.producers.__getitem__, graph.inputs[node]):
                is_inside = producer not in graph.sources and spine.stages[producer] > after
                if is_inside and producer in eligible and producer not in self._index:
                    self._index[producer] = len(self._nodes)
                    self._nodes.append(producer)

    def match(self, end: NodeId) -> Layer | None:
        graph, layer = self._graph, [end]
        for model, node in zip(self._nodes, layer):
            if graph.labels[model] != graph.labels[node]:
                return None
            for expected, value in zip(graph.inputs[model], graph.inputs[node]):
                source, producer = graph.producers[expected], graph.producers[value]
                are_arguments = source == producer == NO_OP
                if are_arguments and graph.argument_shardings[expected] != graph.argument_shardings[value]:
                    return None
                if (index := self._index.get(source)) is None:
                    continue
                if index == len(layer):
                    layer.append(producer)
                is_same_op = producer != NO_OP and layer[index] == producer
                if not is_same_op or _result_index(graph, value) != _result_index(graph, expected):
                    return None
        return layer if len(set(layer)) == len(self._nodes) else None


def _result_index(graph: LayerGraph, value: ValueId) -> int:
    return value - graph.results[graph.producers[value]].start


def _longest_chain(graph: LayerGraph, layers: Sequence[Layer | None]) -> list[Layer]:
    """The most layers in a row that share no op, and that each read the one before in the same way."""
    taken: set[NodeId] = set()
    distinct: list[Layer | None] = []
    for layer in layers:
        distinct.append(layer if layer and taken.isdisjoint(layer) else None)
        taken.update(distinct[-1] or ())
    best: list[Layer] = []
    for link, pairs in itertools.groupby(itertools.pairwise(distinct), key=lambda pair: _link(graph, *pair)):
        if link is not None:
            first, *rest = pairs
            best = max(best, [layer for layer in (*first, *(layer for _, layer in rest)) if layer], key=len)
    return best


def _link(graph: LayerGraph, before: Layer | None, layer: Layer | None) -> Hashable:
    """Return a key for the way in which a layer reads the one before, or None if either is missing."""
    if before is None or layer is None:
        return None
    index = {node: position for position, node in enumerate(before)}
    values = (value for node in layer for value in graph.inputs[node])
    return tuple(
        (slot, index[graph.producers[value]], _result_index(graph, value))
        for slot, value in enumerate(values)
        if graph.producers[value] in index
    )


def grow(run: LayerRun, *, is_chain: bool) -> None:
    """Take into a run the per-layer ops off its main path, such as weight gradients and updates."""
    core = set(run.columns)
    _add_readers(run)
    _shed_cheap_leaves(run, core, is_chain=is_chain)
    if is_chain:
        _shed_summaries(run, core)
    _add_producers(run)
    _shed_partial_sums(run, core)


def reader_columns(graph: LayerGraph, values: ValueColumn, run: LayerRun | None = None) -> Iterator[Column]:
    """Yield each column of equal ops in which every op reads its own layer's one of these values."""
    by_layer = []
    for value in values:
        alike: dict[Hashable, list[NodeId]] = {}
        for user in filter(graph.has_equals, run.readers_outside(value) if run else graph.users[value]):
            look: Hashable = (graph.labels[user], *map(value.__eq__, graph.inputs[user]))
            alike.setdefault(look, []).append(user)
        by_layer.append(alike)
    for look in by_layer[0]:
        yield from zip(*(alike.get(look, ()) for alike in by_layer))


def _add_readers(run: LayerRun) -> None:
    pending = [values for values in run.inputs() if run.carried_from(values)]
    pending += [values for column in run.columns for values in run.results_of(column)]
    while pending:
        for column in reader_columns(run.graph, pending.pop(), run):
            # A column that does not already depend on the run may feed it, and adding it would make a cycle.
            if run.can_add(column) and (
                all(node in run.dependents for node in column) or _widens_safely(run, column)
            ):
                run.add(column)
                pending += run.results_of(column)


def _widens_safely(run: LayerRun, column: Column) -> bool:
    before, run.dependents = run.dependents, run.dependents.with_those_of(column)
    if all(run.first_fault(member) is None for member in (*run.columns, column)):
        return True
    run.dependents = before
    return False


def _shed_cheap_leaves(run: LayerRun, core: set[Column], *, is_chain: bool) -> None:
    """Take cheap ops out of the run if only later code reads them, as it does an activation's transpose.

    An optimizer's update leaves a loop too, since ops on whole stacks can do it in place. A scalar, such as
    the norm of a gradient, is as cheap to stack as anything.
    """
    graph = run.graph
    for column in reversed(list(run.columns)):
        if column in core or graph.is_heavy(column) or not run.is_leaf(column):
            continue
        if graph.terminator in graph.users_of(column):
            may_leave = is_chain and graph.is_batchable(column)
        else:
            may_leave = any(has_dtype(type) and type.shape for type in graph.ops[column[0]].result_types)
        if may_leave and graph.partial_sums.isdisjoint(graph.inputs[column[0]]):
            run.remove(column)


def _shed_summaries(run: LayerRun, core: set[Column]) -> None:
    """Take ops out of the run if they read only values that are stacked anyway, as a gradient's norm does.

    In the loop, they would cost a collective in each layer.
    """
    graph, derived = run.graph, set[ValueColumn]()
    summaries = []

    def is_at_hand(values: ValueColumn) -> bool:
        return (
            values in derived
            or len(set(values)) == 1
            or (run.is_computed(values) and all(map(run.readers_outside, values)))
        )

    for column in sorted(run.columns.keys() - core):
        if graph.is_batchable(column) and all(map(is_at_hand, run.inputs_of(column))):
            summaries.append(column)
            derived.update(run.results_of(column))
    for column in reversed(summaries):
        if run.is_leaf(column):
            run.remove(column)


def _shed_partial_sums(run: LayerRun, core: set[Column]) -> None:
    """Take out of the run what makes an unreduced value that leaves its layer, as no stack can hold it."""
    for column in sorted(run.columns.keys() - core, reverse=True):
        if run.splits_partial_sums(column) and run.is_leaf(column):
            run.remove(column)


def _add_producers(run: LayerRun) -> None:
    """Add the producers of the run's inputs, if only the run and the function's results read them."""
    graph, pending = run.graph, run.inputs()
    while pending:
        values = pending.pop()
        column = tuple(graph.producers[value] for value in values)
        if not (run.is_from_outside(values) and run.can_add(column) and column[0] not in graph.sources):
            continue
        if all(_is_read_only_in_step(run, results) for results in run.results_of(column)):
            run.add(column)
            run.dependents.add_feeders(column)
            pending += run.inputs_of(column)


def _is_read_only_in_step(run: LayerRun, values: ValueColumn) -> bool:
    graph, own = run.graph, set(values)
    if any(user != graph.terminator for value in values for user in run.readers_outside(value)):
        return False
    readers = {run.column_of[user] for value in values for user in graph.users[value] if user in run.members}
    return all(read == values or own.isdisjoint(read) for column in readers for read in run.inputs_of(column))
