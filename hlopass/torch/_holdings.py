"""Keeps a state's values on the devices between calls.

A holding is one array there. It has the value of one tensor of the user's, or of several if a pass stacked
them. All compiled functions share the holdings, so one that evaluates sees the weights that another has
trained.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hlopass.compat import pytorch
from hlopass.errors import HlopassError
from hlopass.runtime import from_torch, to_host, to_torch

_BY_TENSOR: weakref.WeakValueDictionary[int, Holding] = weakref.WeakValueDictionary()


class Holding:
    def __init__(self, tensors: Sequence[Any], array: Any, *, is_stacked: bool) -> None:
        self.tensors, self.array, self.is_stacked = tensors, array, is_stacked
        self.is_ahead = False
        """The array has values that the tensors lack."""
        self._marks = list(map(_mark, tensors))
        _BY_TENSOR.update(dict.fromkeys(map(id, tensors), self))

    def is_current_for(self, tensors: Sequence[Any], *, is_stacked: bool) -> bool:
        """Whether it holds just these tensors, and the user has changed none of them since."""
        return is_stacked == self.is_stacked and list(map(_mark, tensors)) == self._marks

    def write_back(self) -> None:
        """A tensor that the user has changed since, as loading a checkpoint does, keeps that value."""
        behind = [
            index
            for index, each in enumerate(self.tensors)
            if self.is_ahead and _mark(each) == self._marks[index]
        ]
        if behind:
            values = to_torch(*to_host([self.array]))
            for index in behind:
                self.tensors[index].detach().copy_(values[index] if self.is_stacked else values)
                self._marks[index] = _mark(self.tensors[index])
        self.is_ahead = False


def holding_for(tensors: Sequence[Any], *, is_stacked: bool) -> Holding:
    """Return the holding of the tensors. A new one has its array on the host."""
    found = _BY_TENSOR.get(id(tensors[0]))
    if found and found.is_current_for(tensors, is_stacked=is_stacked):
        return found
    release(tensors)
    return Holding(tensors, host_array(tensors, is_stacked=is_stacked), is_stacked=is_stacked)


def host_array(tensors: Sequence[Any], *, is_stacked: bool) -> Any:
    if any(each.is_meta for each in tensors):
        raise HlopassError("a tensor on the meta device has no values to run on", notes=["export needs none"])
    # It is a copy, because a CPU device would otherwise share the tensor's memory.
    return np.stack([from_torch(each) for each in tensors])[... if is_stacked else (0, ...)]


def write_back(tensors: Iterable[Any]) -> None:
    for tensor in tensors:
        if holding := _BY_TENSOR.get(id(tensor)):
            holding.write_back()


def release(tensors: Sequence[Any]) -> None:
    """Bring the tensors up to date, and forget the arrays that held them."""
    write_back(tensors)
    for tensor in tensors:
        if holding := _BY_TENSOR.get(id(tensor)):
            holding.array = None
            for each in holding.tensors:
                del _BY_TENSOR[id(each)]


def _mark(tensor: Any) -> tuple[int, int, int]:
    """It changes when the tensor is changed in place, or is given other data."""
    version = 0 if tensor.is_inference() else pytorch.version_of(tensor)
    return id(tensor), version, tensor.data_ptr() if tensor.is_cpu else 0
