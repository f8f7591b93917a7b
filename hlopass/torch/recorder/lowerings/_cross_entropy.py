"""Cross entropy and its gradient, as the composites that `docs/torch.md` describes."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from jax import lax

from hlopass.torch.recorder.lowerings._table import lowers, widened


def _by_row(column: Any, like: Any) -> Any:
    return lax.broadcast_in_dim(column, like.shape, (0,))


def _is_label(logits: Any, labels: Any) -> Any:
    """A comparison, unlike a gather, fuses with what reads it and splits along a sharded vocabulary."""
    return lax.broadcasted_iota(np.int32, logits.shape, 1) == _by_row(labels.astype(np.int32), logits)


def _or_zero(is_kept: Any, x: Any) -> Any:
    return lax.select(is_kept, x, lax.full_like(x, 0))


@functools.partial(lax.composite, name="hlopass.cross_entropy")
def _cross_entropy(logits: Any, labels: Any, *, ignore_index: int) -> Any:
    logits = widened(logits)
    highest = logits.max(1)
    shifted = logits - _by_row(highest, logits)
    normalizer = lax.log(lax.exp(shifted).sum(1))
    losses = normalizer - _or_zero(_is_label(logits, labels), shifted).sum(1)
    return _or_zero(labels.astype(np.int64) != ignore_index, losses), highest + normalizer


@functools.partial(lax.composite, name="hlopass.cross_entropy_backward")
def _cross_entropy_backward(
    logits: Any, labels: Any, logsumexp: Any, gradient: Any, *, ignore_index: int
) -> Any:
    probabilities = lax.exp(widened(logits) - _by_row(logsumexp, logits))
    slopes = probabilities - _is_label(logits, labels).astype(gradient.dtype)
    counted = _or_zero(labels.astype(np.int64) != ignore_index, gradient)
    return (slopes * _by_row(counted, logits)).astype(logits.dtype)


lowers("hlopass::cross_entropy")(lambda out, *given: _cross_entropy(*given[:-1], ignore_index=given[-1]))
lowers("hlopass::cross_entropy_backward")(
    lambda out, *given: _cross_entropy_backward(*given[:-1], ignore_index=given[-1])
)
