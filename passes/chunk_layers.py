from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from hlopass.analysis import Dimension, Dimensions, OpIndex, Role, Step, Treatment, reachable
from hlopass.errors import HlopassError
from hlopass.ir import Module, Op, Value
from hlopass.pipeline import Context, Pass, Requires
from hlopass.rewrite import in_chunks, tie

_LEAST_WIDENING = 2
_SUMMING = ("stablehlo.add", "stablehlo.reshape")
_NORMALIZING = ("stablehlo.reduce", "stablehlo.composite")


@dataclass(frozen=True)
class ChunkLayers(Pass):
    """Run the wide part of each layer, such as its MLP, for one chunk of tokens at a time.

    Its wide values then never exist whole. `count` is the least number of chunks. In a training step, run
    `rematerialize` first, since what the backward pass reads from the forward pass cannot be cut. The
    weights' gradients are added up in float32, so results change only by rounding.

    Before:  %h = dot %x, %up;  %a = tanh %h;  %y = dot %a, %down
    After:   %y = while %i < 4 { the same for %x[%i] }
    """

    count: int = 4

    requires = Requires.SHARDY | Requires.STATIC_SHAPES | Requires.INLINED

    def __post_init__(self) -> None:
        if self.count < 1:
            raise ValueError("count must be at least 1")

    def apply(self, module: Module, context: Context) -> bool:
        if not module.entry or not module.entry.has_body:
            return False
        dimensions, chunked = Dimensions.of(module), 0
        for part in reversed(list(_wide_parts(module))):
            try:
                _require_self_contained(part)
                count = _dividing_count(part, self.count)
                loop = in_chunks(part.ops, part.tokens, count, dimensions=dimensions)
            except HlopassError as error:
                context.remark(part.product, f"left this part whole, because {error.message}")
            else:
                # XLA would otherwise fill the arrays that all the loops start from before the first layer.
                tie([part.data, *(start for start in loop.operands if start.shape)], loop)
                chunked += 1
        context.remark(module.main, f"runs {chunked} wide parts of layers in chunks")
        return chunked > 0


class _WidePart(NamedTuple):
    """A matmul that widens each token, and the ops that make or read a value which is as wide."""

    product: Op
    data: Value
    tokens: Dimension
    ops: set[Op]
    operands: set[Value]
    """What the ops read when they were found."""


def _wide_parts(module: Module) -> Iterator[_WidePart]:
    """Yield them in order. The logits are wide too, and are left to `chunk-loss`."""
    step, dimensions = Step.of(module), Dimensions.of(module)
    taken, searched = set[Op](), defaultdict[int, set[Op]](set)
    for product in OpIndex.of(module).find("stablehlo.dot_general"):
        data = [operand for operand in product.operands if step.depends_on(operand, Role.DATA)]
        if len(data) != 1 or _size(product.result) < _LEAST_WIDENING * (narrow_size := _size(data[0])):
            continue
        [weight] = (operand for operand in product.operands if operand not in data)
        others = step.split_dimensions.union(*dimensions[weight])
        free = [part for part in dimensions.parts(product.result) if part not in others]
        if free and product not in searched[narrow_size]:
            tokens = max(free, key=lambda part: part.size)
            ops = _ops_around(product, tokens, dimensions, narrow_size)
            searched[narrow_size] |= ops
            if taken.isdisjoint(ops) and not any(_normalizes(op, tokens, dimensions) for op in ops):
                taken |= ops
                yield _WidePart(product, data[0], tokens, ops, _operands_of(ops))


def _ops_around(product: Op, tokens: Dimension, dimensions: Dimensions, narrow_size: int) -> set[Op]:
    """Return the ops that wide values join to a product, and the sums of what several of those give."""

    def has_tokens(value: Value) -> bool:
        return bool(dimensions.places(tokens, value))

    def neighbours(op: Op) -> Iterator[Op]:
        for value in (*op.operands, *op.results):
            if has_tokens(value) and _size(value) > narrow_size:
                yield from filter(None, (value.producer, *value.users))

    def sums_after(op: Op) -> Iterator[Op]:
        for user in (user for value in filter(has_tokens, op.results) for user in value.users):
            is_kept = user.name in _SUMMING and dimensions.treatment(user, tokens) is Treatment.KEPT
            if is_kept and all(operand.producer in ops for operand in user.operands):
                ops.add(user)
                yield user

    ops = reachable([product], neighbours)
    return reachable(list(ops), sums_after)


def _normalizes(op: Op, tokens: Dimension, dimensions: Dimensions) -> bool:
    """Whether an op makes a number of each token's wide values, as a softmax does."""
    return op.name in _NORMALIZING and bool(dimensions.places(tokens, op.results[0]))


def _require_self_contained(part: _WidePart) -> None:
    if any(op.region != part.product.region or not op.results for op in part.ops):
        raise part.product.error("its wide values are needed elsewhere")
    if _operands_of(part.ops) != part.operands:
        raise part.product.error("it reads from another part's loop")


def _operands_of(ops: set[Op]) -> set[Value]:
    return {operand for op in ops for operand in op.operands}


def _dividing_count(part: _WidePart, least: int) -> int:
    """Return the first count from `least` on that divides the tokens. Far more chunks would be too slow."""
    for count in range(least, 4 * least):
        if part.tokens.size % count == 0:
            return count
    raise part.product.error(f"its {part.tokens.size} tokens do not divide into about {least} chunks")


def _size(value: Value) -> int:
    return math.prod(value.shape)
