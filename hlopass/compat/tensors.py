"""The private names of PyTorch that keeping a tensor's value elsewhere needs."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

import torch

as_plain = torch._C.DisableTorchFunction
"""Within it, neither a subclass nor a mode sees the calls into PyTorch."""
storage_of_plain = torch._C.TensorBase.untyped_storage
"""It is `storage_of` where no subclass and no function mode can see the call."""
has_storage = torch._C._has_storage
is_transforming = torch._C._are_functorch_transforms_active


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage:
    """Return a tensor's storage, whatever wraps that method. A sparse tensor has none, and raises."""
    with as_plain():
        return storage_of_plain(tensor)


def in_mode_of(tensor: torch.Tensor) -> Any:
    """Return the context in which a tensor may be changed. It is `inference_mode`, at a tenth of the cost."""
    return torch._C._InferenceMode(tensor.is_inference())


def has_own_dispatch(tensor: torch.Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether a tensor is dense memory on the host or a GPU, whose ops are PyTorch's own."""
    is_dense = tensor.layout is torch.strided and not (tensor.is_quantized or tensor.is_nested)
    is_reachable = has_storage(tensor) and tensor.device.type in ("cpu", "cuda")
    return bool(is_dense and is_reachable and not has_own_dispatch(tensor))


def all_tensors() -> list[Any]:
    """Return every tensor of the process. PyTorch 2.9 must be told that Python holds each of them again."""
    found = [value for value in gc.get_objects() if issubclass(type(value), torch.Tensor)]
    for tensor in found:
        torch._C.TensorBase._fix_weakref(tensor)
    return found


def unwrapped(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor inside the wrappers of `torch.func`."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    return tensor


def count_tensors_on(storage: torch.UntypedStorage) -> int:
    """Count the tensors that share a storage, those that only C++ holds among them."""
    return counter_of_tensors_on(storage)() - ONE_TENSOR + 1


ONE_TENSOR = 2
"""What a counter gives for a storage that has one tensor. The other reference is its Python object's."""


def counter_of_tensors_on(storage: torch.UntypedStorage) -> Callable[[], int]:
    """Return a quick way to count a storage's references. The caller must keep this very object."""
    return functools.partial(torch._C._storage_Use_Count, storage._cdata)


def _references_to_storage_of(tensor: torch.Tensor) -> int:
    return sys.getrefcount(storage_of(tensor))


@functools.cache
def _own_references() -> int:
    return _references_to_storage_of(torch.frombuffer(bytearray(1), dtype=torch.uint8))


def count_holders_of_storage(tensor: torch.Tensor) -> int:
    """Count the Python references to a tensor's storage, through which its memory can be read."""
    return _references_to_storage_of(tensor) - _own_references()


def exchange_contents(first: torch.Tensor, second: torch.Tensor) -> None:
    """Swap all that two tensors are, but for their Python identity, attributes and hooks."""
    torch._C._swap_tensor_impl(first, second)


def attach_hooks_again(tensor: torch.Tensor) -> None:
    """Have the hooks of a Python tensor run for the contents that it has now."""
    for table in ("_backward_hooks", "_post_accumulate_grad_hooks"):
        if hooks := getattr(tensor, table):
            setattr(tensor, table, hooks)


def wrap_method(name: str, wrap: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Replace a method of all tensors with `wrap(method)`, if this version of PyTorch has it."""
    if method := getattr(torch.Tensor, name, None):
        setattr(torch.Tensor, name, functools.wraps(method)(wrap(method)))
