"""Dense and resource constants as NumPy arrays, bit for bit."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from numpy.typing import NDArray

from hlopass.errors import HlopassError
from hlopass.ir._types import dtype_of, shape_of, tensor_type, with_shape

# For any other element type jaxlib's buffer protocol raises or, in 0.7.1, aborts the process.
_BUFFER_ELEMENTS = frozenset(
    {"f16", "f32", "f64", "i1", "i8", "i16", "i32", "i64", "ui8", "ui16", "ui32", "ui64", "index"}
)
# From this many elements on, a constant's data outweighs all else in the bytecode that holds it.
_LARGE = 4096
_NOT_DIGITS = str.maketrans("[](),", "     ")

Array = NDArray[Any]


def has_buffer(attribute: ir.Attribute) -> bool:
    return (
        isinstance(attribute, ir.DenseElementsAttr) and str(attribute.type.element_type) in _BUFFER_ELEMENTS
    )


def is_resource(attribute: ir.Attribute) -> bool:
    return isinstance(attribute, ir.DenseResourceElementsAttr) or (
        type(attribute) is ir.Attribute and str(attribute).startswith("dense_resource<")
    )


def stored_bytes(attribute: ir.DenseElementsAttr) -> memoryview | bytes | None:
    """The elements in memory order, or None for a constant that is as well read from its short text."""
    count = math.prod(attribute.type.shape)
    if not count or attribute.is_splat:
        return None
    if has_buffer(attribute):
        return memoryview(attribute)
    return _largest_blob(attribute) if count >= _LARGE else None


def resource_bytes(attribute: ir.Attribute) -> bytes | None:
    """The data behind a `dense_resource`, or None where it was elided."""
    if len(blob := _largest_blob(attribute)) >= _LARGE + len(str(attribute)):
        return blob
    _, found, digits = str(_holding(attribute)).rpartition(': "0x')
    alignment_digits = 8
    return bytes.fromhex(digits[alignment_digits : digits.index('"')]) if found else None


def _holding(attribute: ir.Attribute) -> ir.Module:
    """Return a module that holds the attribute. Writing that is the bindings' only way to its data."""
    holder = ir.Module.create(ir.Location.unknown(attribute.context))
    holder.operation.attributes["hlopass.held"] = attribute
    return holder


class _LargestWrite:
    data = b""

    def write(self, data: bytes) -> None:
        self.data = max(self.data, data, key=len)


def _largest_blob(attribute: ir.Attribute) -> bytes:
    """Return the attribute's data, which the bytecode writer hands over whole, as its largest write."""
    stream, holder = _LargestWrite(), _holding(attribute)
    holder.operation.write_bytecode(stream)
    return stream.data


def to_array(attribute: ir.Attribute) -> Array:
    shape, dtype = shape_of(attribute.type), dtype_of(attribute.type)
    if 0 in shape:
        return np.zeros(shape, dtype)
    if isinstance(attribute, ir.DenseElementsAttr) and attribute.is_splat and math.prod(shape) >= _LARGE:
        return np.broadcast_to(splat_element(attribute), shape)
    if has_buffer(attribute):
        return np.array(attribute, dtype).reshape(shape)
    if is_resource(attribute):
        data = resource_bytes(attribute)
        if data is None:
            raise HlopassError("the constant's data was elided when the module was printed")
        if len(data) != (needed := math.prod(shape) * dtype.itemsize):
            raise HlopassError(f"{attribute} needs {needed} bytes, and its blob has {len(data)}")
        return np.frombuffer(data, dtype).reshape(shape)
    if (stored := stored_bytes(attribute)) is not None:
        return np.frombuffer(stored, dtype).reshape(shape)
    literal = str(attribute).removeprefix("dense<").partition(">")[0]
    if literal.startswith('"0x'):
        flat = np.frombuffer(bytes.fromhex(literal[3:-1]), dtype)
    else:
        flat = _parse_numbers(literal.translate(_NOT_DIGITS).split(), dtype)
    return np.broadcast_to(flat[0], shape) if flat.size == 1 else flat.reshape(shape)


def splat_element(attribute: ir.DenseElementsAttr) -> Array:
    """Return the one element that a constant repeats, as an array of rank 0."""
    literal = str(attribute).rpartition(" : ")[0]
    return to_array(ir.Attribute.parse(f"{literal} : {with_shape(attribute.type, ())}", attribute.context))


def _parse_numbers(words: list[str], dtype: np.dtype[Any]) -> Array:
    part = np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype
    numbers = np.empty(len(words), part)
    for index, word in enumerate(words):
        if word.startswith("0x"):  # MLIR prints a NaN or an infinity as its bits.
            numbers.view(f"u{part.itemsize}")[index] = int(word, 16)
        else:
            numbers[index] = int(word) if "int" in part.name else float(word)
    return numbers.view(dtype)


def from_array(array: Any, context: ir.Context) -> ir.Attribute:
    """Make a constant. An array that is a broadcast of one element, with strides of 0, stays that small."""
    array = np.asarray(array)
    type = tensor_type(array.shape, array.dtype, context)
    if array.size > 1 and not any(stride for stride, size in zip(array.strides, array.shape) if size > 1):
        element = str(from_array(array[(0,) * array.ndim], context)).rpartition(" : ")[0]
        return ir.Attribute.parse(f"{element} : {type}", context)
    array = np.asarray(array, order="C")
    if array.dtype == np.bool_ or "int4" in array.dtype.name or "int2" in array.dtype.name:
        # How elements narrower than a byte are packed differs between jaxlibs; their text does not.
        literal = str(array.astype(np.int8).tolist()) if array.size else ""
        return ir.Attribute.parse(f"dense<{literal}> : {type}", context)
    with ir.Location.unknown(context):
        data = array.reshape(-1).view(np.uint8)
        return ir.DenseElementsAttr.get(
            data, type=type.element_type, shape=list(array.shape), context=context
        )
