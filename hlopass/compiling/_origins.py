"""Follows a value back through calls, which XLA inlines, and says what range an index can have."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Container
from functools import partial
from typing import NamedTuple

import ml_dtypes

from hlopass.analysis import Calls, Survey, reachable
from hlopass.ir import Op, Value
from hlopass.sharding import is_constraint

# XLA moves other ops across these.
REARRANGING = ("stablehlo.convert", "stablehlo.reshape", "stablehlo.transpose")
_DEEPEST_EXPRESSION = 64
_PASSING_ON = ("stablehlo.convert", "stablehlo.optimization_barrier", "stablehlo.reshape")
# Each of these has its extremes where its operands have theirs.
_MONOTONIC: dict[str, Callable[..., int]] = {
    "stablehlo.add": operator.add,
    "stablehlo.clamp": lambda low, value, high: min(max(value, low), high),
    "stablehlo.maximum": max,
    "stablehlo.minimum": min,
    "stablehlo.multiply": operator.mul,
    "stablehlo.subtract": operator.sub,
}


def passed_as(value: Value, calls: Calls) -> list[Value]:
    """Return the values that a call, or a constraint, hands on as this one. There are none for any other."""
    if (op := value.producer) is None:
        owner = value.region.op
        callers = calls.callers(owner.function.symbol) if owner.name == "func.func" else []
        is_only_called = all(caller.name == "func.call" for caller in callers)
        return [caller.operands[value.index] for caller in callers] if is_only_called else []
    if op.name == "func.call" and (callee := calls.functions[str(op.target)]).has_body:
        return [callee.terminator.operands[value.index]]
    return op.operands if is_constraint(op) else []


def _sources(value: Value, calls: Calls, is_passed: Callable[[Op], bool]) -> list[Value]:
    op = value.producer
    return passed_as(value, calls) or (op.operands if op and is_passed(op) else [])


def upstream_of(value: Value, calls: Calls, is_passed: Callable[[Op], bool]) -> set[Value]:
    """Return a value and those that it comes from, past calls, constraints and the ops that are passed."""
    return reachable([value], lambda later: _sources(later, calls, is_passed))


def producers_of(value: Value, calls: Calls, through: Container[str]) -> set[Op]:
    """Return the ops that a value comes from, looking past calls, constraints and the ops named `through`."""
    sources = partial(_sources, calls=calls, is_passed=lambda op: op.name in through)
    return {op for source in reachable([value], sources) if not sources(source) and (op := source.producer)}


class Range(NamedTuple):
    """The least and the greatest value that an integer can have."""

    low: int
    high: int

    @classmethod
    def of_type(cls, value: Value) -> Range:
        if value.dtype.kind == "b":
            return cls(0, 1)
        limits = ml_dtypes.iinfo(value.dtype)
        return cls(int(limits.min), int(limits.max))

    def is_within(self, other: Range) -> bool:
        return other.low <= self.low and self.high <= other.high


class Ranges:
    """`ranges[index]` bounds an integer that is computed from constants, loop counters and device ids."""

    def __init__(self, survey: Survey) -> None:
        self._calls, self._device_count = Calls(survey.module, survey.index), survey.device_count
        self._known: dict[Value, Range] = {}
        self._depth = 0

    def __getitem__(self, value: Value) -> Range:
        if value not in self._known:
            whole = self._known[value] = Range.of_type(value)
            self._depth += 1
            extremes = self._extremes(value) if self._depth < _DEEPEST_EXPRESSION else []
            self._depth -= 1
            # What overflows may become anything.
            if extremes and (found := Range(min(extremes), max(extremes))).is_within(whole):
                self._known[value] = found
        return self._known[value]

    def _extremes(self, value: Value) -> list[int]:
        """Return numbers between which the value lies, or none if nothing is known."""
        op = value.producer
        if sources := passed_as(value, self._calls):
            return self._either(*sources)
        if op is None:
            loop = value.region.op
            is_carried = loop.name == "stablehlo.while" and value.region.index == 1
            return self._in_body(loop, value.index) if is_carried else []
        if op.name == "stablehlo.constant" and (array := value.constant) is not None and array.size == 1:
            return [int(array.flat[0])]
        if op.name == "stablehlo.partition_id":
            return [0, self._device_count - 1]
        if op.name in _PASSING_ON and "int" in (source := op.operands[value.index]).dtype.name:
            return self._either(source)
        if op.name == "stablehlo.select":
            condition, *choices = op.operands
            return self._either(*(choices[1:] if self._is_never_less(condition) else choices))
        if op.name in _MONOTONIC:
            corners = itertools.product(*(self[operand] for operand in op.operands))
            return list(itertools.starmap(_MONOTONIC[op.name], corners))
        if op.name in ("stablehlo.divide", "stablehlo.remainder"):
            top, bottom = (self[operand] for operand in op.operands)
            if top.low >= 0 and bottom.low > 0:
                return [0, top.high // bottom.low if op.name == "stablehlo.divide" else bottom.high - 1]
        return []

    def _either(self, *values: Value) -> list[int]:
        return [bound for value in values for bound in self[value]]

    def _is_never_less(self, condition: Value) -> bool:
        """Whether `a < b` cannot hold, as in JAX's `select(index < 0, index + size, index)` for a counter."""
        sides = _sides_of_less(condition)
        return sides is not None and self[sides[0]].low >= self[sides[1]].high

    def _in_body(self, loop: Op, position: int) -> list[int]:
        """Bound a value that a loop only passes on, or that it counts up to a limit."""
        (condition, body), start = loop.regions, self[loop.operands[position]]
        own, following = body.arguments[position], body.returned[position]
        if following == own:
            return list(start)
        sides, adding = _sides_of_less(condition.returned[0]), following.produced_by("stablehlo.add")
        if not sides or sides[0] != condition.arguments[position] or not adding or adding.operands[0] != own:
            return []
        limit = body.arguments[sides[1].index] if sides[1] in condition.arguments else sides[1]
        if sides[1] in condition.arguments and body.returned[limit.index] != limit:
            return []
        last, step = self[limit].high - 1, self[adding.operands[1]]
        return [start.low, last] if step.low >= 0 and last + step.high <= Range.of_type(own).high else []


def _sides_of_less(condition: Value) -> list[Value] | None:
    """Return the two integers of `a < b`, if the condition is that."""
    op = condition.produced_by("stablehlo.compare")
    is_less = op is not None and " LT>" in str(op.attributes.raw("comparison_direction"))
    return op.operands if op and is_less and "int" in op.operands[0].dtype.name else None
