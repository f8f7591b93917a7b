"""Finds the factors that XLA folds into a call to cuBLAS wrongly, and hides them. `_faults` has the table."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial

from hlopass.analysis import Calls, Constants, Survey
from hlopass.compiling._origins import REARRANGING, producers_of
from hlopass.dialects import stablehlo
from hlopass.ir import Op

# cuBLAS can add a bias and then apply an activation, whose last op is a maximum or a product.
_EPILOGUE = tuple(f"stablehlo.{name}" for name in ("add", "maximum", "multiply", "subtract"))
_LONGEST_EPILOGUE = 3


def factors_after_epilogues(survey: Survey) -> list[Op]:
    """Return the ops that scale, by a constant, what may become a matmul with a bias or an activation."""
    if not survey.index.find("stablehlo.dot_general", "stablehlo.dot"):
        return []
    calls, constants = Calls(survey.module, survey.index), Constants(survey.module)

    producers = partial(producers_of, calls=calls, through=REARRANGING)

    @cache
    def is_epilogue(op: Op, length: int) -> bool:
        if not length or op.name not in _EPILOGUE or op.operands[0] == op.operands[1]:
            return False
        earlier = (producer for operand in op.operands for producer in producers(operand))
        return any(each.name.startswith("stablehlo.dot") or is_epilogue(each, length - 1) for each in earlier)

    return [
        op
        for op in survey.index.find("stablehlo.multiply", "stablehlo.divide")
        if (position := _factor_position(op, constants)) is not None
        and any(is_epilogue(producer, _LONGEST_EPILOGUE) for producer in producers(op.operands[1 - position]))
    ]


def hide_factors(ops: Sequence[Op]) -> None:
    """Pass each factor, as a scalar, through a barrier."""
    constants = Constants(ops[0].module)
    for op in ops:
        position = _factor_position(op, constants)
        assert position is not None
        factor = op.operands[position]
        scalar = op.insert_constant(constants.element(factor))
        hidden = op.insert_before("stablehlo.optimization_barrier", [scalar], [scalar.type]).result
        with op.building():
            op.set_operand(position, stablehlo.broadcast_in_dim(factor.type, hidden, []))


def _factor_position(op: Op, constants: Constants) -> int | None:
    positions = (1, 0) if op.name == "stablehlo.multiply" else (1,)
    return next((at for at in positions if constants.element(op.operands[at]) is not None), None)
