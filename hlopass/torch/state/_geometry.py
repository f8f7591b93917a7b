"""How a tensor's elements lie in its storage."""

from __future__ import annotations

import math
from functools import lru_cache
from typing import NamedTuple

import torch

CPU = torch.device("cpu")


class Type(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype


class Geometry(NamedTuple):
    """A tensor's type, strides and offset. The last two count in elements."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...]
    offset: int = 0

    @staticmethod
    def of(tensor: torch.Tensor) -> Geometry:
        return Geometry(tuple(tensor.shape), tensor.dtype, tensor.stride(), tensor.storage_offset())

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * int(self.dtype.itemsize)

    @property
    def span(self) -> int:
        """The number of places from the first element to the last."""
        return self.count and 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides))

    @property
    def is_nested(self) -> bool:
        """Whether each dimension steps over all the faster ones, so that no two elements share a place."""
        span = 1
        for stride, size in sorted((stride, size) for size, stride in zip(self.shape, self.strides)):
            if size > 1 and stride < span:
                return not self.count
            span += (size - 1) * stride
        return True

    @property
    def is_dense(self) -> bool:
        """Whether the elements leave no gap, and share no place."""
        return self.span == self.count and self.is_nested


@lru_cache(maxsize=4096)
def dense(type: Type, strides: tuple[int, ...] = ()) -> Geometry:
    """Return a geometry with no gap or overlap, whose dimensions are in the order of these strides."""
    order = range(len(type.shape))[::-1]
    is_repeated = any(size > 1 and not stride for size, stride in zip(type.shape, strides))
    packed, step = [0] * len(order), 1
    for dim in sorted(order, key=strides.__getitem__) if strides and not is_repeated else order:
        packed[dim], step = step, step * max(type.shape[dim], 1)
    return Geometry(*type, tuple(packed))


def dense_like(tensor: torch.Tensor) -> Geometry:
    """Return the geometry of a copy of the tensor that keeps the order of its dimensions."""
    return dense(Type(tuple(tensor.shape), tensor.dtype), tensor.stride())


class Layout(NamedTuple):
    """All that it takes to make a tensor on a storage of its own."""

    geometry: Geometry
    device: torch.device
    nbytes: int

    @staticmethod
    @lru_cache(maxsize=4096)
    def of(geometry: Geometry, device: torch.device) -> Layout:
        return Layout(geometry, device, geometry.span * int(geometry.dtype.itemsize))
