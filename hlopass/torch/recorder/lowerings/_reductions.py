"""Ops over whole dimensions. Narrow floats are accumulated in float32."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlopass.torch.recorder.lowerings._table import Result, along, cast, lower_each, lowers, wide, widened

Dims = int | Sequence[int] | None
Reducer = Callable[..., Any]


def _axes(x: Array, dims: Dims) -> tuple[int, ...]:
    """Return the dimensions to reduce, counted from 0. No dimension stands for all."""
    listed = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return tuple(axis % x.ndim for axis in listed) if x.ndim else ()


def _accumulated(out: Result, x: Array) -> Array:
    """Convert to the result's dtype and then widen, as PyTorch does. So a sum of booleans counts."""
    return cast(cast(x, out.dtype), wide(out.dtype))


def _reducing(
    function: Reducer, out: Result, x: Array, dims: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Array:
    return function(x := _accumulated(out, x), _axes(x, dims), dtype=x.dtype)


def _testing(function: Reducer, out: Result, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return function(cast(x, np.dtype(bool)), () if dims == [] else _axes(x, dims))


def _position_of(function: Reducer, out: Result, x: Array, dim: Any = None, keepdim: bool = False) -> Array:
    return function(x) if dim is None else function(*along(x, dim))


def _extreme(function: Reducer, out: Result, x: Array, dims: Dims = None, keepdim: bool = False) -> Array:
    return function(x, _axes(x, dims))


lower_each({"mean": jnp.mean, "prod": jnp.prod, "sum": jnp.sum}, _reducing)
lower_each({"all _is_all_true": jnp.all, "any _is_any_true": jnp.any}, _testing)
lower_each({"argmax": jnp.argmax, "argmin": jnp.argmin}, _position_of)
lower_each({"amax max.default": jnp.max, "amin min.default": jnp.min}, _extreme)
lower_each(
    {
        "max.dim": lambda out, x, dim, keepdim=False: (jnp.max(*along(x, dim)), jnp.argmax(*along(x, dim))),
        "min.dim": lambda out, x, dim, keepdim=False: (jnp.min(*along(x, dim)), jnp.argmin(*along(x, dim))),
    }
)
lower_each(
    {"cumprod": lax.cumprod, "cumsum": lax.cumsum, "logcumsumexp _logcumsumexp": lax.cumlogsumexp},
    lambda scan, out, x, dim, dtype=None: scan(*along(_accumulated(out, x), dim)),
)


def _running_extreme(scan: Reducer, out: Result, x: Array, dim: int) -> Any:
    x, dim = along(x, dim)
    extremes = scan(x, dim)
    positions = jnp.where((x == extremes) | (x != x), lax.broadcasted_iota(np.int32, x.shape, dim), 0)
    return extremes, lax.cummax(positions, dim)


lower_each({"cummax": lax.cummax, "cummin": lax.cummin}, _running_extreme)


@lowers("var")
def _variance(
    out: Result, x: Array, dims: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> Array:
    x, axes = widened(x), _axes(x, dims)
    centred = x - x.mean(axes, keepdims=True)
    count = math.prod(x.shape[axis] for axis in axes) - (1 if correction is None else correction)
    return (centred * centred.conj()).real.sum(axes) / max(count, 0)


@lowers("sort")
def _sort(out: Result, x: Array, dim: int = -1, descending: bool = False, *, stable: Any = None) -> Any:
    x, dim = along(x, dim)
    pairs = (x, lax.broadcasted_iota(np.int32, x.shape, dim))
    # Reversing before and after keeps equal elements in their order, and puts NaNs first.
    turned = (lambda arrays: [jnp.flip(array, dim) for array in arrays]) if descending else list
    return turned(lax.sort(turned(pairs), dim, is_stable=True))


@lowers("topk")
def _top(out: Result, x: Any, count: int, dim: int = -1, largest: bool = True, is_sorted: bool = True) -> Any:
    pair = _sort(out, x, dim, largest)
    return [lax.slice_in_dim(ordered, 0, count, axis=dim % ordered.ndim) for ordered in pair]


@lowers("_softmax")
def _softmax(out: Result, x: Array, dim: int, half_to_float: bool) -> Array:
    x, dim = along(widened(x), dim)
    exponentials = jnp.exp(x - x.max(dim, keepdims=True))
    return exponentials / exponentials.sum(dim, keepdims=True)
