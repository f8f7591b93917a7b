"""Notices the first use that eager code makes of a tensor whose value is kept on the devices.

A *watched* tensor has a subclass of its own class, whose `__torch_function__` fetches the value and gives the
tensor its class back before the use goes ahead. Once its memory is out of date it is a blank too, so that a
use by native code does the same.
"""

from __future__ import annotations

import copy
import functools
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from hlopass.compat import blanks, tensors
from hlopass.torch.state._snapshots import Memo
from hlopass.torch.state._turns import turn, uninterrupted

_WATCH, _OWN_CLASS = "_hlopass_watch", "_hlopass_own_class"
_METADATA = frozenset(
    """
    _backward_hooks _post_accumulate_grad_hooks device dim dtype element_size get_device grad grad_fn
    is_complex is_cpu is_cuda is_floating_point is_inference is_leaf is_meta is_mps is_nested is_quantized
    is_sparse is_xla itemsize layout names nbytes ndim ndimension nelement numel register_hook
    register_post_accumulate_grad_hook requires_grad requires_grad_ shape size
    """.split()  # noqa: SIM905
)
_SETTING = ("__set__", "register_hook", "register_post_accumulate_grad_hook", "requires_grad_")


@dataclass(eq=False)
class Watch:
    """What a watched tensor carries. Nothing here refers to the tensor, so both are freed at once."""

    memory: Any
    """An alias of the tensor, through which its value is written back."""
    fetch: Callable[[], None]
    holding: Any = None
    has_had_a_value: bool = True
    """It is false for a tensor that was made for a value on the devices."""


def _before_use(_class: type, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    if reads_only_metadata(function):
        if function.__name__ in _SETTING:
            Memo.clear_all()
        return tensors.call_plainly(function, types, args, kwargs or {})
    with turn():
        release(*_tensors_in((args, kwargs)))
        return function(*args, **(kwargs or {}))


def _before_native_use(op: Any, *args: Any, **kwargs: Any) -> Any:
    with turn():
        release(*(used := list(_tensors_in((args, kwargs)))))
        if any(map(blanks.is_blank, used)):  # Native code has made an alias without any op.
            raise RuntimeError(blanks.UNREADABLE)
        with tensors.as_plain():
            return op(*args, **kwargs)


blanks.on_each_use(_before_native_use)


def _detached(tensor: Any) -> Any:
    """`nn.Parameter(weight)` takes a watched weight for a subclass, whose `detach` must keep its class."""
    value = torch.Tensor.detach(tensor)
    is_asked = inspect.currentframe().f_back.f_code is torch.nn.Parameter.__new__.__code__  # type: ignore[union-attr]
    return value.as_subclass(type(tensor)) if is_asked else value


def _before_saving(tensor: Any, protocol: int) -> Any:
    with turn():
        release(tensor)
        return tensor.__reduce_ex__(protocol)


def _before_copying(tensor: Any, memo: dict[int, Any]) -> Any:
    with turn():
        release(tensor)
        return copy.deepcopy(tensor, memo)


@functools.cache
def _watching_class(own: type) -> type:
    members = {
        "__torch_function__": classmethod(_before_use),
        # A parameter is saved and copied without any call to `__torch_function__`.
        "__reduce_ex__": _before_saving,
        "__deepcopy__": _before_copying,
        "detach": _detached,
        "__len__": lambda tensor: tensor.size(0),
        "__module__": own.__module__,
        _OWN_CLASS: own,
    }
    return type(own.__name__, (own,), members)


def reads_only_metadata(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    is_property = name in ("__get__", "__set__")
    return (getattr(function.__self__, "__name__", "") if is_property else name) in _METADATA


def can_watch(tensor: Any) -> bool:
    """Another subclass's handlers, another device's memory and other processes are beyond a watch."""
    return tensors.is_ordinary(tensor) and not tensor.untyped_storage().is_shared()


def watch_of(tensor: Any) -> Watch | None:
    found: Watch | None = vars(tensor).get(_WATCH)
    return found


def watch(tensor: Any, fetch: Callable[[], None]) -> Watch:
    made = vars(tensor)[_WATCH] = Watch(tensor.detach(), fetch)
    tensor.__class__ = _watching_class(tensor.__class__)
    return made


def hide(tensor: Any) -> None:
    """Take the outdated memory from a watched tensor, so that native code cannot read it unnoticed."""
    blanks.empty_out(tensor)
    # A backward pass that saved the old value must fail, as it does after an eager step.
    torch.autograd.graph.increment_version(tensor)


def release(*values: Any) -> None:
    """Make the tensors ordinary ones with their current values."""
    if watched := [each for each in values if hasattr(type(each), _OWN_CLASS)]:
        uninterrupted(lambda: _release(watched))


def _release(watched: list[Any]) -> None:
    for tensor in watched:
        if found := watch_of(tensor):
            found.fetch()
            blanks.fill(tensor, found.memory)
            del vars(tensor)[_WATCH]
        tensor.__class__ = getattr(type(tensor), _OWN_CLASS, type(tensor))
        if tensor.is_leaf:  # Autograd adds to a gradient without asking.
            release(tensor.grad)


def _tensors_in(value: Any) -> Iterator[Any]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, slice):
        yield from _tensors_in((value.start, value.stop, value.step))
    elif isinstance(value, tuple | list | dict):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _tensors_in(each)
