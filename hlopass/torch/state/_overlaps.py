"""Finds the tensors that share memory. A trace takes each input for a value of its own."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from hlopass.compat import tensors

_ANYWHERE = np.empty(1, np.uint8)


def overlapping_pairs(numbered: Mapping[int, Any]) -> Iterator[tuple[int, int]]:
    """Yield the numbers of each two tensors that have an element in common."""
    by_storage: dict[int, list[int]] = {}
    for number, tensor in numbered.items():
        if tensors.has_memory(tensor) and tensor.numel():
            by_storage.setdefault(tensors.storage_id(tensor), []).append(number)
    for sharing in (each for each in by_storage.values() if len(each) > 1):
        footprints = {number: _footprint(numbered[number]) for number in sharing}
        bounds = {number: np.lib.array_utils.byte_bounds(each) for number, each in footprints.items()}
        unfinished: list[int] = []
        for number in sorted(sharing, key=bounds.__getitem__):
            unfinished = [each for each in unfinished if bounds[each][1] > bounds[number][0]]
            yield from (
                (each, number)
                for each in unfinished
                if np.shares_memory(footprints[each], footprints[number])
            )
            unfinished.append(number)


def repeats_elements(tensor: Any) -> bool:
    """Whether a tensor is expanded, so that it could not take a different value at each place."""
    return any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride()))


def _footprint(tensor: Any) -> Any:
    """Return an array that is laid out as the tensor's bytes are. It has no memory, and must not be read."""
    size = tensor.element_size()
    strides = [size * each for each in (tensor.storage_offset(), *tensor.stride())]
    return np.lib.stride_tricks.as_strided(_ANYWHERE, (2, *tensor.shape, size), (*strides, 1))[1]
