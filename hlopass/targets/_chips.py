"""One row for each chip. `docs/estimate.md` gives the sources of the figures."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

_MIB, _GIB, _TIB = 1 << 20, 1 << 30, 1 << 40


class Links(NamedTuple):
    """How many bytes a chip sends in a second, in one direction."""

    near: float
    """Over one link to a neighbour on a torus, or over NVLink or PCIe to all other GPUs of its host."""
    far: float
    """To another slice or host."""
    latency: float = 1e-6
    """The seconds that each hop adds."""


class Host(NamedTuple):
    """The machine that a chip sits in. Its memory is what `pinned_host` names."""

    bandwidth: float
    """The bytes a second between one device and that memory, in each direction at once."""
    memory: int
    """The bytes of a large machine of the kind that holds this chip. A rented one may have fewer."""
    devices: int = 1
    """How many devices may share that memory."""


class Torus(NamedTuple):
    """How the chips of a TPU pod are joined."""

    rank: int
    most_chips: int
    ring: int
    """A side of this length closes into a ring. In three dimensions, all do if each is a multiple of it."""
    cores_per_chip: int
    """What the number in a Cloud name counts."""
    devices_per_chip: int = 1


class Gpu(NamedTuple):
    """What XLA has to know of a card in order to compile without it."""

    capability: int
    """The major number of its compute capability."""
    cores: int
    lanes_per_core: int
    gigahertz: float
    cache_bytes: int
    shared_bytes_per_core: int
    minor: int = 0
    """The minor number of its compute capability."""
    threads_per_core: int = 2048

    @property
    def version(self) -> tuple[int, int]:
        """Its whole compute capability, such as `(8, 9)`."""
        return self.capability, self.minor


class Efficiency(NamedTuple):
    """The shares of its peak rates that a chip reaches in a `matmul`, a `kernel`, `memory` and the `network`.

    `launch` is the seconds that each instruction adds.
    """

    matmul: float = 1.0
    kernel: float = 1.0
    memory: float = 1.0
    network: float = 1.0
    launch: float = 0.0
    host: float = 0.8
    """The share of the link to the host. PCIe's packets have headers."""


class Chip(NamedTuple):
    """A model of chip, by its `name`. Its `platform` says how its kernels are written and its dump is read.

    `links` are its network, and `efficiency` what it reaches of its rates. A TPU has a `torus`, and a card a
    `gpu`.
    """

    name: str
    platform: str
    kind: str
    """What XLA calls its devices."""
    memory: int
    """The bytes of one device. Of a GPU's, a program gets the part that `memory_of` says."""
    flops: Mapping[str, float]
    """The peak rate of the matrix unit, by the dtype of its operands, or by a precision above the default."""
    bandwidth: float
    """The bytes a second to and from its memory."""
    links: Links
    torus: Torus | None = None
    tile: tuple[int, int] = (1, 1)
    """An array's last two dimensions are padded to multiples of these."""
    gpu: Gpu | None = None
    efficiency: Efficiency = Efficiency()
    attention_block: int = 512
    """How many queries and keys a TPU's attention kernel takes at a time."""
    host: Host | None = None
    """It is None for a CPU, whose memory is the host's."""

    def rate(self, dtype: str, precision: str = "default") -> float:
        """Return the FLOPs a second for operands of a dtype. One that it lacks is multiplied as bfloat16."""
        if dtype == "float32" and precision in self.flops:
            return self.flops[precision]
        return self.flops.get("float8" if dtype.startswith("float8") else dtype, self.flops["bfloat16"])


def _tera(**rates: float) -> dict[str, float]:
    return {name: rate * 1e12 for name, rate in rates.items()}


def _tpu(
    name: str,
    kind: str,
    gibibytes: float,
    flops: Mapping[str, float],
    bandwidth: float,
    links: Links,
    torus: Torus,
    host: Host,
) -> Chip:
    # The matrix unit builds a more precise product from several of bfloat16.
    flops = {**flops, "high": flops["bfloat16"] / 3, "highest": flops["bfloat16"] / 6}
    chip = Chip(name, "tpu", kind, int(gibibytes * _GIB), flops, bandwidth, links, torus)
    return chip._replace(tile=(8, 128), efficiency=_OF_A_TPU, host=host)


def _gpu(
    name: str,
    kind: str,
    memory: int,
    flops: Mapping[str, float],
    bandwidth: float,
    links: Links,
    gpu: Gpu,
    host: Host,
) -> Chip:
    return Chip(name, "cuda", kind, memory, flops, bandwidth, links, gpu=gpu, efficiency=_OF_A_GPU, host=host)


# These are fitted to published steps on v6e and on H100, and assumed for the other chips of each platform.
_OF_A_TPU = Efficiency(matmul=0.7, kernel=0.35, memory=0.8, network=0.9)
_OF_A_GPU = Efficiency(matmul=0.62, kernel=0.45, memory=0.85, network=0.8, launch=3e-6)
_HOPPER = _tera(bfloat16=989, float8=1979, int8=1979, float32=494, highest=67, float64=67)
_A100 = _tera(bfloat16=312, int8=624, float32=156, highest=19.5, float64=19.5)
_PCIE_3, _PCIE_4, _PCIE_5 = (Links(rate, 12.5e9, 5e-6) for rate in (16e9, 32e9, 64e9))
# fmt: off
_ROWS = (
    _tpu("v2", "TPU v2", 7.48, _tera(bfloat16=46), 716e9, Links(100e9, 6.25e9), Torus(2, 256, 16, 2, 2),
         Host(8e9, 40 * _GIB)),
    _tpu("v3", "TPU v3", 15.48, _tera(bfloat16=140), 900e9, Links(100e9, 6.25e9), Torus(2, 1024, 32, 2, 2),
         Host(8e9, 40 * _GIB)),
    _tpu("v4", "TPU v4", 30.74, _tera(bfloat16=275), 1200e9, Links(45e9, 6.25e9), Torus(3, 4096, 4, 2),
         Host(16e9, 100 * _GIB)),
    _tpu("v5e", "TPU v5 lite", 15.74, _tera(bfloat16=197, int8=394), 820e9, Links(45e9, 3.125e9),
         Torus(2, 256, 16, 1), Host(16e9, 64 * _GIB)),
    _tpu("v5p", "TPU v5", 95.73, _tera(bfloat16=459, int8=918), 2800e9, Links(90e9, 6.25e9),
         Torus(3, 8960, 4, 2), Host(16e9, 112 * _GIB)),
    _tpu("v6e", "TPU v6 lite", 31.24, _tera(bfloat16=920, int8=1840), 1600e9, Links(90e9, 12.5e9),
         Torus(2, 256, 16, 1), Host(32e9, 192 * _GIB))._replace(attention_block=2048),
    _tpu("tpu7x", "TPU7x", 96, _tera(bfloat16=2300, float8=4610), 7400e9, Links(90e9, 12.5e9),
         Torus(3, 9216, 4, 2, 2), Host(32e9, 120 * _GIB)),
    _gpu("a100", "NVIDIA A100-SXM4-80GB", 85_100_068_864, _A100, 2039e9,
         Links(300e9, 25e9, 2e-6), Gpu(8, 108, 64, 1.41, 40 << 20, 164 << 10), Host(32e9, 2 * _TIB, 8)),
    _gpu("h100", "NVIDIA H100 80GB HBM3", 84_929_347_584, _HOPPER, 3352.32e9,
         Links(450e9, 50e9, 2e-6), Gpu(9, 132, 128, 1.98, 50 << 20, 228 << 10), Host(64e9, 2 * _TIB, 8)),
    _gpu("h200", "NVIDIA H200", 150_000_000_000, _HOPPER, 4800e9,
         Links(450e9, 50e9, 2e-6), Gpu(9, 132, 128, 1.98, 50 << 20, 228 << 10), Host(64e9, 2 * _TIB, 8)),
    _gpu("b200", "NVIDIA B200", 191_502_876_672,
         _tera(bfloat16=2225, float8=4450, int8=4450, float32=1112, highest=74, float64=37), 7672e9,
         Links(900e9, 50e9, 2e-6), Gpu(10, 148, 128, 1.965, 132_644_864, 228 << 10), Host(64e9, 2 * _TIB, 8)),
    _gpu("a100-40g", "NVIDIA A100-SXM4-40GB", 40_960 * _MIB, _A100, 1555e9,
         Links(300e9, 25e9, 2e-6), Gpu(8, 108, 64, 1.41, 40 << 20, 164 << 10), Host(32e9, _TIB, 8)),
    _gpu("h100-pcie", "NVIDIA H100 PCIe", 84_929_347_584,
         _tera(bfloat16=756, float8=1513, int8=1513, float32=378, highest=51, float64=51), 2039e9,
         _PCIE_5, Gpu(9, 114, 128, 1.755, 50 << 20, 228 << 10), Host(64e9, _TIB, 8)),
    # It has no bfloat16, which XLA widens. The rate of that name is the one for float16.
    _gpu("t4", "Tesla T4", 15_360 * _MIB, _tera(bfloat16=65, int8=130, float32=8.1, float64=0.25), 320e9,
         _PCIE_3, Gpu(7, 40, 64, 1.59, 4 << 20, 64 << 10, 5, 1024), Host(16e9, 384 * _GIB, 8)),
    _gpu("a10", "NVIDIA A10", 23_028 * _MIB,
         _tera(bfloat16=125, int8=250, float32=62.5, highest=31.2, float64=0.49), 600e9,
         _PCIE_4, Gpu(8, 72, 128, 1.695, 6 << 20, 100 << 10, 6, 1536), Host(32e9, 384 * _GIB, 8)),
    _gpu("l4", "NVIDIA L4", 23_034 * _MIB,
         _tera(bfloat16=121, float8=242, int8=242, float32=60, highest=30.3, float64=0.47), 300e9,
         _PCIE_4, Gpu(8, 58, 128, 2.04, 48 << 20, 100 << 10, 9, 1536), Host(32e9, 384 * _GIB, 8)),
    _gpu("l40s", "NVIDIA L40S", 46_068 * _MIB,
         _tera(bfloat16=362, float8=733, int8=733, float32=183, highest=91.6, float64=1.4), 864e9,
         _PCIE_4, Gpu(8, 142, 128, 2.52, 96 << 20, 100 << 10, 9, 1536), Host(32e9, _TIB, 8)),
    _gpu("rtx4090", "NVIDIA GeForce RTX 4090", 24_564 * _MIB,
         _tera(bfloat16=165, float8=330, int8=661, float32=82.6, highest=82.6, float64=1.3), 1008e9,
         _PCIE_4, Gpu(8, 128, 128, 2.52, 72 << 20, 100 << 10, 9, 1536), Host(32e9, 256 * _GIB, 8)),
    _gpu("rtx5090", "NVIDIA GeForce RTX 5090", 32_607 * _MIB,
         _tera(bfloat16=210, float8=419, int8=838, float32=105, highest=105, float64=1.6), 1792e9,
         _PCIE_5, Gpu(12, 170, 128, 2.41, 96 << 20, 100 << 10, 0, 1536), Host(64e9, 256 * _GIB, 8)),
)
# fmt: on
CHIPS: Mapping[str, Chip] = {chip.name: chip for chip in _ROWS}
"""Each chip by the name that a target gives it."""
