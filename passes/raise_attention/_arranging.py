"""JAX functions that bring the program's values into the composite's order of dimensions, and back."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hlopass.passes.raise_attention._arrangements import Form, Order, Pulled, Wanted
from hlopass.passes.raise_attention._layouts import FEATURES, Factor, Layout, covers, cut
from hlopass.passes.raise_attention._matching import KEY_GRADIENT, OUTPUT, QUERY_GRADIENT, VALUE_GRADIENT


def output_gradient(order: Order, pulled: Pulled, gradient: Any, like: Any) -> Any:
    return _arranged(order, gradient, pulled.layout, _factors_of(order, OUTPUT)).astype(like.dtype)


def shaped(order: Order, name: str, wanted: Wanted, array: Any, factor: Any = None) -> Any:
    """Return a result of the composite as the program's own matmul gave it."""
    wanted_order, factors = _factors_of(order, name), cut(wanted.layout, order.edges)
    array = array.transpose(
        [wanted_order.index(each) if each.stride < FEATURES else len(wanted_order) for each in factors]
    )
    # The kernel is given queries that are already scaled, so the keys' gradient has the scale in it.
    scale = wanted.scale / order.scale if name == KEY_GRADIENT else wanted.scale
    if not math.isclose(scale, 1):
        array = array.astype(jnp.float32) * scale
    if name == QUERY_GRADIENT:
        array = _times(array, factor)
    return array.astype(wanted.dtype).reshape(wanted.shape)


def _times(array: Any, factor: tuple[Any, int] | None) -> Any:
    return array if factor is None else array.astype(jnp.float32) * factor[0].astype(jnp.float32) ** factor[1]


def _factors_of(order: Order, name: str) -> Layout:
    return (
        (*order.batch, *order.groups, order.queries)
        if name in (OUTPUT, QUERY_GRADIENT)
        else (*order.batch, order.keys)
    )


def _arranged(order: Order, array: Any, layout: Layout, wanted: Layout) -> Any:
    """Give the array one dimension for each factor of `wanted`, and then one for its features if it has
    any."""
    factors = cut(layout, order.edges)
    whole = (*wanted, *(each for each in factors if each.stride >= FEATURES))
    places = [whole.index(each) for each in factors]
    array = array.reshape([each.size for each in factors]).transpose(np.argsort(places))
    return jax.lax.broadcast_in_dim(array, [each.size for each in whole], sorted(places))


def operands(order: Order, form: Form, inputs: Sequence[Any], factor: Any) -> tuple[Any, ...]:
    """Return q, k and v, and then a flag for each query and each key that says whether it is no padding.

    For packed sequences, a segment id stands in the place of each flag.
    """
    wanted = (_factors_of(order, name) for name in (OUTPUT, KEY_GRADIENT, VALUE_GRADIENT))
    q, k, v = (_arranged(order, *each) for each in zip(inputs, form.operands, wanted))
    is_narrow = q.dtype == k.dtype == v.dtype == jnp.bfloat16 and not order.is_precise
    dtype = jnp.bfloat16 if is_narrow else jnp.float32
    is_real = {
        axis: jnp.ones([each.size for each in (*order.batch, axis)], bool)
        for axis in (order.queries, order.keys)
    }
    for array, (layout, holds) in zip(inputs[3:], form.tests):
        axis = order.queries if covers(layout, order.queries) else order.keys
        is_real[axis] &= (_arranged(order, array, layout, (*order.batch, axis)) != 0) == holds
    return (
        _times(q.astype(jnp.float32) * order.scale, factor).astype(dtype),
        k.astype(dtype),
        v.astype(dtype),
        *(_segment_ids(order, form, inputs[-2:], is_real) if form.ids else is_real.values()),
    )


def _segment_ids(order: Order, form: Form, given: Sequence[Any], is_real: Mapping[Factor, Any]) -> list[Any]:
    """Number each id by the first key that has it, which fits in 32 bits and leaves room for padding."""
    own = tuple(each for each in order.batch if any(covers(layout, each) for layout in form.ids))
    queries, keys = (
        _arranged(order, ids, layout, (*own, axis)) for ids, layout, axis in zip(given, form.ids, is_real)
    )

    def first_key(ids: Any) -> Any:
        places = jax.lax.broadcasted_iota(jnp.int32, (*ids.shape, keys.shape[-1]), ids.ndim)
        return jnp.where(ids[..., None] == keys[..., None, :], places, keys.shape[-1]).min(-1)

    return [
        jnp.where(flags, _arranged(order, first_key(ids), (*own, axis), (*order.batch, axis)), padding)
        for ids, (axis, flags), padding in zip((queries, keys), is_real.items(), (-1, -2))
    ]
