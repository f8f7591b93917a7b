"""Tensor types as shapes and NumPy dtypes."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from hlopass.errors import HlopassError

_DTYPE_NAMES = {
    "i1": "bool",
    **{f"i{bits}": f"int{bits}" for bits in (2, 4, 8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (2, 4, 8, 16, 32, 64)},
    **{f"f{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{
        f"f8{layout}": f"float8_{layout.lower()}"
        for layout in ("E3M4", "E4M3", "E4M3FN", "E4M3FNUZ", "E4M3B11FNUZ", "E5M2", "E5M2FNUZ", "E8M0FNU")
    },
    "f4E2M1FN": "float4_e2m1fn",
    "bf16": "bfloat16",
    "complex<f32>": "complex64",
    "complex<f64>": "complex128",
}
_ELEMENT_TYPES = {name: element for element, name in _DTYPE_NAMES.items()}
_COMMON_FLOATS = {ir.F32Type: "f32", ir.BF16Type: "bf16", ir.F16Type: "f16"}


def dtype_named(name: str) -> np.dtype[Any]:
    if name not in np.sctypeDict:
        import ml_dtypes  # noqa: F401  Registers bfloat16 and the narrow types with NumPy.
    return np.dtype(name)


def is_tensor(type: ir.Type) -> bool:
    """Whether the type is a ranked tensor, and not a tuple or a token."""
    return isinstance(type, ir.RankedTensorType)


def is_static(type: ir.Type) -> bool:
    """Whether the type is a tensor whose sizes are all known."""
    return is_tensor(type) and bool(type.has_static_shape)


def rank_of(type: ir.Type) -> int:
    """Return the rank that a sharding of this type has. A token has rank 0."""
    return int(type.rank) if is_tensor(type) else 0


def shape_of(type: ir.Type) -> tuple[int, ...]:
    if not is_static(type):
        raise HlopassError(f"{type} is not a tensor with a static shape")
    return tuple(type.shape)


def dtype_of(type: ir.Type) -> np.dtype[Any]:
    return dtype_named(dtype_name_of(type))


def dtype_name_of(type: ir.Type) -> str:
    """Return the name of a type's NumPy dtype, without importing ml_dtypes, which can take seconds."""
    element = _spelled(type.element_type if isinstance(type, ir.ShapedType) else type)
    name = "int64" if element == "index" else _DTYPE_NAMES.get(element)
    if name is None:
        raise HlopassError(f"{type} has no NumPy dtype")
    return name


def _spelled(element: ir.Type) -> str:
    """Return an element type as text. Printing is slow, so the common ones are told by their class."""
    return _COMMON_FLOATS.get(type(element)) or str(element)


def item_size(dtype: str) -> int:
    """Return an element's bytes, from the bits in its dtype's name. A narrower one takes a whole byte."""
    bits = re.search(r"\d+", dtype)
    return max(1, int(bits[0]) // 8) if bits else 1


def has_dtype(type: ir.Type) -> bool:
    """Whether the type is a tensor of static shape whose elements NumPy can hold."""
    return is_static(type) and _spelled(type.element_type) in _DTYPE_NAMES


def tensor_type(shape: Sequence[int], dtype: Any, context: ir.Context | None = None) -> ir.Type:
    """The tensor type with this shape and NumPy dtype."""
    element = _ELEMENT_TYPES.get(np.dtype(dtype).name)
    if element is None:
        raise HlopassError(f"StableHLO has no element type for dtype {np.dtype(dtype)}")
    return ir.Type.parse(f"tensor<{''.join(f'{size}x' for size in shape)}{element}>", context)


def with_shape(type: ir.Type, shape: Sequence[int]) -> ir.Type:
    """Return the tensor type with the elements of `type`, and another shape."""
    return ir.RankedTensorType.get(list(shape), type.element_type, loc=ir.Location.unknown(type.context))


def byte_size(type: ir.Type) -> int:
    """Return the size of a static tensor, with at least a byte to each element."""
    return math.prod(type.shape) * item_size(dtype_name_of(type))


def tuple_elements(type: ir.Type) -> list[ir.Type]:
    return [type.get_type(index) for index in range(type.num_types)]


def leaf_types(types: Iterable[ir.Type]) -> list[ir.Type]:
    """Return the types with every tuple flattened."""
    leaves: list[ir.Type] = []
    for type in types:
        leaves += leaf_types(tuple_elements(type)) if isinstance(type, ir.TupleType) else [type]
    return leaves


def describe_types(types: Iterable[ir.Type]) -> str:
    return f"({', '.join(map(str, types))})"


def types_of(values: Iterable[ir.Value]) -> list[ir.Type]:
    return [value.type for value in values]


def is_token(type: ir.Type) -> bool:
    return not is_tensor(type) and str(type) == "!stablehlo.token"
