"""What to compile for: the attached devices of a platform, or a number of chips that need not be attached."""

from __future__ import annotations

import math
import re
from itertools import combinations_with_replacement
from typing import NamedTuple

from hlopass.errors import HlopassError, abridged, suggestion
from hlopass.support import MAX_DEVICES
from hlopass.targets._chips import CHIPS, Chip, Torus
from hlopass.targets._cuda import card_count
from hlopass.targets._platforms import PLATFORMS

_ATTACHED = {rules.attached: name for name, rules in PLATFORMS.items()}
_TOPOLOGY = re.compile(r"([a-z0-9-]+):([1-9][0-9]{0,6}(?:x[1-9][0-9]{0,6})*)")
_CLOUD_NAME = re.compile(r"([a-z0-9]+)-([1-9][0-9]{0,6})")
_ALIASES = {"v5litepod": "v5e", "v5lite": "v5e", "7x": "tpu7x", "v7x": "tpu7x"}
_TPU_EXAMPLES = ("v4:2x2x1", "v5e:2x4", "v5p:2x2x2", "v6e:2x4", "tpu7x:2x2x1", "v5litepod-8")
_EXAMPLES = (*_ATTACHED, *_TPU_EXAMPLES, *(f"{name}:8" for name, chip in CHIPS.items() if chip.gpu))


class Target(NamedTuple):
    """What a module is compiled for. A TPU topology may stand for several `slices`."""

    name: str
    """`cpu`, `gpu`, `tpu`, a topology as libtpu spells it, or a number of GPUs such as `h100:16`."""
    slices: int = 1

    @classmethod
    def parse(cls, text: str, slices: int = 1) -> Target:
        """Read a target as `--target` takes it, such as `cpu`, `v5e:2x4` or `h100:8`."""
        name = text.strip().lower()
        match = _TOPOLOGY.fullmatch(name) or _CLOUD_NAME.fullmatch(name)
        chip = CHIPS.get(_ALIASES.get(match[1], match[1])) if match else None
        if slices != 1 and (name in _ATTACHED or (chip and not chip.torus)):
            raise HlopassError(f"slices need a TPU topology such as v5e:2x4, not '{name}'")
        if name in _ATTACHED:
            return cls(name)
        if match is None or chip is None:
            raise HlopassError(f"unknown target '{abridged(text)}'{suggestion(name, _EXAMPLES)}")
        if chip.torus:
            sides = _slice_sides(name, chip.name, match[2], chip.torus)
        else:
            sides = [card_count(name, chip, match[2])]
        if math.prod(sides) > MAX_DEVICES:
            raise HlopassError(f"a target has at most {MAX_DEVICES:,} chips")
        if not 1 <= slices <= MAX_DEVICES // math.prod(sides):
            raise HlopassError(f"slices must be at least 1, and hold at most {MAX_DEVICES:,} chips in all")
        return cls(f"{chip.name}:{'x'.join(map(str, sides))}", slices)

    def __str__(self) -> str:
        return self.name if self.slices == 1 else f"{self.slices} slices of {self.name}"

    @property
    def platform(self) -> str:
        """The name that JAX lowers for: `cpu`, `cuda` or `tpu`."""
        return _ATTACHED.get(self.name) or self.chip.platform

    @property
    def is_offline(self) -> bool:
        """Whether it names its hardware, and so compiles without any."""
        return self.name not in _ATTACHED

    @property
    def attached(self) -> Target:
        """The target that runs what is compiled for this one."""
        return Target(PLATFORMS[self.platform].attached)

    @property
    def chip(self) -> Chip:
        """The chip of a target that is offline."""
        return CHIPS[self.name.partition(":")[0]]

    @property
    def sides(self) -> tuple[int, ...]:
        return tuple(map(int, self.name.partition(":")[2].split("x")))

    @property
    def device_count(self) -> int:
        """How many devices a target that is offline has. In some generations a chip is two."""
        torus = self.chip.torus
        return math.prod(self.sides) * self.slices * (torus.devices_per_chip if torus else 1)

    @property
    def wraparound(self) -> tuple[bool, ...]:
        """For each of three dimensions, whether a link joins its last chip to its first."""
        torus = self.chip.torus
        if torus is None:
            return (False,) * 3
        if torus.rank == 3:
            return (all(side % torus.ring == 0 for side in self.sides),) * 3
        return (*(side == torus.ring for side in self.sides), False)


def _slice_sides(name: str, family: str, size: str, torus: Torus) -> list[int]:
    """Return the sides of a slice that is named as a topology, or as on Cloud."""
    sides = [*map(int, size.split("x"))] if ":" in name else _cloud_shape(name, torus)
    if len(sides) != torus.rank:
        example = "x".join("2" * torus.rank)
        raise HlopassError(f"a {family} topology has {torus.rank} sides, as in {family}:{example}")
    if math.prod(sides) > torus.most_chips:
        raise HlopassError(f"'{name}' is more than the {torus.most_chips:,} chips of a {family} pod")
    return sides


def _cloud_shape(name: str, torus: Torus) -> list[int]:
    """Return the most cube-like shape, which is Cloud's default."""
    chips, odd = divmod(int(name.rpartition("-")[2]), torus.cores_per_chip)
    cubes, rest = divmod(chips, torus.ring**3)
    if torus.rank == 3 and not odd and not rest:  # Large slices are built from 4x4x4 cubes.
        counts = [count for count in range(1, cubes + 1) if cubes % count == 0]
        shapes = (shape for shape in combinations_with_replacement(counts, 3) if math.prod(shape) == cubes)
        return [torus.ring * count for count in min(shapes, key=sum)]
    if odd or chips & (chips - 1):
        raise HlopassError(f"'{name}' has no default shape; name its topology, as in v5e:2x4")
    sides = [1] * torus.rank
    while math.prod(sides) < chips:
        smallest = [index for index, side in enumerate(sides) if side == min(sides)]
        sides[smallest[0] if min(sides) == 1 else smallest[-1]] *= 2
    return sides
