from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from hlopass.analysis import Constants, OpIndex
from hlopass.dialects import ir, stablehlo
from hlopass.ir import Module, Op, Value
from hlopass.pipeline import Context, Pass, Requires
from hlopass.rewrite import erase_if_dead


@dataclass(frozen=True)
class ExpandScans(Pass):
    """Write each `chlo.scan` that is a `cumsum` as the `reduce_window` that JAX writes for other platforms.

    From 0.11 on, JAX has that op for a GPU alone, and XLA's compiler for a CPU aborts on it.

    Before:  %y, %total = chlo.scan(%x) inits (%zeros) dimension=1 { add }
    After:   %y = reduce_window %x, %zero, window = [1, n], padding = [[0, 0], [n - 1, 0]] { add }
    """

    requires = Requires.NOTHING

    def apply(self, module: Module, context: Context) -> bool:
        if not (scans := OpIndex.of(module).find("chlo.scan")):
            return False
        constants = Constants(module)
        sums = {
            op: found[1]
            for op in scans
            if (found := constants.running_sum(op.results[0])) and not op.results[1].is_used
        }
        for op, dim in sums.items():
            with op.building():
                op.results[0].replace_uses_with(_by_a_window(op, op.operands[0], dim))
        erase_if_dead(sums)
        return bool(sums)


def _by_a_window(scan: Op, source: Value, dim: int) -> ir.Value:
    zero = scan.insert_constant(np.zeros((), source.dtype))
    window = [size if at == dim else 1 for at, size in enumerate(source.shape)]
    padding = ir.DenseIntElementsAttr.get(np.array([(size - 1, 0) for size in window], np.int64))
    op = stablehlo.ReduceWindowOp([source.type], [source], [zero], window, padding=padding)
    body = op.body.blocks.append(zero.type, zero.type)
    with ir.InsertionPoint(body):
        stablehlo.return_([stablehlo.add(*body.arguments)])
    return op.result
