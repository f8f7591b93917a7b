"""Copies arrays to the host, whole or as the parts that fall to this process, and leaves them as they are."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from hlopass.compat import xla
from hlopass.compat.tracing import x64_enabled
from hlopass.errors import HlopassError
from hlopass.ir import Array
from hlopass.runtime.devices._unread import Unread
from hlopass.sharding import from_jax


def to_host(arrays: Sequence[Any]) -> list[Array]:
    """Return whole arrays, gathered from the other processes where they hold parts."""
    try:
        with x64_enabled(True):
            return list(map(_whole, arrays))
    except xla.XlaError as error:
        raise HlopassError(f"the program failed: {error}") from None


def is_readable_here(array: Any) -> bool:
    """Whether this process can read all of an array without the others."""
    if isinstance(array, np.ndarray | Unread):
        return True
    return bool(array.is_fully_addressable or array.is_fully_replicated)


def _whole(array: Any) -> Array:
    if isinstance(array, np.ndarray):
        return array
    if isinstance(array, Unread):
        return array.read()
    if getattr(getattr(xla.sharding_of(array), "spec", None), "unreduced", None):
        return _summed(array)
    return np.asarray(array if is_readable_here(array) else xla.replicated(array))


def _summed(array: jax.Array) -> Array:
    """Add up the partial results that the devices hold, which JAX does not do when it reads an array."""
    if not xla.sharding_of(array).is_fully_addressable:
        raise HlopassError("a result that is unreduced across processes cannot be gathered")
    sharding = from_jax(xla.sharding_of(array), array.ndim)
    slices = sharding.device_slices(array.shape)
    terms = dict(zip(slices, sharding.mesh.coordinates(sharding.unreduced)))
    total, added = np.zeros(array.shape, array.dtype), set()
    for device, part in xla.parts_by_device(array).items():
        if (term := (terms[device], str(slices[device]))) not in added:  # Replicas hold the same term.
            added.add(term)
            total[slices[device]] += np.asarray(part)
    return total


def own_shards(array: Any, row: int | None, *, is_first: bool) -> Iterator[tuple[tuple[int, ...], Array]]:
    """Yield parts of an array, or of one row of it, each with the index of its first element.

    The processes of a job together yield each element once. An array that each can read whole is one part,
    which falls to the one that `is_first`.
    """
    shape = array.shape if row is None else array.shape[1:]
    if not is_readable_here(array):
        yield from _copies([shard for shard in array.addressable_shards if not shard.replica_id], row)
    elif is_first:
        yield (0,) * len(shape), _assembled(array, row, shape)


def _assembled(array: Any, row: int | None, shape: tuple[int, ...]) -> Array:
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


def _copies(shards: list[jax.Shard], row: int | None) -> Iterator[tuple[tuple[int, ...], Array]]:
    for shard in shards:
        start, data = tuple(span.start or 0 for span in shard.index), shard.data
        if row is None:
            # JAX keeps the host's copy for as long as the array that was read, so a new array is read.
            twin = jax.make_array_from_single_device_arrays(data.shape, data.sharding, [data])
            yield start, np.asarray(twin)
        elif 0 <= row - start[0] < data.shape[0]:
            with x64_enabled(True):
                layer = jax.lax.dynamic_index_in_dim(data, row - start[0], keepdims=False)
            yield start[1:], np.asarray(layer)
