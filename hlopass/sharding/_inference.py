"""Finds one mesh, with its device order, on which a set of shardings can all be written.

A tensor dimension gives each device a coordinate. The mesh's axes are the finest independent digits of all
those coordinates, so only the slices that the devices hold matter, and never how a device list was written.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from hlopass.sharding._mesh import Integers, Mesh, digits_of, linear_run, relabelled
from hlopass.sharding._model import NO_MESH, Sharding

# Every subset of eight axes. Without a limit, a few groupings could have exponentially many overlaps.
_MAX_OVERLAPS = 256


def infer_mesh(shardings: Iterable[Sharding]) -> Mesh | None:
    """The coarsest mesh that expresses every sharding, or None if no single mesh does.

    Its axes are named `axis0`, `axis1`, ..., and its devices are in plain order where that is possible.
    """
    telling = [sharding for sharding in dict.fromkeys(shardings) if sharding.tells_devices_apart]
    if not telling:
        return NO_MESH
    devices = sorted(telling[0].mesh.devices)
    if any(sorted(sharding.mesh.devices) != devices for sharding in telling):
        return None
    tilings = _distinct(sharding.mesh.coordinates(dim.axes) for sharding in telling for dim in sharding.dims)
    groupings = _distinct(
        sharding.mesh.coordinates(axes)
        for sharding in telling
        for axes in (sharding.manual, sharding._forbidden, sharding.unreduced)
    )
    # A set of axes fixes groups of devices but not their numbering, so its own is only a first guess.
    attempts: Sequence[Callable[[], list[Integers] | None]] = (
        lambda: _plain_axes([*tilings, *map(relabelled, groupings)], len(devices)),
        lambda: _finest_digits([*tilings, *groupings]),
        lambda: _with_groupings(_finest_digits(tilings), groupings),
    )
    for attempt in attempts:
        mesh = _mesh_of(attempt(), devices)
        if mesh is not None and all(sharding.try_on(mesh) for sharding in telling):
            return mesh
    return None


def _distinct(coordinates: Iterable[Integers]) -> list[Integers]:
    """Return each coordinate once, and none that is zero for all devices."""
    return list({coordinate.tobytes(): coordinate for coordinate in coordinates if coordinate.any()}.values())


def _size(coordinate: Integers) -> int:
    return int(coordinate.max()) + 1


def _plain_axes(coordinates: Sequence[Integers], count: int) -> list[Integers] | None:
    """The axes, if the devices can stay in the order 0, 1, 2, ..."""
    cuts = {1, count}
    for coordinate in coordinates:
        if (digits := digits_of(coordinate)) is None:
            return None
        cuts.update(cut for digit in digits for cut in (digit.stride, digit.stride * digit.size))
    spans = list(itertools.pairwise(sorted(cuts, reverse=True)))
    if any(high % low for high, low in spans):
        return None
    return [np.arange(count) % high // low for high, low in spans]


def _finest_digits(coordinates: Sequence[Integers]) -> list[Integers] | None:
    """Split coordinates that share a digit until all are independent or equal."""
    digits = _distinct(coordinates)
    while True:
        for index, other in itertools.permutations(range(len(digits)), 2):
            coordinate = digits[index]
            if minor := _shared_boundary(coordinate, digits[other]):
                digits[index : index + 1] = [coordinate // minor, coordinate % minor]
                digits = _distinct(digits)
                break
        else:
            return digits
        if len(digits) > len(coordinates) * len(coordinate).bit_length():
            return None


def _shared_boundary(coordinate: Integers, other: Integers) -> int | None:
    """The size of a minor part of `coordinate` that `other` treats differently from the rest."""
    # For each value, the lowest `other` is what the shared digits add. It is linear within a digit.
    size = _size(coordinate)
    minor = linear_run(_lowest(other, coordinate))
    return minor if 1 < minor < size and size % minor == 0 else None


def _lowest(values: Integers, labels: Integers) -> Integers:
    """For each label, the lowest of the values that have it."""
    lowest = np.full(_size(labels), _size(values))
    np.minimum.at(lowest, labels, values)
    return lowest


def _with_groupings(digits: list[Integers] | None, groupings: Sequence[Integers]) -> list[Integers] | None:
    """Add, for each grouping, a digit for what it distinguishes beyond the digits that it already fixes."""
    if digits is None:
        return None
    for grouping in sorted(_with_overlaps(groupings), key=_size):
        digits = _distinct(part for digit in digits for part in _split_by(digit, grouping))
        fixed = [digit for digit in digits if _determines(grouping, digit)]
        _, first, inverse = np.unique(grouping, return_index=True, return_inverse=True)
        digits = _distinct([*digits, _rank_within(_joint(fixed, len(grouping))[first])[inverse]])
    return digits


def _with_overlaps(groupings: Sequence[Integers]) -> list[Integers]:
    """The groupings, and one for the axes that any of them have in common."""
    found: list[Integers] = []
    for grouping in groupings:
        overlaps = [relabelled(_lowest(other, grouping)[grouping]) for other in found[:_MAX_OVERLAPS]]
        found = _distinct([*found, relabelled(grouping), *overlaps])
    return found


def _split_by(digit: Integers, grouping: Integers) -> list[Integers]:
    """The parts of a digit, major first, each of which is constant or varies freely within a group."""
    free = np.unique(digit[grouping == grouping[digit.argmin()]])
    cuts = {1, _size(digit)}
    while len(free) > 1:
        run = linear_run(free)
        cuts |= {int(free[1]), int(free[1]) * run}
        free = free[::run]
    return [digit % high // low for high, low in itertools.pairwise(sorted(cuts, reverse=True))]


def _determines(labels: Integers, coordinate: Integers) -> bool:
    return len(np.unique(labels * _size(coordinate) + coordinate)) == _size(labels)


def _joint(digits: Sequence[Integers], count: int) -> Integers:
    cell = np.zeros(count, np.int64)
    for digit in digits:
        cell = cell * _size(digit) + digit
    return cell


def _rank_within(cells: Integers) -> Integers:
    """For each entry, how many earlier entries are in the same cell."""
    order = np.argsort(cells, kind="stable")
    ranks = np.empty_like(cells)
    ranks[order] = np.arange(len(cells)) - np.searchsorted(cells[order], cells[order])
    return ranks


def _mesh_of(digits: list[Integers] | None, devices: Sequence[int]) -> Mesh | None:
    count = len(devices)
    if digits is None or count % math.prod(map(_size, digits)):
        return None
    axes = _distinct([*digits, _rank_within(_joint(digits, count))])
    if math.prod(map(_size, axes)) != count:
        return None
    order = np.argsort(_joint(axes, count))
    return Mesh(
        {f"axis{index}": _size(axis) for index, axis in enumerate(axes)}, np.array(devices)[order].tolist()
    )
