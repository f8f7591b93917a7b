"""JAX functions that bring the program's values into the composite's order of dimensions, and back."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from hlopass.passes.raise_attention._arrangements import Form, Order, Placed, Wanted
from hlopass.passes.raise_attention._layouts import FEATURES, Factor, Layout, covers, cut
from hlopass.passes.raise_attention._matching import KEY_GRADIENT, OUTPUT, QUERY_GRADIENT, VALUE_GRADIENT


def output_gradient(order: Order, pulled: Placed, gradient: Any, like: Any) -> Any:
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


def gradients(order: Order, wanted: list[tuple[str, Wanted]], arrays: dict[str, Any], factor: Any) -> Any:
    """Shape them all in one function, since each function that is emitted costs a trace."""
    return [shaped(order, name, each, arrays[name], factor) for name, each in wanted]


def term_operand(order: Order, placed: Placed, array: Any) -> Any:
    """Return a mask or a bias with the scores' dimensions, which have the size 1 where it does not vary."""
    own = cut(placed.layout, order.edges)
    if placed.holds is not None:
        array = (array != 0) == placed.holds
    elif placed.scale != 1:
        array = array.astype(jnp.float32) * placed.scale
    array = _arranged(order, array, placed.layout, tuple(each for each in order.scores if each in own))
    return array.reshape([each.size if each in own else 1 for each in order.scores])


def shaped_as_scores(order: Order, wanted: Wanted, array: Any) -> Any:
    """Return the gradient of a bias or of a sink as the program gave it."""
    own = cut(wanted.layout, order.edges)
    present = [each for each in order.scores if each in own]
    array = array.reshape([each.size for each in present]).transpose([present.index(each) for each in own])
    return (array * wanted.scale).astype(wanted.dtype).reshape(wanted.shape)


def with_sink(order: Order, placed: Placed, sink: Any, output: Any, normalizer: Any) -> Any:
    return _scaled_by_row(output, jax.nn.sigmoid(_lead(order, placed, sink, normalizer)))


def through_sink(order: Order, placed: Placed, sink: Any, *arrays: Any) -> tuple[Any, Any, Any]:
    """Return the output and the gradient to give to a kernel that knows of no sink, and the sink's gradient.

    The keys keep the share `c` of each row. The logits' gradient `c P (G - dO·O)` is then the kernel's own
    `P (G - dO·O)`, for a gradient that is scaled by `c` and the output that the program gives.
    """
    output, normalizer, gradient = arrays
    lead = _lead(order, placed, sink, normalizer)
    output, scaled = (_scaled_by_row(each, jax.nn.sigmoid(lead)) for each in (output, gradient))
    return output, scaled, -jax.nn.sigmoid(-lead) * (gradient.astype(jnp.float32) * output).sum(-1)


def _lead(order: Order, placed: Placed, sink: Any, normalizer: Any) -> Any:
    return normalizer - _arranged(order, sink, placed.layout, _factors_of(order, OUTPUT)).astype(jnp.float32)


def _scaled_by_row(array: Any, shares: Any) -> Any:
    return (array * shares[..., None]).astype(array.dtype)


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
    is_narrow = q.dtype == k.dtype == v.dtype and q.dtype.name in order.narrow_dtypes and not order.is_precise
    dtype = q.dtype if is_narrow else jnp.float32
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
