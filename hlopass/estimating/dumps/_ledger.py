"""What the compiler's dump says of one chip. It names ops only by number, so equal modules can share it."""

from __future__ import annotations

from dataclasses import dataclass

LEDGER_FORMAT = 5
Tags = tuple[int, ...]
"""The number of an op in `Module.find()`, after those of the calls around it. It is empty if unknown."""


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
    """A buffer that is in memory at the peak."""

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
class HloCollective:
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
class Transfer:
    """A move between the host's memory and the device's, which runs `count` times."""

    name: str
    count: int
    bytes: int
    is_to_host: bool
    at: int
    until: int
    """The places in the schedule where it starts, and where the chip waits for its end."""


@dataclass(frozen=True)
class Usage:
    """How the program uses one memory."""

    peak_bytes: int
    residents: tuple[Resident, ...]
    course: tuple[int, ...]
    """The bytes in use at evenly spaced points of the schedule."""
    workspace_bytes: int
    """What cuDNN's attention would add to the peak. With no card, the compiler cannot ask it."""


@dataclass(frozen=True)
class Ledger:
    chip: Devices
    device: Usage
    host: Usage
    work: tuple[Work, ...]
    collectives: tuple[HloCollective, ...]
    transfers: tuple[Transfer, ...]
    uncounted_loops: tuple[Tags, ...]
    aliased_arguments: tuple[int, ...]
