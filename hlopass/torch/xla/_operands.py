"""Adapts the operands of each call into PyTorch, so that code written for the CPU traces as it is."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch_xla
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from hlopass.compat import pytorch
from hlopass.errors import HlopassError
from hlopass.torch.state import Guards, reads_only_metadata, release

_READ_GRADIENT = torch.Tensor.grad.__get__
# PyTorch reads these factors as numbers. Each is given with the operand that it multiplies.
_FACTORS = {
    **dict.fromkeys(["add", "add_", "sub", "sub_"], "alpha"),
    **dict.fromkeys(["addcdiv", "addcdiv_", "addcmul", "addcmul_"], "value"),
}
_COMPARISONS = {
    f"{around}{name}{around}" for name in ("eq", "ne", "lt", "le", "gt", "ge") for around in ("", "__")
}
_ASSIGNMENTS = {
    f"__{name}__" for name in ("setitem", "set", "iadd", "isub", "imul", "itruediv", "ior", "iand")
}


class Operands(TorchFunctionMode):  # type: ignore[misc]
    def __init__(self, guards: Guards) -> None:
        super().__init__()
        self.stand_ins: dict[int, Any] = {}
        """By the id of a tensor of the state. It reaches the references that the function holds by itself."""
        self.signs: dict[int, float] = {}
        """By the id of a stand-in, a number that compares with zero as its value does."""
        self.failed_call = ""
        self.gradients_read: set[int] = set()
        """The ids of the stand-ins whose `grad` the function has read."""
        self._guards = guards
        self._guarded = WeakIdKeyDictionary()
        self._moved: dict[int, tuple[Any, int, Any]] = {}

    def has_read(self, tensor: Any) -> bool:
        """Whether a tensor that is no input became a constant of the graph."""
        return id(tensor) in self._moved

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if (
            name in _COMPARISONS
            and id(args[0]) in self.signs
            and isinstance(args[1], int | float)
            and not args[1]
        ):
            return function(torch.tensor(self.signs[id(args[0])]), args[1])
        found: list[Any] = []

        def substituted(tensor: Any) -> Any:
            found.append(self.stand_ins.get(id(tensor), tensor))
            return found[-1]

        args, kwargs = _mapped(substituted, (args, kwargs or {}))
        if function == _READ_GRADIENT:
            self.gradients_read.add(id(args[0]))
        if not reads_only_metadata(function):
            self._guard([each for each in found if not each.is_xla and each not in self._guarded])
        if len(found) > 1 and len({each.is_xla for each in found}) > 1:
            is_changed = name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__"))
            kept = args[0] if is_changed else kwargs.get("out")
            args, kwargs = _mapped(
                lambda each: each if each is kept else self._on_device(each), (args, kwargs)
            )
        if name in _FACTORS and isinstance(kwargs.get(_FACTORS[name]), torch.Tensor) and len(args) > 1:
            args = (args[0], args[1] * kwargs.pop(_FACTORS[name]), *args[2:])
        if name == "addmm" and args[0].is_xla and len(args) == 3 and kwargs.keys() & {"alpha", "beta"}:
            return _scaled_matmul(*args, **kwargs)
        if name in ("__getitem__", "__setitem__") and args[0].is_xla:
            args = (args[0], pytorch.within_bounds(args[1], args[0].shape), *args[2:])
        try:
            returned = function(*args, **kwargs)
        except Exception:
            self.failed_call = name
            raise
        return pytorch.with_usable_indices(returned)

    def _guard(self, constants: list[Any]) -> None:
        release(*constants)
        self._guarded.update((each, None) for each in constants)
        self._guards.note_constants(constants)

    def _on_device(self, tensor: Any) -> Any:
        if tensor.is_xla:
            return tensor
        # As a constant, a weight would miss every update.
        if tensor.is_meta or tensor.requires_grad or isinstance(tensor, torch.nn.Parameter):
            raise HlopassError(
                "the function reads a weight that is not an input", notes=["put its module in state"]
            )
        version = -1 if tensor.is_inference() else pytorch.version_of(tensor)
        if self._moved.get(id(tensor), (None, None))[1] != version:
            self._moved[id(tensor)] = (tensor, version, tensor.to(torch_xla.device()))
        return self._moved[id(tensor)][2]


def _scaled_matmul(bias: Any, left: Any, right: Any, *, beta: Any = 1, alpha: Any = 1) -> Any:
    """torch_xla lowers `addmm` only without its factors."""
    product = alpha * (left @ right)
    return product + beta * bias if beta else product


def _mapped(change: Callable[[Any], Any], value: Any) -> Any:
    """It runs several times for each op, and PyTorch's own `tree_map` is ten times slower."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if type(value) in (tuple, list):
        return type(value)([_mapped(change, each) for each in value])
    return {key: _mapped(change, each) for key, each in value.items()} if type(value) is dict else value
