"""Convolutions, pools and resampling, over any number of dimensions."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlopass.torch.recorder.lowerings._table import Result, cast, is_float, lowers, precision_for, widened

Sizes = Sequence[int]


def _for_each(sizes: Sizes | int, rank: int) -> list[int]:
    listed = [sizes] if isinstance(sizes, int) else list(sizes)
    return listed * rank if len(listed) == 1 else listed


@lowers("convolution")
def _convolution(out: Result, x: Array, weight: Array, bias: Any, *settings: Any) -> Array:
    rank, is_transposed, groups = x.ndim - 2, settings[3], settings[5]
    stride, padding, dilation, extra = (_for_each(settings[place], rank) for place in (0, 1, 2, 4))
    convolve = functools.partial(
        lax.conv_general_dilated,
        rhs_dilation=dilation,
        feature_group_count=groups,
        precision=precision_for(x, is_convolution=True),
    )
    if is_transposed:
        window = weight.shape[2:]
        by_group = weight.reshape(groups, -1, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(by_group.reshape(out.shape[1], -1, *window), range(2, x.ndim))
        edges = [step * (size - 1) - pad for step, size, pad in zip(dilation, window, padding)]
        result = convolve(
            x, weight, [1] * rank, [(edge, edge + more) for edge, more in zip(edges, extra)], stride
        )
    else:
        result = convolve(x, weight, stride, [(pad, pad) for pad in padding])
    return result if bias is None else result + cast(bias, result.dtype).reshape(-1, *[1] * rank)


class _Pool(NamedTuple):
    """The windows over an array's last dimensions, as `lax.reduce_window` takes them."""

    sizes: list[int]
    strides: list[int]
    padding: list[tuple[int, int]]
    base_dilation: None
    dilation: list[int]

    @staticmethod
    def of(
        out: Result, x: Array, rank: int, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes
    ) -> _Pool:
        """Return PyTorch's windows. The padding at the end gives their number, in either rounding mode."""
        whole = x.ndim - rank
        sizes, strides, gaps = (
            [1] * whole + _for_each(setting, rank) for setting in (size, stride or size, dilation)
        )
        before = [0] * whole + _for_each(padding, rank)
        dimensions = zip(out.shape, strides, sizes, gaps, x.shape, before)
        after = [
            max((count - 1) * step + (extent - 1) * gap + 1 - length - start, 0)
            for count, step, extent, gap, length, start in dimensions
        ]
        return _Pool(sizes, strides, list(zip(before, after)), None, gaps)


def _average_pool(
    rank: int,
    out: Result,
    x: Array,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    counts_padding: bool = True,
    divisor: int | None = None,
) -> Array:
    pool, x, counts = _Pool.of(out, x, rank, size, stride, padding, [1]), widened(x), np.ones((), int)
    for dim in range(-rank, 0):
        pad = pool.padding[dim][0]
        starts = np.arange(out.shape[dim]) * pool.strides[dim] - pad
        ends = np.clip(
            [starts, starts + pool.sizes[dim]], -pad * counts_padding, x.shape[dim] + pad * counts_padding
        )
        counts = np.multiply.outer(counts, ends[1] - ends[0])
    total = lax.reduce_window(x, np.zeros((), x.dtype), lax.add, *pool)
    by = cast(divisor or (counts if np.ptp(counts) else counts.flat[0]), x.dtype)
    return total / by if is_float(x.dtype) else lax.div(total, jnp.broadcast_to(by, total.shape))


def _before_any(dtype: Any) -> tuple[Any, Any]:
    """Return the value and the position that a search for the maximum starts from."""
    return np.array(-np.inf if is_float(dtype) else np.iinfo(dtype).min, dtype), np.int32(2**31 - 1)


def _flat_positions(x: Array, rank: int) -> Array:
    return jnp.broadcast_to(lax.iota(np.int32, math.prod(x.shape[-rank:])).reshape(x.shape[-rank:]), x.shape)


def _greater(left: Sequence[Any], right: Sequence[Any]) -> tuple[Any, ...]:
    """Choose between two values, each with its position. The first maximum wins, or the last NaN."""
    (a, i), (b, j) = left, right
    keeps_left = jnp.where(b != b, (a != a) & (i > j), (a != a) | (a > b) | ((a == b) & (i < j)))
    return tuple(lax.select(keeps_left, *pair) for pair in zip(left, right))


def _max_pool(
    rank: int,
    out: Result,
    x: Array,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Any:
    pool, start = _Pool.of(out, x, rank, size, stride, padding, dilation), _before_any(x.dtype)
    positions = lax.reduce_window((x, _flat_positions(x, rank)), start, _greater, *pool)[1]
    # The values are computed apart, so that inference does not pay for the positions.
    return lax.reduce_window(x, start[0], lax.max, *pool), positions


def _adaptive_windows(x: Array, dim: int, count: int) -> tuple[Any, Any]:
    """Return the windows along a dimension, in a new last one, and which of their places are real.

    A window that is shorter than the longest repeats its last element.
    """
    size, numbers = x.shape[dim], np.arange(count)
    if size % count == 0:
        windows = x.reshape(*x.shape[:dim], count, -1, *x.shape[dim + 1 :])
        is_real = np.ones((1, size // count), bool)
    else:
        starts, ends = (numbers * size // count)[:, None], -(-(numbers + 1) * size // count)[:, None]
        places = starts + np.arange((ends - starts).max())
        windows, is_real = jnp.take(x, np.minimum(places, ends - 1), dim, mode="clip"), places < ends
    return jnp.moveaxis(windows, dim + 1, -1), np.expand_dims(is_real, tuple(range(1, x.ndim - dim)))


@lowers("_adaptive_avg_pool2d _adaptive_avg_pool3d")
def _adaptive_average(out: Result, x: Array, sizes: Sizes) -> Array:
    x = widened(x)
    for dim in range(x.ndim - len(sizes), x.ndim):
        windows, is_real = _adaptive_windows(x, dim, out.shape[dim])
        x = jnp.where(is_real, windows, 0).sum(-1) / cast(is_real.sum(-1), x.dtype)
    return x


@lowers("adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_maximum(out: Result, x: Array, sizes: Sizes) -> Any:
    pair, start = (x, _flat_positions(x, len(sizes))), _before_any(x.dtype)
    for dim in range(x.ndim - len(sizes), x.ndim):
        windows = tuple(_adaptive_windows(array, dim, out.shape[dim])[0] for array in pair)
        pair = lax.reduce(windows, start, _greater, [x.ndim])
    return pair


def _triangle(distances: Any) -> Any:
    return np.maximum(1 - distances, 0)


def _cubic(distances: Any) -> Any:
    """Return Keys' kernel, with the parameter -0.5."""
    near, far = np.polyval([1.5, -2.5, 0, 1], distances), np.polyval([-0.5, 2.5, -4, 2], distances)
    return np.select([distances < 1, distances < 2], [near, far])


def _antialiased(
    kernel: Callable[[Any], Any], out: Result, x: Any, _: Sizes, aligns_corners: bool, *factors: float | None
) -> Any:
    """Resample by weighted means, with a kernel that is widened as much as the picture shrinks."""
    if not is_float(x.dtype):
        raise NotImplementedError("it takes only floats")
    x = widened(x)
    for dim, factor in zip((2, 3), (*factors, None, None)):
        old, new = x.shape[dim], out.shape[dim]
        step = (new > 1) * (old - 1) / max(new - 1, 1) if aligns_corners else 1 / (factor or new / old)
        weights = kernel(abs(np.arange(old)[:, None] + 0.5 - step * (np.arange(new) + 0.5)) / max(step, 1))
        means = jnp.tensordot(x, cast(weights / weights.sum(0), x.dtype), (dim, 0), precision="highest")
        x = x if old == new else jnp.moveaxis(means, -1, dim)
    return x


lowers("_upsample_bilinear2d_aa")(functools.partial(_antialiased, _triangle))
lowers("_upsample_bicubic2d_aa")(functools.partial(_antialiased, _cubic))
for _rank in (2, 3):
    lowers(f"avg_pool{_rank}d")(functools.partial(_average_pool, _rank))
    lowers(f"max_pool{_rank}d_with_indices")(functools.partial(_max_pool, _rank))
