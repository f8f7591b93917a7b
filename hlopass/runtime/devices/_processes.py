"""Running one program across several processes, on `jax.distributed`."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np

from hlopass.compat import xla
from hlopass.compat.tracing import x64_enabled
from hlopass.errors import HlopassError
from hlopass.ir import Array
from hlopass.runtime.devices._unread import Unread
from hlopass.sharding import from_jax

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
        cls, coordinator: str | None, count: int | None, id: int | None, timeout: int
    ) -> Cluster | None:
        if coordinator is None and count is None and id is None:
            return None
        if coordinator is None or count is None or id is None:
            raise HlopassError("--coordinator, --num-processes and --process-id go together")
        if not coordinator.rpartition(":")[2].isdigit() or id >= count:
            raise HlopassError("--coordinator must be HOST:PORT, and --process-id less than --num-processes")
        return cls(coordinator, count, id, timeout)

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


def to_host(arrays: Sequence[Any]) -> list[Array]:
    """Whole arrays, gathered from the other processes where they hold parts."""
    try:
        with x64_enabled(True):
            return list(map(_whole, arrays))
    except xla.XlaError as error:
        raise HlopassError(f"the program failed: {error}") from None


def is_readable_here(array: Any) -> bool:
    """Whether this process can read all of an array without the others."""
    if isinstance(array, np.ndarray | Unread):
        return True
    return bool(array.is_fully_addressable or array.is_fully_replicated)


def _whole(array: Any) -> Array:
    if isinstance(array, np.ndarray):
        return array
    if isinstance(array, Unread):
        return array.read()
    if getattr(getattr(xla.sharding_of(array), "spec", None), "unreduced", None):
        return _summed(array)
    return np.asarray(array if is_readable_here(array) else xla.replicated(array))


def _summed(array: Any) -> Array:
    """Add up the partial results that the devices hold, which JAX does not do when it reads an array."""
    if not xla.sharding_of(array).is_fully_addressable:
        raise HlopassError("a result that is unreduced across processes cannot be gathered")
    sharding = from_jax(xla.sharding_of(array), array.ndim)
    slices = sharding.device_slices(array.shape)
    terms = dict(zip(slices, sharding.mesh.coordinates(sharding.unreduced)))
    total, added = np.zeros(array.shape, array.dtype), set()
    for device, part in xla.parts_by_device(array).items():
        if (term := (terms[device], str(slices[device]))) not in added:  # Replicas hold the same term.
            added.add(term)
            total[slices[device]] += np.asarray(part)
    return total
