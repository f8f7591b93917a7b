"""Computes the loss a chunk of tokens at a time. `docs/chunk-loss.md` has a picture."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from hlopass.analysis import (
    Dimension,
    Dimensions,
    Effects,
    Logits,
    OpIndex,
    Role,
    Step,
    Trait,
    ops_with,
    reachable,
)
from hlopass.composites import CrossEntropy
from hlopass.errors import HlopassError
from hlopass.ir import Module, Op, Value, clone_ops, is_static
from hlopass.pipeline import Context, Pass, Requires, Scope
from hlopass.rewrite import chunking_obstacle, erase_unused_functions, in_chunks, in_order, inline


@dataclass(frozen=True)
class ChunkLoss(Pass):
    """Compute the last matmul, the cross entropy and both gradients for one chunk of tokens at a time.

    The logits then never exist whole, and are not computed twice. `count` is the number of chunks, which is
    rounded up to one that divides the tokens. By default a chunk's logits are about as large as the weight's
    gradient, which the loop adds up in float32. Results change only by rounding.

    Before:  %z = dot %h, %w;  %loss = cross_entropy %z;  %dh = dot %dz, %w;  %dw = dot %dz, %h
    After:   %loss, %dh, %dw = while %i < 16 { the same for %h[%i], with %dw += ... }
    """

    requires = Requires.SHARDY | Requires.INLINED
    scope = Scope.LOOP_BODY

    count: int | None = None

    def apply(self, module: Module, context: Context) -> bool:
        if self.count is not None and self.count < 1:
            raise module.error("count must be at least 1")
        all_logits = Logits.largest(module)
        for logits in all_logits:
            try:
                count = _chunk(logits, self.count or logits.usual_chunks)
            except HlopassError as error:
                context.remark(logits.product, f"left these logits whole, because {error.message}")
            else:
                context.remark(module.main, f"computes the loss in {count} chunks")
        return bool(all_logits)


def _chunk(logits: Logits, fewest: int) -> int:
    """Put the logits and what reads them into a loop, and return the number of its chunks."""
    module = logits.product.module
    for composite in OpIndex.of(module).find("stablehlo.composite"):
        if composite.target in CrossEntropy.names:
            inline(composite)
    erase_unused_functions(module)
    _count_labels_apart(logits.product)
    head, refusal = _Head(logits), logits.product.error("no dimension of its tokens can be cut")
    for tokens in head.tokens():
        # If no count that is near divides the tokens, each is a chunk.
        near = range(fewest, min(4 * fewest, tokens.size))
        count = next((count for count in near if tokens.size % count == 0), tokens.size)
        try:
            in_chunks(head.ops_along(tokens), tokens, count)
        except HlopassError as error:
            refusal = error
        else:
            return count
    raise refusal


def _count_labels_apart(product: Op) -> None:
    """Give a sum over a whole mask of labels a copy of that mask, which XLA then fuses into it.

    The gradient is divided by such a sum, so the loop needs it from its start.
    """
    module, size = product.module, math.prod(product.result.shape)
    step, effects = Step.of(module), Effects.of(module)

    def is_mask(value: Value) -> bool:
        is_wide = is_static(value.type) and math.prod(value.shape) == size
        return is_wide and not step.depends_on(value, Role.WEIGHT)

    def makers(op: Op) -> Iterator[Op]:
        producers = (value.producer for value in op.operands if is_mask(value))
        return (producer for producer in producers if producer and producer not in effects)

    reductions = OpIndex.of(module).find("stablehlo.reduce")
    sums = (op for op in reductions if op.parent == module.main and not op.results[0].shape)
    masks = {op: reachable(makers(op), makers) for op in sums if is_mask(op.operands[0])}
    for total, found in masks.items():
        copies: dict[Value, Value] = {}
        clone_ops(in_order(found), total, copies)
        total.set_operand(0, copies.get(total.operands[0], total.operands[0]))


class _Head:
    """The ops between the last matmul and its two gradients. A value is *wide* if it is like the logits."""

    def __init__(self, logits: Logits) -> None:
        self._product, self._parts = logits.product, Dimensions.of(logits.product.module).parts
        self._vocabulary = set(self._parts(logits.product.result)) & set(self._parts(logits.weight))

    def tokens(self) -> list[Dimension]:
        """Return the dimensions that could be cut, the longest first. A cut of a sharded one moves data."""
        fixed = Step.of(self._product.module).split_dimensions | self._vocabulary
        free = (part for part in self._parts(self._product.result) if part not in fixed)
        return sorted(free, key=lambda part: -part.size)

    def ops_along(self, tokens: Dimension) -> set[Op]:
        """Return the ops that go into a loop over chunks of the tokens."""

        def is_wide(value: Value) -> bool:
            return not self._vocabulary.isdisjoint(parts := self._parts(value)) and tokens in parts

        def readers(op: Op) -> Iterator[Op]:
            has_tokens = any(tokens in self._parts(value) for value in op.results)
            if has_tokens and op.name not in ops_with(Trait.MATMUL):
                yield from (user for value in op.results for user in value.users)

        def makers(op: Op) -> Iterator[Op]:
            for value in op.operands:
                # A mask that cannot be made in chunks is made whole, and each chunk reads its part.
                if (maker := value.producer) and (
                    maker in after or (is_wide(value) and not chunking_obstacle(maker, tokens))
                ):
                    yield maker

        # The labels' masks are wide too, and do not come from the logits, so the search goes both ways.
        chosen, known = {self._product}, 0
        while len(chosen) > known:
            known, wide = len(chosen), (value for op in chosen for value in op.results if is_wide(value))
            after = reachable([user for value in wide for user in value.users], readers)
            chosen = reachable(chosen | {op for op in after if any(map(is_wide, op.operands))}, makers)
        if escape := next((op for op in chosen if op.region != self._product.region or not op.results), None):
            raise escape.error(f"the '{escape.name}' at {escape.location} needs all of them")
        return chosen
