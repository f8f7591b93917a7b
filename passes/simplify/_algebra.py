"""The identities that hold for every input, with infinities, NaNs and both zeros among them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from hlopass.matching import Expression, Match, value
from hlopass.passes.simplify._expressions import X, Y, inner, root, splat
from hlopass.rewrite import Pattern, rule


def _exactly(number: float, kinds: str = "biufcV", capture: str | None = None) -> Expression:
    """Compare bits, which tell the zeros apart. -1 stands for an integer with every bit set."""
    return splat(
        lambda element: (
            element.dtype.kind in kinds
            and element.tobytes() == np.array(number).astype(element.dtype).tobytes()
            and not np.isnan(element.astype(float))
        ),
        capture,
    )


def _is_x(name: str, expression: Expression, where: Callable[[Match], bool] | None = None) -> type[Pattern]:
    """Make the rule that replaces the expression with what it captures as `x`."""
    return rule(expression, name=f"_{name}", where=where)(lambda match: match["x"])


def _comes_back_whole(match: Match) -> bool:
    """Whether the wide type holds every narrow value. NumPy calls int64 to float64 safe, so compare kinds."""
    narrow, wide = match["x"].dtype, match.root.operands[0].dtype
    if match["x"].type != match.root.result.type:
        return False
    if narrow.name in ("float16", "bfloat16", "float32"):
        return wide.name in ("float32", "float64")
    return narrow.kind in "biu" and wide.kind in "iu" and np.can_cast(narrow, wide)


_TRUE, _FALSE = splat(bool), splat(np.logical_not)
ALGEBRA_RULES = [
    _is_x("drop-neutral-operand", root("add", X, _exactly(-0.0))),  # Adding +0 would turn -0 into +0.
    _is_x("drop-neutral-operand", root("subtract or xor", X, _exactly(0.0))),
    _is_x("drop-neutral-operand", root("multiply divide", X, _exactly(1)) | root("and", X, _exactly(-1))),
    _is_x("keep-deciding-operand", root("multiply and", Y, _exactly(0, "biu", "x"))),
    _is_x("keep-deciding-operand", root("or", Y, _exactly(-1, "biu", "x"))),
    _is_x("drop-repeated-operand", root("and or maximum minimum", X, X)),
    _is_x("cancel-inverses", root("negate", inner("negate", X)) | root("not", inner("not", X))),
    _is_x("decide-select", root("select", _TRUE, X, Y) | root("select", _FALSE, Y, X)),
    _is_x("decide-select", root("select", value(), X, X)),
    _is_x("undo-widening", root("convert", inner("convert", X)), where=_comes_back_whole),
]
