"""Finds a model's logits, which with a large vocabulary are the largest value of its step."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import NamedTuple

from hlopass.analysis._analysis import OpIndex
from hlopass.analysis._costs import Costs
from hlopass.analysis._roles import Role
from hlopass.analysis._search import reachable
from hlopass.analysis._step import Step
from hlopass.analysis._traits import Trait, ops_with
from hlopass.composites import CrossEntropy
from hlopass.ir import Module, Op, Value, byte_size, is_static

_CHEAP = {*ops_with(Trait.ELEMENTWISE | Trait.REARRANGING), "stablehlo.slice", "sdy.sharding_constraint"}
_FEWEST_CHUNKS = 4
# A chunk that is smaller than this leaves a chip's matrix unit idle.
_SMALLEST_CHUNK = 128 << 20


class Logits(NamedTuple):
    """A product of data and a weight that goes into a softmax."""

    product: Op
    """The matmul."""
    weight: Value
    """Its operand that does not depend on the data."""
    bytes: int
    """The logits' bytes on a device, if only the batch is split."""

    @classmethod
    def largest(cls, module: Module) -> list[Logits]:
        """Return the largest logits that are directly in the entry, and any others of that size."""
        candidates = _before_a_softmax(module)
        products = [
            op
            for op in OpIndex.of(module).find("stablehlo.dot_general")
            if op.parent == module.entry and op.result in candidates and is_static(op.result.type)
            if _is_normalized(op.result) and all(0 not in operand.shape for operand in op.operands)
        ]
        found = []
        for op in products:
            weights = [value for value in op.operands if not Step.of(module).depends_on(value, Role.DATA)]
            if len(weights) == 1:
                found.append(cls(op, weights[0], byte_size(op.result.type) // Costs.of(module).batch_tiles))
        most = max((math.prod(logits.product.result.shape) for logits in found), default=0)
        return [logits for logits in found if math.prod(logits.product.result.shape) == most]

    @property
    def gradient_bytes(self) -> int:
        """The bytes of the weight's gradient in float32, which a loop over chunks adds up on each device."""
        return 4 * math.prod(self.weight.shape)

    @property
    def outweigh_a_loop(self) -> bool:
        """Whether they are much larger than what a loop over chunks holds in their place."""
        return self.bytes >= max(_SMALLEST_CHUNK, 2 * self.gradient_bytes)

    @property
    def usual_chunks(self) -> int:
        """The number of chunks that makes each about as large as the gradient, which each adds to."""
        count = min(round(self.bytes / self.gradient_bytes), math.ceil(self.bytes / _SMALLEST_CHUNK))
        return max(_FEWEST_CHUNKS, count)


def _before_a_softmax(module: Module) -> set[Value]:
    """Return the values from which cheap ops lead to cross entropy or to any exponential.

    A search from each matmul would walk the residual stream once for each layer.
    """
    ends = OpIndex.of(module).find("stablehlo.composite", "stablehlo.custom_call", "stablehlo.exponential")
    return reachable(
        [value for op in ends if op.target in (None, *CrossEntropy.names) for value in op.operands],
        lambda value: op.operands if (op := value.producer) and op.name in _CHEAP else (),
    )


def _is_normalized(logits: Value) -> bool:
    """Whether cheap ops lead from the value to cross entropy, or to an exponential that is summed."""
    size = math.prod(logits.shape)
    near = _readers([logits], through=lambda op: op.name in _CHEAP and 2 * math.prod(op.result.shape) > size)
    exponentials = [op.result for op in near if op.name == "stablehlo.exponential"]
    after = _readers(exponentials, through=lambda op: op.name == "stablehlo.convert")
    is_summed = any(op.name == "stablehlo.reduce" for op in after)
    return is_summed or any(op.target in CrossEntropy.names for op in near)


def _readers(values: Iterable[Value], through: Callable[[Op], bool]) -> set[Op]:
    """Return the ops that read the values, directly or by way of ops that `through` accepts."""
    first = [op for value in values for op in value.users]
    return reachable(first, lambda op: op.result.users if through(op) else ())
