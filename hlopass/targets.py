"""What to compile for: a local platform, or a TPU topology that need not be attached."""

from __future__ import annotations

import math
import re
from itertools import combinations_with_replacement
from typing import NamedTuple

from hlopass.errors import HlopassError, abridged, suggestion
from hlopass.support import MAX_DEVICES

_LOCAL = ("cpu", "gpu", "tpu")
_TOPOLOGY = re.compile(r"([a-z0-9]+):([1-9][0-9]{0,6}(?:x[1-9][0-9]{0,6})*)")
_CLOUD_NAME = re.compile(r"([a-z0-9]+)-([1-9][0-9]{0,6})")
_ALIASES = {"v5litepod": "v5e", "v5lite": "v5e", "7x": "tpu7x", "v7x": "tpu7x"}


class _Generation(NamedTuple):
    rank: int
    cores_per_chip: int
    """What the number in a Cloud name counts."""
    most_chips: int
    ring: int
    """A side of this length closes into a ring. In three dimensions, all do if each is a multiple of it."""
    devices_per_chip: int
    gibibytes: int
    """The published memory of a device. The compiler reserves some of it."""


_GENERATIONS = {
    "v2": _Generation(2, 2, 256, 16, 2, 8),
    "v3": _Generation(2, 2, 1024, 32, 2, 16),
    "v4": _Generation(3, 2, 4096, 4, 1, 32),
    "v5e": _Generation(2, 1, 256, 16, 1, 16),
    "v5p": _Generation(3, 2, 8960, 4, 1, 96),
    "v6e": _Generation(2, 1, 256, 16, 1, 32),
    "tpu7x": _Generation(3, 2, 9216, 4, 2, 96),
}
_EXAMPLES = (*_LOCAL, "v4:2x2x1", "v5e:2x4", "v5p:2x2x2", "v6e:2x4", "tpu7x:2x2x1", "v5litepod-8")


__all__ = ["Target"]


class Target(NamedTuple):
    """What a module is compiled for."""

    name: str
    """`cpu`, `gpu`, `tpu`, or a topology as libtpu spells it."""
    slices: int = 1

    @classmethod
    def parse(cls, text: str, slices: int = 1) -> Target:
        name = text.strip().lower()
        if name in _LOCAL:
            if slices != 1:
                raise HlopassError(f"slices need a TPU topology such as v5e:2x4, not '{name}'")
            return cls(name)
        match = _TOPOLOGY.fullmatch(name) or _CLOUD_NAME.fullmatch(name)
        family = _ALIASES.get(match[1], match[1]) if match else ""
        if match is None or family not in _GENERATIONS:
            raise HlopassError(f"unknown target '{abridged(text)}'{suggestion(name, _EXAMPLES)}")
        generation = _GENERATIONS[family]
        sides = [*map(int, match[2].split("x"))] if ":" in name else _cloud_shape(name, generation)
        if len(sides) != generation.rank:
            example = "x".join("2" * generation.rank)
            raise HlopassError(f"a {family} topology has {generation.rank} sides, as in {family}:{example}")
        if math.prod(sides) > generation.most_chips:
            raise HlopassError(f"'{name}' is more than the {generation.most_chips:,} chips of a {family} pod")
        if not 1 <= slices <= MAX_DEVICES // math.prod(sides):
            raise HlopassError(f"slices must be at least 1, and hold at most {MAX_DEVICES:,} chips in all")
        return cls(f"{family}:{'x'.join(map(str, sides))}", slices)

    def __str__(self) -> str:
        return self.name if self.slices == 1 else f"{self.slices} slices of {self.name}"

    @property
    def is_topology(self) -> bool:
        return self.name not in _LOCAL

    @property
    def platform(self) -> str:
        """The name that JAX lowers for."""
        return "tpu" if self.is_topology else "cuda" if self.name == "gpu" else self.name

    @property
    def sides(self) -> tuple[int, ...]:
        return tuple(map(int, self.name.partition(":")[2].split("x")))

    @property
    def device_count(self) -> int:
        """How many devices a topology has. In some generations a chip is two."""
        return math.prod(self.sides) * self.slices * self._generation.devices_per_chip

    @property
    def _most_bytes(self) -> int:
        return self._generation.gibibytes << 30

    @property
    def _generation(self) -> _Generation:
        return _GENERATIONS[self.name.partition(":")[0]]

    @property
    def wraparound(self) -> tuple[bool, ...]:
        """For each of three dimensions, whether a link joins its last chip to its first."""
        generation = self._generation
        if generation.rank == 3:
            return (all(side % generation.ring == 0 for side in self.sides),) * 3
        return (*(side == generation.ring for side in self.sides), False)


def _cloud_shape(name: str, generation: _Generation) -> list[int]:
    """Return the most cube-like shape, which is Cloud's default."""
    chips, odd = divmod(int(name.rpartition("-")[2]), generation.cores_per_chip)
    cubes, rest = divmod(chips, generation.ring**3)
    if generation.rank == 3 and not odd and not rest:  # Large slices are built from 4x4x4 cubes.
        counts = [count for count in range(1, cubes + 1) if cubes % count == 0]
        shapes = (each for each in combinations_with_replacement(counts, 3) if math.prod(each) == cubes)
        return [generation.ring * count for count in min(shapes, key=sum)]
    if odd or chips & (chips - 1):
        raise HlopassError(f"'{name}' has no default shape; name its topology, as in v5e:2x4")
    sides = [1] * generation.rank
    while math.prod(sides) < chips:
        smallest = [index for index, side in enumerate(sides) if side == min(sides)]
        sides[smallest[0] if min(sides) == 1 else smallest[-1]] *= 2
    return sides
