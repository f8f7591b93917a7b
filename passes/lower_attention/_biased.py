"""What the kernels for a biased attention share: the terms' arithmetic, and the way to one head of keys.

For one head, queries are `[group, length, features]`, keys and values are `[length, features]`, and a term's
operand is `[group, queries, keys]`, where any size may be 1.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from hlopass.passes.lower_attention._spreading import MeshAxes
from hlopass.passes.lower_attention._terms import BIASED_FORWARD, Term, Terms


class HeadKernel(Protocol):
    def attend(self, terms: Terms, *arrays: Any) -> Sequence[Any]: ...

    def pull_back(self, terms: Terms, *arrays: Any) -> Sequence[Any]:
        """Return the gradients of q, k and v, and the bias's for each score if it has one."""


def logits_of(terms: Terms, scores: Any, operands: Sequence[Any]) -> Any:
    logits = scores if terms.cap is None else terms.cap * jnp.tanh(scores / terms.cap)
    for term, mask, bias, fill in terms.with_operands(operands):
        if term is Term.KEEP:
            logits = jnp.where(mask, logits, jnp.float32(fill))
        else:
            wide = bias.astype(jnp.float32)
            logits += wide if term is Term.ADD else jnp.where(mask, wide, jnp.float32(fill))
    return logits


def pulled_through(terms: Terms, pulled: Any, scores: Any, operands: Sequence[Any]) -> list[Any]:
    """Turn the logits' gradient into the scores', followed by the bias's if it has one."""
    of_bias = []
    for number, (term, mask, _, _) in reversed([*enumerate(terms.with_operands(operands))]):
        gated = pulled if mask is None else jnp.where(mask, pulled, 0)
        of_bias += [gated] * (number == terms.gradient_of)
        pulled = gated if term is Term.KEEP else pulled
    if terms.cap is not None:
        pulled *= 1 - jnp.square(jnp.tanh(scores / terms.cap))
    return [pulled, *of_bias]


def with_more_rows(array: Any, length: int) -> Any:
    """Repeat the last query of `[group, queries, ...]`, which brings in no NaN that was not there before."""
    more = 0 if array.shape[1] == 1 else length - array.shape[1]
    return jnp.pad(array, [(0, 0), (0, more), *[(0, 0)] * (array.ndim - 2)], "edge") if more else array


def spread(kernel: HeadKernel, name: str, terms: Terms, axes: MeshAxes | None, *arrays: Any) -> Any:
    """Compute the composite `name`, under `shard_map` if there are `axes`."""
    rank, grouped, summed = arrays[1].ndim - 2, arrays[0].ndim - 2, terms.summed or ()
    is_forward, by_dim = name == BIASED_FORWARD, axes or ((),) * grouped

    def total(array: Any, dims: Sequence[int]) -> Any:
        names = tuple(itertools.chain(*(by_dim[dim] for dim in dims if dim < grouped)))
        return jax.lax.psum(array, names) if names else array

    def on_each_device(*arrays: Any) -> tuple[Any, ...]:
        function = partial(_for_one_head, kernel.attend if is_forward else kernel.pull_back, terms, rank)
        for dim in reversed(range(rank)):
            function = partial(_in_turn if dim in summed else _at_once, function)
        with jax.default_matmul_precision(terms.precision):
            found = function(*arrays)
        if is_forward:
            return tuple(found)
        dq, dk, dv, *of_bias = found
        groups = range(rank, grouped)
        return dq, total(dk, groups), total(dv, groups), *(total(each, summed) for each in of_bias)

    if axes is None:
        return on_each_device(*arrays)

    def spec(shape: Sequence[int]) -> PartitionSpec:
        return PartitionSpec(*(each if each and size > 1 else None for each, size in zip(axes, shape)))

    of_queries, of_keys = spec(arrays[0].shape), spec(arrays[1].shape[:rank])
    of_bias = spec([1 if dim in summed else size for dim, size in enumerate(arrays[0].shape)])
    gradients = (of_queries, of_keys, of_keys, *[of_bias] * (terms.gradient_of is not None))
    return jax.shard_map(
        on_each_device,
        in_specs=(of_queries, of_keys, of_keys, *(spec(each.shape) for each in arrays[3:])),
        out_specs=(of_queries, of_queries) if is_forward else gradients,
        check_vma=False,
    )(*arrays)


def _at_once(function: Callable[..., Any], *arrays: Any) -> Any:
    """Map over the first dimension, which an operand that is the same for all has only once."""
    are_mapped = [len(each) == len(arrays[0]) for each in arrays]
    return jax.vmap(function, [0 if each else None for each in are_mapped])(
        *(array if is_mapped else array[0] for array, is_mapped in zip(arrays, are_mapped))
    )


def _in_turn(function: Callable[..., Any], *arrays: Any) -> Any:
    """Loop over the first dimension and add up the bias's gradient, which so never exists for all of it."""

    def at(index: Any) -> Any:
        return function(*(each[index if len(each) > 1 else 0] for each in arrays))

    def step(total: Any, index: Any) -> tuple[Any, Any]:
        *gradients, of_bias = at(index)
        return total + of_bias, gradients

    zeros = jnp.zeros_like(jax.eval_shape(at, 0)[-1])
    total, gradients = jax.lax.scan(step, zeros, jnp.arange(len(arrays[0])))
    return [*gradients, total[None]]


def _for_one_head(function: Callable[..., Any], terms: Terms, rank: int, *arrays: Any) -> list[Any]:
    """Make one dimension of the groups', which the kernel wants."""
    q, k, v, *rest = arrays
    groups = q.shape[:-2]

    def flat(array: Any) -> Any:
        own, tail = array.shape[: len(groups)], array.shape[len(groups) :]
        return (array if math.prod(own) == 1 else jnp.broadcast_to(array, groups + tail)).reshape(-1, *tail)

    found = function(terms, flat(q), k, v, *map(flat, rest))
    if len(found) == 2:  # These are the output and the log-sum-exp.
        return [each.reshape(*groups, *each.shape[1:]) for each in found]
    dq, dk, dv, *of_bias = found
    dims = [dim - rank for dim in terms.summed or () if dim >= rank]
    summed = (each.reshape(*groups, *each.shape[1:]).sum(dims, keepdims=True) for each in of_bias)
    return [dq.reshape(q.shape), dk, dv, *summed]
