"""Traversals of raw MLIR. The walk is native, and its callback only collects."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from jaxlib.mlir import ir

_ADVANCE = ir.WalkResult.ADVANCE
_PRE_ORDER = ir.WalkOrder.PRE_ORDER


def walk(root: ir.Operation, keep: Callable[[ir.Operation], object] | None = None) -> list[ir.Operation]:
    """`root` and the ops inside it, in textual order; only those that `keep` accepts, if it is given."""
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
    """The outside values that `op`'s regions read, in order of first use."""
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
    """Operands, then captures."""
    return [*op.operands, *captures(op)] if len(op.regions) else list(op.operands)


def remap_inputs(op: ir.Operation, replacements: dict[ir.Value, ir.Value]) -> None:
    for nested in walk(op) if len(op.regions) else (op,):
        operands = nested.operands
        for index, operand in enumerate(list(operands)):
            if (replacement := replacements.get(operand)) is not None:
                operands[index] = replacement


def clone_op(op: ir.Operation, at: ir.InsertionPoint, values: dict[ir.Value, ir.Value]) -> ir.Operation:
    """Clone `op` with its inputs mapped through `values`, and add its results to that map."""
    clone = op.clone(ip=at).operation
    remap_inputs(clone, values)
    values.update(zip(op.results, clone.results))
    return clone
