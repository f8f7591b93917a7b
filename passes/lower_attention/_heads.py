"""Runs a kernel for each head of keys, on the device that has it, and gives empty rows their meaning."""

from __future__ import annotations

import itertools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from hlopass.passes.lower_attention._structure import FORWARD, EmptyRows, Structure

MeshAxes = tuple[tuple[str, ...], ...]
"""For each dimension of the batch and then of the groups, the axes that split it."""
# These say which operands and results have the groups among their dimensions.
_OPERANDS, _RESIDUALS, _GRADIENTS = (True, False, False, False, False), (True, True), (True, False, False)
# A kernel gives a row without keys a log-sum-exp near the lowest float.
_EMPTY_BELOW = -1e30
_ROWS_AT_ONCE = 128


def for_each_head(kernel: Any, name: str, structure: Structure, axes: MeshAxes | None, *arrays: Any) -> Any:
    """Compute the composite `name`. Each device flattens its share of the batch, and of the groups."""
    rank, grouped = arrays[1].ndim - 2, arrays[0].ndim - 2
    inputs, outputs = (
        (_OPERANDS, _RESIDUALS) if name == FORWARD else ((*_OPERANDS, *_RESIDUALS, True), _GRADIENTS)
    )
    group_axes = tuple(itertools.chain(*(axes or ())[rank:]))

    def one_head(*arrays: Any) -> tuple[Any, ...]:
        if name == FORWARD:
            return _attend(kernel, structure, *arrays)
        dq, *shared = _pull_back(kernel, structure, *arrays)
        return dq, *(jax.lax.psum(each, group_axes) if group_axes else each for each in shared)

    def on_each_device(*arrays: Any) -> tuple[Any, ...]:
        batch, groups = arrays[0].shape[:rank], arrays[0].shape[rank:grouped]
        flat = [
            each.reshape(
                math.prod(batch), *((-1, *each.shape[grouped:]) if is_grouped else each.shape[rank:])
            )
            for each, is_grouped in zip(arrays, inputs)
        ]
        with jax.default_matmul_precision(structure.precision):
            results = jax.vmap(one_head)(*flat)
        return tuple(
            each.reshape(*batch, *((*groups, *each.shape[2:]) if is_grouped else each.shape[1:]))
            for each, is_grouped in zip(results, outputs)
        )

    if axes is None:
        return on_each_device(*arrays)
    taken, given = (
        tuple(
            PartitionSpec(*(each or None for each in axes[: grouped if has_groups else rank]))
            for has_groups in side
        )
        for side in (inputs, outputs)
    )
    return jax.shard_map(on_each_device, in_specs=taken, out_specs=given, check_vma=False)(*arrays)


def _attend(kernel: Any, structure: Structure, q: Any, k: Any, v: Any, *real: Any) -> tuple[Any, Any]:
    """Return the output, and the log-sum-exp of each row's logits."""
    output, normalizer = kernel.attend(structure, q, k, v, *real)
    if structure.empty_rows is EmptyRows.IMPOSSIBLE:
        return output, normalizer
    fills = {EmptyRows.ZERO: 0.0, EmptyRows.NAN: math.nan, EmptyRows.GATED_NAN: math.nan}
    fill = jnp.asarray(fills.get(structure.empty_rows, v.mean(0, dtype=jnp.float32)), v.dtype)
    return jnp.where(normalizer[..., None] < _EMPTY_BELOW, fill, output), normalizer


def _pull_back(kernel: Any, structure: Structure, *arrays: Any) -> tuple[Any, ...]:
    """Return the gradients of q, k and v. The kernel sees zeros in the place of each empty row."""
    q, k, v, real_queries, real_keys, output, normalizer, gradient = arrays
    is_empty = (
        normalizer[..., None] < _EMPTY_BELOW if structure.empty_rows is not EmptyRows.IMPOSSIBLE else False
    )
    seen = [jnp.where(is_empty, 0, each) for each in (output, normalizer[..., None], gradient)]
    gradients = kernel.pull_back(structure, q, k, v, real_queries, real_keys, *seen)
    if structure.empty_rows in (EmptyRows.IMPOSSIBLE, EmptyRows.ZERO):
        return tuple(gradients)
    wide = (each.astype(jnp.float32) for each in (q, k, v, jnp.where(is_empty, gradient, 0)))
    extras = _through_empty_rows(structure, is_empty, *wide)
    return tuple((each + extra).astype(each.dtype) for each, extra in zip(gradients, extras))


def _through_empty_rows(
    structure: Structure, is_empty: Any, q: Any, k: Any, v: Any, gradient: Any
) -> tuple[Any, ...]:
    """All weights of an empty row are equal, so its share of the gradients needs no scores."""
    if structure.empty_rows is EmptyRows.NAN:
        return jnp.where(is_empty, math.nan, 0), *[jnp.where(is_empty.any(), math.nan, 0)] * 2
    if structure.empty_rows is EmptyRows.GATED_NAN:
        return 0, 0, jnp.where(is_empty.any(), math.nan, 0)
    dv, centred = gradient.sum((0, 1)) / len(v), (v - v.mean(0)) / len(v)
    if structure.empty_rows is EmptyRows.MEAN:
        return 0, 0, dv
    if structure.cap is None:
        return gradient @ (centred.T @ k), centred @ jnp.einsum("gte,gtd->ed", gradient, q), dv

    # A cap's slope does depend on the scores, so they are computed a few rows at a time.
    def step(dk: Any, rows: tuple[Any, Any]) -> tuple[Any, Any]:
        pulled = (rows[1] @ centred.T) * (1 - jnp.tanh(rows[0] @ k.T / structure.cap) ** 2)
        return dk + pulled.T @ rows[0], pulled @ k

    size = math.gcd(q.shape[1], _ROWS_AT_ONCE)
    dk, dq = jax.lax.scan(
        step, jnp.zeros_like(k), tuple(each.reshape(-1, size, each.shape[-1]) for each in (q, gradient))
    )
    return dq.reshape(q.shape), dk, dv
