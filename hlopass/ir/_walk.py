"""Traversals of raw MLIR. The walk is native, and its callback only collects."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from jaxlib.mlir import ir

_ADVANCE = ir.WalkResult.ADVANCE
_PRE_ORDER = ir.WalkOrder.PRE_ORDER


def walk(root: ir.Operation, keep: Callable[[ir.Operation], object] | None = None) -> list[ir.Operation]:
    """Return `root` and the ops inside it in textual order, or only those that `keep` accepts."""
    found: list[ir.Operation] = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        if keep is None or keep(op):
            found.append(op)
        return _ADVANCE

    root.walk(visit, _PRE_ORDER)
    return found


def blocks_of(op: ir.Operation) -> Iterator[ir.Block]:
    for region in op.regions:
        yield from region.blocks


def ops_in(block: ir.Block) -> list[ir.Operation]:
    return [view.operation for view in block.operations]


def terminator_of(block: ir.Block) -> ir.Operation:
    try:
        return ir.InsertionPoint.at_block_terminator(block).ref_operation.operation
    except ValueError:  # A module's block has none. Counting a block's ops reads them all.
        operations = block.operations
        return operations[len(operations) - 1].operation


def defining_op(value: ir.Value) -> ir.Operation | None:
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def block_of(value: ir.Value) -> ir.Block:
    owner = value.owner
    return owner if isinstance(owner, ir.Block) else owner.operation.block


def is_used(value: ir.Value) -> bool:
    return next(value.uses, None) is not None


def captures(op: ir.Operation) -> list[ir.Value]:
    """Return the outside values that `op`'s regions read, in order of first use."""
    inside: set[ir.Value] = set()
    read: dict[ir.Value, None] = {}
    for index, nested in enumerate(walk(op)):
        for block in blocks_of(nested):
            inside.update(block.arguments)
        if index:
            inside.update(nested.results)
            read.update(dict.fromkeys(nested.operands))
    return [value for value in read if value not in inside]


def inputs_of(op: ir.Operation) -> list[ir.Value]:
    """Return the operands, and then the captures."""
    return [*op.operands, *captures(op)] if len(op.regions) else list(op.operands)


def remap_inputs(op: ir.Operation, replacements: Mapping[Any, Any]) -> None:
    for nested in walk(op) if len(op.regions) else (op,):
        operands = nested.operands
        for index, operand in enumerate(list(operands)):
            if (replacement := replacements.get(operand)) is not None:
                operands[index] = replacement
