"""The table itself, and PyTorch's rules for dtypes."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import torch

from hlopass.torch.tracing import numpy_dtype

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., Any])


class Precisions(NamedTuple):
    """How exactly float32 operands are multiplied, in JAX's words. None lets a chip round them."""

    matmul: str | None = "highest"
    convolution: str | None = "highest"


PRECISIONS: ContextVar[Precisions] = ContextVar("precisions", default=Precisions())  # noqa: B039
"""PyTorch's settings when the op that is being lowered was called."""


class Result(NamedTuple):
    """The type of an op's first result."""

    shape: tuple[int, ...]
    dtype: Any


class Lowering(NamedTuple):
    function: Callable[..., Any]
    draws: bool
    """Whether the function takes a random key, after the result."""


_TABLE: dict[str, Lowering] = {}


def lowers(names: str, *, draws: bool = False) -> Callable[[F], F]:
    """Enter a function for the ops that `names` lists, as `add` for all overloads or `add.Tensor` for one."""

    def enter(function: F) -> F:
        _TABLE.update(dict.fromkeys(names.split(), Lowering(function, draws)))
        return function

    return enter


def lower_each(rows: Mapping[str, Any], common: Callable[..., Any] | None = None) -> None:
    """Enter each row as a lowering, or else as the first argument of a `common` one."""
    for names, row in rows.items():
        lowers(names)(functools.partial(common, row) if common else row)


def entry_for(table: Mapping[str, T], op: Any) -> T | None:
    """Look an op up by its overload, and then by its name. Names outside ATen begin with their namespace."""
    name = f"{op.namespace}::{op.__name__}".removeprefix("aten::")
    return table.get(name) or table.get(name.rpartition(".")[0])


def lowering_of(op: Any) -> Lowering | None:
    return entry_for(_TABLE, op)


def is_float(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.floating))


def is_number(value: Any, number: float) -> bool:
    """Whether an argument is this constant. A number that varies between calls is an array."""
    return not isinstance(value, jax.Array) and bool(value == number)


def is_complex(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.complexfloating))


def wide(dtype: Any) -> Any:
    """Return the dtype that PyTorch computes and accumulates in."""
    return np.dtype(np.float32) if is_float(dtype) and dtype.itemsize < 4 else dtype


def cast(value: Any, dtype: Any) -> jax.Array:
    """Convert an array or a Python number as PyTorch does, where integers wrap around."""
    array = value if isinstance(value, jax.Array) else np.asarray(value)
    if is_complex(array.dtype) and not is_complex(dtype):
        array = array != 0 if dtype == np.bool_ else array.real
    with np.errstate(all="ignore"):
        return jnp.asarray(array.astype(dtype))


def widened(array: jax.Array) -> jax.Array:
    return cast(array, wide(array.dtype))


def promoted(left: Any, right: Any) -> tuple[Any, Any]:
    """Convert two operands to their common dtype, in which a number or a 0-d tensor counts for less."""

    def in_torch(value: Any) -> Any:
        if not isinstance(value, jax.Array):
            return value
        return torch.empty([1] * min(value.ndim, 1), dtype=getattr(torch, value.dtype.name), device="meta")

    dtype = numpy_dtype(torch.result_type(in_torch(left), in_torch(right)))
    return cast(left, dtype), cast(right, dtype)


def precision_for(array: jax.Array, *, is_convolution: bool = False) -> str | None:
    """Return a product's precision. XLA's default rounds float32, which PyTorch does only on request."""
    if array.dtype not in (np.float32, np.complex64):
        return None
    return PRECISIONS.get().convolution if is_convolution else PRECISIONS.get().matmul


def along(array: jax.Array, dim: int) -> tuple[Any, int]:
    """Return an array and a dimension that counts from 0. To PyTorch, a 0-d tensor has a dimension too."""
    return (array, dim % array.ndim) if array.ndim else (array.reshape(1), 0)
