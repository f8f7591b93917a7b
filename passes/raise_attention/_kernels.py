"""The JAX functions that are emitted.

They bring their operands into the kernel's order, and shard the call.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from hlopass.passes.raise_attention import _splash
from hlopass.passes.raise_attention._layouts import FEATURES, Layout, covers, cut
from hlopass.passes.raise_attention._matching import KEY_GRADIENT, OUTPUT, QUERY_GRADIENT, VALUE_GRADIENT
from hlopass.passes.raise_attention._plan import Form, Plan, Pulled, Wanted

# This says which of the kernel's operands have the groups among their dimensions.
_OPERANDS = (True, False, False, False, False)


def forward(plan: Plan, form: Form, inputs: Sequence[Any]) -> tuple[Any, Any]:
    output, normalizer = _sharded(plan, _splash.attend, _OPERANDS, (True, True))(
        *_operands(plan, form, inputs)
    )
    return output, normalizer


def backward(
    plan: Plan, form: Form, inputs: Sequence[Any], residuals: Sequence[Any], pulled: Pulled, gradient: Any
) -> Any:
    """Return the gradients of q, k and v. The first two are by the logits, and so lack the plan's scale."""
    operands = _operands(plan, form, inputs)
    gradient = _arranged(plan, gradient, pulled.layout, _order(plan, OUTPUT)).astype(operands[0].dtype)
    group_axes = tuple(itertools.chain(*(plan.mesh_axes or ())[len(plan.batch) :]))

    def pull_back(plan: Plan, *arrays: Any) -> tuple[Any, ...]:
        dq, *shared = _splash.pull_back(plan, *arrays)
        return dq, *(jax.lax.psum(each, group_axes) if group_axes else each for each in shared)

    return _sharded(plan, pull_back, (*_OPERANDS, True, True, True), _OPERANDS[:3])(
        *operands, *residuals, gradient
    )


def shaped(plan: Plan, name: str, wanted: Wanted, array: Any) -> Any:
    order, factors = _order(plan, name), cut(wanted.layout, plan.edges)
    array = array.transpose([order.index(each) if each.stride < FEATURES else len(order) for each in factors])
    # The kernel is given queries that are already scaled, so the keys' gradient has the scale in it.
    scale = wanted.scale / plan.scale if name == KEY_GRADIENT else wanted.scale
    if not math.isclose(scale, 1):
        array = array.astype(jnp.float32) * scale
    return array.astype(wanted.dtype).reshape(wanted.shape)


def _order(plan: Plan, name: str) -> Layout:
    return (
        (*plan.batch, *plan.groups, plan.queries)
        if name in (OUTPUT, QUERY_GRADIENT)
        else (*plan.batch, plan.keys)
    )


def _arranged(plan: Plan, array: Any, layout: Layout, order: Layout) -> Any:
    """Give the array one dimension for each factor of `order`, and then one for its features if it has
    any."""
    factors = cut(layout, plan.edges)
    whole = (*order, *(each for each in factors if each.stride >= FEATURES))
    places = [whole.index(each) for each in factors]
    array = array.reshape([each.size for each in factors]).transpose(np.argsort(places))
    return jax.lax.broadcast_in_dim(array, [each.size for each in whole], sorted(places))


def _operands(plan: Plan, form: Form, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Return q, k and v, and for the queries and for the keys, which are not padding."""
    orders = (_order(plan, name) for name in (OUTPUT, KEY_GRADIENT, VALUE_GRADIENT))
    q, k, v = (_arranged(plan, *each) for each in zip(inputs, form.operands, orders))
    is_narrow = q.dtype == k.dtype == v.dtype == jnp.bfloat16 and not plan.is_precise
    dtype = jnp.bfloat16 if is_narrow else jnp.float32
    is_real = {
        axis: jnp.ones([each.size for each in (*plan.batch, axis)], bool)
        for axis in (plan.queries, plan.keys)
    }
    for array, (layout, holds) in zip(inputs[3:], form.tests):
        axis = plan.queries if covers(layout, plan.queries) else plan.keys
        is_real[axis] &= (_arranged(plan, array, layout, (*plan.batch, axis)) != 0) == holds
    return (
        (q.astype(jnp.float32) * plan.scale).astype(dtype),
        k.astype(dtype),
        v.astype(dtype),
        *is_real.values(),
    )


def _sharded(
    plan: Plan, function: Callable[..., Any], inputs: Sequence[bool], outputs: Sequence[bool]
) -> Any:
    """Each device flattens its share of the batch, and of the groups, and maps `function` over the first."""
    rank, grouped = len(plan.batch), len(plan.batch) + len(plan.groups)

    def on_each_device(*arrays: Any) -> tuple[Any, ...]:
        batch, groups = arrays[0].shape[:rank], arrays[0].shape[rank:grouped]
        flat = [
            each.reshape(
                math.prod(batch), *((-1, *each.shape[grouped:]) if is_grouped else each.shape[rank:])
            )
            for each, is_grouped in zip(arrays, inputs)
        ]
        with jax.default_matmul_precision("highest" if plan.is_precise else None):
            results = jax.vmap(partial(function, plan))(*flat)
        return tuple(
            each.reshape(*batch, *((*groups, *each.shape[2:]) if is_grouped else each.shape[1:]))
            for each, is_grouped in zip(results, outputs)
        )

    if plan.mesh_axes is None:
        return on_each_device
    axes = [each or None for each in plan.mesh_axes]
    taken, given = (
        tuple(PartitionSpec(*axes[: grouped if each else rank]) for each in side)
        for side in (inputs, outputs)
    )
    return jax.shard_map(on_each_device, in_specs=taken, out_specs=given, check_vma=False)
