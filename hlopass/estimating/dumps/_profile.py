"""What the TPU compiler's dump says of one chip.

It names ops only by number, so equal modules can share it.
"""

from __future__ import annotations

from dataclasses import dataclass

PROFILE_FORMAT = 2
Tags = tuple[int, ...]
"""The number of an op in `Module.find()`, after those of the calls around it.

It is empty if none is known.
"""


@dataclass(frozen=True)
class Devices:
    kind: str
    capacity: int
    device_count: int
    """How many devices the module is for."""
    devices_per_chip: int


@dataclass(frozen=True)
class Resident:
    """A buffer that is in HBM at the peak."""

    tags: Tags
    bytes: int
    unpadded_bytes: int
    shape: str
    sources: str
    """The arguments that it is computed from, as the bits of a hexadecimal number."""
    argument: int | None


@dataclass(frozen=True)
class Work:
    """An instruction that runs `count` times. The figures are for one run."""

    tags: Tags
    count: int
    flops: int
    bfloat16_flops: int
    """What the matrix unit does for those FLOPs, which is more at a high precision."""
    bytes: int
    is_kernel: bool
    gathered_bytes: int = 0


@dataclass(frozen=True)
class Collective:
    """A collective that runs `count` times."""

    tags: Tags
    kind: str
    count: int
    bytes: int
    """The larger of what one device puts in and what it gets out."""
    group: tuple[int, ...]
    overlaps: bool
    """Whether the chip computes in the meantime."""


@dataclass(frozen=True)
class Profile:
    chip: Devices
    peak_bytes: int
    residents: tuple[Resident, ...]
    course: tuple[int, ...]
    work: tuple[Work, ...]
    collectives: tuple[Collective, ...]
    uncounted_loops: tuple[Tags, ...]
    aliased_arguments: tuple[int, ...]
