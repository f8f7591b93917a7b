"""What every way of adding to a torch_xla graph needs of its operands."""

from __future__ import annotations

from typing import Any

import torch
import torch_xla

from hlopass.compat import pytorch
from hlopass.errors import HlopassError


def xla_tensor(value: Any, label: str) -> Any:
    tensor = pytorch.plain_tensor(value)
    if not isinstance(tensor, torch.Tensor) or not tensor.is_xla:
        found = f"on {tensor.device}" if isinstance(tensor, torch.Tensor) else f"a {type(tensor).__name__}"
        raise HlopassError(f"{label} must be a tensor on the xla device, and is {found}")
    return tensor


def spare_operand() -> Any:
    """torch_xla takes an op's device from its first operand, so an op without any gets this."""
    return torch.zeros((), dtype=torch.float32, device=torch_xla.device())
