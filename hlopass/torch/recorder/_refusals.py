"""Says why an op cannot be part of a module, and what to do about it."""

from __future__ import annotations

from typing import Any

import torch

from hlopass.compat import dispatching
from hlopass.errors import HlopassError, abridged
from hlopass.torch.tracing import needed_value, remedy_for

REWRITE = "write it with other ops, or in JAX with call_jax"
# These are PyTorch's words for a read of memory that a tensor does not have.
_READING_MEMORY = ("data is not allocated", "Cannot access data pointer", "bypasses hlopass")


class NeedsValuesError(Exception):
    """An op's result is a Python value, or has a shape that depends on its operands' values."""


def reads_memory(error: Exception) -> bool:
    return any(words in str(error) for words in _READING_MEMORY)


def cannot_record(op: Any, error: Exception) -> HlopassError:
    """Explain the error that recording an op raised."""
    if isinstance(error, HlopassError):
        return error
    if isinstance(error, NeedsValuesError) and torch.Tag.data_dependent_output not in op.tags:
        return needed_value(op.name(), remedy_for("nonzero"))
    if reads_memory(error) or isinstance(error, NeedsValuesError | dispatching.READS_A_VALUE):
        return needed_value(op.name(), None)
    reason = abridged(str(error).strip().partition("\n")[0], 240)
    if isinstance(error, NotImplementedError):
        return HlopassError(
            f"{op.name()} has no lowering{f' for {reason}' if reason else ''}", notes=[REWRITE]
        )
    return HlopassError(
        f"cannot record {op.name()}: {reason}", notes=[f"if eager PyTorch runs it, {REWRITE}"]
    )
