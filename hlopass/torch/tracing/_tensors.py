"""Tensors as a graph meets them: their types in a module's terms, and where a container holds them."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from hlopass.errors import HlopassError
from hlopass.ir import Module, dtype_named, dtype_of, shape_of, tensor_type

ResultTypes = list[tuple[tuple[int, ...], Any]]

# torch_xla has none of the types that are narrower than a byte, and only two of the 8-bit floats.
_MISSING_DTYPE = re.compile(r"u?int[24]|float4.*|float8_(?!e4m3fn$|e5m2$).*")


def without_gradient(
    what: str, run: Callable[[list[Any]], list[Any]], tensors: Sequence[torch.Tensor]
) -> list[Any]:
    """Return `run(tensors)`, whose backward pass raises. torch_xla would quietly detach the results."""
    return list(_NoGradient.apply(what, run, *tensors))


class _NoGradient(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, what: str, run: Callable[[list[Any]], list[Any]], *tensors: Any) -> Any:
        context.what = what
        return tuple(run(list(tensors)))

    @staticmethod
    def backward(context: Any, *_: Any) -> Any:
        hint = "call it in a torch.autograd.Function that has its own backward"
        raise HlopassError(f"{context.what} has no gradient", notes=[hint])


def numpy_dtype(dtype: torch.dtype) -> Any:
    if dtype is torch.complex32:
        raise HlopassError(f"XLA has no {dtype}")
    return dtype_named(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: Any) -> torch.dtype:
    if _MISSING_DTYPE.fullmatch(dtype.name):
        raise HlopassError(
            f"a call site cannot give tensors of dtype {dtype.name}; convert the result in JAX"
        )
    return getattr(torch, dtype.name)


def type_of(tensor: torch.Tensor, context: Any) -> Any:
    return tensor_type(tensor.shape, numpy_dtype(tensor.dtype), context)


def result_types(kernel: Module) -> ResultTypes:
    return [(shape_of(type), torch_dtype(dtype_of(type))) for type in kernel.main.type.results]


def tensors_by_path(value: Any, path: tuple[Any, ...] = ()) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Yield the tensors in containers and dataclasses. Other objects may hold a whole data set."""
    if isinstance(value, torch.Tensor):
        yield path, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from tensors_by_path(item, (*path, f"[{key!r}]" if path else key))
    elif isinstance(value, tuple | list):
        fields = getattr(value, "_fields", None)
        for index, item in enumerate(value):
            yield from tensors_by_path(item, (*path, f".{fields[index]}" if fields else f"[{index}]"))
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from tensors_by_path(getattr(value, field.name, None), (*path, f".{field.name}"))
