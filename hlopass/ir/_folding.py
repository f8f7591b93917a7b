"""Removes the branches whose outcome constants decide. jaxlib ships no StableHLO folder."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlopass.ir._call_graph import CallGraph, erase_unused_functions
from hlopass.ir._editing import copy_body, erase_dead_ops, inline, is_inlinable
from hlopass.ir._module import Module
from hlopass.ir._op import Op, Value
from hlopass.ir._types import is_static

Array = NDArray[Any]

_BRANCHES = ("stablehlo.if", "stablehlo.case", "stablehlo.select")
_COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}
# Only what NumPy computes exactly as XLA does.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "clamp": lambda low, value, high: np.minimum(np.maximum(value, low), high),
    "maximum": np.maximum,
    "minimum": np.minimum,
    "multiply": np.multiply,
    "negate": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "select": np.where,
    "subtract": np.subtract,
    "xor": np.bitwise_xor,
}
_LARGEST_CONSTANT = 1024
_DEEPEST_EXPRESSION = 64


def fold_branches(module: Module) -> None:
    while _fold_once(module):
        erase_unused_functions(module)
    erase_dead_ops(module)


def _fold_once(module: Module) -> bool:
    graph, branching = CallGraph(module), set[str]()
    for function in graph.bottom_up():
        if function.find(*_BRANCHES) or not branching.isdisjoint(graph.callees(function.symbol)):
            branching.add(function.symbol)
    known: dict[Value, Array | None] = {}
    changed = False
    for op in module.find(*_BRANCHES, "func.call"):
        if op.is_erased:
            continue
        if op.name != "func.call":
            choice = _evaluate(op.operands[0], known)
            changed |= choice is not None and _take_branch(op, choice)
        elif (
            op.target in branching
            and any(_evaluate(value, known) is not None for value in op.operands)
            and is_inlinable(op)
        ):
            inline(op)  # So that the constant reaches the branch.
            changed = True
    return changed


def _take_branch(op: Op, choice: Array) -> bool:
    if "sdy.sharding" in op.attributes or "mhlo.sharding" in op.attributes:
        return False
    if op.name == "stablehlo.select":
        if not choice.size or choice.any() != choice.all():
            return False
        op.replace_with(op.operands[1 if choice.all() else 2])
        return True
    regions = op.raw.regions
    index = int(not choice) if op.name == "stablehlo.if" else int(choice)
    taken = regions[index if 0 <= index < len(regions) else len(regions) - 1]
    op.replace_with(*copy_body(taken.blocks[0], [], op))
    return True


def _evaluate(value: Value, known: dict[Value, Array | None], depth: int = 0) -> Array | None:
    if value not in known:
        op = value.producer
        known[value] = None
        if op is None or not is_static(value.type) or depth > _DEEPEST_EXPRESSION:
            return None
        if op.name == "stablehlo.constant":
            known[value] = value.constant if np.prod(value.shape) <= _LARGEST_CONSTANT else None
        elif op.name.startswith("stablehlo.") and len(op.raw.results) == 1:
            operands = []
            for operand in op.operands:
                if (array := _evaluate(operand, known, depth + 1)) is None:
                    return None
                operands.append(array)
            with np.errstate(all="ignore"):
                known[value] = _apply(op, operands)
    return known[value]


def _apply(op: Op, operands: list[Array]) -> Array | None:
    name, result = op.name.removeprefix("stablehlo."), op.result
    if name in _ELEMENTWISE:
        return np.asarray(_ELEMENTWISE[name](*operands), result.dtype)
    if name == "compare" and op.attributes.get("compare_type") != "TOTALORDER":
        return np.asarray(_COMPARISONS[op.attributes["comparison_direction"]](*operands))
    if name == "reshape":
        return operands[0].reshape(result.shape)
    if name == "broadcast_in_dim" and operands[0].size == 1:
        return np.broadcast_to(operands[0].reshape(()), result.shape)
    if name == "convert":
        converted = operands[0].astype(result.dtype)
        return converted if result.dtype == np.bool_ or np.array_equal(converted, operands[0]) else None
    if name in ("remainder", "divide") and result.dtype.kind in "iu" and (operands[1] > 0).all():
        remainder = np.fmod(*operands)
        return np.asarray(remainder if name == "remainder" else (operands[0] - remainder) // operands[1])
    return None
