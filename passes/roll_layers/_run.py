"""A run of layers, as columns: a column is the same op, or the same value, in each layer."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

from hlopass.passes.roll_layers._graph import NO_OP, Dependents, LayerGraph

Column = tuple[int, ...]


class Run:
    """It can be a loop if each input of each column is one of three things.

    It is *computed* by a column in the same layer; or *carried* from a column in the layer before; or comes
    from *outside* and depends on no op of the run. Nothing else that finds or grows a run bears on soundness.
    """

    def __init__(self, graph: LayerGraph, columns: Iterable[Column]) -> None:
        self.graph = graph
        self.columns: dict[Column, None] = {}
        self.members: set[int] = set()
        self.column_of: dict[int, Column] = {}
        self._computed: set[Column] = set()
        self._by_head: dict[Column, Column] = {}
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

    def inputs_of(self, column: Column) -> Iterator[Column]:
        return zip(*map(self.graph.inputs.__getitem__, column))

    def results_of(self, column: Column) -> Iterator[Column]:
        return zip(*map(self.graph.results.__getitem__, column))

    def is_computed(self, values: Column) -> bool:
        return values in self._computed

    def carried_from(self, values: Column) -> Column | None:
        return self._by_head.get(values[1:])

    def is_from_outside(self, values: Column) -> bool:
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

    def readers_outside(self, value: int) -> list[int]:
        return [user for user in self.graph.users[value] if user not in self.members]

    def inputs(self) -> list[Column]:
        """Each value column that the run reads and does not compute in the same layer, in order of use."""
        read = (values for column in sorted(self.columns) for values in self.inputs_of(column))
        return [values for values in dict.fromkeys(read) if not self.is_computed(values)]
