"""Splits a ragged dot's rows over the devices, and sends each to the device that has its expert.

The devices along the experts' axes are a *team*. A team has all experts, and one block of the sorted rows.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from hlopass.passes.lower_ragged_dots._form import Axes, Form


def spread(form: Form, axes: Axes | None, left: Any, right: Any, sizes: Any) -> Any:
    left, right, is_product = left.transpose(form.left), right.transpose(form.right), right.ndim == 3
    ends = jnp.cumsum(sizes, dtype=jnp.int32)
    if axes is None:
        return _multiply(form, len(left), left, right, ends)
    mesh, count = jax.sharding.get_abstract_mesh().shape, len(left)
    more = ((0, -count % math.prod(mesh.values())), (0, 0))
    by_row, by_expert = PartitionSpec((*axes.others, *axes.experts)), PartitionSpec(axes.experts or None)
    result = jax.shard_map(
        partial(_on_each_device, form, axes),
        in_specs=(by_row, by_expert if is_product else by_row, PartitionSpec()),
        out_specs=by_row if is_product else by_expert,
        check_vma=False,
    )(jnp.pad(left, more), right if is_product else jnp.pad(right, more), ends)
    return result[:count] if is_product else result


def _on_each_device(form: Form, axes: Axes, left: Any, right: Any, ends: Any) -> Any:
    share, is_product = len(left), right.ndim == 3
    block = share * (lax.axis_size(axes.experts) if axes.experts else 1)
    ends = jnp.clip(ends - block * (lax.axis_index(axes.others) if axes.others else 0), 0, block)
    if axes.experts:
        route = _Route(form.platform, axes.experts, share, ends)
        result = _multiply(
            form, share, route.there(left), right if is_product else route.there(right), route.own_ends
        )
        result = route.back(result) if is_product else result
    else:
        result = _multiply(form, share, left, right, ends)
    return result if is_product or not axes.others else lax.psum(result, axes.others)


def _multiply(form: Form, expected_rows: int, left: Any, right: Any, ends: Any) -> Any:
    with jax.default_matmul_precision(form.precision):
        if form.platform != "tpu":
            from hlopass.passes.lower_ragged_dots._triton import GroupedMatmul

            kernel = GroupedMatmul(form.dtype, expected_rows, interprets=form.platform == "cpu")
            return (kernel.product if right.ndim == 3 else kernel.gradient)(left, right, ends)
        sizes = jnp.diff(ends, prepend=0)
        if right.ndim == 3:
            return lax.ragged_dot(left, right, sizes, preferred_element_type=form.dtype)
        over_rows = lax.RaggedDotDimensionNumbers((((0,), (0,)), ((), ())), [0], [])
        return lax.ragged_dot_general(left, right, sizes, over_rows, preferred_element_type=form.dtype)


class _Route:
    """Within a team, each device holds an even share of the rows, and its experts want a run of any length.

    So that none is ever dropped, a device has room to receive them all.
    """

    def __init__(self, platform: str, axes: tuple[str, ...], share: int, ends: Any) -> None:
        self._platform, self._axes, self._share, self._team = platform, axes, share, lax.axis_size(axes)
        self._own, by_owner = lax.axis_index(axes), ends.reshape(self._team, -1)
        held, wanted = share * jnp.arange(self._team)[:, None], jnp.pad(by_owner[:-1, -1], (1, 0))
        # These tables have a row for each holder, and a column for each owner.
        first = jnp.maximum(held, wanted)
        self._counts = jnp.maximum(0, jnp.minimum(held + share, by_owner[:, -1]) - first)
        self._at_holder, self._at_owner = (
            jnp.where(self._counts > 0, first - each, 0) for each in (held, wanted)
        )
        self.own_ends = by_owner[self._own] - wanted[self._own]

    def there(self, rows: Any) -> Any:
        return self._exchange(rows, self._team * self._share, self._at_holder, self._at_owner, self._counts)

    def back(self, rows: Any) -> Any:
        return self._exchange(rows, self._share, self._at_owner.T, self._at_holder.T, self._counts.T)

    def _exchange(self, rows: Any, room: int, sources: Any, places: Any, counts: Any) -> Any:
        """The tables have a row for each sender, and a column for each receiver."""
        exchange = _by_gathering if self._platform == "cpu" else lax.ragged_all_to_all
        tables = (sources[self._own], counts[self._own], places[self._own], counts[:, self._own])
        return exchange(rows, jnp.zeros((room, rows.shape[1]), rows.dtype), *tables, axis_name=self._axes)


def _by_gathering(
    rows: Any, output: Any, sources: Any, _: Any, places: Any, counts: Any, *, axis_name: Any
) -> Any:
    """Do as `lax.ragged_all_to_all` does, which XLA lacks for a CPU."""
    sources, places = (lax.all_to_all(each, axis_name, 0, 0, tiled=True) for each in (sources, places))
    offsets = jnp.arange(len(output))[:, None] - places
    is_from = (offsets >= 0) & (offsets < counts)
    senders = is_from.argmax(1)
    taken = lax.all_gather(rows, axis_name)[senders, jnp.where(is_from, offsets + sources, 0).sum(1)]
    return jnp.where(is_from.any(1, keepdims=True), taken, output)
