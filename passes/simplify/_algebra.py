"""The identities that hold for every input, with infinities, NaNs and both zeros among them."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlopass.ir import Op, Value
from hlopass.passes.simplify._looking import element_of, is_integer, is_simple, plain
from hlopass.rewrite import pattern

# For each op, this gives the right operand that changes nothing, and whether the op commutes.
_NEUTRAL: dict[str, tuple[float, bool]] = {
    "stablehlo.add": (-0.0, True),  # Adding +0 would turn -0 into +0.
    "stablehlo.subtract": (0.0, False),
    "stablehlo.multiply": (1, True),
    "stablehlo.divide": (1, False),
    "stablehlo.and": (-1, True),
    "stablehlo.or": (0, True),
    "stablehlo.xor": (0, True),
}
# For integers and booleans, this gives the operand that decides the result by itself.
_ABSORBING = {"stablehlo.multiply": 0, "stablehlo.and": 0, "stablehlo.or": -1}


def _holds(element: NDArray[Any], number: float) -> bool:
    """Compare bits, which tell the zeros apart. -1 stands for an integer with every bit set."""
    return element.tobytes() == np.array(number).astype(element.dtype).tobytes() and not np.isnan(
        element.astype(float)
    )


@pattern(*_NEUTRAL, name="_drop-neutral-operand")
def _drop_neutral_operand(op: Op) -> Value | None:
    (neutral, commutes), (left, right) = _NEUTRAL[op.name], op.operands
    for kept, other in ((left, right), (right, left))[: 1 + commutes]:
        if (element := element_of(other)) is None or not is_simple(op):
            continue
        if _holds(element, neutral):
            return kept
        if (
            op.name in _ABSORBING
            and (is_integer(other) or other.dtype == np.bool_)
            and _holds(element, _ABSORBING[op.name])
        ):
            return other
    return None


@pattern(
    "stablehlo.and", "stablehlo.or", "stablehlo.maximum", "stablehlo.minimum", name="_drop-repeated-operand"
)
def _drop_repeated_operand(op: Op) -> Value | None:
    left, right = op.operands
    return left if left == right and is_simple(op) else None


@pattern("stablehlo.negate", "stablehlo.not", name="_cancel-inverses")
def _cancel_inverses(op: Op) -> Value | None:
    inner = plain(op.operands[0], op.name.removeprefix("stablehlo."))
    return inner.operands[0] if inner and is_simple(op) else None


@pattern("stablehlo.select", name="_decide-select")
def _decide_select(op: Op) -> Value | None:
    if not is_simple(op):
        return None
    condition, if_true, if_false = op.operands
    choice = True if if_true == if_false else element_of(condition)
    return None if choice is None else if_true if choice else if_false


@pattern("stablehlo.convert", name="_undo-widening")
def _undo_widening(op: Op) -> Value | None:
    """A conversion that loses nothing, and one straight back, cancel."""
    [operand], [type] = op.operands, op.result_types
    if operand.type == type:
        return operand if is_simple(op) else None
    inner = plain(operand, "convert")
    if inner and inner.operands[0].type == type and _fits(op.result.dtype, operand.dtype):
        return inner.operands[0]
    return None


def _fits(narrow: np.dtype[Any], wide: np.dtype[Any]) -> bool:
    """NumPy calls int64 to float64 safe too, so the kinds have to be the same."""
    if narrow.name in ("float16", "bfloat16", "float32"):
        return wide.name in ("float32", "float64")
    return narrow.kind in "biu" and wide.kind in "iu" and np.can_cast(narrow, wide)


ALGEBRA_RULES = [
    _drop_neutral_operand,
    _drop_repeated_operand,
    _cancel_inverses,
    _decide_select,
    _undo_widening,
]
