"""The kernel for a TPU: Pallas splash attention."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from hlopass.composites import Attention, EmptyRows
from hlopass.jax import splash_gradients
from hlopass.passes.lower_attention._blocks import rounded_up
from hlopass.passes.lower_attention._sequences import NO_KEY, NO_QUERY, as_ids

_LANES = 128
_BLOCKS = (512, 256, 128)
# A larger block is for bfloat16 heads of one lane's width. Its scores are still computed this many keys at a
# time.
_MOST_KEYS_AT_ONCE = 512
_MOST_PADDING = 1.125


class _ByDiagonal:
    """A mask that is the same all along each diagonal, and so is computed once for each diagonal.

    JAX would compute each of its blocks several times.
    """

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


@dataclass(frozen=True)
class Splash:
    """The kernel for a list of heads of keys. It maps that for one head and its group over them."""

    interprets: bool
    largest_block: int

    def attend(self, attention: Attention, *arrays: Array) -> Any:
        return jax.vmap(partial(self._attend, attention))(*arrays)

    def pull_back(self, attention: Attention, *arrays: Array) -> Any:
        return jax.vmap(partial(self._pull_back, attention))(*arrays)

    def _attend(
        self, attention: Attention, q: Array, k: Array, v: Array, *real: Array
    ) -> tuple[Array, Array]:
        kernel, segments = self._kernel(attention, q, k, is_forward=True), _segments(attention, *real)
        output, (normalizer,) = kernel(_padded(q), _padded(k), _padded(v), segments)
        return output[:, : q.shape[1], : v.shape[1]], normalizer[:, : q.shape[1]]

    def _pull_back(self, attention: Attention, *arrays: Array) -> list[Array]:
        q, k, v, real_queries, real_keys, output, normalizer, gradient = arrays
        found = splash_gradients(
            self._kernel(attention, q, k, is_forward=False),
            *map(_padded, (q, k, v)),
            segment_ids=_segments(attention, real_queries, real_keys),
            output=_padded(output),
            logsumexp=_padded(normalizer[..., None])[..., 0],
            output_gradient=_padded(gradient),
        )
        return [array[..., : like.shape[-2], : like.shape[-1]] for array, like in zip(found, (q, k, v))]

    def _kernel(self, attention: Attention, q: Array, k: Array, *, is_forward: bool) -> Any:
        (heads, queries, _), keys = q.shape, len(k)
        shape = (_padded_length(queries), _padded_length(keys))
        if attention.behind is not None:
            mask = _LocalMask(shape, (attention.behind, attention.ahead), 0)
        else:
            mask = splash.FullMask(shape) if attention.ahead is None else _CausalMask(shape, attention.ahead)
        is_slim = q.dtype == jnp.bfloat16 and q.shape[-1] <= _LANES
        divides = self.largest_block > _BLOCKS[0] and not any(size % self.largest_block for size in shape)
        is_large = is_slim and divides
        # With large blocks, one backward kernel gives all three gradients, and so computes the scores once.
        backward = ["q_dkv", "kv_dkv", "kv_dkv_compute", *([] if is_large else ["q_dq", "kv_dq"])]
        sizes: dict[str, Any] = {"use_fused_bwd_kernel": is_large and not is_forward}
        for name in ["q", "kv", "kv_compute", *([] if is_forward else backward)]:
            size = self.largest_block if is_large else _block(queries if name[0] == "q" else keys)
            sizes[f"block_{name}"] = min(size, _MOST_KEYS_AT_ONCE) if name.endswith("compute") else size
        return splash.make_splash_mqa_single_device(
            splash.MultiHeadMask([mask] * heads),
            block_sizes=splash.BlockSizes(**sizes),
            save_residuals=is_forward,
            attn_logits_soft_cap=attention.cap,
            interpret=self.interprets,
        )


def _block(length: int) -> int:
    fitting = (size for size in _BLOCKS if rounded_up(length, size) <= _MOST_PADDING * length)
    return next(fitting, _BLOCKS[-1])


def _padded_length(length: int) -> int:
    return rounded_up(length, _block(length))


def _padded(array: Array) -> Array:
    *groups, length, features = array.shape
    return jnp.pad(
        array, [*[(0, 0)] * len(groups), (0, _padded_length(length) - length), (0, -features % _LANES)]
    )


def _segments(attention: Attention, queries: Array, keys: Array) -> splash.SegmentIds | None:
    """Return ids that are padded to the kernel's lengths, or None if every query may see every key."""
    if attention.empty_rows is EmptyRows.IMPOSSIBLE and _padded_length(len(keys)) == len(keys):
        return None
    padded = (
        jnp.pad(ids, (0, _padded_length(len(ids)) - len(ids)), constant_values=padding)
        for ids, padding in zip(as_ids(queries, keys), (NO_QUERY, NO_KEY))
    )
    return splash.SegmentIds(*padded)
