"""The expressions that the rules are written in, and what they ask about a value."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numpy.typing import NDArray

from hlopass.analysis import Constants
from hlopass.ir import Op, Value, has_dtype
from hlopass.matching import Expression, Match, op, value
from hlopass.sharding import has_sharding

X, Y = value("x"), value("y")


def root(names: str, *operands: Expression) -> Expression:
    """Match the op that a rule replaces. Its sharding and its frontend attributes go to the replacement."""
    return op(names.split(), *operands, where=is_simple)


def inner(names: str, *operands: Expression, capture: str | None = None) -> Expression:
    """Match an op that a rule looks through."""
    return op(names.split(), *operands, capture=capture, where=_is_plain)


def splat(where: Callable[[NDArray[Any]], object], capture: str | None = None) -> Expression:
    """Match a constant that repeats one element, of which `where` holds."""

    def holds(constant: Op) -> object:
        return (element := element_of(constant.result)) is not None and where(element)

    return op("constant", capture=capture, where=holds)


def is_only_read_by_root(match: Match) -> bool:
    return match.ops[1].result.users == [match.root]


def plain(value: Value, *names: str) -> Op | None:
    """Return the value's producer if `inner` would match it."""
    found = value.producer
    return found if found and found.name.removeprefix("stablehlo.") in names and _is_plain(found) else None


def _is_plain(op: Op) -> bool:
    return not has_sharding(op) and not op.attributes.frontend and is_simple(op)


def is_simple(op: Op) -> bool:
    """Whether the op has only tensors of static shape, and none of them is quantized."""
    return all(map(has_dtype, {*op.operand_types, *op.result_types}))


def keeps_type(op: Op) -> bool:
    return op.operand_types == op.result_types and is_simple(op)


def element_of(value: Value) -> NDArray[Any] | None:
    """Return the element of a constant that repeats one."""
    return Constants(value.module).element(value) if plain(value, "constant") else None


def without_shape_notes(op: Op) -> dict[str, Any]:
    """Return the op's attributes for a copy of another shape. torch_xla's notes are about the old one."""
    attributes = op.attributes.raw_items()
    return {name: attributes[name] for name in attributes if name not in ("xla_shape", "result_layout")}
