from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from hlopass.analysis import Constants, ManualScopes, OpIndex, PartialSums
from hlopass.composites import Term
from hlopass.ir import Module, Op, Value, has_dtype
from hlopass.passes.raise_attention._distances import shrink_to_distances
from hlopass.passes.raise_attention._finding import AttentionFinding, Order, order_for
from hlopass.passes.raise_attention._layouts import FLOATS, Obstacle
from hlopass.passes.raise_attention._masks import MaskReader
from hlopass.passes.raise_attention._polynomials import Polynomials
from hlopass.passes.raise_attention._proof import Prover, TooShort
from hlopass.passes.raise_attention._scores import Scores, is_normalized, products_before
from hlopass.pipeline import Context, Pass
from hlopass.rewrite import erase_dead_ops, erase_if_dead
from hlopass.transforms import inline_calls

if TYPE_CHECKING:
    from hlopass.passes.raise_attention._replacement import Replacer


@dataclass(frozen=True)
class RaiseAttention(Pass):
    """Recognise softmax attention and its backward pass, and replace them with a kernel.

    The scores are then never built. Nor is a mask that provably is causal, a sliding window, padding, packed
    sequences, or several of those. Any other mask, a bias and dropout go to the kernel as data. If an
    attention has to stay as it is, `--verbose` says why. Calls are inlined first. Results change only by
    rounding. It writes composites. Unless `lower=false`, the pipeline gets `lower-attention` after it, which
    picks the kernel.

    Before:  %s = dot %q, %k;  %p = softmax (%s * scale + mask);  %o = dot %p, %v
    After:   %o, %lse = stablehlo.composite "hlopass.attention" %q, %k, %v, %real_queries, %real_keys
    """

    lower: bool = True

    def steps(self) -> Sequence[Pass | str]:
        return [RaiseAttention(lower=False), "lower-attention"] if self.lower else [self]

    def apply(self, module: Module, context: Context) -> bool:
        index = OpIndex.of(module)
        if not index.find("stablehlo.exponential") or len(index.find("stablehlo.dot_general")) < 2:
            return False
        is_changed = bool(index.find("func.call")) and inline_calls(module, remark=context.remark)
        is_changed |= erase_dead_ops(module)
        found = OpIndex.of(module).find("stablehlo.exponential")
        exponentials = (op for op in found if has_dtype(op.result.type) and is_normalized(op))
        products = dict.fromkeys(dot for op in exponentials for dot in products_before(op))
        raiser, unread = _Raiser(context), list[Value]()
        # An attention may read the results of the one before, so each is matched after that is replaced.
        for product in products:
            try:
                finding, order, reason = raiser.find(product)
            except Obstacle as obstacle:
                context.remark(product, f"left this softmax, because {obstacle}")
                continue
            scope = f", in {product.scope}" if product.scope else ""
            context.remark(product, f"raised attention{_describe(finding)}{scope}{reason}")
            unread += raiser.replacer.replace(finding, order)
        erase_if_dead(filter(None, (value.producer for value in unread)))
        if unread:
            shrink_to_distances(module, raiser.replacer.insert)
        return is_changed or bool(unread)


class _Raiser:
    """What the attentions of one module share."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._constants = Constants(context.module)
        self._partial_sums = PartialSums.of(context.module)
        self._scopes = ManualScopes.of(context.module)
        self._readers = functools.cache(functools.partial(MaskReader, context.module))

    @functools.cached_property
    def replacer(self) -> Replacer:
        """What writes the composites. It imports jax, and so is made only once something is found."""
        from hlopass.passes.raise_attention._replacement import Replacer

        return Replacer(self._context.module)

    def find(self, product: Op) -> tuple[AttentionFinding, Order, str]:
        """Match the attention at `product`. Return it, its order of axes, and why its masks are data."""
        if product.result.dtype.name not in FLOATS:
            raise Obstacle(f"the kernel has no {product.result.dtype}")
        if any(0 in operand.shape for operand in product.operands):
            raise Obstacle("its queries or keys are empty")
        mesh, manual = self._context.mesh, self._scopes.manual_axes(product)
        if not self._scopes.is_certain(product) or (mesh and manual and not manual.issuperset(mesh.shape)):
            raise Obstacle("it is in a region that is only partly manual")
        platform = self._context.platform
        polynomials = Polynomials(Scores(product, self._constants))

        def matched(
            readers: Callable[..., MaskReader] | None, *, ungroups: bool = True
        ) -> tuple[AttentionFinding, Order]:
            try:
                finding = Prover(
                    polynomials, readers, ungroups=ungroups, takes_few_queries=platform == "cpu"
                ).finding()
                views = (*finding.operands.values(), *finding.given)
                if any(view.value in self._partial_sums for view in views):
                    raise Obstacle("it takes or gives an unreduced value")
                return finding, order_for(finding, platform)
            except Obstacle:
                # Keys that are repeated in an unusual way can still count as one for each query head.
                if ungroups:
                    with contextlib.suppress(TooShort):
                        return matched(readers, ungroups=False)
                raise

        try:
            return *matched(self._readers), ""
        except Obstacle as obstacle:
            return *matched(None), f", since {obstacle}"


def _describe(finding: AttentionFinding) -> str:
    mask, terms = finding.mask, {term.kind for term in finding.terms}
    behind, ahead = mask.highest < math.inf, mask.lowest > -math.inf
    traits = {
        "causal": mask.lowest == 0,
        f"a window of {mask.highest - mask.lowest + 1:g}": behind and ahead,
        f"looking {mask.highest:g} back": behind and not ahead,
        f"looking {-mask.lowest:g} ahead": ahead and not behind and mask.lowest != 0,
        "packed": bool(mask.segments),
        "padded": bool(mask.tests),
        "with a sink": finding.sink is not None,
        "with its masks and biases as data": bool(terms - {Term.MULTIPLY, Term.DRAW}),
        "with dropout": Term.DRAW in terms,
        "with dropout as data": Term.MULTIPLY in terms,
        f"capped at {finding.cap}": finding.cap is not None,
        "with its backward pass": "do" in finding.operands,
    }
    return "".join(f", {trait}" for trait, holds in traits.items() if holds)
