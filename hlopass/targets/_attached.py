"""Looks at the accelerators of this machine. That opens them, so it happens only when a fact is asked for."""

from __future__ import annotations

import re
from typing import Any

from hlopass.errors import HlopassError
from hlopass.targets._chips import CHIPS, Chip
from hlopass.targets._cpu import cpu_row
from hlopass.targets._cuda import USUAL_SHARE, card_row, stated_share, usable_memory
from hlopass.targets._platforms import PLATFORMS
from hlopass.targets._target import Target

_GIB = 1 << 30


def attached_devices(target: Target) -> list[Any]:
    """Return the devices that `gpu` or `tpu` stands for."""
    from hlopass.compat import xla

    example = PLATFORMS[target.platform].example
    hint = f"a target such as {example} compiles without one, and cpu runs anywhere"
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
    """Return the row of the target's chips. It is None for a TPU that is absent, or that no row describes.

    `gpu` with no card stands for an A100, whose kernels every later card runs too.
    """
    if target.is_offline or target.name == "cpu":
        return target.chip if target.is_offline else cpu_row()
    devices = _devices_if_any(target)
    if target.name == "gpu":
        return _row_of_card(devices[0]) if devices else CHIPS["a100"]
    return next((chip for chip in CHIPS.values() if devices and chip.kind == devices[0].device_kind), None)


def _row_of_card(card: Any) -> Chip:
    """Return an attached card's row. One that is not NVIDIA's counts as older than any that is."""
    numbers = re.fullmatch(r"(\d+)\.(\d+)\w*", str(card.compute_capability))
    share = stated_share() or USUAL_SHARE
    # In whole GiB, so that the hosts of a job agree.
    memory = round((memory_limit(card) or 0) / share / _GIB) * _GIB
    return card_row(card.device_kind, (int(numbers[1]), int(numbers[2])) if numbers else (0, 0), memory)


def memory_of(target: Target, device_count: int = 1) -> int | None:
    """Return the bytes that a program may use on each of the target's devices, or None if it has none.

    On a GPU that is less than the card has. The `device_count` devices that a CPU simulates share its memory.
    """
    if target.name == "cpu":
        return cpu_row().memory // device_count
    if target.is_offline:
        return usable_memory(target.chip, target.device_count) if target.chip.gpu else target.chip.memory
    limits = [memory_limit(device) for device in _devices_if_any(target)[:1]]
    # The hosts of a job must arrive at one program, although their limits may differ a little.
    return limits[0] // _GIB * _GIB if limits and limits[0] else None


def host_memory_of(target: Target, whole: int | None = None) -> int:
    """Return each device's share of its host's memory.

    The `whole` host has what this machine has if the target is attached, and else what the chip's row says.
    """
    if not target.is_offline:
        devices = [] if target.name == "cpu" else _devices_if_any(target)
        return (whole or cpu_row().memory) // (len(devices[0].client.local_devices()) if devices else 1)
    host = target.chip.host
    assert host is not None
    return (whole or host.memory) // min(target.device_count, host.devices)


def _devices_if_any(target: Target) -> list[Any]:
    try:
        return attached_devices(target)
    except HlopassError:
        return []
