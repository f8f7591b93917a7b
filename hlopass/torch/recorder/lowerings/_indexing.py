"""Ops that take positions from a tensor. One that is out of range is clamped, and `_checks` reports it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from hlopass.torch.recorder.lowerings._table import Result, along, cast, is_float, lowers, promoted, widened

_COMBINING: dict[str | None, Callable[..., Any]] = {
    None: lax.scatter,
    **dict.fromkeys(["add", "mean", "sum"], lax.scatter_add),
    **dict.fromkeys(["multiply", "prod"], lax.scatter_mul),
    "amax": lax.scatter_max,
    "amin": lax.scatter_min,
}


def _narrow(positions: Array, size: int) -> Array:
    """Return positions as int32 if they fit, since accelerators are slow with 64-bit integers."""
    return cast(positions, np.dtype(np.int32 if size < 2**31 else np.int64))


def _subscript(indices: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(slice(None) if index is None else index for index in indices)


@lowers("index")
def _index(out: Result, x: Array, indices: Sequence[Any]) -> Array:
    return x.at[_subscript(indices)].get(mode="clip")


@lowers("index_put")
def _index_put(out: Result, x: Any, indices: Sequence[Any], values: Any, accumulate: bool = False) -> Any:
    places, values = x.at[_subscript(indices)], cast(values, x.dtype)
    rank = jax.eval_shape(places.get).ndim
    values = values.reshape(values.shape[max(values.ndim - rank, 0) :])
    return (places.max if x.dtype == np.bool_ else places.add)(values) if accumulate else places.set(values)


@lowers("index_select")
def _index_select(out: Result, x: Array, dim: int, index: Array) -> Array:
    x, dim = along(x, dim)
    return jnp.take(x, _narrow(index, x.shape[dim]), dim, mode="clip")


@lowers("embedding")
def _embedding(out: Result, table: Array, index: Array, *_: Any) -> Array:
    return _index_select(out, table, 0, index)


@lowers("gather")
def _gather(out: Result, x: Array, dim: int, index: Array, *, sparse_grad: bool = False) -> Array:
    (x, dim), index = along(x, dim), jnp.atleast_1d(index)
    return jnp.take_along_axis(_beside(x, index, dim), _narrow(index, x.shape[dim]), dim, mode="clip")


def _beside(x: Array, index: Array, dim: int) -> Array:
    """Return the part of an array that an index can reach along `dim`."""
    return lax.slice(x, [0] * x.ndim, [*index.shape[:dim], x.shape[dim], *index.shape[dim + 1 :]])


def _scattered(x: Array, dim: int, index: Array, source: Any, reduce: str | None) -> Array:
    """Scatter along one dimension. All others are batches, so that it can be sharded along them."""
    if x.dtype == np.bool_ and reduce:
        return _scattered(x.astype(np.int32), dim, index, cast(source, x.dtype), reduce) != 0
    source, others = cast(source, x.dtype), tuple(axis for axis in range(x.ndim) if axis != dim)
    updates = lax.slice(source, [0] * x.ndim, index.shape) if source.ndim else jnp.full(index.shape, source)
    numbers = lax.ScatterDimensionNumbers((), (dim,), (dim,), others, others)
    reached, positions = _beside(x, index, dim), _narrow(index, x.shape[dim])[..., None]
    part = _COMBINING[reduce](reached, positions, updates, numbers)
    return part if part.shape == x.shape else lax.dynamic_update_slice(x, part, [0] * x.ndim)


@lowers("scatter")
def _scatter(out: Result, x: Any, dim: int, index: Any, source: Any, *, reduce: str | None = None) -> Any:
    if not index.size:
        return x
    x, dim = along(widened(x) if reduce else x, dim)
    return _scattered(x, dim, jnp.atleast_1d(index), source, reduce)


@lowers("scatter_add")
def _scatter_add(out: Result, x: Array, dim: int, index: Array, source: Any) -> Array:
    return _scatter(out, x, dim, index, source, reduce="add")


@lowers("scatter_reduce")
def _scatter_reduce(
    out: Result, x: Array, dim: int, index: Array, source: Any, reduce: str, *, include_self: bool = True
) -> Array:
    if not include_self:
        # Any of the sources is neutral for a maximum or a minimum.
        x = _scatter(out, x, dim, index, {"sum": 0, "mean": 0, "prod": 1}.get(reduce, source))
    total = _scatter(out, x, dim, index, source, reduce=reduce)
    if reduce != "mean":
        return total
    counts = _scatter(out, jnp.full(x.shape, include_self, np.int32), dim, index, 1, reduce="add")
    counts = jnp.maximum(counts, 1).astype(total.dtype)
    return total / counts if is_float(x.dtype) else total // counts


@lowers("searchsorted")
def _search(
    out: Result, rows: Any, x: Any, *, right: bool = False, side: Any = None, sorter: Any = None, **_: Any
) -> Any:
    if not rows.shape[-1]:
        return 0
    rows, x = promoted(rows if sorter is None else jnp.take_along_axis(rows, sorter, -1), x)

    def search(row: Array, values: Any) -> Array:
        return jnp.searchsorted(row, values, side or ("right" if right else "left"), method="scan_unrolled")

    return search(rows, x) if rows.ndim == 1 else jnp.vectorize(search, signature="(n),(m)->(m)")(rows, x)


@lowers("bucketize")
def _bucketize(out: Result, x: Any, boundaries: Array, **options: Any) -> Any:
    return _search(out, boundaries, x, **options)
