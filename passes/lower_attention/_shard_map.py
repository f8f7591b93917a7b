"""Gives each device its share of an attention's batch and heads."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol

import jax
from jax import Array
from jax.sharding import PartitionSpec

from hlopass.composites import Attention


class DeviceKernel(Protocol):
    """Computes the forward composite and the backward one, on one device."""

    def attend(self, attention: Attention, *arrays: Array) -> Sequence[Array]: ...

    def pull_back(self, attention: Attention, *arrays: Array) -> Sequence[Array]: ...


def spread(
    kernel: DeviceKernel, attention: Attention, axes: Sequence[tuple[str, int]] | None, *arrays: Array
) -> Any:
    """Compute the composite, under `shard_map` if there are `axes`, each with the dimension it splits."""
    operands, results = attention.dimensions([array.shape for array in arrays])
    splits = dict(axes or ())

    def on_each_device(*arrays: Array) -> tuple[Array, ...]:
        with jax.default_matmul_precision(attention.precision):
            found = (kernel.pull_back if attention.is_backward else kernel.attend)(attention, *arrays)
        lacking = (tuple(axis for axis, dim in splits.items() if dim not in dims) for dims in results)
        return tuple(jax.lax.psum(array, over) if over else array for array, over in zip(found, lacking))

    def spec(dims: Sequence[int | None]) -> PartitionSpec:
        return PartitionSpec(*(tuple(axis for axis in splits if splits[axis] == dim) or None for dim in dims))

    if axes is None:
        return on_each_device(*arrays)
    in_specs, out_specs = (tuple(map(spec, side)) for side in (operands, results))
    return jax.shard_map(on_each_device, in_specs=in_specs, out_specs=out_specs, check_vma=False)(*arrays)
