"""The boxes of a tensor that are written, read and checked as one."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hlopass.ir import Array

_BLOCK_BYTES = 8 << 20


class Block(NamedTuple):
    start: Sequence[int]
    shape: Sequence[int]
    checksum: int | None
    """The CRC-32 of its elements in row-major order. A file that hlopass did not write has none."""

    @property
    def box(self) -> tuple[Any, ...]:
        """The index that selects it, which gives an array even from one of no dimensions."""
        return *(slice(first, first + size) for first, size in zip(self.start, self.shape)), ...

    def overlaps(self, shard: tuple[slice, ...]) -> bool:
        return all(
            (other.start or 0) < own.stop and (other.stop is None or own.start < other.stop)
            for own, other in zip(self.box, shard)
        )

    def runs(self, values: Array, whole: Sequence[int]) -> Iterator[tuple[int, memoryview]]:
        """Yield each stretch of its contiguous `values` that is unbroken in a tensor of the shape `whole`.

        With it comes its offset in that tensor, in bytes.
        """
        strides = [math.prod(whole[dim + 1 :]) * values.itemsize for dim in range(len(whole))]
        last_cut = max((dim for dim, size in enumerate(whole) if self.shape[dim] != size), default=0)
        offsets = np.array([sum(first * stride for first, stride in zip(self.start, strides))], np.int64)
        for size, stride in zip(self.shape[:last_cut], strides):
            offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
        return zip(offsets.tolist(), (run.data for run in _bytes_of(values).reshape(len(offsets), -1)))


def split(start: Sequence[int], shape: Sequence[int], itemsize: int) -> Iterator[Block]:
    """Cut a box between its rows, into blocks of a few megabytes."""
    if not shape:
        yield Block(start, shape, None)
    elif math.prod(shape):
        rows = max(1, _BLOCK_BYTES // (math.prod(shape[1:]) * itemsize))
        for row in range(0, shape[0], rows):
            yield Block((start[0] + row, *start[1:]), (min(rows, shape[0] - row), *shape[1:]), None)


def checksum_of(values: Array) -> int:
    return zlib.crc32(_bytes_of(values).data)


def _bytes_of(values: Array) -> Array:
    return values.reshape(-1).view(np.uint8)
