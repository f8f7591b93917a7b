"""Gives the steps of a tape to the recorder, and so builds their graph. A repeated call never does this."""

from __future__ import annotations

import bisect
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from hlopass.analysis import Phase
from hlopass.support import replacing_value
from hlopass.torch.recorder import (
    PLACE,
    POSITION,
    PRECISIONS,
    SEED,
    Dispatch,
    GraphNode,
    GraphValue,
    Precisions,
    TracedTensor,
    assembler,
    check_of,
    new_constant,
    new_input,
    nodes_before,
    owning,
    view_of,
    way_between,
)
from hlopass.torch.state import Geometry, Layout, Type, dense_like
from hlopass.torch.tape._counts import flops_of
from hlopass.torch.tape._steps import TapeStep, has_number

aten = torch.ops.aten
_DOUBLE = (torch.float64, torch.complex128)


class Number(NamedTuple):
    """An input that is one of the segment's varying numbers."""

    position: int
    dtype: torch.dtype
    is_seed: bool = False


class Kept(NamedTuple):
    """The value that a slot had after so many steps, which a read has computed."""

    position: int
    slot: int


Source = int | Number | Kept
"""Where a program's input comes from. An integer is the slot of a tensor from outside."""


class Cone(NamedTuple):
    """The part of the graph that some values need."""

    nodes: list[GraphNode]
    inputs: dict[GraphValue, Source]
    outputs: list[GraphValue]
    flops: int


class Outcome(NamedTuple):
    """What a step did to the graph, in the form that the tape remembers."""

    geometries: list[Geometry]
    written: list[int]
    assemble: Callable[[Sequence[Any], Sequence[Any]], Any] | None
    has_check: bool


def _first(_made: Sequence[Any], args: Sequence[Any]) -> Any:
    return args[0]


class Replay:
    """The graph of a segment's steps, with each value that each slot has had."""

    def __init__(self, dispatch: Dispatch) -> None:
        self.position = 0
        """How many steps the graph has."""
        self.checks: dict[int, GraphValue] = {}
        """By the position of a step, whether its check holds."""
        self.leaders: list[int] = []
        """For each varying number, the position of the first with which it shares an input."""
        self._dispatch, self._fused = dispatch, dict[Hashable, GraphNode]()
        self._bases: list[TracedTensor] = []
        self._histories: list[list[tuple[int, GraphValue]]] = []
        self._last_uses: dict[int, int] = {}
        self._views: dict[Hashable, TracedTensor] = {}
        self._sources: dict[GraphValue, Source] = {}
        self._shared: dict[Hashable, tuple[int, GraphValue]] = {}
        self._flops: dict[GraphNode, int] = {}

    def value_of(self, slot: int, position: int | None = None) -> GraphValue:
        """Return what a slot holds now, or held after so many steps."""
        history = self._histories[slot]
        if position is None:
            return history[-1][1]
        return history[bisect.bisect_left(history, position, key=lambda entry: entry[0]) - 1][1]

    def first_value_of(self, slot: int) -> GraphValue:
        return self._histories[slot][0][1]

    def cone(self, outputs: Sequence[GraphValue], kept: Sequence[Kept] = ()) -> Cone:
        """Return what computes these values from the tensors, the numbers and the values that are `kept`."""
        pairs = ((self.value_of(earlier.slot, earlier.position), earlier) for earlier in kept)
        known = {value: source for value, source in pairs if not value.node.is_constant} | self._sources
        nodes = nodes_before(outputs, known)
        used = {*outputs, *(operand for node in nodes for operand in node.operands)}
        inputs = {value: source for value, source in known.items() if value in used}
        return Cone(nodes, inputs, list(outputs), sum(self._flops.get(node, 0) for node in nodes))

    def crossing(self, position: int, cone: Cone, wanted: int) -> set[int]:
        """Return the slots through which a cone needs what was computed within so many steps."""
        computed: Container[GraphNode] = set(cone.nodes)
        return {
            slot
            for slot, history in enumerate(self._histories)
            if history[0][0] < position and (slot == wanted or self._last_uses.get(slot, -1) >= position)
            if (node := self.value_of(slot, position).node) in computed and not node.is_constant
        }

    def add(self, step: TapeStep, values: Iterator[Any], take_seed: Callable[[], Any]) -> Outcome | None:
        """Add a step, or raise and change nothing. `values` yields its varying numbers.

        `take_seed` gives a seed, as a number or as a value of the graph.
        """
        if type(step.key) is Layout:
            if step.constant is None:
                self._sources[value := new_input(step.key.geometry.type)] = len(self._bases)
            else:
                value = new_constant(step.constant)
            self._add_slot(value, step.key.geometry)
            self.position += 1
            return None
        slots = {entry[0] for entry in step.numbered_entries() if type(entry) is tuple} - {None}
        count = len(self.leaders)
        self._dispatch.fused, self._dispatch.take_seed = self._fused, lambda: self._seed(take_seed())
        try:
            with replacing_value(PLACE, step.place), replacing_value(PRECISIONS, step.key[4] or Precisions()):
                return self._add_op(step, values, slots)
        except BaseException:
            for slot in slots:
                self._bases[slot].alias.write(self.value_of(slot))
            self._shared = {key: entry for key, entry in self._shared.items() if entry[0] < count}
            del self.leaders[count:]
            raise
        finally:
            self._dispatch.fused = {}

    def _add_op(self, step: TapeStep, values: Iterator[Any], slots: set[int]) -> Outcome:
        op, (args, kwargs) = step.key[0], self._arguments(step, values)
        condition = self._condition(step, args, kwargs)
        returned = self._dispatch.call(op.overload, *args, **kwargs)
        made, assemble = ([], _first) if op.written and returned is args[0] else assembler(returned, ())
        geometries = [pool.layout.geometry for pool in step.results] or list(map(dense_like, made))
        if [geometry.type for geometry in geometries] != [tensor.geometry.type for tensor in made]:
            raise TypeError("its results have other types than before")
        results = [tensor.alias.read() for tensor in made]
        written = [slot for slot in sorted(slots) if self._bases[slot].alias.read() != self.value_of(slot)]
        for slot in written:
            self._histories[slot].append((self.position, self._bases[slot].alias.read()))
        for value, geometry in zip(results, geometries):
            self._add_slot(value, geometry)
        if flops := flops_of(op.name, args, returned):
            self._flops[results[0].node] = flops
        if condition is not None:
            self.checks[self.position] = condition
        self._last_uses |= dict.fromkeys(slots, self.position)
        self.position += 1
        is_single = len(made) == 1 and returned is made[0]
        return Outcome(geometries, written, None if is_single else assemble, condition is not None)

    def _condition(self, step: TapeStep, args: Any, kwargs: Any) -> GraphValue | None:
        """Return whether the op's check holds. A backward pass has none: its forward one has checked."""
        check = check_of(step.key[0].overload)
        if check is None or (step.place and step.place.phase is Phase.BACKWARD):
            return None
        with self._dispatch:
            holds = check.condition(*args, **kwargs)
            return None if holds is None else holds.all().alias.read()

    def _add_slot(self, value: GraphValue, geometry: Geometry) -> None:
        self._bases.append(owning(value, geometry))
        self._histories.append([(self.position, value)])

    def _arguments(self, step: TapeStep, values: Iterator[Any]) -> tuple[list[Any], dict[str, Any]]:
        numbers = enumerate(step.numbers)

        def argument(entry: Any) -> Any:
            if type(entry) is list:
                return list(map(argument, entry))
            if not has_number(entry):
                return entry
            index, number = next(numbers)
            varying = values if index in step.varying else None
            if not isinstance(entry, tuple):
                number = entry(number)
                return self._python_number(step, index, number, next(varying)) if varying else number
            if entry[0] is not None:
                return self._operand(step, index, entry, varying)
            if varying:
                return owning(self._number(next(varying), entry[1], step, index))
            return owning(new_constant(torch.tensor(number, dtype=entry[1], device="cpu")))

        positional = list(map(argument, step.key[1]))
        return positional, {name: argument(entry) for name, entry in step.key[2].items()}

    def _python_number(self, step: TapeStep, index: int, example: Any, value: Any) -> TracedTensor:
        """Return the input for a Python number. It is float64 only beside one, as chips are slow at it."""
        operands = [entry for entry in step.numbered_entries() if type(entry) is tuple]
        dtypes = [entry[1 if entry[0] is None else 3] for entry in operands]
        dtypes += [pool.layout.geometry.dtype for pool in step.results]
        real = torch.float64 if any(dtype in _DOUBLE for dtype in dtypes) else torch.float32
        tensor = owning(self._number(value, real if type(example) is float else torch.int64, step, index))
        tensor.example = example
        return tensor

    def _operand(self, step: TapeStep, index: int, entry: Any, varying: Iterator[Any] | None) -> TracedTensor:
        slot, shape, strides, dtype, is_conj, is_neg = entry
        base, geometry = self._bases[slot], Geometry(tuple(shape), dtype, strides, step.numbers[index])
        starts = []
        if varying and (way := way_between(base.geometry, geometry)):
            starts = [
                self._number(next(varying), POSITION.dtype, step, (index, at))
                for at in range(len(way.starts))
            ]
        if (key := (entry, geometry.offset, *starts)) not in self._views:
            view = view_of(self._dispatch, base, geometry, starts)
            if is_conj:
                view = self._dispatch.call(aten._conj.default, view)
            if is_neg:
                view = self._dispatch.call(aten._neg_view.default, view)
            self._views[key] = view
        return self._views[key]

    def _seed(self, seed: Any) -> GraphValue:
        return seed if isinstance(seed, GraphValue) else self._number(seed, SEED.dtype, None, None)

    def _number(self, value: Any, dtype: torch.dtype, step: TapeStep | None, index: Hashable) -> GraphValue:
        """Return the input for the next varying number.

        Equal numbers of one line share an input. So an optimizer has a few and not a few for each weight,
        and a draw that is repeated is seen to be the same.
        """
        key = (value, dtype, index, step and step.key[0], step and step.place and step.place[:2])
        if key not in self._shared:
            self._shared[key] = len(self.leaders), new_input(Type((), dtype))
            self._sources[self._shared[key][1]] = Number(len(self.leaders), dtype, is_seed=step is None)
        leader, shared = self._shared[key]
        self.leaders.append(leader)
        return shared
