"""Tensors that have a shape, strides and aliases, but no memory.

A *blank* is an ordinary `torch.Tensor` on a storage without data. It carries a dispatch key that PyTorch sets
aside for values that are yet to come, so that no op can use it unnoticed, and its views inherit that key.
Native code that asks for its address without any op gets an error.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from hlopass.compat.dispatch_keys import BLANK, plainly
from hlopass.compat.tensors import in_mode_of

UNREADABLE = "this tensor's value is on the devices, and this read bypasses hlopass; call sync() first"
_storage_at = torch._C._construct_storage_from_data_pointer
_set_storage = torch._C.TensorBase.set_
# Only PyTorch's builds for CUDA let us choose the message, and guard a constant pointer too.
_refuse_with = getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None)
_SIGNS = torch._C.DispatchKeySet(torch._C.DispatchKey.Conjugate).add(torch._C.DispatchKey.Negative)
_is_inference_mode = torch.is_inference_mode_enabled


class _KeyBearer(torch.Tensor):  # type: ignore[misc]
    """Only a subclass with a `__torch_dispatch__` can be made with a key of one's choice."""

    @classmethod
    def __torch_dispatch__(cls, *_: Any) -> Any:
        raise NotImplementedError


@functools.cache
def _prototype(dtype: torch.dtype, device: Any, _is_inference: bool, *, is_blank: bool = True) -> Any:
    """Return a tensor whose dispatch keys new ones copy. It is made in the caller's inference mode."""
    with plainly(), torch._C._DisableTorchDispatch():
        made = torch.empty((0,), dtype=dtype, device=device)
        if is_blank:
            made.data = torch.Tensor._make_wrapper_subclass(
                _KeyBearer, (0,), dtype=dtype, device=device, _extra_dispatch_keys=BLANK
            )
    return made


def _set_data(tensor: torch.Tensor, source: torch.Tensor) -> None:
    with torch._C._ExcludeDispatchKeyGuard(_SIGNS):  # Those would read the tensor, to apply its sign.
        torch._C.TensorBase.data.__set__(tensor, source)


def new_blank(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device, nbytes: int
) -> tuple[Any, Any]:
    """Return a blank and its new storage. The key of blanks must be switched off, as it is in a recording."""
    storage, tensor = _storage_at(0, device, nbytes), _prototype(dtype, device, _is_inference_mode()).data
    _set_storage(tensor, storage, 0, shape, strides)
    _seal(tensor, storage)
    return tensor, storage


def _seal(tensor: torch.Tensor, storage: torch.UntypedStorage) -> None:
    """Make a read of the storage's address raise. No tensor can be put on it afterwards, but for views."""
    if _refuse_with:
        _refuse_with(storage._cdata, UNREADABLE)
    else:
        torch._C._set_throw_on_mutable_data_ptr(tensor)


def make_blanks(aliases: Sequence[torch.Tensor], nbytes: int) -> torch.UntypedStorage:
    """Move the tensors of one storage to a new one without data, and return that."""
    storage = _storage_at(0, aliases[0].device, nbytes)
    for tensor in aliases:
        move_to(tensor, storage, is_blank=True)
    _seal(aliases[0], storage)
    return storage


def move_to(tensor: torch.Tensor, storage: torch.UntypedStorage, *, is_blank: bool = False) -> None:
    """Put a tensor on another storage, in the same place. Its identity, version and history stay."""
    with in_mode_of(tensor), plainly(), torch._C._DisableTorchDispatch():
        moved = _prototype(tensor.dtype, tensor.device, tensor.is_inference(), is_blank=is_blank).data
        _set_storage(moved, storage, tensor.storage_offset(), tensor.shape, tensor.stride())
        torch._C._set_conj(moved, tensor.is_conj())
        torch._C._set_neg(moved, tensor.is_neg())
        _set_data(tensor, moved)


def clear(tensor: torch.Tensor) -> None:
    """Make a blank an ordinary tensor with no elements."""
    with in_mode_of(tensor), plainly():
        _set_data(
            tensor, _prototype(tensor.dtype, tensor.device, tensor.is_inference(), is_blank=False).clone()
        )


@contextmanager
def lending(tensor: torch.Tensor, storage: torch.UntypedStorage) -> Iterator[None]:
    """Put a tensor on a real storage for a while."""
    with plainly():
        before = tensor.data
    move_to(tensor, storage)
    try:
        yield
    finally:
        with in_mode_of(tensor), plainly():
            _set_data(tensor, before)


def is_blank(tensor: torch.Tensor) -> bool:
    return bool((torch._C._dispatch_keys(tensor) & BLANK).raw_repr())
