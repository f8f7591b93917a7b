"""Keeps a subnormal epsilon out of the programs, since XLA takes it for zero on a CPU and a TPU.

`log(p + 1e-40)` would be infinite. So PyTorch computes an op that is given such a number, and each op after
it, until a result has no subnormal element.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from hlopass.compat.dispatch_keys import plainly
from hlopass.compat.tensors import has_storage, storage_of
from hlopass.errors import HlopassError
from hlopass.torch.state import tensors_in

_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny
# Eager PyTorch itself rounds a number that is no larger than this to zero.
_LARGEST_ZERO = 2.0**-150


class SubnormalError(HlopassError):
    """An op is given a number that XLA would take for zero."""


def subnormal_among(numbers: Iterable[Any], args: Sequence[Any]) -> SubnormalError | None:
    """Return the error if one of an op's numbers is subnormal in float32, unless it computes in float64."""
    for number in numbers:
        is_subnormal = type(number) is float and _LARGEST_ZERO < abs(number) < _SMALLEST_NORMAL
        if is_subnormal and all(operand.dtype != torch.float64 for operand in tensors_in(args)):
            remedy = f"use a number of at least {_SMALLEST_NORMAL:.2g}"
            return SubnormalError(f"XLA takes the subnormal number {number:.2g} for zero", notes=[remedy])
    return None


class SubnormalTensors:
    """The tensors of one call that got subnormal elements so. Their storages carry this object as a mark."""

    exist = False

    def are_among(self, args: Sequence[Any]) -> bool:
        stored = filter(has_storage, tensors_in(args))
        return any(getattr(storage_of(operand), "subnormal_in", None) is self for operand in stored)

    def note_results(self, returned: Any) -> None:
        """Hear of an op that PyTorch has run for that reason."""
        with plainly():
            for result in tensors_in(returned):
                if result.is_floating_point() and ((result != 0) & (result.abs() < _SMALLEST_NORMAL)).any():
                    storage_of(result).subnormal_in, self.exist = self, True
