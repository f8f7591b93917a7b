"""Splits a ragged dot's rows over the devices, and sends each to the device that has its expert.

The devices along the experts' axes are a *team*. A team has all experts, and one block of the sorted rows.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import PartitionSpec

from hlopass.passes.lower_ragged_dots._forms import Axes, RaggedDot
from hlopass.passes.lower_ragged_dots._grouped_matmul import GroupedMatmul

# In one round, a device takes this many times the rows that it would get if the routing were even.
_ROOM = 2


def spread(dot: RaggedDot, axes: Axes | None, left: Array, right: Array, sizes: Array) -> Array:
    left, right, is_product = left.transpose(dot.left), right.transpose(dot.right), right.ndim == 3
    ends = jnp.cumsum(sizes, dtype=jnp.int32)
    if axes is None:
        return _multiply(dot, len(left), left, right, ends)
    mesh, count = jax.sharding.get_abstract_mesh().shape, len(left)
    more = ((0, -count % math.prod(mesh.values())), (0, 0))
    by_row, by_expert = PartitionSpec((*axes.others, *axes.experts)), PartitionSpec(axes.experts or None)
    result = jax.shard_map(
        partial(_on_each_device, dot, axes),
        in_specs=(by_row, by_expert if is_product else by_row, PartitionSpec()),
        out_specs=by_row if is_product else by_expert,
        check_vma=False,
    )(jnp.pad(left, more), right if is_product else jnp.pad(right, more), ends)
    return result[:count] if is_product else result


def _on_each_device(dot: RaggedDot, axes: Axes, left: Array, right: Array, ends: Array) -> Array:
    share, is_product = len(left), right.ndim == 3
    block = share * (lax.axis_size(axes.experts) if axes.experts else 1)
    ends = jnp.clip(ends - block * (lax.axis_index(axes.others) if axes.others else 0), 0, block)
    if axes.experts:
        result = _in_rounds(dot, axes.experts, left, right, ends)
    else:
        result = _multiply(dot, share, left, right, ends)
    return result if is_product or not axes.others else lax.psum(result, axes.others)


def _in_rounds(dot: RaggedDot, axes: tuple[str, ...], left: Array, right: Array, ends: Array) -> Array:
    """Send rows to their experts and multiply them, in as many rounds as it takes. One nearly always does."""
    share, is_product, by_owner = len(left), right.ndim == 3, ends.reshape(lax.axis_size(axes), -1)
    room, starts = _ROOM * share, jnp.pad(by_owner[:-1, -1], (1, 0))

    def one_round(number: Array, result: Array) -> Array:
        first = starts + number * room
        route = _Route(dot.platform, axes, share, first, jnp.clip(by_owner - first[:, None], 0, room))
        part = _multiply(
            dot, share, route.there(left), right if is_product else route.there(right), route.own_ends
        )
        return route.back(part, result) if is_product else result + part

    shape = (share, right.shape[2]) if is_product else (by_owner.shape[1], left.shape[1], right.shape[1])
    rounds = lax.div((by_owner[:, -1] - starts).max() + room - 1, room)
    return set_xla_metadata(
        lax.fori_loop(0, rounds, one_round, jnp.zeros(shape, dot.dtype)), expected_trips=1
    )


def _multiply(dot: RaggedDot, expected_rows: int, left: Array, right: Array, ends: Array) -> Array:
    with jax.default_matmul_precision(dot.precision):
        if dot.form.rows:
            matmul = GroupedMatmul(dot, len(left), expected_rows, ends)
            return (matmul.product if right.ndim == 3 else matmul.gradient)(left, right)
        sizes = jnp.diff(ends, prepend=0)
        if right.ndim == 3:
            return lax.ragged_dot(left, right, sizes, preferred_element_type=dot.dtype)
        over_rows = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
        return lax.ragged_dot_general(left, right, sizes, over_rows, preferred_element_type=dot.dtype)


class _Route:
    """In one round, each *owner* of experts gets a run of rows from the devices that are their *holders*."""

    def __init__(self, platform: str, axes: tuple[str, ...], share: int, starts: Array, ends: Array) -> None:
        """`starts` says where each owner's run starts, and `ends` where its groups end within that run."""
        self._platform, self._axes, self._share, self._own = platform, axes, share, lax.axis_index(axes)
        held = share * jnp.arange(len(starts), dtype=jnp.int32)[:, None]
        # These tables have a row for each holder, and a column for each owner.
        first = jnp.maximum(held, starts)
        self._counts = jnp.maximum(0, jnp.minimum(held + share, starts + ends[:, -1]) - first)
        self._at_holder, self._at_owner = (
            jnp.where(self._counts > 0, first - origin, 0) for origin in (held, starts)
        )
        self.own_ends = ends[self._own]

    def there(self, rows: Array) -> Array:
        room = jnp.zeros((_ROOM * self._share, rows.shape[1]), rows.dtype)
        return self._exchange(rows, room, self._at_holder, self._at_owner, self._counts)

    def back(self, rows: Array, output: Array) -> Array:
        return self._exchange(rows, output, self._at_owner.T, self._at_holder.T, self._counts.T)

    def _exchange(self, rows: Array, output: Array, sources: Array, places: Array, counts: Array) -> Array:
        """The tables have a row for each sender, and a column for each receiver."""
        exchange = _by_gathering if self._platform == "cpu" else lax.ragged_all_to_all
        tables = (sources[self._own], counts[self._own], places[self._own], counts[:, self._own])
        return exchange(rows, output, *tables, axis_name=self._axes)


def _by_gathering(
    rows: Array,
    output: Array,
    sources: Array,
    _: Array,
    places: Array,
    counts: Array,
    *,
    axis_name: Sequence[str],
) -> Array:
    """Do as `lax.ragged_all_to_all` does, which XLA lacks for a CPU."""
    sources, places = (lax.all_to_all(table, axis_name, 0, 0, tiled=True) for table in (sources, places))
    offsets = jnp.arange(len(output))[:, None] - places
    is_from = (offsets >= 0) & (offsets < counts)
    senders = is_from.argmax(1)
    taken = lax.all_gather(rows, axis_name)[senders, jnp.where(is_from, offsets + sources, 0).sum(1)]
    return jnp.where(is_from.any(1, keepdims=True), taken, output)
