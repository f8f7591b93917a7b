"""Recognises an array as a mixed-radix function of its index, which is what a mesh axis is."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from hlopass.sharding._mesh import Integers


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
