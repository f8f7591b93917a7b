"""Which values are known before the program runs. jaxlib ships no StableHLO folder."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from hlopass.analysis._analysis import Analysis
from hlopass.ir import (
    Array,
    GatherDimensions,
    Module,
    Op,
    Value,
    has_dtype,
    is_resource,
    splat_element,
    to_array,
)

_LARGEST_CONSTANT, _DEEPEST_EXPRESSION = 1024, 64


class Constants(Analysis):
    """The values that constants determine, as far as NumPy computes them exactly as XLA does.

    It follows calls, and the values that a loop or a manual region only passes on. Tensors of over
    `largest` elements count only if they repeat one element.
    """

    def __init__(
        self, module: Module, arguments: Mapping[Value, Array] | None = None, largest: int = _LARGEST_CONSTANT
    ) -> None:
        super().__init__(module)
        self._largest = largest
        # An array of rank 0 stands for that element in any shape.
        self._known: dict[Value, Array | None] = dict(arguments or {})

    def __getitem__(self, value: Value) -> Array | None:
        """Return the value as a read-only array, or None. One element that is repeated is stored once."""
        array = self._of(value)
        return None if array is None else np.broadcast_to(array, value.shape)

    def element(self, value: Value) -> Array | None:
        """Return the element, as an array of rank 0, if the value is that one element throughout."""
        array = self._of(value)
        return array if array is not None and not array.shape else None

    def running_sum(self, value: Value) -> tuple[Value, int] | None:
        """Return what the value is the `cumsum` of, and along which dimension, however that is spelled."""
        op = value.producer
        if op is None or value.index or (dim := _summed_dimension(op)) is None:
            return None
        return (op.operands[0], dim) if self.element(op.operands[1]) == 0 else None

    def passed_by(self, call: Op) -> dict[Value, Array]:
        """Return the arguments that the called function reads, and that this call makes constant."""
        return self._passed_by(call, 0)

    def _passed_by(self, call: Op, depth: int) -> dict[Value, Array]:
        callee = self.module.function(str(call.target))
        arguments = callee.body.arguments if callee and callee.has_body else []
        pairs = ((argument, self._of(operand, depth)) for argument, operand in zip(arguments, call.operands))
        return {argument: array for argument, array in pairs if array is not None and argument.is_used}

    def _of(self, value: Value, depth: int = 0) -> Array | None:
        if value not in self._known:
            is_tractable = depth < _DEEPEST_EXPRESSION and has_dtype(value.type) and value.dtype.kind != "c"
            array = self._evaluate(value, depth + 1) if is_tractable else None
            self._known[value] = None if array is None else _compacted(array)
        return self._known[value]

    def _evaluate(self, value: Value, depth: int) -> Array | None:
        op = value.producer
        if op is None:
            return self._region_argument(value, depth)
        if op.name == "stablehlo.constant":
            return _small_constant(op, self._largest)
        if op.name == "func.call":
            callee = self.module.function(str(op.target))
            if callee is None or not callee.has_body:
                return None
            inside = Constants(self.module, self._passed_by(op, depth), self._largest)
            return inside._of(callee.body.returned[value.index], depth)
        if (name := op.name.removeprefix("stablehlo.")) not in _EVALUATED or value.index:
            return None
        operands = []
        for operand in op.operands:
            if (array := self._of(operand, depth)) is None:
                return None
            operands.append(array)
        return _evaluate(name, op, operands, self._largest)

    def _region_argument(self, value: Value, depth: int) -> Array | None:
        """Return the constant that a region's argument always is, if any.

        JAX passes what a loop or a manual region closes over as an operand.
        """
        op, index = value.region.op, value.index
        if op.name == "stablehlo.while":
            is_passed_on = op.regions[1].returned[index] == op.regions[1].arguments[index]
            return self._of(op.operands[index], depth) if is_passed_on else None
        if op.name == "sdy.manual_computation":
            whole = self._of(op.operands[index], depth)
            return whole if whole is not None and whole.shape in ((), value.shape) else None
        return None


def _small_constant(op: Op, largest: int) -> Array | None:
    attribute = op.attributes.raw("value")
    if is_resource(attribute):  # These are weights, which may have been elided.
        return None
    dense, count = ir.DenseElementsAttr(attribute), math.prod(op.result.shape)
    if count and dense.is_splat:
        return splat_element(dense)
    return to_array(attribute) if count <= largest else None


def _compacted(array: Array) -> Array:
    """Shrink an array along what only repeats. Bits are compared, since 0.0 equals -0.0."""
    if not array.shape or not array.size:
        return array
    bits = np.ascontiguousarray(array).reshape(-1, 1).view(np.uint8)
    return np.asarray(array.flat[0]) if (bits == bits[0]).all() else array


def _maximum(a: Array, b: Array) -> Array:
    """Return StableHLO's maximum, which orders -0 before +0. NumPy's takes either."""
    return np.where(a == b, np.where(np.signbit(a.astype(np.float64)), b, a), np.maximum(a, b))


def _minimum(a: Array, b: Array) -> Array:
    return np.where(a == b, np.where(np.signbit(a.astype(np.float64)), a, b), np.minimum(a, b))


_COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, value, high: _minimum(_maximum(value, low), high),
    "maximum": _maximum,
    "minimum": _minimum,
    "multiply": np.multiply,
    "negate": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "sdy.sharding_constraint": lambda value: value,
    "select": np.where,
    "subtract": np.subtract,
    "xor": np.bitwise_xor,
}
_REARRANGING = (
    "broadcast_in_dim",
    "concatenate",
    "gather",
    "iota",
    "reshape",
    "reverse",
    "slice",
    "transpose",
)
_ACCUMULATING = ("chlo.scan", "reduce_window")
_EVALUATED = frozenset(
    {*_ELEMENTWISE, *_REARRANGING, *_ACCUMULATING, "compare", "convert", "divide", "remainder"}
)


def _evaluate(name: str, op: Op, operands: Sequence[Array], largest: int) -> Array | None:
    """Return the op's first result, or None. An array of rank 0 stands for that element in any shape."""
    with np.errstate(all="ignore"):
        try:
            if name in _REARRANGING:
                result = _rearranged(name, op, operands, largest)
            elif name in _ACCUMULATING:
                result = _running_sum(op, operands, largest)
            else:
                result = _computed(name, op, operands)
        except TypeError:  # NumPy lacks some operations on the narrow types.
            return None
        if result is None or any(map(_is_subnormal, (*operands, result))):
            return None
        return np.asarray(result).astype(op.results[0].dtype)


def _computed(name: str, op: Op, operands: Sequence[Array]) -> Array | None:
    dtype = op.result.dtype
    if name in _ELEMENTWISE:
        return np.asarray(_ELEMENTWISE[name](*operands))
    if name == "compare":
        compare = _COMPARISONS[op.attributes["comparison_direction"]]
        return None if op.attributes.get("compare_type") == "TOTALORDER" else np.asarray(compare(*operands))
    if name == "convert":  # XLA may skip a rounding that the next op undoes, so only exact ones count.
        converted = operands[0].astype(dtype)
        return converted if dtype == np.bool_ or np.array_equal(converted, operands[0]) else None
    if dtype.kind in "iu" and (operands[1] > 0).all():
        remainder = np.fmod(*operands)
        return np.asarray(remainder if name == "remainder" else (operands[0] - remainder) // operands[1])
    return None


def _rearranged(name: str, op: Op, operands: Sequence[Array], largest: int) -> Array | None:
    shape, attributes = op.result.shape, op.attributes
    sources = operands[:1] if name == "gather" else operands
    if sources and all(not source.shape and source.tobytes() == sources[0].tobytes() for source in sources):
        return sources[0]
    if math.prod(shape) > largest:
        return None
    whole = [np.broadcast_to(array, value.shape) for array, value in zip(operands, op.operands)]
    if name == "iota":
        counted: Array = np.indices(shape)[attributes["iota_dimension"]]
        return counted if np.array_equal(counted.astype(op.result.dtype), counted) else None
    if name == "gather":
        return _gathered(op, *whole)
    if name == "concatenate":
        return np.concatenate(whole, attributes["dimension"])
    if name == "broadcast_in_dim":
        dims = attributes["broadcast_dimensions"]
        added = [dim for dim in range(len(shape)) if dim not in dims]
        return np.broadcast_to(np.expand_dims(whole[0].transpose(np.argsort(dims)), added), shape)
    if name == "slice":
        bounds = (attributes[key] for key in ("start_indices", "limit_indices", "strides"))
        return whole[0][tuple(map(slice, *bounds))]
    if name == "reverse":
        return np.flip(whole[0], attributes["dimensions"])
    return whole[0].reshape(shape) if name == "reshape" else whole[0].transpose(attributes["permutation"])


def _gathered(op: Op, source: Array, indices: Array) -> Array | None:
    """Evaluate a gather of single elements, and no other. Indices beyond the source are clamped."""
    dims = op.dimensions
    assert isinstance(dims, GatherDimensions)
    if dims.offset_dims or dims.start_index_map != tuple(range(source.ndim)) or not source.size:
        return None
    is_implicit = dims.index_vector_dim == indices.ndim
    vectors = indices[None] if is_implicit else np.moveaxis(indices, dims.index_vector_dim, 0)
    lasts = (min(size - 1, np.iinfo(indices.dtype).max) for size in source.shape)
    return np.asarray(source[tuple(vector.clip(0, last) for vector, last in zip(vectors, lasts))])


def _running_sum(op: Op, operands: Sequence[Array], largest: int) -> Array | None:
    """Evaluate a cumulative sum of integers. Floats are left, since their order matters."""
    dim, shape = _summed_dimension(op), op.results[0].shape
    if dim is None or operands[0].dtype.kind not in "iu" or operands[1].any() or math.prod(shape) > largest:
        return None
    return np.broadcast_to(operands[0], shape).cumsum(dim, operands[0].dtype)


def _summed_dimension(op: Op) -> int | None:
    """Return the dimension along which the op is a `cumsum`, if its second operand is zero.

    JAX writes that as `chlo.scan` for a GPU from 0.11 on, and otherwise as `reduce_window`.
    """
    if op.name.removeprefix("stablehlo.") not in _ACCUMULATING or len(op.operands) != 2:
        return None
    [body], source, attributes = op.regions, op.operands[0], op.attributes
    add = body.returned[0].produced_by("stablehlo.add")
    is_sum = add and set(add.operands) == set(body.arguments) and set(body.returned) == {add.result}
    if not is_sum or op.results[0].shape != source.shape:
        return None
    if op.name == "chlo.scan":
        return None if attributes.get("is_reverse") else int(attributes["dimension"])
    steps = (attributes.get(name, ()) for name in ("window_strides", "base_dilations", "window_dilations"))
    window = list(attributes["window_dimensions"])
    if not window or any(step != 1 for sizes in steps for step in sizes):
        return None
    dim = int(np.argmax(window))
    is_whole = math.prod(window) == window[dim] == source.shape[dim]
    looks_back = np.array_equal(attributes.get("padding", ()), [(size - 1, 0) for size in window])
    return dim if is_whole and looks_back else None


def _is_subnormal(array: Array) -> bool:
    """Whether an array has a subnormal number. Some chips flush those to zero, and others do not."""
    if "float" not in array.dtype.name:
        return False
    import ml_dtypes

    magnitude = np.abs(array.astype(np.float64))
    return bool(((magnitude > 0) & (magnitude < ml_dtypes.finfo(array.dtype).tiny)).any())
