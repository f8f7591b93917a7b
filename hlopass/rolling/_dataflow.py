"""A function's body as numbered ops and values, so that matching makes no calls into MLIR."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterable

from jaxlib.mlir import ir

from hlopass.annotations._transfers import TRANSFER_TARGET
from hlopass.hashing._attributes import ElidedConstantError
from hlopass.hashing._labels import Labels
from hlopass.ir import Function
from hlopass.ir._effects import Effects
from hlopass.ir._op import target_of
from hlopass.ir._walk import blocks_of, captures, inputs_of, ops_in, walk
from hlopass.sharding._attributes import GSPMD, SHARDY

NO_OP = -1


class Dataflow:
    """Ops with equal labels compute the same from their inputs. An op that must not be rolled has its own."""

    def __init__(
        self, function: Function, labels: Labels, on_host: Container[ir.Value], opaque: Container[ir.Value]
    ) -> None:
        self.function = function
        self.ops = ops_in(function.block)
        self.values: list[ir.Value] = list(function.block.arguments)
        self.producers = [NO_OP] * len(self.values)
        self.users: list[list[int]] = [[] for _ in self.values]
        self.argument_shardings = [
            port.attributes.raw(SHARDY) or port.attributes.raw(GSPMD) for port in function.inputs
        ]
        self.labels: list[int] = []
        self.inputs: list[list[int]] = []
        self.results: list[range] = []
        self.predecessors: list[list[int]] = []
        """The producers of an op's inputs and, for a side effect, the one before it."""
        self.sources = {NO_OP}
        """What feeds a layer and is no part of it: arguments, constants, and the layers of stacks."""
        self._labels = labels
        self._read(on_host, opaque)
        self._pin_offloading()

    def _read(self, on_host: Container[ir.Value], opaque: Container[ir.Value]) -> None:
        numbers = {value: number for number, value in enumerate(self.values)}
        interned: dict[Hashable, int] = {}
        constants: dict[int, range] = {}
        effects, last_effect = Effects(self.function.module), NO_OP
        for node, op in enumerate(self.ops):
            inputs, results, has_effect = inputs_of(op), list(op.results), op in effects
            is_pinned = (
                has_effect or not results or results[0] in opaque or any(each in on_host for each in results)
            )
            key = None if is_pinned else self._key(op, inputs)
            label = -1 - node if key is None else interned.setdefault(key, len(interned))
            self.labels.append(label)
            if not inputs or (results and results[0] in opaque):
                self.sources.add(node)
            self.inputs.append([numbers[value] for value in inputs])
            self.results.append(range(len(self.values), len(self.values) + len(results)))
            self.values += results
            self.producers += [node] * len(results)
            self.users += [[] for _ in results]
            # Every layer's own copy of a constant counts as the first.
            numbers.update(
                zip(
                    results, self.results[node] if inputs else constants.setdefault(label, self.results[node])
                )
            )
            for value in dict.fromkeys(self.inputs[node]):
                self.users[value].append(node)
            before = [
                *map(self.producers.__getitem__, self.inputs[node]),
                last_effect if has_effect else NO_OP,
            ]
            self.predecessors.append([each for each in before if each != NO_OP])
            last_effect = node if has_effect else last_effect

    def _key(self, op: ir.Operation, inputs: list[ir.Value]) -> Hashable:
        try:
            label = self._labels.of_op(op)
            regions = self._regions_key(op) if len(op.regions) else None
        except ElidedConstantError:
            return None
        return label.digest, label.symbols, regions, *[value.type for value in inputs]

    def _regions_key(self, op: ir.Operation) -> Hashable:
        numbers = {value: number for number, value in enumerate(captures(op))}
        steps = []
        for index, nested in enumerate(walk(op)):
            label = self._labels.of_op(nested)
            operands = tuple(numbers[operand] for operand in nested.operands) if index else ()
            blocks = list(blocks_of(nested))
            for value in (*nested.results, *(argument for block in blocks for argument in block.arguments)):
                numbers[value] = len(numbers)
            shape = tuple((len(block.operations), *block.arguments.types) for block in blocks)
            steps.append((label.digest, label.symbols, operands, shape))
        return tuple(steps)

    def _pin_offloading(self) -> None:
        """Stacking what is sent to or fetched from the host would hold it all on the device at once."""
        for node, op in enumerate(self.ops):
            if self.labels[node] < 0 and target_of(op) == TRANSFER_TARGET:
                readers = (user for value in self.results[node] for user in self.users[value])
                for neighbour in (*self.predecessors[node], *readers):
                    self.labels[neighbour] = -1 - neighbour

    @property
    def terminator(self) -> int:
        return len(self.ops) - 1

    def dependents(self, nodes: Iterable[int]) -> set[int]:
        """The nodes, and all that must run after any of them."""
        found = set(nodes)
        for node in range(min(found), len(self.ops)):
            if not found.isdisjoint(self.predecessors[node]):
                found.add(node)
        return found
