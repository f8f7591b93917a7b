"""What the rules ask about a value."""

from __future__ import annotations

from typing import Any

from numpy.typing import NDArray

from hlopass.analysis import Constants
from hlopass.ir import Op, Value, has_dtype
from hlopass.sharding import has_sharding


def plain(value: Value, *names: str) -> Op | None:
    """Return the value's producer if it is a plain StableHLO op of one of these names, with static shapes."""
    op = value.producer
    if (
        op is None
        or op.name.removeprefix("stablehlo.") not in names
        or has_sharding(op)
        or op.attributes.frontend
    ):
        return None
    return op if is_simple(op) else None


def is_simple(op: Op) -> bool:
    """Whether the op has only tensors of static shape, and none of them is quantized."""
    return all(map(has_dtype, {*op.operand_types, *op.result_types}))


def element_of(value: Value) -> NDArray[Any] | None:
    """Return the element of a constant that repeats one."""
    return Constants(value.module).element(value) if plain(value, "constant") else None


def is_integer(value: Value) -> bool:
    return "int" in value.dtype.name


def without_shape_notes(op: Op) -> dict[str, Any]:
    """Return the op's attributes for a copy of another shape. torch_xla's notes are about the old one."""
    return {
        name: each
        for name, each in op.attributes.raw_items().items()
        if name not in ("xla_shape", "result_layout")
    }
