"""Says which op of a function cannot be traced, on which line, and what to do about it."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from hlopass.compat import torch_tracing
from hlopass.errors import HlopassError, SourceLocation
from hlopass.torch.xla._operands import Operands
from hlopass.torch.xla._places import is_library
from hlopass.torch.xla._stand_ins import STAND_IN

_BRANCH = "choose with torch.where in place of a branch, or pass a Python number"
_READ = "return the tensor, and read it after the call"
_SHAPE = "its shape would depend on the data; keep the shape, and mask with torch.where"
_DEVICE = "a tensor on the CPU cannot take traced values; create it with the device of an input"
_OPTIMIZER = "the optimizer, or its closure, reads a value; AdamW, SGD and most others do not"
_FALLBACK = "torch_xla computes it on the CPU; write it with other ops, or in JAX with call_jax"
_REMEDIES = {
    "__bool__": _BRANCH,
    **dict.fromkeys(
        [
            "item",
            "tolist",
            "numpy",
            "cpu",
            "to",
            "__float__",
            "__int__",
            "__index__",
            "__format__",
            "__repr__",
            "__array__",
        ],
        _READ,
    ),
    **dict.fromkeys(
        [
            "nonzero",
            "argwhere",
            "where",
            "masked_select",
            "unique",
            "bincount",
            "repeat_interleave",
            "__getitem__",
        ],
        _SHAPE,
    ),
    **dict.fromkeys(["copy_", "__setitem__"], _DEVICE),
}


@contextmanager
def locating_refusals(operands: Operands) -> Iterator[None]:
    before = torch_tracing.fallback_counts()
    try:
        yield
    except HlopassError as error:
        raise _located(error, error) from error.__cause__
    except RuntimeError as error:
        call = operands.failed_call or "sync"
        if STAND_IN not in str(error):
            raise
        counts = torch_tracing.fallback_counts()
        fallen = [name for name in counts if counts[name] != before.get(name) and "_local_scalar" not in name]
        op = fallen[-1] if fallen and call not in _REMEDIES else call
        is_in_place = call.endswith("_") and not call.endswith("__")
        remedy = _REMEDIES.get(call, _FALLBACK if fallen else _DEVICE if is_in_place else _READ)
        packages = (frame.f_globals.get("__package__") for frame, _ in traceback.walk_tb(error.__traceback__))
        remedy = _OPTIMIZER if remedy == _READ and "torch.optim" in packages else remedy
        refusal = HlopassError(f"the function computes a value while it is traced, in {op}", notes=[remedy])
        raise _located(refusal, error) from None


def _located(refusal: HlopassError, cause: Exception) -> HlopassError:
    places = [
        SourceLocation(frame.f_code.co_filename, line, 1)
        for frame, line in traceback.walk_tb(cause.__traceback__)
        if not is_library(frame) and frame.f_globals.get("__name__") != "contextlib"
    ]
    if places and refusal.location is None:
        refusal.location = places[-1]
        refusal.notes += [f"it was reached from {places[0]}"] * (len(places) > 1)
    return refusal
