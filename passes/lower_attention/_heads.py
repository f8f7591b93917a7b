"""Runs a kernel for each head of keys, and gives empty rows their meaning."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from hlopass.passes.lower_attention._spreading import have_groups
from hlopass.passes.lower_attention._structure import BACKWARD, FORWARD, EmptyRows, Structure

# A kernel gives a row without keys a log-sum-exp near the lowest float.
_EMPTY_BELOW = -1e30
_ROWS_AT_ONCE = 128


@dataclass(frozen=True)
class EachHead:
    """Makes a kernel for a list of heads of keys out of one for a single head, with its group of queries.

    For that one, queries are `[group, length, features]`, and keys and values are `[length, features]`.
    """

    one_head: Any

    def attend(self, structure: Structure, *arrays: Any) -> Any:
        return jax.vmap(partial(self.one_head.attend, structure))(*arrays)

    def pull_back(self, structure: Structure, *arrays: Any) -> Any:
        return jax.vmap(partial(self.one_head.pull_back, structure))(*arrays)


@dataclass(frozen=True)
class WithEmptyRows:
    """Makes a whole kernel of one for a list of heads, which only has to mark the rows that see no key."""

    heads: Any

    def attend(self, structure: Structure, *arrays: Any) -> Sequence[Any]:
        return _on_a_list(partial(_attend, self.heads, structure), FORWARD, arrays)

    def pull_back(self, structure: Structure, *arrays: Any) -> Sequence[Any]:
        return _on_a_list(partial(_pull_back, self.heads, structure), BACKWARD, arrays)


def _on_a_list(function: Callable[..., Any], name: str, arrays: Sequence[Any]) -> list[Any]:
    """Call `function` with one dimension for the batch and the heads of keys, and one for the groups."""
    rank, grouped, (inputs, outputs) = arrays[1].ndim - 2, arrays[0].ndim - 2, have_groups(name)
    batch, groups = arrays[0].shape[:rank], arrays[0].shape[rank:grouped]
    flat = [
        each.reshape(math.prod(batch), *((-1, *each.shape[grouped:]) if is_grouped else each.shape[rank:]))
        for each, is_grouped in zip(arrays, inputs)
    ]
    return [
        each.reshape(*batch, *((*groups, *each.shape[2:]) if is_grouped else each.shape[1:]))
        for each, is_grouped in zip(function(*flat), outputs)
    ]


def _attend(kernel: Any, structure: Structure, q: Any, k: Any, v: Any, *real: Any) -> tuple[Any, Any]:
    """Return the output, and the log-sum-exp of each row's logits."""
    output, normalizer = kernel.attend(structure, q, k, v, *real)
    if structure.empty_rows is EmptyRows.IMPOSSIBLE:
        return output, normalizer
    fills = {EmptyRows.ZERO: 0.0, EmptyRows.NAN: math.nan, EmptyRows.GATED_NAN: math.nan}
    fill = jnp.asarray(fills.get(structure.empty_rows, v.mean(1, dtype=jnp.float32)[:, None, None]), v.dtype)
    return jnp.where(normalizer[..., None] < _EMPTY_BELOW, fill, output), normalizer


def _pull_back(kernel: Any, structure: Structure, *arrays: Any) -> tuple[Any, ...]:
    """Return the gradients of q, k and v. The kernel sees zeros in the place of each empty row."""
    q, k, v, real_queries, real_keys, output, normalizer, gradient = arrays
    is_empty = (
        normalizer[..., None] < _EMPTY_BELOW if structure.empty_rows is not EmptyRows.IMPOSSIBLE else False
    )
    seen = [jnp.where(is_empty, 0, each) for each in (output, normalizer[..., None], gradient)]
    gradients = kernel.pull_back(structure, q, k, v, real_queries, real_keys, *seen)
    if structure.empty_rows in (EmptyRows.IMPOSSIBLE, EmptyRows.ZERO):
        return tuple(gradients)
    wide = (each.astype(jnp.float32) for each in (q, k, v, jnp.where(is_empty, gradient, 0)))
    extras = jax.vmap(partial(_through_empty_rows, structure))(is_empty, *wide)
    return tuple(jax.vmap(jnp.add)(own, extra).astype(own.dtype) for own, extra in zip(gradients, extras))


def _through_empty_rows(
    structure: Structure, is_empty: Any, q: Any, k: Any, v: Any, gradient: Any
) -> tuple[Any, ...]:
    """Return the empty rows' share of a head's gradients. It needs no scores, as all weights are equal."""
    if structure.empty_rows is EmptyRows.NAN:
        return jnp.where(is_empty, math.nan, 0), *[jnp.where(is_empty.any(), math.nan, 0)] * 2
    if structure.empty_rows is EmptyRows.GATED_NAN:
        return 0, 0, jnp.where(is_empty.any(), math.nan, 0)
    dv, centred = gradient.sum((0, 1)) / len(v), (v - v.mean(0)) / len(v)
    if structure.empty_rows is EmptyRows.MEAN:
        return 0, 0, dv
    if structure.cap is None:
        return gradient @ (centred.T @ k), centred @ jnp.einsum("gte,gtd->ed", gradient, q), dv

    # A cap's slope does depend on the scores, so they are computed a few rows at a time.
    def step(dk: Any, rows: tuple[Any, Any]) -> tuple[Any, Any]:
        pulled = (rows[1] @ centred.T) * (1 - jnp.tanh(rows[0] @ k.T / structure.cap) ** 2)
        return dk + pulled.T @ rows[0], pulled @ k

    size = math.gcd(q.shape[1], _ROWS_AT_ONCE)
    dk, dq = jax.lax.scan(
        step, jnp.zeros_like(k), tuple(each.reshape(-1, size, each.shape[-1]) for each in (q, gradient))
    )
    return dq.reshape(q.shape), dk, dv
