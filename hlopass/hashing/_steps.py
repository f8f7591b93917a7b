"""A function's ops as plain Python, read from MLIR once however often the function is inlined."""

from __future__ import annotations

from typing import NamedTuple

from jaxlib.mlir import ir

from hlopass.hashing._labels import CONSTRAINT, Label, Labels
from hlopass.ir import Function, Op
from hlopass.ir._walk import is_used, ops_in


class Step(NamedTuple):
    """An op. Values are numbered through the whole function, in order of definition."""

    label: Label
    operands: list[int]
    first_result: int
    regions: tuple[Body, ...]
    is_anchor: bool
    """It has no users, yet tells the partitioner something."""
    op: ir.Operation


class Body(NamedTuple):
    first_argument: int
    argument_types: list[ir.Type]
    steps: list[Step]
    """The last is the terminator."""


class Listing:
    def __init__(self, function: Function, labels: Labels) -> None:
        self.function = function
        self.label = labels.of_op(function.raw)
        self.ports = [labels.of_port(port) for port in function.ports]
        self.references: list[Step] = []
        self.size = 0
        self._labels = labels
        self._numbers: dict[ir.Value, int] = {}
        try:
            self.body = self._read(function.block) if function.has_body else None
        except KeyError:  # An edit left a use before its definition; the verifier says where.
            function.module.verify()
            raise
        self.value_count = len(self._numbers)
        del self._numbers

    @property
    def is_plain(self) -> bool:
        """Whether a call to it means no more than its body does."""
        return self.body is not None and not any(label.fields for label in (self.label, *self.ports))

    def _read(self, block: ir.Block) -> Body:
        numbers, label_of = self._numbers, self._labels.of_op
        body = Body(len(numbers), list(block.arguments.types), [])
        for argument in block.arguments:
            numbers[argument] = len(numbers)
        for op in ops_in(block):
            label = label_of(op)
            regions = (
                tuple(self._read(self._only_block(op, each)) for each in op.regions)
                if len(op.regions)
                else ()
            )
            is_anchor = label.name == "sdy.sharding_group" or (
                label.name is CONSTRAINT and not is_used(op.result)
            )
            step = Step(
                label, [numbers[operand] for operand in op.operands], len(numbers), regions, is_anchor, op
            )
            for result in op.results:
                numbers[result] = len(numbers)
            body.steps.append(step)
            if label.symbols:
                self.references.append(step)
        self.size += len(body.steps)
        return body

    def _only_block(self, op: ir.Operation, region: ir.Region) -> ir.Block:
        if len(region.blocks) != 1:
            raise Op(op, self.function.module).error(
                f"a region of '{op.name}' does not have exactly one block"
            )
        return region.blocks[0]
