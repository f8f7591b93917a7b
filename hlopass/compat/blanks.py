"""Tensors that have a shape but no value, and that no code can read unnoticed.

A *blank* has a dispatch key that PyTorch sets aside for tensors whose values are yet to come. Native code
such as TorchScript bypasses `__torch_function__`, but not the dispatcher. What bypasses even that, by asking
for the address of the memory, gets an error.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch

from hlopass.compat.tensors import as_plain, in_mode_of, storage_id

UNREADABLE = "this tensor's value is on the devices, and this read bypasses hlopass; call sync() first"
_KEY_NAME = "DeferredInit"
_KEY = torch._C.DispatchKeySet(torch._C._dispatch_key_parse(_KEY_NAME))
_LIBRARY = torch.library.Library("_", "IMPL")  # Its handler is removed when it is freed.


class _KeyBearer(torch.Tensor):  # type: ignore[misc]
    """Only a subclass with a `__torch_dispatch__` can be made with a key of one's choice."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any) -> Any:
        raise NotImplementedError


def on_each_use(handler: Callable[..., Any]) -> None:
    """Have `handler(op, *args, **kwargs)` called in place of each op that is given a blank."""
    _LIBRARY.fallback(handler, _KEY_NAME)


def is_blank(tensor: Any) -> bool:
    return bool((torch._C._dispatch_keys(tensor) & _KEY).raw_repr())


def empty_out(tensor: Any) -> None:
    """Make a tensor a blank. Its memory is freed, unless another tensor shares it."""
    with as_plain(), in_mode_of(tensor), torch._C._ExcludeDispatchKeyGuard(_KEY):
        tensor.data = _scalar(tensor.dtype, tensor.device, tensor.is_inference()).expand(tensor.shape)


def fill(tensor: Any, memory: Any) -> None:
    """Make a tensor, which may be a blank, an alias of `memory`."""
    with as_plain(), in_mode_of(tensor), torch._C._ExcludeDispatchKeyGuard(_KEY):
        tensor.data = memory


@functools.cache
def _scalar(dtype: Any, device: Any, _is_inference: bool) -> Any:
    """Return the blank that the others are views of. It is made in the caller's mode."""
    with torch._C._DisableTorchDispatch():
        made = torch.empty((), dtype=dtype, device=device)
        made.data = torch.Tensor._make_wrapper_subclass(
            _KeyBearer, (), dtype=dtype, device=device, _extra_dispatch_keys=_KEY
        )
        made.set_(torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype, device=device))
    # Only PyTorch's builds for CUDA let us choose the message.
    if refuse := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        refuse(storage_id(made), UNREADABLE)
    else:
        torch._C._set_throw_on_mutable_data_ptr(made)
    return made
