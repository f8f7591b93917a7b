from __future__ import annotations

import math
from dataclasses import dataclass

from hlopass.analysis import OpIndex, Trait, ops_with
from hlopass.ir import Module, Op, Value, clone_ops, is_static
from hlopass.pipeline import Context, Pass
from hlopass.rewrite import erase_if_dead
from hlopass.sharding import has_sharding

_CHEAP = {*ops_with(Trait.REARRANGING), "stablehlo.convert"}


@dataclass(frozen=True)
class SinkBroadcasts(Pass):
    """Move a broadcast that a loop reads into the loop.

    XLA fuses a broadcast into what reads it, but not through a loop's boundary. It would hold the whole
    result, such as rotary angles for every head, and read it in each iteration.

    Before:  %b = broadcast %angles;  while { ... multiply %q, %b ... }
    After:   while { %b = broadcast %angles;  ... multiply %q, %b ... }
    """

    def apply(self, module: Module, context: Context) -> bool:
        moved: list[Op] = []
        for loop in OpIndex.of(module).find("stablehlo.while"):
            body = loop.regions[1]
            for value in loop.captures:
                readers = [use for use in value.readers if body.op_around(use.op)]
                if readers and (chain := _from_a_broadcast(value)):
                    copy = clone_ops(chain, body.first_op, {})[-1]
                    for use in readers:
                        use.set(copy.result)
                    moved.append(chain[-1])
        erase_if_dead(moved)
        return bool(moved)


def _from_a_broadcast(value: Value) -> list[Op]:
    """Return the cheap ops that make the value of a smaller one, in order. XLA sinks a scalar's by itself."""
    chain, needed = list[Op](), 0
    while (op := value.producer) and op.name in _CHEAP and is_static(value.type) and not has_sharding(op):
        chain.append(op)
        value = op.operands[0]
        if 1 < math.prod(value.shape) < math.prod(op.result.shape):
            needed = len(chain)
    return chain[:needed][::-1]
