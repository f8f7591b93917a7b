"""Ops that make a tensor from nothing, or that only move elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlopass.torch.recorder.lowerings._table import Result, along, cast, is_float, lower_each, lowers

_ZEROS = """
    empty empty_like empty_permuted empty_strided new_empty new_empty_strided new_zeros zero zeros zeros_like
    _efficientzerotensor
"""
lower_each(
    {
        _ZEROS: lambda out, *_, **__: 0,
        "new_ones ones ones_like": lambda out, *_, **__: 1,
        "fill full full_like": lambda out, _, value, **__: value,
        "new_full": lambda out, _, __, value, **___: value,
        "scalar_tensor": lambda out, value, **_: value,
        "alias detach expand squeeze unsqueeze view _reshape_alias _unsafe_view": lambda out, x, *_, **__: x,
        "permute": lambda out, x, dims: x.transpose(dims),
        "t": lambda out, x: x.T,
        "transpose": lambda out, x, *dims: x.swapaxes(*dims) if x.ndim else x,
        "flip": lambda out, x, dims: jnp.flip(x, dims) if x.ndim else x,
        "repeat": lambda out, x, counts: jnp.tile(x, counts),
        "select": lambda out, x, dim, index: lax.index_in_dim(x, index, dim % x.ndim),
        "view.dtype": lambda out, x, _: jnp.atleast_1d(x).view(out.dtype),
        "view_as_real": lambda out, x: jnp.stack([x.real, x.imag], -1),
        "view_as_complex": lambda out, x: lax.complex(x[..., 0], x[..., 1]),
    }
)


@lowers("arange")
def _arange(out: Result, *numbers: Any, **_: Any) -> Any:
    start, step = numbers[0] if len(numbers) > 1 else 0, numbers[2] if len(numbers) > 2 else 1
    if is_float(out.dtype) and not all(float(number).is_integer() for number in (start, step)):
        return start + step * np.arange(out.shape[0], dtype=np.float64)
    positions = lax.iota(np.int64 if is_float(out.dtype) else out.dtype, out.shape[0])
    positions = positions if step == 1 else positions * cast(step, positions.dtype)
    return positions if start == 0 else positions + cast(start, positions.dtype)


def _bounds(size: int, start: int | None, end: int | None, step: int) -> tuple[int, int, int]:
    first, last, _ = slice(start, end, step).indices(size)
    return first, max(first, last), step


@lowers("slice")
def _slice(out: Result, x: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Array:
    return lax.slice_in_dim(x, *_bounds(x.shape[dim], start, end, step), dim % x.ndim)


def _spread(part: Array, shape: Sequence[int], dim: int, start: int, step: int) -> Array:
    """Return zeros of this shape, with the part in the places of a slice."""
    if not part.size:
        return jnp.zeros(shape, part.dtype)
    padding = [(0, 0, 0)] * part.ndim
    padding[dim] = (start, shape[dim] - start - (part.shape[dim] - 1) * step - 1, step - 1)
    return lax.pad(part, cast(0, part.dtype), padding)


@lowers("slice_backward")
def _slice_backward(out: Result, part: Array, _: Any, dim: int, start: Any, end: Any, step: int) -> Array:
    size = out.shape[dim]
    if not isinstance(start, Array):
        return _spread(part, out.shape, dim, _bounds(size, start, None, step)[0], step)
    if step != 1:
        raise NotImplementedError("a step, with a start that varies")
    first = jnp.where(start < 0, jnp.maximum(start + size, 0), start).astype(np.int32)
    return lax.dynamic_update_slice_in_dim(jnp.zeros(*out), part, first, dim % part.ndim)


@lowers("select_backward")
def _select_backward(out: Result, part: Array, sizes: Any, dim: int, index: Any) -> Array:
    return _slice_backward(out, jnp.expand_dims(part, dim), sizes, dim, index, None, 1)


@lowers("slice_scatter")
def _slice_scatter(
    out: Result, x: Array, part: Array, dim: int = 0, start: Any = None, end: Any = None, step: int = 1
) -> Array:
    first, part = _bounds(x.shape[dim], start, end, step)[0], cast(part, x.dtype)
    if step == 1:
        return lax.dynamic_update_slice_in_dim(
            x, part, np.int32(first), dim % x.ndim, allow_negative_indices=False
        )
    is_new, new = (_spread(array, x.shape, dim, first, step) for array in (jnp.ones(part.shape, bool), part))
    return jnp.where(is_new, new, x)


@lowers("select_scatter")
def _select_scatter(out: Result, x: Array, part: Array, dim: int, index: int) -> Array:
    return _slice_scatter(out, x, jnp.expand_dims(part, dim), dim, index % x.shape[dim])


@lowers("cat")
def _concatenate(out: Result, parts: Sequence[Any], dim: int = 0) -> Array:
    return lax.concatenate([cast(part, out.dtype) for part in parts if part.size], dim % len(out.shape))


@lowers("constant_pad_nd")
def _pad(out: Result, x: Array, pad: Sequence[int], value: Any = 0) -> Array:
    sides = [(before, after, 0) for before, after in zip(pad[::2], pad[1::2])][::-1]
    return lax.pad(x, cast(value, x.dtype), [(0, 0, 0)] * (x.ndim - len(sides)) + sides)


@lowers("as_strided")
def _as_strided(
    out: Result, flat: Array, size: Sequence[int], stride: Sequence[int], offset: Any = None
) -> Array:
    """Pick elements by their strides. The recorder gives this op all of a memory, as a vector."""
    order = sorted(range(len(size)), key=lambda dim: -stride[dim])
    stored = [size[dim] for dim in order]
    is_packed = all(
        size[dim] == 1 or stride[dim] == math.prod(stored[at + 1 :]) for at, dim in enumerate(order)
    )
    if is_packed and math.prod(size) == flat.size:
        return flat.reshape(stored).transpose(np.argsort(order))
    steps = (lax.broadcasted_iota(np.int64, tuple(size), dim) * step for dim, step in enumerate(stride))
    return flat[sum(steps, offset or 0)]


@lowers("diagonal")
def _diagonal(out: Result, x: Array, offset: int = 0, first: int = 0, second: int = 1) -> Array:
    matrices = jnp.moveaxis(x, (first, second), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    positions = jnp.arange(min(matrices.shape[-2:]))
    return matrices[..., positions, positions]


@lowers("unfold")
def _unfold(out: Result, x: Array, dim: int, size: int, step: int) -> Array:
    x, dim = along(x, dim)
    positions = jnp.arange(0, x.shape[dim] - size + 1, step)[:, None] + jnp.arange(size)
    return jnp.moveaxis(jnp.take(x, positions, dim, mode="clip"), dim + 1, -1)
