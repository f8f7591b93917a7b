"""One row for each chip. `docs/estimate.md` gives the sources of the figures."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

_GIB = 1 << 30


class Links(NamedTuple):
    """How many bytes a chip sends in a second, in one direction."""

    near: float
    """Over one link to a neighbour on a torus."""
    far: float
    """To another slice."""
    latency: float = 1e-6
    """The seconds that each hop adds."""


class Torus(NamedTuple):
    """How the chips of a TPU pod are joined."""

    rank: int
    most_chips: int
    ring: int
    """A side of this length closes into a ring. In three dimensions, all do if each is a multiple of it."""
    cores_per_chip: int
    """What the number in a Cloud name counts."""
    devices_per_chip: int = 1


class Chip(NamedTuple):
    """A model of chip. Its platform says how its kernels are written and how its compiler's dump is read."""

    name: str
    platform: str
    kind: str
    """What XLA calls its devices."""
    memory: int
    """The bytes of one device that a program may use."""
    flops: Mapping[str, float]
    """The peak rate of the matrix unit, by the dtype of its operands."""
    bandwidth: float
    """The bytes a second to and from its memory."""
    links: Links
    torus: Torus | None = None
    tile: tuple[int, int] = (1, 1)
    """An array's last two dimensions are padded to multiples of these."""

    def rate(self, dtype: str) -> float:
        """Return the FLOPs a second for operands of a dtype. One that it lacks is multiplied as bfloat16."""
        return self.flops.get("float8" if dtype.startswith("float8") else dtype, self.flops["bfloat16"])


def _tpu(
    name: str,
    kind: str,
    gibibytes: float,
    teraflops: Mapping[str, float],
    bandwidth: float,
    links: Links,
    torus: Torus,
) -> Chip:
    flops = {dtype: each * 1e12 for dtype, each in teraflops.items()}
    return Chip(name, "tpu", kind, int(gibibytes * _GIB), flops, bandwidth, links, torus, (8, 128))


# fmt: off
_ROWS = (
    _tpu("v2", "TPU v2", 7.48, {"bfloat16": 46}, 716e9, Links(100e9, 6.25e9), Torus(2, 256, 16, 2, 2)),
    _tpu("v3", "TPU v3", 15.48, {"bfloat16": 140}, 900e9, Links(100e9, 6.25e9), Torus(2, 1024, 32, 2, 2)),
    _tpu("v4", "TPU v4", 30.74, {"bfloat16": 275}, 1200e9, Links(45e9, 6.25e9), Torus(3, 4096, 4, 2)),
    _tpu("v5e", "TPU v5 lite", 15.74, {"bfloat16": 197, "int8": 394}, 820e9, Links(45e9, 3.125e9),
         Torus(2, 256, 16, 1)),
    _tpu("v5p", "TPU v5", 95.73, {"bfloat16": 459, "int8": 918}, 2800e9, Links(90e9, 6.25e9),
         Torus(3, 8960, 4, 2)),
    _tpu("v6e", "TPU v6 lite", 31.24, {"bfloat16": 920, "int8": 1840}, 1600e9, Links(90e9, 12.5e9),
         Torus(2, 256, 16, 1)),
    _tpu("tpu7x", "TPU7x", 96, {"bfloat16": 2300, "float8": 4610}, 7400e9, Links(90e9, 12.5e9),
         Torus(3, 9216, 4, 2, 2)),
)
# fmt: on
CHIPS: Mapping[str, Chip] = {each.name: each for each in _ROWS}
"""Each chip by the name that a target gives it."""
