"""A named grid of devices, and the mixed-radix digits of a device's position, which are its axes."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hlopass.errors import HlopassError, abridged, unknown_name
from hlopass.support import MAX_DEVICES

Integers = NDArray[np.int64]


class Axis(NamedTuple):
    """A mesh axis by its `name` or, with a `size`, the factor of it that follows a factor of `pre_size`."""

    name: str
    pre_size: int = 1
    size: int | None = None

    def __str__(self) -> str:
        return self.name if self.size is None else f"{self.name}:({self.pre_size}){self.size}"


@dataclass(frozen=True, init=False)
class Mesh:
    """`axes` with their sizes, major first, and the `device_ids` at the positions (None for 0, 1, 2, ...).

    A mesh with no axes says nothing about devices, unless it holds one device id: Shardy's maximal mesh.
    """

    axes: tuple[tuple[str, int], ...]
    device_ids: tuple[int, ...] | None

    def __init__(
        self,
        axes: Mapping[str, int] | Iterable[tuple[str, int]] = (),
        device_ids: Iterable[int] | None = None,
    ) -> None:
        pairs = axes.items() if isinstance(axes, Mapping) else axes
        object.__setattr__(self, "axes", tuple((str(name), operator.index(size)) for name, size in pairs))
        if len(self.shape) != len(self.axes):
            raise HlopassError("the mesh names an axis twice")
        if any(size < 1 for size in self.shape.values()):
            raise HlopassError("a mesh axis must have a size of at least 1")
        check_device_count(self.size)
        ids = None if device_ids is None else tuple(map(operator.index, device_ids))
        if ids is not None:
            check_device_list(ids, self.size)
        object.__setattr__(self, "device_ids", None if self.axes and ids == tuple(range(self.size)) else ids)

    @classmethod
    def parse(cls, text: str, device_ids: Iterable[int] | None = None) -> Mesh:
        """Read `data=2,model=4`."""
        axes = []
        for entry in text.split(","):
            name, _, size = map(str.strip, entry.partition("="))
            is_number = size.isascii() and size.isdigit() and len(size) < 20
            if not (name and name.isprintable() and is_number):
                raise HlopassError(f"cannot read the mesh {abridged(text)!r}; write it as data=2,model=4")
            axes.append((name, int(size)))
        return cls(axes, device_ids)

    def __str__(self) -> str:
        text = ",".join(f"{name}={size}" for name, size in self.axes) or "no axes"
        return text + (f" on devices {abridged(str(list(self.device_ids)))}" if self.device_ids else "")

    @cached_property
    def shape(self) -> dict[str, int]:
        """The size of each axis, by its name."""
        return dict(self.axes)

    @cached_property
    def size(self) -> int:
        """The number of devices."""
        return math.prod(size for _, size in self.axes)

    @property
    def devices(self) -> Sequence[int]:
        """The device at each position."""
        return self.device_ids or range(self.size)

    @property
    def is_maximal(self) -> bool:
        """Whether the mesh stands for one device alone."""
        return not self.axes and self.device_ids is not None

    def axis_size(self, axis: Axis) -> int:
        """Return the size of an axis, or of a factor of one."""
        if axis.name not in self.shape:
            raise unknown_name("mesh axis", axis.name, self.shape)
        return self.shape[axis.name] if axis.size is None else axis.size

    def size_along(self, axes: Iterable[Axis]) -> int:
        """Return the number of devices that `axes` span together."""
        return math.prod(map(self.axis_size, axes))

    @property
    def is_inferred(self) -> bool:
        """Whether the axes have the names that `infer_mesh` gives them."""
        return all(name == f"axis{index}" for index, name in enumerate(self.shape))

    @property
    def is_stand_in(self) -> bool:
        """Whether this is the mesh that reading a GSPMD sharding makes up, with one axis to a dimension."""
        return all(name == f"d{index}" for index, name in enumerate(self.shape))

    def require_no_device_missing(self) -> None:
        """Refuse ids that are not 0 to n - 1. A module counts from 0, whichever devices it later runs on."""
        if self.axes and self.device_ids and max(self.device_ids) >= self.size:
            missing = min(set(range(self.size)) - set(self.device_ids))
            raise HlopassError(
                f"device {missing} is missing, and device {max(self.device_ids)} is out of range "
                f"for {self.size} devices"
            )

    def _stride(self, axis: Axis) -> int:
        """How many positions lie between neighbours along `axis`."""
        major = math.prod(size for _, size in self.axes[: list(self.shape).index(axis.name)])
        return self.size // (major * axis.pre_size * self.axis_size(axis))

    @cached_property
    def positions(self) -> Integers:
        """The position of each device, in order of device id."""
        return np.argsort(self.device_ids) if self.device_ids else np.arange(self.size)

    def coordinates(self, axes: Iterable[Axis]) -> Integers:
        """Return each device's index along `axes` taken together, in order of device id."""
        coordinates = np.zeros(self.size, np.int64)
        for axis in axes:
            size = self.axis_size(axis)
            coordinates = coordinates * size + self.positions // self._stride(axis) % size
        return coordinates

    @property
    def whole_axes(self) -> tuple[Axis, ...]:
        """Each axis as an `Axis`, major first."""
        return tuple(map(Axis, self.shape))


def check_device_count(count: int) -> None:
    if count > MAX_DEVICES:
        shown = f"{count:,}" if count.bit_length() < 128 else "that many"
        raise HlopassError(f"{shown} devices are more than the limit of {MAX_DEVICES:,}")


def check_device_list(ids: Sequence[int], count: int) -> None:
    if len(ids) != count:
        raise HlopassError(f"{len(ids)} devices are listed where {count} are needed")
    if min(ids) < 0 or max(ids) >= MAX_DEVICES:
        raise HlopassError(f"device ids must lie between 0 and {MAX_DEVICES - 1:,}")
    if len(set(ids)) != count:
        raise HlopassError(f"device {int(np.argmax(np.bincount(ids) > 1))} is listed twice")


def factorizations(names: Sequence[str], device_count: int) -> Iterator[dict[str, int]]:
    """Yield each way to give the axes sizes whose product is the number of devices."""
    if not names:
        yield from [{}] if device_count == 1 else []
        return
    for size in range(device_count, 0, -1):
        if device_count % size == 0:
            yield from ({names[0]: size, **rest} for rest in factorizations(names[1:], device_count // size))


class Digit(NamedTuple):
    """The digit `index // stride % size`."""

    stride: int
    size: int


def linear_run(values: Integers) -> int:
    """How many of the leading values are 0, v, 2v, ..."""
    departs = np.flatnonzero(values != np.arange(len(values)) * values[1])
    return int(departs[0]) if departs.size else len(values)


def digits_of(values: Integers) -> list[Digit] | None:
    """The longest digits, major first, that spell `values[index]`; None if there are none."""
    index = np.arange(len(values))
    spelled = np.zeros_like(values)
    digits: list[Digit] = []
    weight, count = 1, int(values.max()) + 1
    while weight < count:
        stride = int(np.argmax(values == weight))
        if values[0] or not stride:
            return None
        size = linear_run(values[::stride])
        if len(values) % (stride * size):
            return None
        digits.append(Digit(stride, size))
        spelled += index // stride % size * weight
        weight *= size
    return digits[::-1] if np.array_equal(spelled, values) else None


def relabelled(labels: Integers) -> Integers:
    """The same partition, with its groups numbered in order of first appearance."""
    _, first, inverse = np.unique(labels, return_index=True, return_inverse=True)
    return np.argsort(np.argsort(first))[inverse]
