"""The composites for cross entropy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hlopass.composites._composite import Composite, Dims, Shapes


@dataclass(frozen=True)
class CrossEntropy(Composite):
    """The loss of each row of `[rows, classes]` logits, and the gradient of those logits.

    Forward:   (logits, labels)                       ->  (losses, logsumexp)
    Backward:  (logits, labels, logsumexp, d_losses)  ->  d_logits
    """

    names = ("hlopass.cross_entropy", "hlopass.cross_entropy_backward")
    ignore_index: int = -100
    """A row with this label has a loss and a gradient of zero."""

    def dimensions(self, shapes: Shapes) -> tuple[list[Dims], list[Dims]]:
        """Number the rows 0, and the classes 1."""
        return [(0, 1)[: len(shape)] for shape in shapes], [(0, 1)] if self.is_backward else [(0,), (0,)]

    def batch(self, shapes: Shapes) -> Sequence[int]:
        """Return the dimension of the rows."""
        return [0]

    def decompose(self, *arrays: Any) -> Sequence[Any]:
        """Compute the results in plain ops, in float32 or wider."""
        from jax import lax

        def by_row(column: Any) -> Any:
            return lax.broadcast_in_dim(column, logits.shape, (0,))

        def or_zero(is_kept: Any, array: Any) -> Any:
            return lax.select(is_kept, array, lax.full_like(array, 0))

        logits, labels, *saved = arrays
        wide = logits.astype(np.float32) if logits.dtype.itemsize < 4 else logits
        # A comparison, unlike a gather, fuses with what reads it and splits along a sharded vocabulary.
        is_label = lax.broadcasted_iota(np.int32, logits.shape, 1) == by_row(labels.astype(np.int32))
        is_counted = labels.astype(int) != self.ignore_index
        if self.is_backward:
            logsumexp, gradient = saved
            slopes = lax.exp(wide - by_row(logsumexp)) - is_label.astype(gradient.dtype)
            return [(slopes * by_row(or_zero(is_counted, gradient))).astype(logits.dtype)]
        highest = wide.max(1)
        shifted = wide - by_row(highest)
        normalizer = lax.log(lax.exp(shifted).sum(1))
        return or_zero(is_counted, normalizer - or_zero(is_label, shifted).sum(1)), highest + normalizer
