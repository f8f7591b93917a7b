"""Splash attention for one head of keys and its group of query heads, with the program's own empty rows.

Queries are `[group, length, features]` and are already scaled. Keys and values are `[length, features]`.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from hlopass.jax import splash_gradients
from hlopass.passes.raise_attention._matching import EmptyRows
from hlopass.passes.raise_attention._plan import Plan

_LANES = 128
_BLOCKS = (512, 256, 128)
_MOST_PADDING = 1.125
# The kernel gives a row without keys a log-sum-exp near the lowest float.
_EMPTY_BELOW = -1e30


class _ByDiagonal:
    """A mask that is the same all along each diagonal. JAX would compute each of its blocks several times."""

    shape: tuple[int, int]
    mask_function: Callable[[Any, Any], Any]

    def __getitem__(self, block: tuple[slice, slice]) -> Any:
        return self._whole[block]

    @cached_property
    def _whole(self) -> Any:
        queries, keys = self.shape
        [diagonals] = self.mask_function(np.array([[queries - 1]]), np.arange(queries + keys - 1)[None])
        return np.lib.stride_tricks.sliding_window_view(diagonals, keys)[::-1]


class _CausalMask(_ByDiagonal, splash.CausalMask):  # type: ignore[misc]
    pass


class _LocalMask(_ByDiagonal, splash.LocalMask):  # type: ignore[misc]
    pass


def attend(plan: Plan, q: Any, k: Any, v: Any, real_queries: Any, real_keys: Any) -> tuple[Any, Any]:
    """Return the output, and the log-sum-exp of each row's logits."""
    kernel, segments = _kernel(plan, len(q), is_forward=True), _segments(plan, real_queries, real_keys)
    output, (normalizer,) = kernel(_padded(q), _padded(k), _padded(v), segments)
    output, normalizer = output[:, : q.shape[1], : v.shape[1]], normalizer[:, : q.shape[1]]
    if plan.empty_rows is EmptyRows.IMPOSSIBLE:
        return output, normalizer
    fills = {EmptyRows.ZERO: 0.0, EmptyRows.NAN: math.nan, EmptyRows.GATED_NAN: math.nan}
    fill = jnp.asarray(fills.get(plan.empty_rows, v.mean(0, dtype=jnp.float32)), v.dtype)
    return jnp.where(normalizer[..., None] < _EMPTY_BELOW, fill, output), normalizer


def pull_back(plan: Plan, *arrays: Any) -> tuple[Any, ...]:
    """Take `attend`'s arguments and results, and the output's gradient.

    Return the gradients of q, k and v.
    """
    q, k, v, real_queries, real_keys, output, normalizer, gradient = arrays
    is_empty = normalizer[..., None] < _EMPTY_BELOW if plan.empty_rows is not EmptyRows.IMPOSSIBLE else False
    seen = [jnp.where(is_empty, 0, each) for each in (output, normalizer[..., None], gradient)]
    found = splash_gradients(
        _kernel(plan, len(q), is_forward=False),
        *map(_padded, (q, k, v)),
        segment_ids=_segments(plan, real_queries, real_keys),
        output=_padded(seen[0]),
        logsumexp=_padded(seen[1])[..., 0],
        output_gradient=_padded(seen[2]),
    )
    gradients = [each[..., : like.shape[-2], : like.shape[-1]] for each, like in zip(found, (q, k, v))]
    if plan.empty_rows in (EmptyRows.IMPOSSIBLE, EmptyRows.ZERO):
        return tuple(gradients)
    wide = (each.astype(jnp.float32) for each in (q, k, v, jnp.where(is_empty, gradient, 0)))
    extras = _through_empty_rows(plan, is_empty, *wide)
    return tuple((each + extra).astype(each.dtype) for each, extra in zip(gradients, extras))


def _through_empty_rows(plan: Plan, is_empty: Any, q: Any, k: Any, v: Any, gradient: Any) -> tuple[Any, ...]:
    """All weights of an empty row are equal, so its share of the gradients needs no scores."""
    if plan.empty_rows is EmptyRows.NAN:
        return jnp.where(is_empty, math.nan, 0), *[jnp.where(is_empty.any(), math.nan, 0)] * 2
    if plan.empty_rows is EmptyRows.GATED_NAN:
        return 0, 0, jnp.where(is_empty.any(), math.nan, 0)
    dv, centred = gradient.sum((0, 1)) / len(v), (v - v.mean(0)) / len(v)
    if plan.empty_rows is EmptyRows.MEAN:
        return 0, 0, dv
    if plan.cap is None:
        return gradient @ (centred.T @ k), centred @ jnp.einsum("gte,gtd->ed", gradient, q), dv

    # A cap's slope does depend on the scores, so they are computed a few rows at a time.
    def step(dk: Any, rows: tuple[Any, Any]) -> tuple[Any, Any]:
        pulled = (rows[1] @ centred.T) * (1 - jnp.tanh(rows[0] @ k.T / plan.cap) ** 2)
        return dk + pulled.T @ rows[0], pulled @ k

    size = math.gcd(q.shape[1], _BLOCKS[-1])
    dk, dq = jax.lax.scan(
        step, jnp.zeros_like(k), tuple(each.reshape(-1, size, each.shape[-1]) for each in (q, gradient))
    )
    return dq.reshape(q.shape), dk, dv


def _block(length: int) -> int:
    fitting = (size for size in _BLOCKS if _rounded_up(length, size) <= _MOST_PADDING * length)
    return next(fitting, _BLOCKS[-1])


def _rounded_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _padded_length(length: int) -> int:
    return _rounded_up(length, _block(length))


def _padded(array: Any) -> Any:
    *groups, length, features = array.shape
    return jnp.pad(
        array, [*[(0, 0)] * len(groups), (0, _padded_length(length) - length), (0, -features % _LANES)]
    )


def _segments(plan: Plan, real_queries: Any, real_keys: Any) -> Any:
    """A real query and a real key share the segment 1. No other two share one."""
    if plan.empty_rows is EmptyRows.IMPOSSIBLE and _padded_length(len(real_keys)) == len(real_keys):
        return None
    queries, keys = (
        jnp.pad(each, (0, _padded_length(len(each)) - len(each))) for each in (real_queries, real_keys)
    )
    return splash.SegmentIds(jnp.where(queries, 1, 2), jnp.where(keys, 1, 0))


def _kernel(plan: Plan, heads: int, *, is_forward: bool) -> Any:
    shape = (_padded_length(plan.queries.size), _padded_length(plan.keys.size))
    behind = None if plan.highest >= plan.queries.size - 1 else int(plan.highest)
    ahead = None if -plan.lowest >= plan.keys.size - 1 else -int(plan.lowest)
    if behind is not None:
        mask = _LocalMask(shape, (behind, ahead), 0)
    else:
        mask = splash.FullMask(shape) if ahead is None else _CausalMask(shape, ahead)
    names = [
        "q",
        "kv",
        "kv_compute",
        *["q_dkv", "kv_dkv", "kv_dkv_compute", "q_dq", "kv_dq"] * (not is_forward),
    ]
    sizes = {f"block_{name}": _block((plan.queries if name[0] == "q" else plan.keys).size) for name in names}
    return splash.make_splash_mqa_single_device(
        splash.MultiHeadMask([mask] * heads),
        block_sizes=splash.BlockSizes(**sizes),
        save_residuals=is_forward,
        attn_logits_soft_cap=plan.cap,
        interpret=plan.interprets,
    )
