"""What the compiler's dump says of one chip.

It names ops only by number, so equal modules can share it.
"""

from __future__ import annotations

from dataclasses import dataclass

LEDGER_FORMAT = 4
Tags = tuple[int, ...]
"""The number of an op in `Module.find()`, after those of the calls around it.

It is empty if none is known.
"""


@dataclass(frozen=True)
class Devices:
    kind: str
    capacity: int
    share: float
    """How many of the chips in its row of `CHIPS` a device is. Some TPU chips are two devices."""
    places: tuple[tuple[int, ...], ...]
    """For each of the module's devices, its slice or host, and then its coordinates on a torus."""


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

    name: str
    tags: Tags
    count: int
    flops: int
    bytes: int
    at: int
    """Its place in the schedule."""
    dtype: str = "bfloat16"
    """That of the operands that it multiplies."""
    precision: str = "default"
    is_kernel: bool = False
    """Whether it is a kernel from outside XLA, such as attention."""
    gathered_bytes: int = 0


@dataclass(frozen=True)
class Collective:
    """A collective that runs `count` times."""

    name: str
    tags: Tags
    kind: str
    count: int
    bytes: int
    """The larger of what one device puts in and what it gets out."""
    group: tuple[int, ...]
    at: int
    until: int
    """The places in the schedule where it starts, and where the chip waits for its end."""


@dataclass(frozen=True)
class Ledger:
    chip: Devices
    peak_bytes: int
    residents: tuple[Resident, ...]
    course: tuple[int, ...]
    work: tuple[Work, ...]
    collectives: tuple[Collective, ...]
    uncounted_loops: tuple[Tags, ...]
    aliased_arguments: tuple[int, ...]
