"""A function as numbered ops and values, so that an algorithm on the graph makes no calls into MLIR."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterator, Reversible
from functools import cached_property
from typing import Any, NamedTuple, NewType, Protocol, TypeVar, cast, overload

from hlopass.analysis._analysis import OpIndex
from hlopass.dialects import ir
from hlopass.ir import Function, Op, Value, walk

NodeId = NewType("NodeId", int)
"""The number of an op in a `Dataflow`."""
ValueId = NewType("ValueId", int)
"""The number of a value in a `Dataflow`."""
NO_VALUE = ValueId(-1)
_Id = TypeVar("_Id", NodeId, ValueId, covariant=True)


class IdRange(Collection[_Id], Reversible[_Id], Protocol):
    """A `range` of nodes or of values."""

    @property
    def start(self) -> _Id: ...

    @property
    def stop(self) -> _Id: ...

    @overload
    def __getitem__(self, index: int) -> _Id: ...
    @overload
    def __getitem__(self, index: slice) -> IdRange[_Id]: ...


_range = cast("Callable[[int, int], IdRange[Any]]", range)


class Body(NamedTuple):
    """A region, as the numbers of its `arguments` and of its `nodes`. The last node is the terminator."""

    arguments: IdRange[ValueId]
    nodes: IdRange[NodeId]


class Dataflow:
    """The graph of a function. A *node* is the number of an op, and values have numbers of their own.

    The ops directly in the function come first, in order, so `body.nodes` starts at 0. So do its arguments.

    By node, `ops` and `names` give the op, `operands` and `results` the numbers of its values, and `regions`
    its bodies. `values` gives the value of a number, and `number_of` the reverse, within the `function`.
    """

    ARGUMENT = NodeId(-1)
    """This stands in `producers` for a value that no op produces."""

    def __init__(self, function: Function, index: OpIndex | None = None) -> None:
        self.function = function
        self.operands: list[list[ValueId]] = []
        self.results: list[IdRange[ValueId]] = []
        self.regions: list[tuple[Body, ...]] = []
        self._ops: list[ir.Operation] = []
        self._numbers: dict[ir.Value, ValueId] = {}
        self._live_at = len(function.module._erased)
        try:
            self.body = self._read(
                function.block, iter((index._ops[function] if index else walk(function.raw))[1:])
            )
        except KeyError:  # An edit left a use before its definition, and the verifier says where.
            function.module.verify()
            raise

    @classmethod
    def of(cls, function: Function) -> Dataflow:
        """Return the function's current graph, which any edit to its module outdates."""
        module = function.module
        return module._remember_until_edited((cls, function), lambda: cls(function, OpIndex.of(module)))

    @cached_property
    def ops(self) -> list[Op]:
        module = self.function.module
        if len(module._erased) == self._live_at:
            return module._live_ops(self._ops)
        return [Op(op, module) for op in self._ops]

    @cached_property
    def names(self) -> list[str]:
        return [op.name for op in self._ops]

    @cached_property
    def values(self) -> list[Value]:
        module = self.function.module
        return [Value(value, module, self._live_at) for value in self._numbers]

    def value_of(self, number: ValueId) -> Value:
        """Return one value, without the cost of listing them all."""
        return Value(self._raw_values[number], self.function.module, self._live_at)

    @cached_property
    def _raw_values(self) -> list[ir.Value]:
        return list(self._numbers)

    def number_of(self, value: ir.Value) -> ValueId | None:
        return self._numbers.get(value)

    @cached_property
    def producers(self) -> list[NodeId]:
        """For each value, the node that produces it."""
        producers = [self.ARGUMENT] * len(self._numbers)
        for node, results in enumerate(self.results):
            producers[results.start : results.stop] = [NodeId(node)] * len(results)
        return producers

    @cached_property
    def inputs(self) -> list[list[ValueId]]:
        """For each node, its operands and then its captures, in the order of `Op.reads`."""
        inputs = list(self.operands)
        for node in reversed(range(len(inputs))):  # An op's nested ops have higher numbers than it has.
            if bodies := self.regions[node]:
                read = (value for body in bodies for nested in body.nodes for value in inputs[nested])
                captures = dict.fromkeys(value for value in read if value < bodies[0].arguments.start)
                inputs[node] = [*inputs[node], *captures]
        return inputs

    @cached_property
    def users(self) -> list[list[NodeId]]:
        """For each value, the nodes of its own region that read it, as an operand or as a capture."""
        users: list[list[NodeId]] = [[] for _ in self._numbers]
        for body in (self.body, *itertools.chain.from_iterable(self.regions)):
            for node in body.nodes:
                for value in dict.fromkeys(self.inputs[node]):
                    if value >= body.arguments.start:
                        users[value].append(node)
        return users

    @cached_property
    def predecessors(self) -> list[list[NodeId]]:
        """For each node, the producer of each of its inputs."""
        return [list(map(self.producers.__getitem__, inputs)) for inputs in self.inputs]

    def successors(self, node: NodeId) -> list[NodeId]:
        """Return the users of each of a node's results."""
        return [user for value in self.results[node] for user in self.users[value]]

    def _read(self, block: ir.Block, unread: Iterator[ir.Operation]) -> Body:
        """Number a block's ops and values. `unread` gives the function's ops in the order of its text."""
        numbers, count = self._numbers, len(block.operations)
        first_value, first_node = len(numbers), len(self._ops)
        for argument in block.arguments:
            numbers[argument] = ValueId(len(numbers))
        body = Body(_range(first_value, len(numbers)), _range(first_node, first_node + count))
        self._ops += [None] * count
        self.operands += [[]] * count
        self.results += [_range(0, 0)] * count
        self.regions += [()] * count
        for node in body.nodes:
            op = self._ops[node] = next(unread)
            self.operands[node] = list(map(numbers.__getitem__, op.operands))
            if len(op.regions):
                self.regions[node] = tuple(
                    [self._read(region._block, unread) for region in Op(op, self.function.module).regions]
                )
            first_value = len(numbers)
            for result in op.results:
                numbers[result] = ValueId(len(numbers))
            self.results[node] = _range(first_value, len(numbers))
        return body
