"""The ops that the recorder keeps whole, with their gradients: attention and cross entropy.

Each is its composite, but for attention with a mask. What that hides has yet to be proved, so it is plain
ops, in a form that `raise-attention` reads.
"""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlopass.composites import Attention, CrossEntropy
from hlopass.torch.recorder.lowerings._linear_algebra import matmul
from hlopass.torch.recorder.lowerings._table import Result, cast, lowers, precision_for, wide


def _for_each_query_head(x: Array, q: Array) -> Array:
    batch, heads, *rest = x.shape
    repeated = lax.broadcast_in_dim(x, (batch, heads, q.shape[1] // heads, *rest), (0, 1, 3, 4))
    return x if heads == q.shape[1] else repeated.reshape(batch, -1, *rest)


def _for_each_key_head(gradient: Array, k: Array) -> Array:
    return gradient if gradient.shape == k.shape else gradient.reshape(*k.shape[:2], -1, *k.shape[2:]).sum(2)


def _causal(logits: Array) -> Array:
    queries, keys = (lax.broadcasted_iota(np.int32, logits.shape[-2:], dim) for dim in (0, 1))
    return jnp.where(queries >= keys, logits, -np.inf)


@lowers("hlopass::attend")
def _attend(out: Result, q: Array, k: Array, v: Array, bias: Any, is_causal: bool, scale: float) -> Any:
    """Return the output, each row's log-sum-exp, and the weights. A row that sees no key gives zeros."""
    k, v = _for_each_query_head(k, q), _for_each_query_head(v, q)
    logits = matmul(q, k, wide(q.dtype), summed=(-1, -1)) * scale
    if bias is not None:
        logits += cast(bias, logits.dtype)
    if is_causal:
        logits = _causal(logits)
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


def _grouped(x: Array, k: Array) -> Array:
    return x.reshape(*k.shape[:2], -1, *x.shape[2:])


def _scaled(x: Array, scale: float) -> Array:
    return cast(cast(x, np.dtype(np.float32)) * scale, x.dtype)


def _composite(q: Array, k: Array, v: Array, *saved: Array, is_causal: bool, scale: float) -> Any:
    real = (jnp.ones((*k.shape[:2], side.shape[2]), bool) for side in (q, k))
    precision = precision_for(q) and "highest"
    attention = Attention(ahead=0 if is_causal else None, precision=precision, is_backward=bool(saved))
    operands = (_grouped(_scaled(q, scale), k), k, v, *real, *(_grouped(array, k) for array in saved))
    return attention(*operands)


@lowers("hlopass::attend_unmasked")
def _attend_unmasked(out: Result, q: Array, k: Array, v: Array, is_causal: bool, scale: float) -> Any:
    return _composite(q, k, v, is_causal=is_causal, scale=scale)


@lowers("hlopass::attend_unmasked_backward")
def _attend_unmasked_backward(out: Result, *given: Any) -> Any:
    *arrays, is_causal, scale = given
    of_queries, *others = _composite(*arrays, is_causal=is_causal, scale=scale)
    return _scaled(of_queries, scale), *others


@lowers("hlopass::cross_entropy hlopass::cross_entropy_backward")
def _cross_entropy(out: Result, logits: Array, labels: Array, *rest: Any) -> Any:
    *saved, ignore_index = rest
    return CrossEntropy(ignore_index, is_backward=bool(saved))(logits, labels, *saved)
