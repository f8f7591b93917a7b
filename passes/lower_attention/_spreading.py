"""Gives each device its share of an attention's batch and heads."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Protocol

import jax
from jax.sharding import PartitionSpec

from hlopass.passes.lower_attention._structure import FORWARD, Structure

MeshAxes = tuple[tuple[str, ...], ...]
"""For each dimension of the batch and then of the groups, the axes that split it."""
# These say which operands and results have the groups among their dimensions.
_OPERANDS, _RESIDUALS, _GRADIENTS = (True, False, False, False, False), (True, True), (True, False, False)


class Kernel(Protocol):
    """Computes the two composites on one device."""

    def attend(self, structure: Structure, *arrays: Any) -> Sequence[Any]: ...

    def pull_back(self, structure: Structure, *arrays: Any) -> Sequence[Any]: ...


def have_groups(name: str) -> tuple[tuple[bool, ...], tuple[bool, ...]]:
    """Say for each operand and each result of the composite `name` whether it has the groups."""
    return (_OPERANDS, _RESIDUALS) if name == FORWARD else ((*_OPERANDS, *_RESIDUALS, True), _GRADIENTS)


def spread(kernel: Kernel, name: str, structure: Structure, axes: MeshAxes | None, *arrays: Any) -> Any:
    """Compute the composite `name`, under `shard_map` if there are `axes`."""
    rank = arrays[1].ndim - 2
    group_axes = tuple(itertools.chain(*(axes or ())[rank:]))

    def on_each_device(*arrays: Any) -> tuple[Any, ...]:
        with jax.default_matmul_precision(structure.precision):
            if name == FORWARD:
                return tuple(kernel.attend(structure, *arrays))
            dq, *shared = kernel.pull_back(structure, *arrays)
        return dq, *(jax.lax.psum(each, group_axes) if group_axes else each for each in shared)

    if axes is None:
        return on_each_device(*arrays)
    taken, given = (
        tuple(
            PartitionSpec(*(each or None for each in (axes if has_groups else axes[:rank])))
            for has_groups in side
        )
        for side in have_groups(name)
    )
    return jax.shard_map(on_each_device, in_specs=taken, out_specs=given, check_vma=False)(*arrays)
