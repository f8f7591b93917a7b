"""Gives the queries that see no key their meaning, around a kernel that only marks them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from hlopass.composites import Attention, EmptyRows
from hlopass.passes.lower_attention._shard_map import DeviceKernel

# A kernel gives a row without keys a log-sum-exp near the lowest float.
_EMPTY_BELOW = -1e30
_ROWS_AT_ONCE = 128
_FILLS = {EmptyRows.ZERO: 0.0, EmptyRows.NAN: math.nan, EmptyRows.GATED_NAN: math.nan}


@dataclass(frozen=True)
class WithEmptyRows:
    """Makes a whole kernel of one for a list of heads, whose output for an empty row may be anything.

    For that one, queries are `[heads, group, length, features]` and keys are `[heads, length, features]`.
    """

    heads: DeviceKernel

    def attend(self, attention: Attention, *arrays: Array) -> Sequence[Array]:
        rows, listed = arrays[0].shape[:-1], _as_a_list(*arrays)
        output, normalizer = self.heads.attend(_with_zero_rows(attention), *listed)
        if attention.empty_rows is not EmptyRows.IMPOSSIBLE:
            fill = _FILLS.get(attention.empty_rows, listed[2].mean(1, dtype=jnp.float32)[:, None, None])
            output = jnp.where(normalizer[..., None] < _EMPTY_BELOW, jnp.asarray(fill, output.dtype), output)
        return output.reshape(*rows, -1), normalizer.reshape(rows)

    def pull_back(self, attention: Attention, *arrays: Array) -> Sequence[Array]:
        """Return the kernel's gradients for zeros in the place of each empty row, plus those rows' share."""
        q, k, v, *real, output, normalizer, gradient = _as_a_list(*arrays)
        is_empty, saved = normalizer[..., None] < _EMPTY_BELOW, [output, normalizer[..., None], gradient]
        if attention.empty_rows is not EmptyRows.IMPOSSIBLE:
            saved = [jnp.where(is_empty, 0, array) for array in saved]
        found = self.heads.pull_back(
            _with_zero_rows(attention), q, k, v, *real, saved[0], saved[1][..., 0], saved[2]
        )
        if attention.empty_rows not in (EmptyRows.IMPOSSIBLE, EmptyRows.ZERO):
            wide = (array.astype(jnp.float32) for array in (q, k, v, jnp.where(is_empty, gradient, 0)))
            extras = jax.vmap(partial(_through_empty_rows, attention))(is_empty, *wide)
            found = [jax.vmap(jnp.add)(own, extra).astype(own.dtype) for own, extra in zip(found, extras)]
        return [array.reshape(like.shape) for array, like in zip(found, arrays)]


def _with_zero_rows(attention: Attention) -> Attention:
    is_possible = attention.empty_rows is not EmptyRows.IMPOSSIBLE
    return replace(attention, empty_rows=EmptyRows.ZERO) if is_possible else attention


def _as_a_list(q: Array, k: Array, *others: Array) -> list[Array]:
    """Return the operands with one dimension for the batch and the heads of keys, and one for the groups."""
    rank, heads = k.ndim - 2, math.prod(k.shape[:-2])
    q, *saved = (array.reshape(heads, -1, *array.shape[q.ndim - 2 :]) for array in (q, *others[3:]))
    return [q, *(array.reshape(heads, *array.shape[rank:]) for array in (k, *others[:3])), *saved]


def _through_empty_rows(
    attention: Attention, is_empty: Array, q: Array, k: Array, v: Array, gradient: Array
) -> tuple[Array | int, ...]:
    """Return the empty rows' share of a head's gradients. It needs no scores, as all weights are equal."""
    if attention.empty_rows is EmptyRows.NAN:
        return jnp.where(is_empty, math.nan, 0), *[jnp.where(is_empty.any(), math.nan, 0)] * 2
    if attention.empty_rows is EmptyRows.GATED_NAN:
        return 0, 0, jnp.where(is_empty.any(), math.nan, 0)
    dv, centred = gradient.sum((0, 1)) / len(v), (v - v.mean(0)) / len(v)
    if attention.empty_rows is EmptyRows.MEAN:
        return 0, 0, dv
    if attention.cap is None:
        return gradient @ (centred.T @ k), centred @ jnp.einsum("gte,gtd->ed", gradient, q), dv

    # A cap's slope does depend on the scores, so they are computed a few rows at a time.
    def step(dk: Array, rows: tuple[Array, Array]) -> tuple[Array, Array]:
        pulled = (rows[1] @ centred.T) * (1 - jnp.tanh(rows[0] @ k.T / attention.cap) ** 2)
        return dk + pulled.T @ rows[0], pulled @ k

    size = math.gcd(q.shape[1], _ROWS_AT_ONCE)
    dk, dq = jax.lax.scan(
        step, jnp.zeros_like(k), tuple(array.reshape(-1, size, array.shape[-1]) for array in (q, gradient))
    )
    return dq.reshape(q.shape), dk, dv
