"""What every way of adding to a torch_xla graph needs of its operands."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch_xla

from hlopass._errors import HlopassError
from hlopass.torch import _compat


def xla_tensor(value: Any, label: str) -> Any:
    tensor = _compat.plain_tensor(value)
    if not isinstance(tensor, torch.Tensor) or not tensor.is_xla:
        found = f"on {tensor.device}" if isinstance(tensor, torch.Tensor) else f"a {type(tensor).__name__}"
        raise HlopassError(f"{label} must be a tensor on the xla device, and is {found}")
    return tensor


def spare_operand() -> Any:
    """torch_xla takes an op's device from its first operand, so an op without any gets this."""
    return torch.zeros((), dtype=torch.float32, device=torch_xla.device())


def without_gradient(what: str, run: Callable[[list[Any]], list[Any]], tensors: Sequence[Any]) -> list[Any]:
    """The results raise if a gradient is asked of them, where torch_xla would quietly detach them."""
    return list(_NoGradient.apply(what, run, *tensors))


class _NoGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, what: str, run: Callable[[list[Any]], list[Any]], *tensors: Any) -> Any:
        context.what = what
        return tuple(run(list(tensors)))

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        hint = "call it in a torch.autograd.Function that has its own backward"
        raise HlopassError(f"{context.what} has no gradient", notes=[hint])
