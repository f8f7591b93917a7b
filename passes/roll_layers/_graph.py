"""A function's dataflow graph, with the labels by which layers are told to be equal."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable
from functools import cached_property
from typing import NamedTuple

from hlopass.analysis import Dataflow, Effects, EqualOps, NodeId, Trait, ValueId, ops_with
from hlopass.dialects import ir
from hlopass.ir import Function, Module, Op, Value, has_dtype, is_transfer
from hlopass.rewrite import stacked_sharding
from hlopass.sharding import Sharding, shardings_of

NO_OP = Dataflow.ARGUMENT
Column = tuple[NodeId, ...]
ValueColumn = tuple[ValueId, ...]
_COSTLY = {*ops_with(Trait.COSTLY), "func.call", "stablehlo.while"}
_BATCHABLE = {*ops_with(Trait.ELEMENTWISE | Trait.REARRANGING), "stablehlo.reduce", "sdy.sharding_constraint"}


class LayerGraph:
    """A graph in which ops with equal labels compute the same. An op that must not be rolled has its own.

    Reading a function is slow, so the graph outlasts a rewrite: the ops that were rolled stay in it, as
    sources.
    """

    def __init__(
        self,
        function: Function,
        kinds: Kinds,
        on_host: Iterable[Value],
        opaque: Iterable[Value],
        partial_sums: Iterable[Value],
    ) -> None:
        self.flow = flow = Dataflow.of(function)
        count = len(flow.body.nodes)
        self.function, self.terminator = function, flow.body.nodes[-1]
        self.ops, self.results = flow.ops[:count], flow.results[:count]
        self.producers = list(flow.producers)
        self.partial_sums = set(map(flow.number_of, partial_sums))
        self.labels: list[int] = []
        self.inputs: list[list[ValueId]] = []
        self.users: list[list[NodeId]] = [[] for _ in self.producers]
        self.predecessors: list[list[NodeId]] = []
        """The producers of an op's inputs and, for a side effect, the one before it."""
        self.sources = {NO_OP}
        """What feeds a layer and is no part of it: arguments, constants, and the layers of stacks."""
        self._replacements: dict[Value, ValueId] = {}
        self._added: dict[ValueId, Value] = {}
        self._rolled: set[NodeId] = set()
        self._last_rolled = NO_OP
        self._label(kinds, set(map(flow.number_of, on_host)), set(map(flow.number_of, opaque)))
        self._pin_offloading()
        self._label_counts = Counter(self.labels)

    def _label(self, kinds: Kinds, on_host: set[ValueId | None], opaque: set[ValueId | None]) -> None:
        interned: dict[Hashable, int] = {}
        constants: dict[int, Iterable[ValueId]] = {}
        first_copies: dict[ValueId, ValueId] = {}
        types = [kinds.number_of(argument.type) for argument in self.function.body.arguments]
        types += [-1] * (len(self.producers) - len(types))
        last_effect: list[NodeId] = []
        for node, op, read, results in zip(self.flow.body.nodes, self.ops, self.flow.inputs, self.results):
            inputs = list(map(first_copies.get, read, read))
            is_opaque = results.start in opaque and bool(results)
            kind = kinds.of_plumbing(op) if is_opaque else kinds.of(op)
            types[results.start : results.stop], has_effect = kind.result_types, kind.has_effect
            if kind.number is None or has_effect or not results or not on_host.isdisjoint(results):
                label = -1 - node
            else:
                label = interned.setdefault((kind.number, *map(types.__getitem__, inputs)), len(interned))
            if not inputs:  # Every layer's own copy of a constant counts as the first.
                first_copies.update(zip(results, constants.setdefault(label, results)))
            if not inputs or is_opaque:
                self.sources.add(node)
            for value in dict.fromkeys(inputs):
                self.users[value].append(node)
            before = [maker for maker in map(self.producers.__getitem__, inputs) if maker != NO_OP]
            if has_effect:
                before, last_effect = before + last_effect, [node]
            self.labels.append(label)
            self.inputs.append(inputs)
            self.predecessors.append(before)

    def _pin_offloading(self) -> None:
        """Keep the neighbours of a transfer out of loops, whose stacks would hold it all on the device."""
        for node, op in zip(self.flow.body.nodes, self.ops):
            if self.labels[node] < 0 and is_transfer(op):
                for neighbour in (*self.predecessors[node], *self.users_of([node])):
                    self.labels[neighbour] = -1 - neighbour

    @cached_property
    def argument_shardings(self) -> list[tuple[Sharding, ...]]:
        with self.function.batch():  # So that each port's attributes are fetched once.
            return [shardings_of(port) for port in self.function.inputs]

    def users_of(self, nodes: Iterable[NodeId]) -> set[NodeId]:
        return {user for node in nodes for value in self.results[node] for user in self.users[value]}

    def has_equals(self, node: NodeId) -> bool:
        return self.labels[node] >= 0 and self._label_counts[self.labels[node]] > 1

    def is_costly(self, column: Column) -> bool:
        return self.ops[column[0]].name in _COSTLY

    def is_heavy(self, column: Column) -> bool:
        """Whether the ops are costly, or combine many elements into one."""
        return self.is_costly(column) or self.ops[column[0]].name in ops_with(Trait.SUMMARIZING)

    def is_batchable(self, column: Column) -> bool:
        """Whether one op on whole stacks can stand for the column."""
        op, values = self.ops[column[0]], [*self.inputs[column[0]], *self.results[column[0]]]
        if op.name not in _BATCHABLE or len(op.results) != 1 or not self.partial_sums.isdisjoint(values):
            return False
        if not all(has_dtype(value.type) for value in (*op.operands, op.result)):
            return False
        if op.name == "stablehlo.reduce":  # All layers have to start from the same value.
            return len({tuple(self.inputs[node][1:]) for node in column}) == 1
        return all(map(stacked_sharding, shardings_of(op)))

    def number_of(self, value: Value) -> ValueId | None:
        return self._replacements.get(value, self.flow.number_of(value))

    def value_of(self, number: ValueId) -> Value:
        return self._added[number] if number in self._added else self.flow.value_of(number)

    def redirect(self, value: ValueId, replacement: Value, readers: list[NodeId], producer: NodeId) -> None:
        """Have these ops read another value, both here and in the function."""
        number = self._replacements[replacement] = ValueId(len(self.producers))
        self._added[number] = replacement
        self.producers.append(producer)
        self.users.append(readers)
        self.users[value] = [user for user in self.users[value] if user not in readers]
        chosen = {self.ops[user]: user for user in readers}
        for use in self.value_of(value).readers:
            if use.op in chosen:
                self.inputs[chosen[use.op]][use.position] = number
            elif (outer := self.function.body.op_around(use.op)) in chosen:
                user = chosen[outer]
                self.inputs[user] = [number if read == value else read for read in self.inputs[user]]
            else:
                continue
            use.set(replacement)

    def erase_rolled(self, nodes: Collection[NodeId]) -> None:
        for node in sorted(nodes, reverse=True):
            self.ops[node].erase()
            self.labels[node] = -1 - node
        self.sources.update(nodes)
        self._rolled.update(nodes)
        self._last_rolled = max(self._last_rolled, *nodes)

    def detach_from_rolled(self, nodes: Iterable[NodeId]) -> None:
        """Note that a loop has its own copies of these ops, and so reads their inputs, not their results."""
        for node in sorted(nodes, reverse=True):
            for value in self.results[node]:
                for user in self._rolled.intersection(self.users[value]):
                    self.users[value].remove(user)
                    others = [earlier for earlier in self.predecessors[user] if earlier != node]
                    self.predecessors[user] = [*others, *self.predecessors[node]]

    def is_outdated_for(self, dependents: Dependents) -> bool:
        """Whether these ops feed a loop that was made after the graph was.

        Each result of that loop depends on all its inputs. The graph still shows the unrolled ops, so it
        would miss such a dependency.
        """
        return not self._rolled.isdisjoint(dependents.up_to(self._last_rolled))


class Dependents:
    """Some ops, and all that must run after any of them. It looks only as far ahead as it is asked about."""

    def __init__(self, graph: LayerGraph, nodes: Iterable[NodeId]) -> None:
        self._graph, self._roots = graph, set(nodes)
        self._found, self._next = set(self._roots), int(min(self._roots))

    def __contains__(self, node: object) -> bool:
        return isinstance(node, int) and node in self.up_to(node)

    def up_to(self, last: int) -> set[NodeId]:
        """Return a set that is complete as far as the op `last`."""
        found, predecessors = self._found, self._graph.predecessors
        for node in range(self._next, last + 1):
            if not found.isdisjoint(predecessors[node]):
                found.add(NodeId(node))
        self._next = max(self._next, last + 1)
        return found

    def with_those_of(self, nodes: Iterable[NodeId]) -> Dependents:
        return Dependents(self._graph, self._roots.union(nodes))

    def add_feeders(self, nodes: Collection[NodeId]) -> None:
        """Add ops whose readers are all here already."""
        self._roots.update(nodes)
        self._found.update(nodes)


class OpKind(NamedTuple):
    """What equal ops have in common."""

    number: int | None
    """It is None for an op that equals no other."""
    result_types: list[int]
    has_effect: bool


class Kinds:
    """Numbers the distinct ops and types of a module, so that a graph is labelled with integers alone."""

    def __init__(self, module: Module) -> None:
        self._equal, self._effects = EqualOps(module), Effects(module)
        self._kinds: dict[Hashable, OpKind] = {}
        self._types: dict[ir.Type, int] = {}

    def number_of(self, type: ir.Type) -> int:
        return self._types.setdefault(type, len(self._types))

    def of_plumbing(self, op: Op) -> OpKind:
        """Return the kind of an op that this pass made. It is never matched, so nothing of it is read."""
        return OpKind(None, list(map(self.number_of, op.result_types)), has_effect=False)

    def of(self, op: Op) -> OpKind:
        key = self._equal.key(op)
        if key is None or (kind := self._kinds.get(key)) is None:
            number = None if key is None else len(self._kinds)
            types = list(map(self.number_of, op.result_types))
            kind = self._kinds[key] = OpKind(number, types, op in self._effects)
        return kind
