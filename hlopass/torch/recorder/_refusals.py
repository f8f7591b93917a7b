"""Says why an op cannot be recorded, and what to do about it."""

from __future__ import annotations

from typing import Any

import torch

from hlopass.compat import dispatching, pytorch, tensors
from hlopass.errors import HlopassError, abridged
from hlopass.torch.tracing import needed_value, remedy_for

REWRITE = "write it with other ops, or in JAX with call_jax"
# These are PyTorch's words for a read of memory that a tensor does not have.
_READING_MEMORY = ("data is not allocated", "Cannot access data pointer")


def needs_values(op: Any, call: str) -> HlopassError:
    by_kind = remedy_for("nonzero") if torch.Tag.dynamic_output_shape in op.tags else None
    return needed_value(call or op.name(), by_kind or remedy_for(call if call != "__getitem__" else ""))


def reads_memory(error: Exception) -> bool:
    return any(words in str(error) for words in _READING_MEMORY)


def cannot_record(op: Any, error: Exception) -> HlopassError:
    if reads_memory(error) or isinstance(error, dispatching.READS_A_VALUE):
        return needed_value(op.name(), REWRITE)
    reason = abridged(str(error).strip().partition("\n")[0], 240)
    if isinstance(error, NotImplementedError):
        return HlopassError(
            f"{op.name()} has no lowering{f' for {reason}' if reason else ''}", notes=[REWRITE]
        )
    return HlopassError(
        f"cannot record {op.name()}: {reason}", notes=[f"if eager PyTorch runs it, {REWRITE}"]
    )


def require_dense(tensor: Any) -> None:
    if tensors.has_own_dispatch(tensor) and not pytorch.is_fake(tensor):
        raise HlopassError(
            f"a {type(tensor).__name__} computes its ops in its own way, and cannot be traced",
            notes=["pass the plain tensors that it holds"],
        )
    if tensor.layout is not torch.strided or tensor.is_quantized or tensor.is_nested:
        raise HlopassError(
            "only dense tensors can be traced", notes=["call to_dense() or dequantize() first"]
        )
