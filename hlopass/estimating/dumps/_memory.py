"""What is in HBM, and in the host's memory, at each point of the schedule.

XLA puts each *value* in an *allocation*. Those of arguments and results are held throughout. The temporaries
share one, and take turns at its offsets.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from operator import or_
from typing import NamedTuple

import numpy as np

from hlopass.estimating.dumps._hlo import (
    DEVICE,
    HOST,
    Computation,
    Hlo,
    Instruction,
    UnexpectedDump,
    leaf_shapes,
)
from hlopass.estimating.dumps._ledger import Resident, Usage
from hlopass.estimating.dumps._work import attention_workspace

_ALLOCATION = re.compile(r"^allocation \d+: size (\d+), (.*):\n((?: value: .*\n)*)", re.MULTILINE)
_VALUE = re.compile(r" value: <\d+ ([^ {]+)(\{[\d,]*\})?[^>]*> \(size=(\d+),offset=(\d+)\): (.*)")
_LIVE_RANGE = re.compile(r"^ +([^ {]+)(\{[\d,]*\}):(\d+)-(\d+)$", re.MULTILINE)
_PARAMETER = re.compile(r"parameter (\d+),.* at ShapeIndex \{(\d*)")
_COLOUR = re.compile(r"color (\d+)")
_POINTS = 400
Sources = int | list["Sources"]
"""A set of arguments with one bit for each, or for a tuple, a list of those."""


class _Allocation(NamedTuple):
    size: int
    kind: str
    lines: str
    """One for each of its values."""


class _Value(NamedTuple):
    start: int
    end: int
    size: int
    instruction: str
    path: str
    """Its place in the instruction's tuple, as in `{2}`."""
    shape: str


class _Stay(NamedTuple):
    """Values that follow one another at one offset without a break, as those that a loop carries do."""

    start: int
    end: int
    values: list[_Value]

    @property
    def size(self) -> int:
        return max(value.size for value in self.values)


def read_memory(hlo: Hlo, assignment: str, live_ranges: str) -> tuple[Usage, Usage]:
    """Return the use of the device's memory, and that of the host's."""
    reader = _Reader(hlo, live_ranges)
    if not reader.ranges or not assignment.startswith("BufferAssignment:"):
        raise UnexpectedDump("it lists no allocations, or no live ranges")
    spaces = defaultdict[int, list[_Allocation]](list)
    for size, kind, lines in _ALLOCATION.findall(assignment):
        if "thread-local" not in kind and size != "0":
            colour = _COLOUR.search(kind)
            spaces[int(colour[1]) if colour else DEVICE].append(_Allocation(int(size), kind, lines))
    workspaces = {
        name: size for name, call in hlo.instructions.items() if (size := attention_workspace(call))
    }
    return reader.usage(spaces[DEVICE], workspaces), reader.usage(spaces[HOST], {})


class _Reader:
    def __init__(self, hlo: Hlo, live_ranges: str) -> None:
        self._hlo, self._sources = hlo, sources_in(hlo)
        self.ranges = {
            (name, path): (int(start), int(end))
            for name, path, start, end in _LIVE_RANGE.findall(live_ranges)
        }

    def usage(self, allocations: Sequence[_Allocation], workspaces: Mapping[str, int]) -> Usage:
        """Sum up one memory. `workspaces` are the bytes that instructions need beside their buffers."""
        held, stays = [], []
        for size, kind, lines in allocations:
            by_offset = self._values_by_offset(lines)
            if not (values := list(itertools.chain(*by_offset))):
                continue
            if "preallocated-temp" in kind:
                stays += [stay for alike in by_offset for stay in _stays(alike)]
            elif parameter := _PARAMETER.search(kind):
                first = min(values, key=lambda value: (-value.size, value.start))
                held.append(self._resident(first, size, int(parameter[2] or parameter[1])))
            else:
                held.append(self._resident(max(values, key=lambda value: value.end), size))

        course = np.zeros(max(end for _, end in self.ranges.values()) + 2, np.int64)
        for stay in stays:
            course[[stay.start, stay.end + 1]] += stay.size, -stay.size
        course = course.cumsum()[:-1] + sum(buffer.bytes for buffer in held)
        peak = int(course.argmax())
        live = (stay for stay in stays if stay.start <= peak <= stay.end)
        held += [self._resident(_occupant(stay, peak, self._hlo), stay.size) for stay in live]
        with_workspaces = (
            course[self.ranges.get((name, "{0}"), [peak])[0]] + size for name, size in workspaces.items()
        )
        return Usage(
            sum(allocation.size for allocation in allocations),
            tuple(held),
            tuple(int(part.max()) for part in np.array_split(course, min(_POINTS, len(course)))),
            int(max([course[peak], *with_workspaces]) - course[peak]),
        )

    def _values_by_offset(self, lines: str) -> list[list[_Value]]:
        found = defaultdict[str, list[_Value]](list)
        for name, path, size, offset, shape in _VALUE.findall(lines):
            start, end = self.ranges.get((name, path or "{}"), (0, -1))
            found[offset].append(_Value(start, end, int(size), name, path or "{}", shape))
        return list(found.values())

    def _resident(self, value: _Value, size: int, argument: int | None = None) -> Resident:
        instruction, shapes = self._hlo.instructions[value.instruction], leaf_shapes(value.shape)
        read = self._sources.get(instruction, 0)
        if isinstance(read, list) and value.path != "{}":
            read = read[int(value.path[1:-1].partition(",")[0])]
        shape, unpadded = (str(shapes[0]), shapes[0].bytes) if value.shape[0] != "(" else ("tuple", size)
        if instruction.opcode == "while" and value.path[1:-1].isdigit():
            instruction = _carried(self._hlo, instruction, int(value.path[1:-1]))
        return Resident(
            _nearest_tags(self._hlo, instruction), size, unpadded, shape, f"{flattened(read):x}", argument
        )


def _stays(values: Iterable[_Value]) -> list[_Stay]:
    stays: list[_Stay] = []
    for value in sorted(value for value in values if value.start <= value.end):
        if stays and value.start <= stays[-1].end and value.size == stays[-1].values[-1].size:
            stays[-1].values.append(value)
            stays[-1] = stays[-1]._replace(end=max(stays[-1].end, value.end))
        else:
            # A buffer of another size can start only where the last one ends, and must not count twice there.
            start = max(value.start, stays[-1].end + 1) if stays else value.start
            if start <= value.end:
                stays.append(_Stay(start, value.end, [value]))
    return stays


def _occupant(stay: _Stay, time: int, hlo: Hlo) -> _Value:
    """Return the value by which to name a buffer at this time.

    A buffer that a loop fills starts as zeros, which say nothing of its use, so the loop's value is
    preferred.
    """
    live = [value for value in stay.values if value.start <= time <= value.end] or stay.values
    later = (value for value in stay.values if value.start >= live[-1].start)
    return next(
        (value for value in (*live, *later) if hlo.instructions[value.instruction].opcode == "while"),
        live[-1],
    )


def _carried(hlo: Hlo, loop: Instruction, position: int) -> Instruction:
    """Return the instruction that computes an element of a loop's state.

    If the body only passes the element on, that instruction comes before the loop.
    """
    root, start = hlo.computations[loop.attribute("body")].root, loop.operands[0]
    if root.opcode != "tuple" or start.opcode != "tuple":
        return loop
    made = root.operands[position]
    if made.opcode == "get-tuple-element" and made.operands[0].opcode == "parameter":
        made = start.operands[position]
    if made.opcode == "get-tuple-element" and made.operands[0].opcode == "while":
        return _carried(hlo, made.operands[0], int(made.attribute("index")))
    return made


def _nearest_tags(hlo: Hlo, instruction: Instruction) -> tuple[int, ...]:
    """Return the tags of what computes a buffer, looking past barriers, loops and untagged copies."""
    while instruction.operands:
        source = instruction.operands[0]
        if source.opcode == "opt-barrier":
            source = source.operands[0]
        if instruction.opcode == "get-tuple-element" and (element := _element(hlo, source, instruction)):
            instruction = element
        elif instruction.tags:
            break
        else:
            instruction = source
    return instruction.tags


def _element(hlo: Hlo, source: Instruction, reader: Instruction) -> Instruction | None:
    """Return what computes the element that `reader` takes of a tuple, a loop or a fusion, if known."""
    index = int(reader.attribute("index"))
    if source.opcode == "while":
        return _carried(hlo, source, index)
    root = hlo.computations[source.attribute("calls")].root if source.opcode == "fusion" else source
    if root.opcode != "tuple" or (root is not source and not root.operands[index].tags):
        return None
    return root.operands[index]


def sources_in(hlo: Hlo) -> dict[Instruction, Sources]:
    """Return the arguments that each instruction is computed from."""
    found: dict[Instruction, Sources] = {}

    def visit(computation: Computation, parameters: Sequence[Sources]) -> Sources:
        for instruction in computation.instructions:
            operands = [found[operand] for operand in instruction.operands]
            found[instruction] = step(instruction, operands, parameters)
        return found[computation.root]

    def step(instruction: Instruction, operands: list[Sources], parameters: Sequence[Sources]) -> Sources:
        match instruction.opcode, operands:
            case "parameter", _:
                return parameters[int(instruction.literal)]
            case "tuple", _:
                return operands
            case "opt-barrier", [only]:
                return only
            case "get-tuple-element", [list(elements)]:
                return elements[int(instruction.attribute("index"))]
            case "while", [state]:
                body = hlo.computations[instruction.attribute("body")]
                while (grown := _joined(state, visit(body, [state]))) != state:
                    state = grown
                return state
            case "call", _:
                return visit(hlo.computations[instruction.callees[0]], operands)
            case "conditional", [_, *passed]:
                branches = map(hlo.computations.__getitem__, instruction.callees)
                results = (visit(branch, [operand]) for branch, operand in zip(branches, passed))
                return reduce(_joined, results)
        return flattened(operands)

    parameters = [parameter for parameter in hlo.entry.instructions if parameter.opcode == "parameter"]
    if len(parameters) == 1 and parameters[0].shape_text.startswith("("):
        visit(hlo.entry, [[1 << index for index in range(len(parameters[0].shapes))]])
    else:
        visit(hlo.entry, [1 << index for index in range(len(parameters))])
    return found


def flattened(sources: Sources) -> int:
    return sources if isinstance(sources, int) else reduce(or_, map(flattened, sources), 0)


def _joined(first: Sources, second: Sources) -> Sources:
    if isinstance(first, list) and isinstance(second, list):
        return list(map(_joined, first, second))
    return flattened([first, second])
