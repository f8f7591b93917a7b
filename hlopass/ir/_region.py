"""The body of a function, a loop, a branch or a reduction."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir

from hlopass.ir._attributes import require_own
from hlopass.ir._op import Op
from hlopass.ir._value import Value
from hlopass.ir._walk import ops_in, remap_inputs, terminator_of


@dataclass(slots=True, unsafe_hash=True)
class Region:
    """A list of ops that ends in a terminator, with its arguments. `index` is its number within its op."""

    op: Op
    """The op that owns the region."""
    index: int

    def __repr__(self) -> str:
        return f"<Region {self.index} of {self.op!r}>"

    @property
    def arguments(self) -> list[Value]:
        """The values that the region starts with."""
        return [Value(argument, self.op.module, self.op._live_at) for argument in self._block.arguments]

    @property
    def ops(self) -> list[Op]:
        """The ops directly in the region, in order, with the terminator last."""
        return self.op.module._live_ops(ops_in(self._block))

    @property
    def first_op(self) -> Op:
        """The first op. What is inserted before it is in reach of all the others."""
        return Op(self._block.operations[0].operation, self.op.module)

    @property
    def terminator(self) -> Op:
        """The op that ends the region, and returns its values."""
        return Op(terminator_of(self._block), self.op.module)

    @property
    def returned(self) -> list[Value]:
        """The terminator's operands."""
        return self.terminator.operands

    def op_around(self, op: Op) -> Op | None:
        """Return the op directly in this region that is `op` or holds it. None if `op` is elsewhere."""
        block, raw = self._block, op.raw
        while raw != op.module._root:
            if raw.block == block:
                return Op(raw, op.module)
            raw = raw.parent
        return None

    def create_body(self, argument_types: Sequence[ir.Type]) -> list[Value]:
        """Give a region of a new op its arguments, and a terminator that returns nothing yet."""
        op, module = self.op, self.op.module
        blocks = op.raw.regions[self.index].blocks
        if len(blocks):
            raise op.error(f"region {self.index} of '{op.name}' has a body already")
        types = [require_own(type, ir.Type, module.context) for type in argument_types]
        terminator = "sdy.return" if op.name.startswith("sdy.") else "stablehlo.return"
        with module.context, op.raw.location:
            ir.Operation.create(terminator, ip=ir.InsertionPoint(blocks.append(*types)))
        module._history.revision += 1
        return self.arguments

    def add_argument(self, type: ir.Type) -> Value:
        module = self.op.module
        module._history.revision += 1
        own = require_own(type, ir.Type, module.context)
        return Value(self._block.add_argument(own, self.op.raw.location), module)

    def set_returned(self, values: Sequence[ir.Value]) -> None:
        """Make the region return these values. The op around it keeps its result types."""
        old = self.terminator
        old.insert_before(old.name, values, (), old.attributes.raw_items())
        self.op.module._bury(old.raw)

    def copy_to(self, before: Op, arguments: Sequence[ir.Value]) -> list[Value]:
        """Copy the region's ops to before an op, reading `arguments`. Return what the copy would return."""
        *body, terminator = self.ops
        values = dict(zip(self._block.arguments, arguments, strict=True))
        clone_ops(body, before, values)
        return [Value(values.get(value, value), before.module) for value in terminator.raw.operands]

    def move_to(self, before: Op, arguments: Sequence[ir.Value]) -> list[Value]:
        """Do as `copy_to` does, but move the ops themselves. The region is left fit only to be erased."""
        *body, terminator = self.ops
        for old, new in zip(self._block.arguments, arguments, strict=True):
            before._require_in_scope(new)
            old.replace_all_uses_with(new)
        move_ops(body, before)
        return terminator.operands

    @property
    def _block(self) -> ir.Block:
        blocks = self.op.raw.regions[self.index].blocks
        if len(blocks) != 1:
            raise self.op.error(f"a region of '{self.op.name}' does not have exactly one block")
        return blocks[0]


def clone_ops(ops: Iterable[Op], before: Op, values: dict[Any, Any]) -> list[Op]:
    """Copy ops, with their regions, to before another op, and return the copies.

    Where an op reads a key of `values`, its copy reads that key's value. Each result is added to `values`
    with its copy, so the copies read one another.
    """
    module, at = before.module, before._just_before()
    module._history.revision += 1
    copies = []
    for op in ops:
        if op.module.context is not module.context:
            raise op.error("cannot clone an op into a module that was read apart; use Module.copy_into")
        copy = Op(op.raw.clone(ip=at).operation, module, len(module._erased))
        remap_inputs(copy._raw, values)
        values.update(zip(op.results, copy.results))
        copies.append(copy)
    return copies


def move_ops(ops: Iterable[Op], before: Op, values: Mapping[Any, Any] | None = None) -> None:
    """Move ops, in this order, to before another op. Where one read a key of `values`, it reads the value.

    The verifier reports any value that is then out of its readers' reach.
    """
    before.module._history.revision += 1
    for op in ops:
        if op.module is not before.module:
            raise op.error("cannot move an op into another module")
        if op == before or (len(op.raw.regions) and before.is_inside(op)):
            raise op.error(f"cannot move '{op.name}' into itself")
        if values:
            remap_inputs(op.raw, values)
        op.raw.move_before(before.raw)
