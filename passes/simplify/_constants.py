"""Replaces an op whose operands are all constants with its result."""

from __future__ import annotations

import numpy as np

from hlopass.analysis import Constants
from hlopass.ir import Op, Value, byte_size
from hlopass.passes.simplify._expressions import element_of, is_simple, plain
from hlopass.rewrite import pattern

_FOLDED = """
    abs add and broadcast_in_dim clamp compare concatenate convert divide gather iota maximum minimum multiply
    negate not or reduce_window remainder reshape reverse select slice subtract transpose xor
"""


@pattern(*(f"stablehlo.{name}" for name in _FOLDED.split()))
def _fold_constants(op: Op) -> Value | None:
    operands = op.operands
    # Indices are often too large to fold step by step, and yet compare alike everywhere.
    is_test_of_indices = op.name == "stablehlo.compare" and is_simple(op) and "int" in operands[0].dtype.name
    sources = operands[:1] if op.name == "stablehlo.gather" else operands
    if not is_test_of_indices and not all(plain(source, "constant", "iota") for source in sources):
        return None
    if len(op.results) != 1 or not is_simple(op):
        return None
    constants = Constants(op.module)
    array, element = constants[op.result], constants.element(op.result)
    if array is None or not array.size:
        return None
    stored = array if element is None else element
    # Chips differ in which NaN they make.
    if "float" in stored.dtype.name and np.isnan(stored.astype(np.float64)).any():
        return None
    return op.insert_constant(array) if element is not None or array.nbytes <= _bytes_freed(op) else None


def _bytes_freed(op: Op) -> int:
    """Return the size of the constants that only this op reads, and that do not just repeat one element."""
    own = (operand for operand in set(op.operands) if plain(operand, "constant") and operand.users == [op])
    return sum(byte_size(constant.type) for constant in own if element_of(constant) is None)


CONSTANT_RULES = [_fold_constants]
