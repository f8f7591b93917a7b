"""The order of a block's ops, kept up through insertions without reading the block again."""

from __future__ import annotations

import itertools
import math

from jaxlib.mlir import ir

from hlopass.ir._module import Module
from hlopass.ir._op import Op
from hlopass.ir._walk import ops_in

Position = tuple[float, ...]


class BlockOrder:
    def __init__(self, block: ir.Block, module: Module) -> None:
        self.ops = [Op(op, module) for op in ops_in(block)]
        """As they were when this was made."""
        self._owner = Op(block.owner.operation, module)
        self._positions: dict[Op, Position] = {op: (index, math.inf) for index, op in enumerate(self.ops)}
        self._insertions = itertools.count()

    def position(self, op: Op) -> Position:
        """Sorts as the ops stand. An op from outside the block comes before all of them."""
        return self._positions.get(op, ())

    def note_inserted(self, op: Op, before: Op) -> None:
        self._positions.setdefault(op, (*self._positions[before][:-1], next(self._insertions), math.inf))

    def users_of(self, op: Op) -> list[Op]:
        """The ops of this block that read the op's results, themselves or in their regions."""
        return [self._ancestor(user) for result in op.results for user in result.users]

    def _ancestor(self, op: Op) -> Op:
        while (parent := op.parent) and parent != self._owner:
            op = parent
        return op
