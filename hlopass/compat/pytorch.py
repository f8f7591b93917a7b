"""The private names of PyTorch's modules, tensors and DataLoader."""

from __future__ import annotations

import sys
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, cast

import torch
from torch._library.custom_ops import OPDEFS
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.utils import _pytree as pytree
from torch.utils.data.dataloader import _BaseDataLoaderIter

from hlopass.compat.dispatch_keys import BLANK, at_the_kernels
from hlopass.compat.tensors import as_plain, has_storage, storage_of_plain

__all__ = ["pytree"]
Generator = torch._C.Generator
"""While a function is exported, `torch.Generator` stands for a subclass of this."""
item = torch._C.TensorBase.item
"""`Tensor.item` as PyTorch has it, without our wrapper."""
Edit = Callable[[Any], Any]


def plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor itself, or the one inside the wrapper that torch_xla's `mark_sharding` returns."""
    return getattr(tensor, "global_tensor", tensor)


def is_fake(tensor: torch.Tensor) -> bool:
    """Whether a tensor is one of those with which PyTorch's own compiler traces."""
    return type(tensor) in (FakeTensor, FunctionalTensor)


def version_of(tensor: torch.Tensor) -> int:
    """Return a number that grows with each change in place."""
    return int(tensor._version)


def root_of(tensor: torch.Tensor) -> torch.Tensor:
    """Return the tensor that this one is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def is_at_home(tensor: torch.Tensor) -> bool:
    """Whether a tensor is no blank, and hlopass has no newer value for its storage."""
    with as_plain():
        if not has_storage(tensor) or getattr(storage_of_plain(tensor), "memory", None):
            return False
    return not (torch._C._dispatch_keys(tensor) & BLANK).raw_repr()


def number_in(tensor: torch.Tensor) -> Any:
    """Return the one element of an ordinary tensor, unnoticed."""
    with at_the_kernels():
        return item(tensor)


def tensor_on(
    storage: torch.UntypedStorage,
    shape: Sequence[int],
    dtype: torch.dtype,
    strides: Sequence[int],
    offset: int,
) -> torch.Tensor:
    """Return a tensor on a real storage, which may be changed in any mode. The caller must be `plainly`."""
    with torch._C._InferenceMode(False), at_the_kernels():
        return torch.empty(0, dtype=dtype, device=storage.device).set_(storage, offset, shape, strides)


def is_custom_op(op: Any) -> bool:
    """Whether an op was written in Python, with `torch.library.custom_op`."""
    return op._name in OPDEFS


def names_xla(options: Mapping[str, Any]) -> bool:
    return getattr(options.get("device"), "type", None) == "xla"


def was_raised_through(error: BaseException, package: str) -> bool:
    """Whether a frame of this package is in the traceback of an error, or of the one that it replaced."""
    tracebacks = (error.__traceback__, (error.__context__ or error).__traceback__)
    modules = (
        frame.f_globals.get("__name__", "") for trace in tracebacks for frame, _ in traceback.walk_tb(trace)
    )
    return any(module.partition(".")[0] == package for module in modules)


def parameters_of(module: torch.nn.Module) -> dict[str, Any]:
    """Return the dictionary in which a module keeps its own parameters."""
    return cast("dict[str, Any]", module._parameters)


def buffers_of(module: torch.nn.Module) -> dict[str, Any]:
    return cast("dict[str, Any]", module._buffers)


GROUPED_MATMUL = torch.ops.aten._grouped_mm.default


def has_imported_dynamo() -> bool:
    return "torch._dynamo" in sys.modules


@contextmanager
def editing_batches(edit_for: Callable[[Any], Edit]) -> Iterator[None]:
    """Pass each batch of every DataLoader through the edit that `edit_for` makes of its collator each epoch.

    All loaders and their wrappers end in this iterator, in the main process, whenever they were built.
    """
    original = _BaseDataLoaderIter.__next__
    edits: weakref.WeakKeyDictionary[_BaseDataLoaderIter, Edit] = weakref.WeakKeyDictionary()

    def next_edited(self: _BaseDataLoaderIter) -> Any:
        batch = original(self)
        if self not in edits:
            edits[self] = edit_for(self._collate_fn)
        return edits[self](batch)

    _BaseDataLoaderIter.__next__ = next_edited
    try:
        yield
    finally:
        _BaseDataLoaderIter.__next__ = original
