"""Attention and cross entropy, in the forms that the passes know."""

from __future__ import annotations

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax

from hlopass.torch.recorder.lowerings._linear_algebra import matmul
from hlopass.torch.recorder.lowerings._table import Result, cast, lowers, wide, widened


def _for_each_query_head(x: Any, q: Any) -> Any:
    batch, heads, *rest = x.shape
    repeated = lax.broadcast_in_dim(x, (batch, heads, q.shape[1] // heads, *rest), (0, 1, 3, 4))
    return x if heads == q.shape[1] else repeated.reshape(batch, -1, *rest)


def _for_each_key_head(gradient: Any, k: Any) -> Any:
    return gradient if gradient.shape == k.shape else gradient.reshape(*k.shape[:2], -1, *k.shape[2:]).sum(2)


@lowers("hlopass::attend")
def _attend(out: Result, q: Any, k: Any, v: Any, bias: Any, is_causal: bool, scale: float) -> Any:
    """Return the output, each row's log-sum-exp, and the weights. A row that sees no key gives zeros."""
    k, v = _for_each_query_head(k, q), _for_each_query_head(v, q)
    logits = matmul(q, k, wide(q.dtype), summed=(-1, -1)) * scale
    if bias is not None:
        logits += cast(bias, logits.dtype)
    if is_causal:
        queries, keys = (lax.broadcasted_iota(np.int32, logits.shape[-2:], dim) for dim in (0, 1))
        logits = jnp.where(queries >= keys, logits, -np.inf)
    highest = logits.max(-1, keepdims=True)
    exponentials = jnp.exp(logits - highest)
    total = exponentials.sum(-1, keepdims=True)
    weights = exponentials / total
    if bias is not None:
        weights = jnp.where((logits == -np.inf).all(-1, keepdims=True), 0, weights)
    return matmul(cast(weights, v.dtype), v), highest + jnp.log(total), weights


@lowers("hlopass::attend_backward")
def _attend_backward(out: Result, q: Any, k: Any, v: Any, weights: Any, gradient: Any, scale: float) -> Any:
    of_weights = matmul(gradient, _for_each_query_head(v, q), weights.dtype, summed=(-1, -1))
    of_logits = weights * (of_weights - (weights * of_weights).sum(-1, keepdims=True))
    of_scores = cast(of_logits * scale, q.dtype)
    return (
        matmul(of_scores, _for_each_query_head(k, q)),
        _for_each_key_head(matmul(of_scores, q, summed=(-2, -2)), k),
        _for_each_key_head(matmul(cast(weights, v.dtype), gradient, summed=(-2, -2)), v),
    )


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
