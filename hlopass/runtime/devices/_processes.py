"""The processes of a job on `jax.distributed`: how they meet, and what they must tell one another."""

from __future__ import annotations

import threading
import zlib
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from hlopass.compat import xla
from hlopass.errors import HlopassError
from hlopass.ir import Array

# JAX's own time-out aborts the process, so ours comes first.
_GRACE_SECONDS = 10
_LOOPBACK = ("127.0.0.1:", "localhost:", "[::1]:")


class Cluster(NamedTuple):
    coordinator: str
    num_processes: int
    process_id: int
    timeout: int

    @classmethod
    def from_flags(
        cls, coordinator: str | None, num_processes: int | None, process_id: int | None, timeout: int
    ) -> Cluster | None:
        if coordinator is None and num_processes is None and process_id is None:
            return None
        if coordinator is None or num_processes is None or process_id is None:
            raise HlopassError("--coordinator, --num-processes and --process-id go together")
        if not coordinator.rpartition(":")[2].isdigit() or process_id >= num_processes:
            raise HlopassError("--coordinator must be HOST:PORT, and --process-id less than --num-processes")
        return cls(coordinator, num_processes, process_id, timeout)

    def join(self, cpu_device_count: int | None) -> None:
        """Wait for the other processes. On CPUs, each simulates its share of the module's devices."""
        if cpu_device_count is not None:
            if cpu_device_count % self.num_processes:
                raise HlopassError(
                    f"{self.num_processes} processes cannot share {cpu_device_count} devices evenly"
                )
            jax.config.update("jax_num_cpu_devices", cpu_device_count // self.num_processes)
            jax.config.update("jax_cpu_collectives_implementation", "gloo")
        joined: Future[None] = Future()
        threading.Thread(target=self._initialize, args=(joined,), daemon=True).start()
        try:
            joined.result(self.timeout)
        except TimeoutError:
            raise HlopassError(
                f"timed out after {self.timeout} s: not all {self.num_processes} processes "
                f"joined {self.coordinator}",
                notes=["start one for each --process-id, with the same --coordinator, or raise --timeout"],
            ) from None

    def _initialize(self, joined: Future[None]) -> None:
        try:
            jax.distributed.initialize(
                self.coordinator,
                self.num_processes,
                self.process_id,
                cluster_detection_method="deactivate",
                initialization_timeout=self.timeout + _GRACE_SECONDS,
                coordinator_bind_address=self.coordinator if self.coordinator.startswith(_LOOPBACK) else None,
            )
            joined.set_result(None)
        except (RuntimeError, ValueError) as error:
            joined.set_exception(HlopassError(f"cannot join {self.coordinator}: {error}"))

    def leave(self) -> None:
        jax.distributed.shutdown()


def spans_processes(slots: Sequence[Any]) -> bool:
    """Whether an executable with these slots for its arguments runs on the devices of several processes."""
    return bool(slots) and not slots[0].executable_sharding.is_fully_addressable


def from_each_process(numbers: Sequence[int]) -> Array:
    """Return a row of these 64-bit numbers from each process. All must call it, with as many."""
    from jax.experimental import multihost_utils

    words = np.array(numbers, np.uint64).view(np.uint32)
    return np.array(multihost_utils.process_allgather(words)).view(np.uint64)


def from_first_process(array: Array) -> Array:
    """Return process 0's array. It travels as bytes, as JAX broadcasts by adding zeros, which changes -0."""
    from jax.experimental import multihost_utils

    received = multihost_utils.broadcast_one_to_all(np.frombuffer(array.tobytes(), np.uint8))
    return np.array(received, np.uint8).view(array.dtype).reshape(array.shape)


def with_unequal_replicas(arrays: Sequence[jax.Array]) -> list[int]:
    """Return the numbers of the arrays of which two processes hold different values for the same slice.

    JAX trusts that replicas are equal.
    """
    shared = [(number, held) for number, array in enumerate(arrays) for held in _shared_slices(array)]
    if not shared:
        return []

    def checksum(array: jax.Array, holders: dict[int, jax.Device]) -> int:
        own = holders.get(jax.process_index())
        return zlib.crc32(np.asarray(xla.parts_by_device(array)[own.id]).tobytes()) if own else 0

    sums = from_each_process([checksum(arrays[number], holders) for number, holders in shared])
    differing = (
        number for (number, holders), column in zip(shared, sums.T) if len(set(column[[*holders]])) > 1
    )
    return list(dict.fromkeys(differing))


def _shared_slices(array: jax.Array) -> list[dict[int, jax.Device]]:
    """For each slice that several processes hold, return a device of each, by the number of the process."""
    holders: dict[str, dict[int, jax.Device]] = {}
    for device, index in array.sharding.devices_indices_map(array.shape).items():
        holders.setdefault(str(index), {})[device.process_index] = device
    return [group for group in holders.values() if len(group) > 1]


def others_arrive(name: str, seconds: int) -> bool:
    """Wait for every other process to ask with the same name, and return whether they did in time."""
    try:
        xla.wait_at_barrier(f"hlopass {name}", seconds)
    except xla.XlaError:
        return False
    return True
