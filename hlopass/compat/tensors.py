"""The private names of PyTorch that keeping a tensor's value elsewhere needs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.nn.modules import module
from torch.optim import optimizer

_VERSION = operator.attrgetter("_version")
as_plain = torch._C.DisableTorchFunction
"""Within it, neither a subclass nor a mode sees the calls into PyTorch."""
call_plainly = torch._C._disabled_torch_function_impl
"""It does the same for one call, in native code, and so leaves no gap for a signal handler."""


def in_mode_of(tensor: Any) -> Any:
    """Return the context in which a tensor may be changed. It is `inference_mode`, at a tenth of the cost."""
    return torch._C._InferenceMode(tensor.is_inference())


def is_ordinary(tensor: Any) -> bool:
    """Whether a tensor is plain memory on the host or a GPU, with no handlers of a subclass."""
    kind, disabled = type(tensor), torch._C._disabled_torch_function_impl
    has_no_handlers = kind is torch.Tensor or (
        kind.__torch_function__ is disabled and not has_own_dispatch(tensor)
    )
    return has_no_handlers and has_memory(tensor)


def has_own_dispatch(tensor: Any) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def has_memory(tensor: Any) -> bool:
    return bool(
        (tensor.is_cpu or tensor.is_cuda) and tensor.layout is torch.strided and torch._C._has_storage(tensor)
    )


def lies_as_if_new(tensor: Any) -> bool:
    """Whether a tensor's elements are in order, from the start of its memory."""
    return bool(tensor.is_contiguous() and not tensor.storage_offset())


def storage_id(tensor: Any) -> int:
    return int(tensor.untyped_storage()._cdata)


def _references(tensor: Any) -> int:
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata))


def tensors_on_storage_of(tensor: Any) -> int:
    """Count the tensors that share this one's storage, itself included."""
    return _references(tensor) - _references(torch.empty(1, device="cpu")) + 1


def versions_of(tensors: Iterable[Any]) -> list[int]:
    """Return numbers that grow with each change in place. A tensor of inference mode has none."""
    return [0 if each.is_inference() else each._version for each in tensors]


def version_reader(tensors: Iterable[Any]) -> Callable[[], list[int]]:
    """Return a function that gives those numbers without running Python for each."""
    counted = [each for each in tensors if not each.is_inference()]
    return lambda: list(map(_VERSION, counted))


def gradient_hooks(tensor: Any) -> tuple[dict[int, Any], dict[int, Any]]:
    """Return the hooks that run before a gradient is accumulated, and those that run after, by their ids."""
    return tensor._backward_hooks or {}, tensor._post_accumulate_grad_hooks or {}


def hook_tables(tensors: Iterable[Any], optimizers: Iterable[Any]) -> list[dict[int, Any]]:
    """Return the tables of hooks on these, and of those that hold for all modules or all optimizers."""
    return [
        module._global_forward_pre_hooks,
        module._global_forward_hooks,
        module._global_backward_pre_hooks,
        module._global_backward_hooks,
        optimizer._global_optimizer_pre_hooks,
        optimizer._global_optimizer_post_hooks,
        *(
            table
            for each in optimizers
            for table in (each._optimizer_step_pre_hooks, each._optimizer_step_post_hooks)
        ),
        *(table for each in tensors for table in gradient_hooks(each) if table),
    ]
