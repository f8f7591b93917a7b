"""Finds the factors that XLA folds into a call to cuBLAS wrongly, and hides them. `_faults` has the table."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import permutations

from hlopass.analysis import Calls, Constants, Survey
from hlopass.compiling._origins import REARRANGING, producers_of
from hlopass.dialects import stablehlo
from hlopass.ir import Op, Value

_MATMULS = ("stablehlo.dot", "stablehlo.dot_general")
_BIASES = ("stablehlo.broadcast_in_dim", "stablehlo.constant")
# GELU and SiLU multiply a value with a function of it that is made of these.
_IN_ACTIVATIONS = tuple(
    f"stablehlo.{name}" for name in ("add", "divide", "exponential", "logistic", "multiply", "negate", "tanh")
)


def factors_after_epilogues(survey: Survey) -> list[Op]:
    """Return the ops that scale, by a constant, what may become a matmul with a bias or an activation."""
    if not survey.index.find(*_MATMULS):
        return []
    epilogues, constants = _Epilogues(Calls(survey.module, survey.index)), Constants(survey.module)
    return [
        op
        for op in survey.index.find("stablehlo.multiply", "stablehlo.divide")
        if (position := _factor_position(op, constants)) is not None
        and epilogues.may_give(op.operands[1 - position])
    ]


class _Epilogues:
    """Matches what cuBLAS can do after a matmul: add a bias, and then apply ReLU, GELU or SiLU."""

    def __init__(self, calls: Calls) -> None:
        self._calls = calls

    def may_give(self, value: Value) -> bool:
        return any(self._biased_matmuls(op) or self._is_activation(op) for op in self._producers(value))

    def _is_activation(self, op: Op) -> bool:
        if op.name == "stablehlo.maximum":
            return any(map(self._matmuls, op.operands))
        return op.name == "stablehlo.multiply" and any(
            (matmuls := self._matmuls(value)) and matmuls & self._producers(gate, *_IN_ACTIVATIONS)
            for value, gate in permutations(op.operands)
            if value != gate
        )

    def _matmuls(self, value: Value) -> set[Op]:
        """Return the matmuls that give the value, with or without a bias."""
        producers = self._producers(value)
        return {op for op in producers if op.name in _MATMULS}.union(*map(self._biased_matmuls, producers))

    def _biased_matmuls(self, op: Op) -> set[Op]:
        if op.name not in ("stablehlo.add", "stablehlo.subtract"):
            return set()
        return {
            matmul
            for products, others in permutations(map(self._producers, op.operands))
            for matmul in products
            if matmul.name in _MATMULS and any(other.name in _BIASES for other in others)
        }

    def _producers(self, value: Value, *also_through: str) -> set[Op]:
        return producers_of(value, self._calls, (*REARRANGING, *also_through))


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
