"""Which ops, and which functions, compute the same from the same inputs."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from functools import cached_property

from hlopass.analysis._analysis import Analysis
from hlopass.analysis._labels import ElidedConstantError, Labels
from hlopass.analysis._merkle import GraphBuilder
from hlopass.analysis._partial_sums import PartialSums
from hlopass.dialects import ir
from hlopass.ir import Function, Module, Op, blocks_of, ops_in


class EqualOps(Analysis):
    """Gives keys that are equal for equal code. Locations, names and spelled-out defaults do not count.

    Shardings count as they are written, mesh and all, so that merging code leaves each on its mesh. Code with
    an elided constant equals nothing, and its key is None.
    """

    def __init__(self, module: Module) -> None:
        super().__init__(module)
        self._labels = Labels(module, exact_shardings=True)

    def key(self, op: Op) -> Hashable:
        """Return a key. Two ops of one key, given the same inputs, have the same results and effects."""
        raw = op.raw
        try:
            label = self._labels.of_op(raw)
            return label.digest, label.symbols, self._regions_key(raw, {}) if len(raw.regions) else None
        except ElidedConstantError:
            return None

    def function_key(self, function: Function) -> Hashable:
        """Return a key that covers a function's callees and no names, so equal call trees have equal keys."""
        try:
            return self._graphs.function(function.symbol).digest
        except ElidedConstantError:
            return None

    @cached_property
    def _graphs(self) -> GraphBuilder:
        return GraphBuilder(self.module.functions, self._labels, PartialSums.of(self.module))

    def _regions_key(self, op: ir.Operation, numbers: dict[ir.Value, int]) -> Hashable:
        """Return a key for an op's regions. Values are numbered as they are met, as in `Op.reads`."""

        def numbered(values: Iterable[ir.Value]) -> tuple[int, ...]:
            return tuple([numbers.setdefault(value, len(numbers)) for value in values])

        def step(op: ir.Operation) -> Hashable:
            label, operands = self._labels.of_op(op), numbered(op.operands)
            regions = self._regions_key(op, numbers) if len(op.regions) else None
            return label.digest, label.symbols, operands, regions, numbered(op.results)

        return tuple(
            (numbered(block.arguments), *block.arguments.types, *map(step, ops_in(block)))
            for block in blocks_of(op)
        )
