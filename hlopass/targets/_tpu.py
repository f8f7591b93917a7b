"""The shapes of TPU slices."""

from __future__ import annotations

import math
from itertools import combinations_with_replacement

from hlopass.errors import HlopassError
from hlopass.targets._chips import Torus


def sides_of(name: str, family: str, size: str, torus: Torus) -> list[int]:
    """Return the sides of a slice that is named as a topology, or as on Cloud."""
    sides = [*map(int, size.split("x"))] if ":" in name else _cloud_shape(name, torus)
    if len(sides) != torus.rank:
        example = "x".join("2" * torus.rank)
        raise HlopassError(f"a {family} topology has {torus.rank} sides, as in {family}:{example}")
    if math.prod(sides) > torus.most_chips:
        raise HlopassError(f"'{name}' is more than the {torus.most_chips:,} chips of a {family} pod")
    return sides


def wraparound_of(sides: tuple[int, ...], torus: Torus) -> tuple[bool, ...]:
    if torus.rank == 3:
        return (all(side % torus.ring == 0 for side in sides),) * 3
    return (*(side == torus.ring for side in sides), False)


def _cloud_shape(name: str, torus: Torus) -> list[int]:
    """Return the most cube-like shape, which is Cloud's default."""
    chips, odd = divmod(int(name.rpartition("-")[2]), torus.cores_per_chip)
    cubes, rest = divmod(chips, torus.ring**3)
    if torus.rank == 3 and not odd and not rest:  # Large slices are built from 4x4x4 cubes.
        counts = [count for count in range(1, cubes + 1) if cubes % count == 0]
        shapes = (each for each in combinations_with_replacement(counts, 3) if math.prod(each) == cubes)
        return [torus.ring * count for count in min(shapes, key=sum)]
    if odd or chips & (chips - 1):
        raise HlopassError(f"'{name}' has no default shape; name its topology, as in v5e:2x4")
    sides = [1] * torus.rank
    while math.prod(sides) < chips:
        smallest = [index for index, side in enumerate(sides) if side == min(sides)]
        sides[smallest[0] if min(sides) == 1 else smallest[-1]] *= 2
    return sides
