"""A biased attention in plain ops, a block of queries at a time. It is also the composite's decomposition."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from hlopass.passes.lower_attention._biased import logits_of, pulled_through, with_more_rows
from hlopass.passes.lower_attention._terms import Terms

MOST_ROWS, _SUBLANES = 256, 8


def attend(terms: Terms, q: Any, k: Any, v: Any, *operands: Any) -> Sequence[Any]:
    return by_blocks(lambda _, q, *own: (None, attend_block(terms, q, k, v, *own)), None, [q, *operands])[1]


def pull_back(terms: Terms, q: Any, k: Any, v: Any, *arrays: Any) -> Sequence[Any]:
    output, _, gradient, *operands = arrays

    def step(sums: Any, q: Any, *own: Any) -> tuple[Any, Any]:
        dq, dk, dv, *of_bias = pull_back_block(terms, q, k, v, *own)
        return [sums[0] + dk, sums[1] + dv], [dq, *of_bias]

    return gradients_by_blocks(step, q, k, v, output, gradient, operands)


def attend_block(terms: Terms, q: Any, k: Any, v: Any, *operands: Any) -> tuple[Any, Any]:
    weights, normalizer = _softmax(terms, logits_of(terms, _times_transposed(q, k), operands))
    return weights.astype(v.dtype) @ v, normalizer[..., 0]


def pull_back_block(terms: Terms, q: Any, k: Any, v: Any, *arrays: Any) -> list[Any]:
    """Return a block's gradient of q, its share of those of k and v in float32, and the bias's if any."""
    gradient, means, is_real, *operands = arrays
    scores = _times_transposed(q, k)
    weights = jnp.where(is_real, _softmax(terms, logits_of(terms, scores, operands))[0], 0)
    of_logits = weights * (_times_transposed(gradient, v) - means)
    pulled, *of_bias = pulled_through(terms, of_logits, scores, operands)
    return [pulled.astype(k.dtype) @ k, _over_queries(pulled, q), _over_queries(weights, gradient), *of_bias]


def gradients_by_blocks(
    step: Callable[..., Any], q: Any, k: Any, v: Any, output: Any, gradient: Any, operands: Sequence[Any]
) -> list[Any]:
    """`step` takes the sums for k and v, a block of q, and the `arrays` of `pull_back_block` for it."""
    means = (gradient.astype(jnp.float32) * output).sum(-1, keepdims=True)
    zeros = [jnp.zeros(array.shape, jnp.float32) for array in (k, v)]
    (dk, dv), (dq, *of_bias) = by_blocks(step, zeros, [q, gradient, means, *operands], flags_at=3)
    return [dq, dk.astype(k.dtype), dv.astype(v.dtype), *of_bias]


def by_blocks(
    step: Callable[..., Any], state: Any, arrays: list[Any], flags_at: int | None = None
) -> tuple[Any, list[Any]]:
    """Scan over the queries. The argument `flags_at` of `step` says which of them are no padding."""
    length = arrays[0].shape[1]
    count = -(-length // MOST_ROWS)
    rows = -(-length // (count * _SUBLANES)) * _SUBLANES
    arrays = [with_more_rows(each, count * rows) for each in arrays]
    if flags_at is not None:
        arrays.insert(flags_at, jnp.arange(count * rows)[None, :, None] < length)

    def at(state: Any, start: Any) -> Any:
        own = (
            each if each.shape[1] == 1 else lax.dynamic_slice_in_dim(each, start, rows, 1) for each in arrays
        )
        return step(state, *own)

    state, found = lax.scan(at, state, jnp.arange(count) * rows)
    whole = (jnp.moveaxis(each, 0, 1).reshape(each.shape[1], -1, *each.shape[3:]) for each in found)
    return state, [each[:, :length] for each in whole]


def _softmax(terms: Terms, logits: Any) -> tuple[Any, Any]:
    highest = logits.max(-1, keepdims=True)
    is_empty = terms.is_safe & (highest == -jnp.inf)
    exponentials = jnp.exp(logits - jnp.where(is_empty, 0, highest))
    total = jnp.where(is_empty, 1, exponentials.sum(-1, keepdims=True))
    return exponentials / total, highest + jnp.log(total)


def _times_transposed(left: Any, right: Any) -> Any:
    return jnp.einsum("gqd,kd->gqk", left, right, preferred_element_type=jnp.float32)


def _over_queries(scores: Any, rows: Any) -> Any:
    return jnp.einsum("gqk,gqd->kd", scores.astype(rows.dtype), rows, preferred_element_type=jnp.float32)
