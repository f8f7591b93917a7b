"""Copies this process's share of an array to the host, and leaves the array as it is."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from hlopass.compat.tracing import x64_enabled
from hlopass.ir import Array
from hlopass.runtime.devices._processes import is_readable_here, to_host


def own_shards(array: Any, row: int | None, *, is_first: bool) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Yield parts of an array, or of one row of it, each with the index of its first element.

    The processes of a job together yield each element once. An array that each can read whole is one part,
    which falls to the one that `is_first`.
    """
    shape = array.shape if row is None else array.shape[1:]
    if not is_readable_here(array):
        yield from _copies([shard for shard in array.addressable_shards if not shard.replica_id], row)
    elif is_first:
        yield (0,) * len(shape), _whole(array, row, shape)


def _whole(array: Any, row: int | None, shape: tuple[int, ...]) -> Array:
    if not isinstance(array, jax.Array) or getattr(getattr(array.sharding, "spec", None), "unreduced", None):
        [whole] = to_host([array])
        return whole if row is None else whole[row, ...]
    whole = np.empty(shape, array.dtype)
    distinct = {str(shard.index): shard for shard in array.addressable_shards}
    for start, part in _copies(list(distinct.values()), row):
        if part.shape == shape:
            return part
        whole[*(slice(first, first + size) for first, size in zip(start, part.shape))] = part
    return whole


def _copies(shards: list[Any], row: int | None) -> Iterator[tuple[tuple[int, ...], Array]]:
    for shard in shards:
        start, data = tuple(span.start or 0 for span in shard.index), shard.data
        if row is None:
            # JAX keeps the host's copy for as long as the array that was read, so a new array is read.
            yield (
                start,
                np.asarray(jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data])),
            )
        elif 0 <= row - start[0] < data.shape[0]:
            with x64_enabled(True):
                layer = jax.lax.dynamic_index_in_dim(data, row - start[0], keepdims=False)
            yield start[1:], np.asarray(layer)
