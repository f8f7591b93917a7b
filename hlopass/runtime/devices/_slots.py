"""Puts an array where an executable expects it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np

from hlopass.compat import xla
from hlopass.compat.tracing import x64_enabled
from hlopass.compiling import Artifact, Buffer
from hlopass.errors import HlopassError
from hlopass.ir import MemoryKind, dtype_named
from hlopass.runtime._arrays import host_array
from hlopass.runtime.devices._cards import can_reach, from_card
from hlopass.runtime.devices._unread import Unread
from hlopass.sharding import Mesh, Sharding, to_gspmd, to_jax

_NOTHING = object()
# Up to so many elements, sending an array takes less time than compiling a program that fills one.
_LARGEST_SENT_FILLING = 1 << 18
_sender = functools.lru_cache(maxsize=256)(xla.sender)


class Slot:
    """An argument or a result, on real devices."""

    def __init__(
        self, label: str, buffer: Buffer, kind: str, artifact: Artifact, devices: Sequence[jax.Device]
    ) -> None:
        self._label = f"{label} ({buffer.name})" if buffer.name else label
        self._shape = buffer.shape
        self.dtype = dtype_named(buffer.dtype)
        sharding = artifact.report.sharding_of(buffer)
        if artifact.device_order:  # `devices` are in the order of the partitions.
            sharding = sharding.moved(np.argsort(artifact.device_order).tolist())
        self._is_on_host = kind == MemoryKind.PINNED_HOST
        self._is_unreduced = bool(sharding.unreduced)
        self._sole_holder = devices[sharding.mesh.devices[0]] if sharding.mesh.is_maximal else None
        if self._sole_holder is not None:  # Every device has a buffer for it all the same.
            sharding = Sharding().with_rank(len(buffer.shape))
        self._sharding = _named_sharding(sharding, kind, devices)
        # An executable wants the shards in its own device order, and JAX's operations in the mesh's.
        self._is_permuted = sharding.mesh.device_ids is not None
        self.executable_sharding = (
            xla.gspmd_sharding(devices, to_gspmd(sharding), kind) if self._is_permuted else self._sharding
        )
        self.padded_shape = tuple(
            size * tiles for size, tiles in zip(sharding.shard_shape(buffer.shape), sharding.tiles)
        )
        self.is_padded = self.padded_shape != buffer.shape
        self.is_irregular = self.is_padded or self._sole_holder is not None or self._is_permuted
        self.layout: Any = None
        """The order of an argument's dimensions in memory. XLA would misread any other, and say nothing."""
        self._fitting_layout: Any = None
        self._client = devices[0].client
        self._fitting_aval: Any = _NOTHING
        self._fitting_sharding: Any = _NOTHING

    def place(self, array: Any) -> Any:
        """Return the array on its devices. One like the last that was there costs only three comparisons."""
        data = xla.key_data(array)
        if (
            getattr(data, "sharding", None) is self._fitting_sharding
            and data.aval is self._fitting_aval
            and (self._fitting_layout is None or xla.layout_of(data) == self._fitting_layout)
        ):
            return data
        with x64_enabled(True):
            placed = self._on_devices(data)
            if self.layout is not None:
                placed = xla.with_layout(placed, self.layout)
        if placed is data:
            self._fitting_aval, self._fitting_sharding = data.aval, data.sharding
            self._fitting_layout = None if self.layout is None else xla.layout_of(data)
        return placed

    def _on_devices(self, data: Any) -> Any:
        if isinstance(data, jax.core.Tracer):
            raise HlopassError(f"{self._label} is traced; inside jax.jit, use hlopass.jax.as_function")
        self.require_live(data)
        if isinstance(data, jax.Array) and (data.shape, data.dtype) == (self.padded_shape, self.dtype):
            if data.sharding.is_equivalent_to(self._sharding, data.ndim):
                return data
            if self.padded_shape == self._shape and self._can_copy(data):
                return jax.device_put(data, self._sharding)
        if self.padded_shape == self._shape and can_reach(data, self._sharding):
            self._check(data.shape, dtype_named(str(data.dtype).removeprefix("torch.")))
            return from_card(data, self._sharding)
        if isinstance(data, Unread):
            data = data.read(self._sharding.addressable_devices_indices_map(self.padded_shape).values())
        return self._from_host(host_array(data, self.dtype, self._label))

    def _can_copy(self, array: jax.Array) -> bool:
        """Whether JAX can bring an array here. On a CPU, jax 0.12 cannot move one out of `pinned_host`."""
        if self._client.platform == "cpu" and array.sharding.memory_kind == MemoryKind.PINNED_HOST:
            return not array.is_fully_addressable
        return next(iter(array.devices())).client is self._client

    def load(self, value: Any) -> Any:
        """Place a value in memory that is XLA's own. Once this returns, nothing refers to the value."""
        with x64_enabled(True):
            placed = self._on_devices(value)
            if self._client.platform == "cpu" and not isinstance(value, jax.Array):
                # A CPU device may share the host's memory.
                placed = jax.device_put(placed, self._sharding, may_alias=False)
        return self.place(jax.block_until_ready(placed))

    def load_layers(self, layers: Sequence[Any]) -> Any:
        """Build a stack on the devices, so that no more than one of its layers is on the way at a time."""
        layer = copy.copy(self)
        layer._shape, layer.padded_shape = self._shape[1:], self.padded_shape[1:]
        if isinstance(self._sharding, jax.sharding.NamedSharding):
            layer._sharding = self._sharding.update(spec=jax.sharding.PartitionSpec(*self._sharding.spec[1:]))
        with x64_enabled(True):
            stack = self._on_devices(np.broadcast_to(np.zeros((), self.dtype), self._shape))
            for index, value in enumerate(layers):
                stack = _inserting(self._sharding)(stack, layer._on_devices(value), index).block_until_ready()
        return self.place(stack)

    def for_executable(self, array: Any) -> Any:
        placed = self.place(array)
        return xla.with_shards_reordered(placed, self.executable_sharding) if self._is_permuted else placed

    def require_live(self, array: Any) -> None:
        if isinstance(array, jax.Array) and array.is_deleted():
            raise HlopassError(f"{self._label} has been deleted, or donated to an earlier call")

    def regular(self, result: jax.Array) -> Any:
        """The result as JAX's operations take it: in mesh order, and without padding or empty buffers."""
        if self._sole_holder is not None:
            return next(
                shard.data for shard in result.addressable_shards if shard.device == self._sole_holder
            )
        if self._is_permuted:
            result = xla.with_shards_reordered(result, self._sharding)
        if self.padded_shape == self._shape:
            return result
        with x64_enabled(True):
            return jax.lax.slice(result, [0] * result.ndim, self._shape)

    def _check(self, shape: Sequence[int], dtype: Any) -> None:
        if (tuple(shape), dtype) != (self._shape, self.dtype):
            expected, given = f"{self.dtype}{list(self._shape)}", f"{dtype}{list(shape)}"
            raise HlopassError(f"{self._label} must be {expected}, not {given}")

    def _from_host(self, array: np.ndarray[Any, Any]) -> Any:
        self._check(array.shape, array.dtype)
        if self._is_unreduced:
            raise HlopassError(
                f"{self._label} holds partial sums, so it must be a JAX array that is sharded so"
            )
        if self.padded_shape != self._shape:
            widths = [(0, padded - size) for padded, size in zip(self.padded_shape, self._shape)]
            array = np.pad(array, widths)
        elif array.size > _LARGEST_SENT_FILLING and not self._is_on_host and _repeats_one_element(array):
            return _filling(self._shape, self._sharding)(array.flat[0])
        return _sender(self.padded_shape, self.dtype, self._sharding)(array)


def _repeats_one_element(array: np.ndarray[Any, Any]) -> bool:
    return not any(stride for stride, size in zip(array.strides, array.shape) if size > 1)


@functools.lru_cache(maxsize=256)
def _filling(shape: tuple[int, ...], sharding: jax.sharding.Sharding) -> Any:
    return jax.jit(lambda element: jax.lax.broadcast(element, shape), out_shardings=sharding)


@functools.lru_cache(maxsize=256)
def _inserting(sharding: jax.sharding.Sharding) -> Any:
    def insert(stack: Any, layer: Any, index: Any) -> Any:
        return jax.lax.dynamic_update_index_in_dim(stack, layer, index, 0)

    return jax.jit(insert, out_shardings=sharding, donate_argnums=0)


def _named_sharding(sharding: Sharding, kind: str, devices: Sequence[jax.Device]) -> Any:
    if len(devices) == 1:
        return xla.single_device_sharding(devices[0], kind)
    on_mesh = sharding if sharding.mesh.axes else sharding.on(Mesh({"devices": len(devices)}))
    return to_jax(replace(on_mesh, memory_kind=MemoryKind.parse(kind)), devices)
