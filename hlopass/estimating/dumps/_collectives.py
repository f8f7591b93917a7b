"""The collectives among the instructions, and the devices that each joins."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hlopass.estimating.dumps._hlo import Hlo, Instruction, UnexpectedDump
from hlopass.estimating.dumps._ledger import HloCollective

_KIND = re.compile(
    r"(all-(?:gather|reduce|to-all)|collective-(?:broadcast|permute)|ragged-all-to-all|reduce-scatter)(-start)?"
)
_LISTED = re.compile(r"(?:replica_groups|source_target_pairs)=\{(\{.*?\})?\}")
_IOTA = r"\[([\d,]+)\](?:T\(([\d,]+)\))?"
_COUNTED = re.compile(rf"replica_groups=\[\d+,(\d+)\]<={_IOTA}")
_BY_AXES = re.compile(r"replica_groups=mesh\[(.*?)\](?:, device_ids=\((.*?)\))? \{(.*?)\}")
_AXIS = re.compile(r"'([^']*)'(?::\((\d+)\)(\d+))?")
_MOVING = ("async-done", "async-start", "bitcast", "copy", "copy-done", "copy-start", "get-tuple-element")


def collectives_in(
    hlo: Hlo, instruction: Instruction, count: int, at: int, device_count: int
) -> Iterator[tuple[object, HloCollective]]:
    """Yield an instruction's collectives, each with an identity that a chain of fusions shares."""
    for part in hlo.within(instruction):
        if kind := _KIND.fullmatch(part.opcode):
            chain, group = part.attribute("chain_id"), _first_group(part, device_count)
            name, size = kind[1], sum(shape.bytes for operand in part.operands for shape in operand.shapes)
            if name == "all-gather":
                size *= len(group)
            elif name == "ragged-all-to-all":  # No more can move than the smaller of its two buffers holds.
                size = min(operand.shapes[0].bytes for operand in part.operands[:2])
            elif name == "all-reduce" and "all-reduce-scatter" in instruction.attribute("calls"):
                name = "reduce-scatter"
            identity = (chain, part.attribute("channel_id")) if chain else (instruction, part)
            tags = part.tags or instruction.tags
            yield identity, HloCollective(instruction.name, tags, name, count, size, group, at, at)


def gathers_before(hlo: Hlo, kernel: Instruction) -> int:
    """Return the bytes of the kernel's operands that an all-gather has just put together."""
    total = 0
    for operand in kernel.operands:
        source = operand
        while source.opcode in _MOVING:
            source = source.operands[0]
        # A fusion may make its own result while it also carries on with somebody else's gather.
        gathers = (part for part in hlo.within(source) if part.opcode.startswith("all-gather"))
        total += sum(
            {shape.bytes for shape in operand.shapes} & {gather.shapes[-1].bytes for gather in gathers}
        )
    return total


def _first_group(collective: Instruction, device_count: int) -> tuple[int, ...]:
    """Return the devices of the first group or, for a permutation, those that its pairs link to the first."""
    text = collective.attributes
    if counted := _COUNTED.search(text):
        return tuple(_iota(counted[2], counted[3])[: int(counted[1])].tolist())
    if by_axes := _BY_AXES.search(text):
        return _group_along(*by_axes.groups(""))
    if not (listed := _LISTED.search(text)):
        raise UnexpectedDump(f"the groups of '{collective.name}' are in an unknown form")
    groups = [_numbers(group) for group in re.findall(r"\{(.*?)\}", listed[1] or "")]
    linked = dict.fromkeys(groups[0] if groups else range(device_count))
    if "source_target_pairs" in listed[0]:
        moves = {source: target for source, target in groups if source != target}
        device = next(iter(moves), 0)
        linked = {device: None}
        while (device := moves.get(device, device)) not in linked:
            linked[device] = None
    return tuple(linked)


def _group_along(mesh: str, order: str, axes: str) -> tuple[int, ...]:
    sizes = {name: int(size) for name, size in re.findall(r"'([^']*)'=(\d+)", mesh)}
    positions = np.zeros(1, int)
    for name, before, size in _AXIS.findall(axes):
        count, later = int(size or sizes[name]), list(sizes.values())[list(sizes).index(name) :]
        stride = math.prod(later) // int(before or 1) // count
        positions = np.add.outer(positions, stride * np.arange(count)).ravel()
    if order:
        iota = re.fullmatch(_IOTA, order)
        positions = (_iota(iota[1], iota[2]) if iota else np.array(_numbers(order)))[positions]
    return tuple(positions.tolist())


def _iota(shape: str, permutation: str | None) -> NDArray[Any]:
    sizes = _numbers(shape)
    order = _numbers(permutation or "") or range(len(sizes))
    return np.arange(math.prod(sizes)).reshape(sizes).transpose(order).ravel()


def _numbers(text: str) -> list[int]:
    return list(map(int, re.findall(r"\d+", text)))
