"""Finds the first line at which two modules part.

A *line* is a source position in a scope. The values that leave it are returned from both modules. It has
parted if each module has a value there that agrees with none of the other's of the same type. So a pass may
reorder, merge, repeat or add ops, and compute a line in other steps, and is not blamed for that.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from hlopass.analysis import HostValues, PartialSums, Survey
from hlopass.compiling import artifact_for
from hlopass.dialects import stablehlo
from hlopass.errors import HlopassError
from hlopass.ir import Array, Module, Op, Region, Value, byte_size, clone_ops, has_dtype
from hlopass.manager import run_built_in
from hlopass.rewrite import carry_out, inlining_obstacle
from hlopass.runtime._executable import Executable
from hlopass.runtime.checking._model_place import describe_place
from hlopass.runtime.checking._tolerances import ResultComparison, Tolerances, default_rtol
from hlopass.runtime.devices import to_host
from hlopass.targets import Target

_LOOP = "stablehlo.while"
_CONTROL_FLOW = (_LOOP, "stablehlo.case", "stablehlo.if", "sdy.manual_computation")
# A pass puts these at the location of any op that they serve, so they pair only with their like.
_SCAFFOLDING = (*_CONTROL_FLOW, "stablehlo.constant", "stablehlo.optimization_barrier")
# One run of the two modules returns about this many bytes of their values.
_BYTES_AT_ONCE = 1 << 30
_NO_LOCATIONS = (
    "the modules carry no locations to pair, so the line at which they part is unknown; "
    "`hlopass run --locations` keeps them"
)


class Execution(NamedTuple):
    executable: Executable
    arguments: Sequence[Any]


def describe_parting(before: Execution, after: Execution, rtol: float | None, atol: float | None) -> str:
    """Say where the modules first differ by more than rounding, or else why that is unknown."""
    try:
        return _describe_parting(_Side(before), _Side(after), rtol, atol)
    except HlopassError as error:
        reason = error.message.partition("\n")[0]
        return f"the line at which the modules part is unknown: {reason}"


def _describe_parting(old: _Side, new: _Side, rtol: float | None, atol: float | None) -> str:
    # Texts with no locations get their own positions, which mean nothing to one another.
    are_read_apart = old.module.context is not new.module.context
    keys = [
        key
        for key, (first, *_) in new.numbers.items()
        if key in old.numbers
        and not (
            are_read_apart and old.is_placed_in_text(old.numbers[key][0]) and new.is_placed_in_text(first)
        )
    ]
    if not keys:
        return _NO_LOCATIONS
    arguments = [array for array in old.run.arguments if isinstance(array, np.ndarray)]
    tolerances = cache(lambda relative: Tolerances(relative, atol, arguments))

    def compare(
        ours: dict[int, Array], theirs: dict[int, Array], first: int, second: int
    ) -> ResultComparison:
        relative = old.probes[first].inherited_rtol if rtol is None else rtol
        return tolerances(relative).compare(0, ours[first], theirs[second])

    earliest, found = len(new.probes), None
    for batch in _batches(keys, old, new):
        if new.numbers[batch[0]][0] > earliest:
            break
        compared = cache(partial(compare, old.values_of(batch), new.values_of(batch)))
        for key in batch:
            seconds = new.numbers[key]
            pair = _parted_pair(old.numbers[key], seconds, compared) if seconds[0] < earliest else None
            if pair and pair[1] < earliest:
                earliest, found = pair[1], compared(*pair)
    if found is None:
        return "the values that could be paired by location all agree, so the modules part at another"
    return f"the modules first part at {new.probes[earliest].describe()}: {found.type}, {found.detail}"


def _parted_pair(
    firsts: Sequence[int], seconds: Sequence[int], compared: Callable[[int, int], ResultComparison]
) -> tuple[int, int] | None:
    """Return each module's earliest value at a line that agrees with none of the other's there."""

    def unmatched(own: Sequence[int], others: Sequence[int], agree: Callable[[int, int], bool]) -> int | None:
        for rank, number in enumerate(own):
            likeliest_first = (*others[rank:], *others[:rank])
            if not any(agree(number, other) for other in likeliest_first):
                return number
        return None

    if (second := unmatched(seconds, firsts, lambda second, first: compared(first, second).agrees)) is None:
        return None
    first = unmatched(firsts, seconds, lambda first, second: compared(first, second).agrees)
    return None if first is None else (first, second)


def _batches(keys: Sequence[Hashable], *sides: _Side) -> Iterator[list[Hashable]]:
    batch, size = list[Hashable](), 0
    for key in keys:
        batch.append(key)
        size += sum(
            byte_size(side.probes[number].value.type) for side in sides for number in side.numbers[key]
        )
        if size >= _BYTES_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


class _Probe(NamedTuple):
    """A value that can be compared."""

    value: Value
    """It is in a copy of the module, whose calls are inlined."""
    op: Op
    """Its op in the module itself, to which `calls` lead."""
    calls: tuple[Op, ...]
    key: Hashable
    """Its line, its type and the control flow around it. Values are paired if theirs are equal."""
    inherited_rtol: float | None
    """The tolerance of a coarser type that it was computed from, if there is one."""

    def describe(self) -> str:
        op = self.op
        called = "".join(f", called from {call.location}" for call in self.calls[::-1])
        later = ", after its first iteration" if op.name == _LOOP else ""
        return f"{op.location}{called}, in '{op.target or op.name}'{later}, {describe_place(op, self.calls)}"


class _Side:
    """One of the two modules, with its probes in program order."""

    def __init__(self, run: Execution) -> None:
        self.run, self.module = run, run.executable.module
        if Survey.of(self.module).manual_markers:  # A value can leave a manual region only in Shardy.
            run_built_in(self.module, "normalize-shardings{sharding=shardy}")
        self.probes = _Inlined(self.module).probes
        self.numbers: dict[Hashable, list[int]] = {}
        for number, probe in enumerate(self.probes):
            self.numbers.setdefault(probe.key, []).append(number)

    def is_placed_in_text(self, number: int) -> bool:
        return self.probes[number].op.location.file == self.module.source

    def values_of(self, keys: Sequence[Hashable]) -> dict[int, Array]:
        """Run the module, and return the values of the probes with these keys, by their numbers."""
        inlined = _Inlined(self.module)
        # Taking a value out of an op replaces the op's results, so those go first.
        numbers = sorted((number for key in keys for number in self.numbers[key]), reverse=True)
        inlined.expose([inlined.probes[number].value for number in numbers])
        report = self.run.executable.report
        artifact = artifact_for(inlined.module, Target(report.target), report.options, cache=False)
        results = to_host(Executable(artifact, inlined.module)(*self.run.arguments))
        return dict(zip(numbers, results[-len(numbers) :], strict=True))


class _Inlined:
    """A copy of a module with its calls inlined, which knows where each value came from."""

    def __init__(self, original: Module) -> None:
        self.module = original.copy()
        self._coarsest: dict[Value, float] = {}
        found = list(self._walk(original.main.ops, self.module.main.ops, (), ()))
        unreadable = PartialSums.of(self.module).values | HostValues.of(self.module).possible()
        self.probes = [
            probe for probe in found if probe.value not in unreadable and _leaves_line(probe.value)
        ]

    def expose(self, values: Sequence[Value]) -> None:
        """Return the values from the entry. Of a loop's values, those of its first iteration."""
        main = self.module.main
        with self.module.scope():
            for value in values:
                outer = value
                while outer.region != main.body:
                    [outer] = _first_iteration(outer) if outer.region.op.name == _LOOP else carry_out(outer)
                main.add_outputs([outer])

    def _walk(
        self, originals: Sequence[Op], copies: Sequence[Op], calls: tuple[Op, ...], nest: tuple[Hashable, ...]
    ) -> Iterator[_Probe]:
        for original, op in zip(originals, copies):
            if op.name == "func.call" and not inlining_obstacle(op):
                yield from self._inline(original, op, calls, nest)
                continue
            sources = op.reads
            for theirs, region in zip(original.regions, op.regions):
                if op.name in _CONTROL_FLOW and (op.name != _LOOP or region.index == 1):
                    self._inherit(region.arguments, sources)
                    yield from self._walk(theirs.ops, region.ops, calls, (*nest, op.name, region.index))
                    sources += region.returned
            self._inherit(op.results, sources)
            for value in op.results:
                if has_dtype(value.type) and op.location.line:
                    coarsest = self._coarsest[value]
                    inherited = coarsest if coarsest > default_rtol(value.dtype) else None
                    key = _line_of(op), str(value.type), nest, op.name if op.name in _SCAFFOLDING else None
                    yield _Probe(value, original, calls, key, inherited)

    def _inline(
        self, original: Op, call: Op, calls: tuple[Op, ...], nest: tuple[Hashable, ...]
    ) -> Iterator[_Probe]:
        theirs, body = _callee_body(original), _callee_body(call)
        values = dict(zip(body.arguments, call.operands))
        copies = clone_ops(body.ops[:-1], call, values)
        call.replace_with(*(values[value] for value in body.returned))
        yield from self._walk(theirs.ops, copies, (*calls, original), nest)

    def _inherit(self, values: Sequence[Value], sources: Sequence[Value]) -> None:
        """Give values their sources' coarsest tolerance. A float32 made from bfloat16 is no more exact."""
        inherited = max((self._coarsest.get(source) or _own_rtol(source) for source in sources), default=0.0)
        self._coarsest.update({value: max(inherited, _own_rtol(value)) for value in values})


def _callee_body(call: Op) -> Region:
    assert call.callee is not None
    return call.callee.body


def _own_rtol(value: Value) -> float:
    return default_rtol(value.dtype) if has_dtype(value.type) else 0.0


def _line_of(op: Op) -> Hashable:
    return op.location, op.scope


def _leaves_line(value: Value) -> bool:
    assert value.producer is not None
    line = _line_of(value.producer)
    return any(not user.results or _line_of(user) != line for user in value.users)


def _first_iteration(value: Value) -> list[Value]:
    """Carry a value out of a loop, as it is in the first iteration."""
    is_first: list[Value] = []

    def clear(flag: Value, false: Value) -> Value:
        is_first.append(flag)
        return false

    carry_out(value.region.terminator.insert_constant(np.array(False)), clear, initial=True)
    return carry_out(value, lambda so_far, current: stablehlo.select(is_first[0], current, so_far))
