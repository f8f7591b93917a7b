"""Notices each use that eager code makes of a blank, and gives it the value first.

Ops are noticed by the blank's dispatch key, also those of native code such as TorchScript. The few methods
that read a tensor's memory without any op are wrapped.
"""

from __future__ import annotations

import dis
import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import CodeType
from typing import Any

import torch

from hlopass.compat import dispatch_keys, placeholder_tensors, pytorch, tensors
from hlopass.compat.dispatch_keys import overload_named, unnoticed
from hlopass.support import replacing_value
from hlopass.torch.state._memory import TensorMemory, bring_home, memory_of, peek
from hlopass.torch.state._thread_turns import TURNS
from hlopass.torch.state._trees import tensors_in

READER: ContextVar[str] = ContextVar("reader", default="")
"""The method that is reading a value now, which a user knows better than the op."""

# `torch.tensor([loss])` calls these with the dispatcher switched off.
_COPYING = ("item", "tolist", "__bool__", "__complex__", "__float__", "__index__", "__int__")
_ALIASING = ("numpy", "const_data_ptr", "untyped_storage", "__dlpack__", "__dlpack_device__")
_OVERWRITING = ("apply_", "map_", "map2_")


def run_eagerly(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run an op in PyTorch, once its operands are home. The caller chooses the keys that it passes."""
    for tensor in tensors_in((args, kwargs)):
        bring_home(tensor)
    return op(*args, **kwargs)


def _use_blank(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return run_eagerly(overload_named(name), *args, **kwargs)


def _is_away(tensor: torch.Tensor) -> bool:
    """Whether a tensor's value must be fetched. hlopass's own code may read an exposed storage directly."""
    return placeholder_tensors.is_blank(tensor) or (
        memory_of(tensor) is not None and not dispatch_keys.is_unnoticed()
    )


def _is_exported(memory: TensorMemory) -> bool:
    return memory.segment is not None and memory.segment.is_exporting


def _reading(method: Callable[..., Any], read: Callable[[Any], Any]) -> Callable[..., Any]:
    """Return the method, applied to the ordinary tensor that `read` gives for one whose value is away."""

    def wrapped(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        TURNS.reads += not dispatch_keys.is_unnoticed()
        if pytorch.is_at_home(tensor) or not _is_away(inner := tensors.unwrapped(tensor)):
            with dispatch_keys.without(dispatch_keys.RECORDING):
                return method(tensor, *args, **kwargs)
        with replacing_value(READER, method.__name__):
            ordinary = read(inner)
        with unnoticed():
            return method(tensor if ordinary is inner or inner is not tensor else ordinary, *args, **kwargs)

    return wrapped


def _brought_home(tensor: torch.Tensor) -> torch.Tensor:
    bring_home(tensor)
    return tensor


def _copy_to_read(tensor: torch.Tensor) -> torch.Tensor:
    """Return an ordinary tensor to read. A value that no recording uses goes home, for later reads."""
    memory = memory_of(tensor)
    is_in_use = memory is not None and memory.segment is not None
    return peek(tensor) if is_in_use and not tensors.is_transforming() else _brought_home(tensor)


def _addressing(method: Callable[[Any], int]) -> Callable[[Any], int]:
    """Wrap `data_ptr` so that `data_ptr() % 16`, by which libraries choose a kernel, fetches no value."""
    real = _reading(method, _brought_home)

    def wrapped(tensor: torch.Tensor) -> int:
        if (memory := memory_of(tensor)) and _is_away(tensor):
            caller = sys._getframe(1)
            if _is_exported(memory) or _is_followed_by_remainder(caller.f_code, caller.f_lasti):
                # It still tells aliases apart, and is negative so that it is no real address.
                return int(-(id(memory) << 48) + tensor.storage_offset() * tensor.itemsize)
        return int(real(tensor))

    return wrapped


@functools.lru_cache(maxsize=256)
def _is_followed_by_remainder(code: CodeType, offset: int) -> bool:
    """Whether the result of the call at this offset is at once divided by a small power of two."""
    instructions = dis.get_instructions(code)
    later = (step for step in instructions if step.offset > offset and step.opname != "CALL")
    divisor, operation = next(later, None), next(later, None)
    return bool(
        divisor and operation and divisor.argval in (2, 4, 8, 16, 32, 64) and operation.argrepr == "%"
    )


def _taking_storage(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method that puts a tensor on another storage, so that a blank's old value is not fetched."""

    def wrapped(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if args and torch.is_storage(args[0]) and placeholder_tensors.is_blank(tensor):
            placeholder_tensors.clear(tensor)
        return method(tensor, *args, **kwargs)

    return wrapped


def _overwriting(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method that changes a tensor without any op, so that a recording drops its copies of it."""

    def wrapped(tensor: torch.Tensor, *args: Any) -> Any:
        TURNS.reads += 1
        for operand in tensors_in((tensor, args)):
            bring_home(operand)
        tensors.storage_of(tensor).regions = []
        return method(tensor, *args)

    return wrapped


def _lending(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `__dlpack__` to lend an alias that holds its storage, and so is never made a blank."""

    def wrapped(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        if tensors.is_ordinary(tensor) and not (tensor.requires_grad or placeholder_tensors.is_blank(tensor)):
            tensor = tensor.detach()
            tensor.held_storage = tensors.storage_of(tensor)
        return method(tensor, *args, **kwargs)

    return wrapped


# Memory may be lent before the first call.
tensors.wrap_method("__dlpack__", _lending)


def _printing(method: Callable[..., str]) -> Callable[..., str]:
    """Wrap printing, which runs many ops on the tensor itself, to lend it an ordinary storage meanwhile."""

    def wrapped(tensor: torch.Tensor, **options: Any) -> str:
        inner = tensors.unwrapped(tensor)
        if (memory := memory_of(inner)) and (memory.is_lost or _is_exported(memory)):
            return f"<tensor of {tensor.dtype}{list(tensor.shape)} with no value>"
        value = _copy_to_read(inner) if _is_away(inner) else inner
        with unnoticed():
            if value is inner:
                return method(tensor, **options)
            with placeholder_tensors.lending(inner, tensors.storage_of(value)):
                return method(tensor, **options)

    return wrapped


def notice_op(op: dispatch_keys.Operator) -> None:
    """Have an op bring its blanks home, unless it needs no values."""
    needs_values = not (op.is_view or (op.is_composite and not op.gives_tensors))
    dispatch_keys.register(
        dispatch_keys.BLANK, op.name, functools.partial(_use_blank, op.name) if needs_values else None
    )


def notice_eager_use() -> None:
    """Set PyTorch up for blanks. It must be called once, before the first is made."""
    dispatch_keys.register_fallback(dispatch_keys.BLANK, run_eagerly)
    for name in _COPYING:
        tensors.wrap_method(name, functools.partial(_reading, read=_copy_to_read))
    for name in _ALIASING:
        tensors.wrap_method(name, functools.partial(_reading, read=_brought_home))
    for name in _OVERWRITING:
        tensors.wrap_method(name, _overwriting)
    tensors.wrap_method("data_ptr", _addressing)
    tensors.wrap_method("set_", _taking_storage)
    tensors.wrap_method("__repr__", _printing)
