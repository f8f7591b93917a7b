"""Attention with all its scores at once, which is the composite's decomposition."""

from __future__ import annotations

from typing import Any

import jax.numpy as jnp
from jax import lax

from hlopass.passes.lower_attention._structure import LOWEST, Structure


def attend(structure: Structure, q: Any, k: Any, v: Any, *real: Any) -> tuple[Any, Any]:
    logits = lax.select(
        _seen(structure, q, *real), capped := _logits(structure, q, k), lax.full_like(capped, LOWEST)
    )
    highest = logits.max(-1, keepdims=True)
    total = lax.exp(logits - highest).sum(-1, keepdims=True)
    weights = lax.exp(logits - highest) / total
    return weights.astype(v.dtype) @ v, (highest + lax.log(total))[..., 0]


def pull_back(structure: Structure, *arrays: Any) -> tuple[Any, ...]:
    q, k, v, real_queries, real_keys, output, normalizer, gradient = (
        each.astype(jnp.float32) if jnp.issubdtype(each.dtype, jnp.floating) else each for each in arrays
    )
    logits = _logits(structure, q, k)
    weights = lax.select(
        _seen(structure, q, real_queries, real_keys), lax.exp(logits - normalizer), lax.full_like(logits, 0)
    )
    pulled = weights * (gradient @ v.T - (gradient * output).sum(-1, keepdims=True))
    if structure.cap is not None:
        pulled *= 1 - (logits / structure.cap) ** 2
    over_queries = (((0, 1), (0, 1)), ((), ()))
    found = (
        pulled @ k,
        lax.dot_general(pulled, q, over_queries),
        lax.dot_general(weights, gradient, over_queries),
    )
    return tuple(each.astype(like.dtype) for each, like in zip(found, arrays))


def _logits(structure: Structure, q: Any, k: Any) -> Any:
    scores = lax.dot_general(q, k, (((2,), (1,)), ((), ())), preferred_element_type=jnp.float32)
    return scores if structure.cap is None else structure.cap * lax.tanh(scores / structure.cap)


def _seen(structure: Structure, q: Any, real_queries: Any, real_keys: Any) -> Any:
    shape = (*q.shape[:2], len(real_keys))
    queries, keys = (
        lax.broadcast_in_dim(real_queries, shape, (1,)),
        lax.broadcast_in_dim(real_keys, shape, (2,)),
    )
    seen = queries & keys if keys.dtype == bool else queries == keys
    distances = lax.broadcasted_iota(jnp.int32, shape, 1) - lax.broadcasted_iota(jnp.int32, shape, 2)
    seen = seen if structure.behind is None else seen & (distances <= structure.behind)
    return seen if structure.ahead is None else seen & (-distances <= structure.ahead)
