"""Looks at the accelerators of this machine. That opens them, so it happens only when a fact is asked for."""

from __future__ import annotations

from typing import Any

from hlopass.errors import HlopassError
from hlopass.targets._chips import CHIPS, CPU_CORE, Chip
from hlopass.targets._platforms import PLATFORMS
from hlopass.targets._target import Target

_GIB = 1 << 30


def attached_devices(target: Target) -> list[Any]:
    """Return the devices that `gpu` or `tpu` stands for."""
    from hlopass.compat import xla

    hint = (
        f"a target such as {PLATFORMS[target.platform].example} compiles without one, and cpu runs anywhere"
    )
    if target.name == "tpu" and not xla.has_tpu():
        raise HlopassError("no TPU is attached to this machine", notes=[hint])
    try:
        return xla.open_devices(target.name)
    except RuntimeError as error:
        raise HlopassError(f"JAX finds no {target.name.upper()}: {error}", notes=[hint]) from None


def memory_limit(device: Any) -> int | None:
    """Return what JAX's allocator may use on an attached device."""
    return (device.client.local_devices()[0].memory_stats() or {}).get("bytes_limit")


def chip_of(target: Target) -> Chip | None:
    """Return the row of the target's chips. It is None if none is attached, or if no row describes them."""
    if target.is_offline or target.name == "cpu":
        return target.chip if target.is_offline else CPU_CORE
    kinds = [each.device_kind for each in _devices_if_any(target)[:1]]
    return next((chip for chip in CHIPS.values() if chip.kind in kinds), None)


def memory_of(target: Target) -> int | None:
    """Return the bytes of each of the target's accelerators, or None if it has none."""
    if target.is_offline:
        return target.chip.memory
    limits = [memory_limit(each) for each in _devices_if_any(target)[:1]]
    # The hosts of a job must arrive at one program, although their limits may differ a little.
    return limits[0] // _GIB * _GIB if limits and limits[0] else None


def _devices_if_any(target: Target) -> list[Any]:
    try:
        return [] if target.name == "cpu" else attached_devices(target)
    except HlopassError:
        return []
