"""The paths to the places where a NaN can arise, and the ops by which a program finds its own first NaN.

Each region is cut into *steps*. A step is some values to look at, or a region or a function to enter. A
*path* is the number of the first step with a NaN, then the iteration if that step is a loop, and then the
path within what it enters. The least of two paths is the earlier one.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hlopass.analysis import Calls, Effects, PartialSums, Trait, ops_with
from hlopass.dialects import ir, stablehlo
from hlopass.ir import (
    Function,
    Module,
    Op,
    Port,
    Region,
    Value,
    is_tensor,
    leaf_types,
    rank_of,
    unpack,
    with_shape,
)
from hlopass.rewrite import carry_out, erase_unused_functions, replace_op
from hlopass.sharding import MANUAL_COMPUTATION, is_constraint

NO_NAN = np.iinfo(np.int32).max
"""What a path starts with if there was no NaN."""

_LOOP, _COMPOSITE = "stablehlo.while", "stablehlo.composite"
_RUNNING_EACH_REGION = ("stablehlo.case", "stablehlo.if", MANUAL_COMPUTATION, "sdy.named_computation")
_CONSTANTS = ("stablehlo.constant", "sdy.constant", "stablehlo.iota")
_PASSING_ON = ops_with(Trait.REARRANGING) | {
    "sdy.reshard",
    "stablehlo.get_tuple_element",
    "stablehlo.optimization_barrier",
    "stablehlo.reverse",
    "stablehlo.slice",
    "stablehlo.tuple",
}


class NanOrigin(NamedTuple):
    """Where a NaN arose."""

    source: Op | Port
    """The op that made it, or else the entry's argument or result that holds it."""
    calls: list[Op]
    """The calls that lead to it, outermost first."""
    iterations: list[tuple[Op, int]]
    """The loops around it, outermost first, each with its iteration."""


def add_nan_path(module: Module, *, by_location: bool = False) -> None:
    """Append a result that says where the first NaN of a run arose, as the pass `find-nans` does."""
    Calls.of(module).bottom_up()  # It refuses recursion.
    _refuse_partial_sums(module)
    _repeat_conditions(module)
    main = module.main
    path = _Instrumenter(_Steps(module, by_location)).path_of(main.body)
    if path is None:
        path = main.terminator.insert_constant(np.array([NO_NAN], np.int32))
    main.add_outputs([path], [{"jax.result_info": "first_nan"}])
    erase_unused_functions(module)


def _refuse_partial_sums(module: Module) -> None:
    """Refuse unreduced values, since another reader would change what their producers compute."""
    if unreduced := [value.producer or value.region.op for value in PartialSums.of(module).values]:
        first = min(unreduced, key=lambda op: op.location)
        raise first.error("cannot look for NaNs in a value that is unreduced")


def follow_nan_path(module: Module, path: Sequence[int], *, by_location: bool = False) -> NanOrigin:
    """Return where a path leads, in the module as the pass was given it. A composite ends the path."""
    module = module.copy()
    _repeat_conditions(module)
    steps, numbers, region = _Steps(module, by_location), iter(path), module.main.body
    calls, iterations = list[Op](), list[tuple[Op, int]]()
    while True:
        step = steps.of(region)[next(numbers)]
        if isinstance(step, _Look):
            return NanOrigin(step.source, calls, iterations)
        if step.op.name == _COMPOSITE:
            return NanOrigin(step.op, calls, iterations)
        if step.op.name == _LOOP:
            iterations.append((step.op, next(numbers)))
        elif step.op.callee:
            calls.append(step.op)
        region = step.region


def _repeat_conditions(module: Module) -> None:
    """Copy each loop's condition to the start of its body and to after it, since no value can leave one."""
    effects = Effects.of(module)
    for loop in module.find(_LOOP):
        condition, body = loop.regions
        if not any(op.regions or op.references or any(map(_is_float, op.results)) for op in condition.ops):
            continue
        if any(op in effects for op in condition.ops):
            raise loop.error("cannot look for NaNs in the condition of this loop, which has an effect")
        neighbours = loop.region.ops
        condition.copy_to(body.first_op, body.arguments)
        condition.copy_to(neighbours[neighbours.index(loop) + 1], loop.results)


class _Look(NamedTuple):
    """A step that looks at values, for whose NaNs `source` answers."""

    source: Op | Port
    values: list[Value]


class _Enter(NamedTuple):
    """A step into a region of the op, or into the body of its function."""

    op: Op
    region: Region


class _Steps:
    """Cuts regions into steps."""

    def __init__(self, module: Module, by_location: bool) -> None:
        self._module, self._by_location = module, by_location

    def of(self, region: Region) -> list[_Look | _Enter]:
        main = self._module.main
        steps = list(self._among([op for op in region.ops if op.results and op.name not in _CONSTANTS]))
        if region == main.body:
            arguments = [_look(port, [port.value]) for port in main.inputs if port.value.is_used]
            # A constant can get as far as a result with no op that computes from it.
            results = [_look(port, [port.value]) for port in main.outputs if not _is_computed(port.value)]
            steps = [*arguments, *steps, *results]
        return [step for step in steps if isinstance(step, _Enter) or step.values]

    def _among(self, ops: Sequence[Op]) -> Iterator[_Look | _Enter]:
        entered = {op: self._regions_to_enter(op) for op in ops}

        def group_of(op: Op) -> object:
            is_joined = self._by_location and not entered[op] and op.location.line
            return op.results[0].location if is_joined else op

        for _, members in itertools.groupby(ops, group_of):
            *earlier, last = members
            if entered[last]:
                yield from (_Enter(last, region) for region in entered[last])
                continue
            group = {*earlier, last}
            leaving = [value for op in earlier for value in op.results if _is_read_outside(value, group)]
            values = [value for value in (*leaving, *last.results) if _is_computed(value, group)]
            yield _look(last, values)

    def _regions_to_enter(self, op: Op) -> list[Region]:
        if callee := op.callee:
            is_one_op = self._by_location and op.name == _COMPOSITE
            regions = [callee.body] if callee.has_body and not is_one_op else []
        else:
            regions = (
                op.regions[1:] if op.name == _LOOP else op.regions if op.name in _RUNNING_EACH_REGION else []
            )
        if self._by_location and regions and op.location.line:
            inner = (inner for region in regions for inner in region.ops if inner.results)
            if all(nested.results[0].location == op.results[0].location for nested in inner):
                return []
        return regions


def _look(source: Op | Port, values: Sequence[Value]) -> _Look:
    return _Look(source, list(filter(_is_float, values)))


def _is_float(value: Value) -> bool:
    return any(map(_can_hold_nan, leaf_types([value.type])))


def _can_hold_nan(type: ir.Type) -> bool:
    return is_tensor(type) and isinstance(type.element_type, ir.FloatType | ir.ComplexType)


def _is_read_outside(value: Value, group: set[Op]) -> bool:
    readers = (value.region.op_around(user) for user in value.users)
    return not group.issuperset(readers)


def _is_computed(value: Value, group: set[Op] | None = None) -> bool:
    """Whether a value is more than a constant, or a value from before the group, that was passed on."""
    op = value.producer
    while op and op.name not in _CONSTANTS and (group is None or op in group):
        if op.references or op.regions:  # What it returns may be a constant that nothing has looked at.
            return group is not None
        if not _passes_on(op):
            return True
        if len(op.operands) != 1:
            return any(_is_computed(operand, group) for operand in op.operands)
        op = op.operands[0].producer
    return False


def _passes_on(op: Op) -> bool:
    if op.name == "stablehlo.convert":  # A narrow float may have no infinity, and overflow to NaN.
        element = op.result.type.element_type
        return not isinstance(element, ir.FloatType) or element.width > 8
    return op.name in _PASSING_ON or is_constraint(op)


class _Instrumenter:
    """Writes the ops that compute paths. A region with nothing to look at has None for its path."""

    def __init__(self, steps: _Steps) -> None:
        self._steps = steps
        self._watched: dict[str, Function | None] = {}

    def path_of(self, region: Region) -> Value | None:
        steps = self._steps.of(region)
        following: dict[Op | Port, Op] = dict(itertools.pairwise(region.ops))
        # Entering an op replaces it and its results, so the other steps are written first.
        flags = {
            number: _any_nan(step, following.get(step.source, region.terminator))
            for number, step in enumerate(steps)
            if isinstance(step, _Look)
        }
        entering = [(number, step) for number, step in enumerate(steps) if isinstance(step, _Enter)]
        inner: dict[int, ir.Value] = {}
        for op, numbered in itertools.groupby(entering, lambda pair: pair[1].op):
            start = int(op.name == _LOOP)
            for number, path in self._enter(op, {number: step.region for number, step in numbered}).items():
                with region.terminator.building():
                    inner[number], flags[number] = path, _has_found(path, start)
        if not flags:
            return None
        with region.terminator.building():
            return region.op.module.value(_first_path(flags, inner))

    def _enter(self, op: Op, regions: dict[int, Region]) -> dict[int, ir.Value]:
        """Return the paths of an op's regions as they are outside it, by the numbers of their steps."""
        if op.callee:
            [(number, body)] = regions.items()
            path = self._through_call(op, body.op.function)
            return {} if path is None else {number: path}
        numbers = []
        for number, region in regions.items():
            if (path := self.path_of(op.regions[region.index])) is not None:
                op = _with_path_as_result(path)
                numbers.append(number)
        paths = dict(zip(reversed(numbers), reversed(op.results)))
        if op.name == MANUAL_COMPUTATION:
            return {number: _least_row(rows, op.region.terminator) for number, rows in paths.items()}
        return paths

    def _through_call(self, op: Op, callee: Function) -> Value | None:
        """Call a copy that also returns its path. Other ops may need the function as it is."""
        if callee.symbol not in self._watched:
            copy = op.module.add_copy_of(callee, f"{callee.symbol}_watched")
            if (path := self.path_of(copy.body)) is not None:
                copy.add_outputs([path])
            self._watched[callee.symbol] = None if path is None else copy
        if (watched := self._watched[callee.symbol]) is None:
            return None
        *results, path = op.insert_call(watched, op.operands).results
        replace_op(op, results)
        return path


def _first_path(flags: dict[int, ir.Value], inner: dict[int, ir.Value]) -> ir.Value:
    """Return the number of the first step whose flag is set, followed by that step's inner path."""
    none = _constant(NO_NAN)
    numbers = (stablehlo.select(flags[number], _constant(number), none) for number in sorted(flags))
    first = functools.reduce(stablehlo.minimum, numbers)
    head = stablehlo.reshape(with_shape(first.type, (1,)), first)
    if not inner:
        return head
    width = max(path.type.shape[0] for path in inner.values())
    rest = _constant([NO_NAN] * width)
    for number, path in inner.items():
        padded = stablehlo.pad(path, none, [0], [width - path.type.shape[0]], [0])
        rest = stablehlo.select(_compare(first, "EQ", _constant(number)), padded, rest)
    return stablehlo.concatenate([head, rest], 0)


def _with_path_as_result(path: Value) -> Op:
    """Carry a path out of its region, and return the op that replaces the one around it."""
    region, (width,) = path.region, path.shape
    if region.op.name == _LOOP:
        with region.terminator.building():
            counted = path.module.value(stablehlo.concatenate([_constant([0]), path], 0))
        [outer] = carry_out(counted, _first_iteration, [-1] + [NO_NAN] * width)
    else:
        [outer] = carry_out(path, initial=NO_NAN)
    assert outer.producer is not None
    return outer.producer


def _first_iteration(so_far: Value, current: Value) -> ir.Value:
    """Keep a path that has found a NaN. Otherwise take the current one, with the next iteration's number."""
    iteration = stablehlo.add(stablehlo.slice(so_far, [0], [1], [1]), _constant([1]))
    numbered = stablehlo.concatenate([iteration, stablehlo.slice(current, [1], current.shape, [1])], 0)
    return stablehlo.select(_has_found(so_far, 1), so_far, numbered)


def _least_row(paths: Value, before: Op) -> ir.Value:
    """Return the earliest of the devices' paths. A collective may have spread the NaN to the others."""
    count, width = paths.shape
    with before.building():
        rows, none = paths, _constant(np.full((count, width), NO_NAN))
        for index in range(width):
            column = stablehlo.slice(rows, [0, index], [count, index + 1], [1, 1])
            least = _reduce(column, "stablehlo.minimum", _constant(NO_NAN), [0, 1], before)
            is_least = _compare(column, "EQ", stablehlo.broadcast_in_dim(column.type, least, []))
            kept = stablehlo.broadcast_in_dim(with_shape(is_least.type, (count, width)), is_least, [0, 1])
            rows = stablehlo.select(kept, rows, none)
        return _reduce(rows, "stablehlo.minimum", _constant(NO_NAN), [0], before)


def _any_nan(step: _Look, before: Op) -> ir.Value:
    leaves = [leaf for leaf in unpack(step.values, before) if _can_hold_nan(leaf.type)]
    with before.building():
        false = before.insert_constant(np.array(False))
        flags = [
            _reduce(_compare(leaf, "NE", leaf), "stablehlo.or", false, range(rank_of(leaf.type)), before)
            for leaf in leaves
        ]
        return functools.reduce(stablehlo.or_, flags)


def _reduce(value: ir.Value, name: str, initial: ir.Value, dimensions: Sequence[int], before: Op) -> Value:
    kept = [size for dimension, size in enumerate(value.type.shape) if dimension not in dimensions]
    type, attributes = with_shape(initial.type, kept), {"dimensions": list(dimensions)}
    op = before.insert_before("stablehlo.reduce", [value, initial], [type], attributes, regions=1)
    [body] = op.regions
    pair = body.create_body([initial.type] * 2)
    body.set_returned(body.terminator.insert_before(name, pair, [initial.type]).results)
    return op.result


def _has_found(path: ir.Value, start: int) -> ir.Value:
    step = stablehlo.reshape(with_shape(path.type, ()), stablehlo.slice(path, [start], [start + 1], [1]))
    return _compare(step, "NE", _constant(NO_NAN))


def _compare(left: ir.Value, direction: str, right: ir.Value) -> ir.Value:
    return stablehlo.compare(left, right, stablehlo.ComparisonDirectionAttr.get(direction))


def _constant(numbers: object) -> ir.Value:
    return stablehlo.constant(ir.DenseElementsAttr.get(np.array(numbers, np.int32)))
