"""Adapts the operands of each call into PyTorch, so that the function meets only stand-ins of its state."""

from __future__ import annotations

from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from hlopass.compat import torch_tracing
from hlopass.torch.state import Guards, reads_only_metadata, release
from hlopass.torch.tracing._tensors import map_tensors
from hlopass.torch.tracing._tracer import Tracer

_READ_GRADIENT = torch.Tensor.grad.__get__
# PyTorch reads these factors as numbers. Each is given with the operand that it multiplies.
_FACTORS = {
    **dict.fromkeys(["add", "add_", "sub", "sub_"], "alpha"),
    **dict.fromkeys(["addcdiv", "addcdiv_", "addcmul", "addcmul_"], "value"),
}
_COMPARISONS = {
    f"{around}{name}{around}" for name in ("eq", "ne", "lt", "le", "gt", "ge") for around in ("", "__")
}


class Operands(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, tracer: Tracer, guards: Guards) -> None:
        super().__init__()
        self.stand_ins: dict[int, Any] = {}
        """By the id of a tensor of the state. It reaches the references that the function holds by itself."""
        self.signs: dict[int, float] = {}
        """By the id of a stand-in, a number that compares with zero as its value does."""
        self.failed_call = ""
        self.gradients_read: set[int] = set()
        """The ids of the stand-ins whose `grad` the function has read."""
        self._tracer, self._guards = tracer, guards
        self._guarded = WeakIdKeyDictionary()

    def resolve(self, tensor: Any) -> Any:
        """Return what the graph reads in a tensor's place. One that is no input is guarded from now on."""
        tensor = self.substituted(tensor)
        if not self._tracer.is_traced(tensor) and tensor not in self._guarded:
            self._guarded[tensor] = None
            release(tensor)
            with torch_tracing.outside_dispatch_modes():
                self._guards.note_constants([tensor])
        return tensor

    def substituted(self, tensor: Any) -> Any:
        return self.stand_ins.get(id(tensor), tensor)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if (
            name in _COMPARISONS
            and id(args[0]) in self.signs
            and isinstance(args[1], int | float)
            and not args[1]
        ):
            return function(torch.tensor(self.signs[id(args[0])]), args[1])
        change = self.substituted if reads_only_metadata(function) else self.resolve
        args, kwargs = map_tensors(change, (args, kwargs or {}))
        if function == _READ_GRADIENT:
            self.gradients_read.add(id(args[0]))
        if name in _FACTORS and isinstance(kwargs.get(_FACTORS[name]), torch.Tensor) and len(args) > 1:
            args = (args[0], args[1] * kwargs.pop(_FACTORS[name]), *args[2:])
        try:
            return self._tracer.call(function, args, kwargs)
        except Exception:
            self.failed_call = name
            raise
