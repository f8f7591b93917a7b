"""Finds a target's devices, and chooses which of them plays each of the module's."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import Any

import jax
from jax.experimental.mesh_utils import create_device_mesh, create_hybrid_device_mesh

from hlopass.compat import xla
from hlopass.compat.forks import require_own_jax
from hlopass.compat.tracing import backends_are_open, current_setting
from hlopass.compiling._environment import cuda_libraries
from hlopass.compiling._job import Job
from hlopass.errors import HlopassError
from hlopass.support import MAX_CPU_DEVICES
from hlopass.targets import CARDS_PER_HOST, Target, attached_devices, memory_limit, memory_of, target_config


def devices_of(target: Target, needed: int) -> list[jax.Device]:
    """Return at least `needed` devices of the target."""
    require_own_jax()
    if target.is_offline:
        devices = _gpu_devices(target) if target.platform == "cuda" else _tpu_devices(target, needed)
    else:
        devices = _cpu_devices(needed) if target.name == "cpu" else attached_devices(target)
        if needed == 1:  # In a job, each process runs such a program by itself.
            devices = [device for device in devices if device.process_index == device.client.process_index()]
    if len(devices) < needed:
        raise HlopassError(
            f"the module is for {needed} devices, but {target} has {len(devices)}",
            notes=["choose a larger target or more --slices, or export the module for a smaller mesh"],
        )
    return devices


def _gpu_devices(target: Target) -> list[jax.Device]:
    from jax.experimental import topologies

    chip, count = target.chip, target.device_count
    assert chip.gpu is not None
    config = target_config(chip, chip.gpu, *cuda_libraries())
    shape = f"1x{max(1, count // CARDS_PER_HOST)}x{min(count, CARDS_PER_HOST)}"
    try:
        topology = topologies.get_topology_desc(platform="cuda", target_config=config, topology=shape)
        return list(topology.devices)
    except (RuntimeError, ValueError) as error:
        raise HlopassError(f"JAX's CUDA plugin cannot describe {target}: {error}") from None


def _tpu_devices(target: Target, needed: int) -> list[jax.Device]:
    from jax.experimental import topologies

    settings: dict[str, Any] = {"num_slices": target.slices} if target.slices > 1 else {}
    if any(target.wraparound):
        settings["wrap"] = target.wraparound
    if min(target.sides[:2]) == 1:  # Less than one host's four chips.
        settings["chips_per_host_bounds"] = (*(min(side, 2) for side in target.sides[:2]), 1)
    if target.name.startswith("v4:") and needed <= math.prod(target.sides) * target.slices:
        settings["chip_config_name"] = "megacore"  # One device a chip, as on Cloud.
    try:
        return list(topologies.get_topology_desc(target.name, "tpu", **settings).devices)
    except RuntimeError as error:
        raise HlopassError(f"the installed libtpu does not know the topology {target}: {error}") from None


def _cpu_devices(count: int) -> list[jax.Device]:
    if count > MAX_CPU_DEVICES:
        raise HlopassError(
            f"the module is for {count:,} devices, and at most {MAX_CPU_DEVICES:,} can be simulated"
        )
    flags = os.environ.get("XLA_FLAGS", "")
    is_chosen = current_setting("jax_num_cpu_devices") > 0 or "host_platform_device_count" in flags
    if count > 1 and not backends_are_open() and not is_chosen:
        jax.config.update("jax_num_cpu_devices", count)
    own = xla.open_devices("cpu")
    return own if len(own) >= count or jax.process_count("cpu") > 1 else xla.private_cpu_devices(count)


def devices_for(job: Job) -> list[jax.Device]:
    """Return the target's device for each of a module's.

    Neighbours along a mesh axis become neighbours on a TPU's torus. The first axis spans the slices.
    """
    chosen = devices_of(job.target, job.device_count)[: job.device_count]
    if not job.mesh_shape or chosen[0].platform != "tpu":
        return chosen
    slices = len({getattr(device, "slice_index", 0) for device in chosen})
    first, *others = job.mesh_shape
    within, across = [first // slices, *others], [slices, *[1] * len(others)]
    try:
        if slices == 1:
            mesh = create_device_mesh(job.mesh_shape, chosen, allow_split_physical_axes=True)
        else:
            mesh = create_hybrid_device_mesh(within, across, chosen, allow_split_physical_axes=True)
    except (ValueError, AssertionError, NotImplementedError, IndexError):  # They do not form a whole torus.
        return chosen
    return list(mesh.flat)


def in_partition_order(devices: Sequence[jax.Device], device_order: Sequence[int]) -> list[jax.Device]:
    """Take the device for each of a module's, and return the one for each of its executable's partitions."""
    return [devices[number] for number in device_order or range(len(devices))]


def pod_shape(devices: Sequence[jax.Device]) -> str:
    """Describe the slices that TPU devices form, as in `1 x 2x4x1`. Compiled code routes by that shape."""
    slices = len({getattr(device, "slice_index", 0) for device in devices})
    return describe_pod(slices, [max(along) + 1 for along in zip(*(device.coords for device in devices))])


def describe_pod(slices: int, sides: Sequence[int]) -> str:
    return f"{slices} x {'x'.join(map(str, [*sides, 1][:3]))}"


def capacity_of(device: jax.Device, target: Target) -> int | None:
    if target.name == "cpu":
        return None
    if not target.is_offline:
        return memory_limit(device)
    return getattr(device, "device_memory_bytes_limit", None) or memory_of(target)
