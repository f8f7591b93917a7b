"""The kernel for a TPU: Pallas splash attention, for one head of keys."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.pallas.ops.tpu import splash_attention as splash

from hlopass.jax import splash_gradients
from hlopass.passes.lower_attention._segments import segment_ids
from hlopass.passes.lower_attention._structure import Structure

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
    interprets: bool
    largest_block: int

    def attend(self, structure: Structure, q: Any, k: Any, v: Any, *real: Any) -> tuple[Any, Any]:
        kernel, segments = self._kernel(structure, q, k, is_forward=True), _segments(structure, *real)
        output, (normalizer,) = kernel(_padded(q), _padded(k), _padded(v), segments)
        return output[:, : q.shape[1], : v.shape[1]], normalizer[:, : q.shape[1]]

    def pull_back(self, structure: Structure, *arrays: Any) -> list[Any]:
        q, k, v, real_queries, real_keys, output, normalizer, gradient = arrays
        found = splash_gradients(
            self._kernel(structure, q, k, is_forward=False),
            *map(_padded, (q, k, v)),
            segment_ids=_segments(structure, real_queries, real_keys),
            output=_padded(output),
            logsumexp=_padded(normalizer)[..., 0],
            output_gradient=_padded(gradient),
        )
        return [each[..., : like.shape[-2], : like.shape[-1]] for each, like in zip(found, (q, k, v))]

    def _kernel(self, structure: Structure, q: Any, k: Any, *, is_forward: bool) -> Any:
        (heads, queries, _), keys = q.shape, len(k)
        shape = (_padded_length(queries), _padded_length(keys))
        if structure.behind is not None:
            mask = _LocalMask(shape, (structure.behind, structure.ahead), 0)
        else:
            mask = splash.FullMask(shape) if structure.ahead is None else _CausalMask(shape, structure.ahead)
        is_slim = q.dtype == jnp.bfloat16 and q.shape[-1] <= _LANES
        is_large = (
            is_slim
            and self.largest_block > _BLOCKS[0]
            and not any(each % self.largest_block for each in shape)
        )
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
            attn_logits_soft_cap=structure.cap,
            interpret=self.interprets,
        )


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


def _segments(structure: Structure, queries: Any, keys: Any) -> Any:
    ids = segment_ids(structure, queries, keys, (_padded_length(len(queries)), _padded_length(len(keys))))
    return ids and splash.SegmentIds(*ids)
