"""Moves a connected set of per-device ops into `sdy.manual_computation` ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from jaxlib.mlir import ir

from hlopass.annotations._padding import padded, unpadded
from hlopass.annotations._survey import MANUAL_COMPUTATION, Survey
from hlopass.annotations._writing import insert_anchor
from hlopass.ir import Op, Value
from hlopass.ir._attributes import to_attribute
from hlopass.ir._block_order import BlockOrder
from hlopass.ir._effects import Effects
from hlopass.ir._types import is_static, is_tensor, rank_of, shape_of, with_shape
from hlopass.ir._walk import inputs_of, remap_inputs, terminator_of
from hlopass.sharding._gspmd import describe
from hlopass.sharding._model import Sharding

# Until a mesh is chosen, a lifted region holds only the index of its `Boundary`.
BOUNDARY_INDEX = "hlopass.boundary"


class Boundary(NamedTuple):
    """How values enter and leave a manual region. `None` is a dimension 0 split over every manual axis."""

    inputs: tuple[Sharding | None, ...]
    outputs: tuple[Sharding | None, ...]
    manual: Sharding
    """Its manual axes and those of the regions around it."""
    first_stage: int | None = None
    """The same for the stages of one GSPMD region. They need one mesh, to agree on what `None` is."""


@dataclass
class Markers:
    """The sharding outside each entry and exit, and the manual axes inside, where they are stated."""

    entries: dict[Op, Sharding] = field(default_factory=dict)
    exits: dict[Op, Sharding] = field(default_factory=dict)
    levels: dict[Op, Sharding] = field(default_factory=dict)


@dataclass
class _Component:
    level: Sharding
    markers: Markers
    device_count: int
    boundaries: list[Boundary]
    order: BlockOrder
    first_stage: int
    stacks: dict[ir.Value, ir.Value] = field(default_factory=dict)


def build_regions(
    survey: Survey,
    order: BlockOrder,
    members: list[Op],
    level: Sharding,
    markers: Markers,
    boundaries: list[Boundary],
) -> None:
    """One region, or one per stage where a result leaves, is computed with, and comes back."""
    component = _Component(level, markers, survey.device_count, boundaries, order, len(boundaries))
    effects, remaining = Effects(survey.module), members
    while remaining:
        stage, before = _next_stage(order, remaining, markers, effects)
        anchor = insert_anchor(before)
        order.note_inserted(anchor, before)
        boundaries.append(_Stage(list(stage), anchor, component).build())
        anchor.erase()
        remaining = [op for op in remaining if op not in stage]
    for op in filter(markers.entries.__contains__, members):
        op.erase()


def _next_stage(
    order: BlockOrder, members: list[Op], markers: Markers, effects: Effects
) -> tuple[dict[Op, None], Op]:
    """The members that can run together, and the op where their region goes."""
    exits = {op for op in members if op in markers.exits}
    inside = set(members)
    readers = [user for op in exits for user in order.users_of(op)]
    readers += [
        user
        for op in members
        if any(map(is_token, op.raw.results))
        for user in order.users_of(op)
        if user not in inside
    ]
    reader = min(readers, key=order.position, default=None)
    if reader is None or order.position(reader) > order.position(members[-1]):
        return dict.fromkeys(members), members[-1]
    cut = order.position(reader)
    stage = dict.fromkeys(op for op in members if order.position(op) < cut)

    def is_ready(value: ir.Value) -> bool:
        producer = reader.module.value(value).producer
        return producer is None or (
            producer not in exits and (producer in stage or order.position(producer) < cut)
        )

    for op in members[len(stage) :]:
        if all(map(is_ready, inputs_of(op.raw))) and op.raw not in effects:
            stage[op] = None
    return stage, reader


class _Stage:
    """One region under construction.

    A per-device value that a later stage needs leaves stacked along a new dimension 0, which is split over
    the manual axes, and so moves no data.
    """

    def __init__(self, ops: list[Op], before: Op, component: _Component) -> None:
        self._ops = ops
        self._before = before
        self._component = component
        self._module = before.module

    def build(self) -> Boundary:
        markers, stacks, chosen = self._component.markers, self._component.stacks, set(self._ops)
        entering = [op for op in self._ops if op in markers.entries]
        leaving = [op for op in self._ops if op in markers.exits]
        read = dict.fromkeys(
            value for op in self._ops if op not in markers.entries for value in inputs_of(op.raw)
        )
        captured = [value for value in map(self._module.value, read) if value.producer not in chosen]
        passed = [value for value in captured if not value.produced_by("stablehlo.constant")]
        escaping = [
            result
            for op in self._ops
            if op not in markers.exits
            for result in op.results
            if not all(_is_within(user, chosen) for user in result.users) or is_token(result)
        ]
        tokens = list(filter(is_token, escaping))
        carried = [value for value in escaping if not is_token(value)]

        block = self._create_region(entering, passed, leaving, carried, tokens)
        end = Op(terminator_of(block), self._module)
        inside = dict(zip([*(op.result for op in entering), *passed], block.arguments))
        for value in captured:
            if value in stacks:
                inside[value] = _reshaped(inside[value], value.type, end)
            elif value not in inside and value.producer:
                inside[value] = value.producer.clone(end).result
        for op in self._ops:
            if op not in markers.entries:
                remap_inputs(op.raw, inside)
            if op not in markers.entries and op not in markers.exits:
                op.raw.move_before(end.raw)
        slices = [_reshaped(inside.get(value, value), _with_leading(value.type, 1), end) for value in carried]
        results = list(block.owner.results)
        for token, result in zip(tokens, results[len(leaving) + len(carried) :]):
            for use in list(token.uses):
                if not _is_within(Op(use.owner.operation, self._module), chosen):
                    use.owner.operands[use.operand_number] = result
        end.insert_before("sdy.return", [*(op.operands[0] for op in leaving), *slices, *tokens])
        self._module._bury(end.raw)

        for op, result in zip(leaving, results):
            whole = self._module.value(unpadded(result, op.result.type, self._before))
            self._place(whole)
            op.replace_with(whole)
        stacks.update(zip(carried, results[len(leaving) :]))
        shardings = [
            None if value in stacks else Sharding().with_rank(rank_of(value.type)) for value in passed
        ]
        return Boundary(
            (*(markers.entries[op] for op in entering), *shardings),
            (*(markers.exits[op] for op in leaving), *[None] * len(carried), *[Sharding()] * len(tokens)),
            self._component.level,
            self._component.first_stage,
        )

    def _create_region(
        self,
        entering: list[Op],
        passed: list[Value],
        leaving: list[Op],
        carried: list[Value],
        tokens: list[Value],
    ) -> ir.Block:
        markers, stacks = self._component.markers, self._component.stacks
        operands = [
            padded(op.operands[0], self._whole_type(op, markers.entries[op]), self._before) for op in entering
        ]
        operands += [stacks.get(value, value) for value in passed]
        types = [self._whole_type(op, markers.exits[op]) for op in leaving]
        types += [self._stack_type(value) for value in carried]
        types += [token.type for token in tokens]
        attributes = {BOUNDARY_INDEX: to_attribute(len(self._component.boundaries), self._module.context)}
        at, location = ir.InsertionPoint(self._before.raw), self._ops[0].raw.location
        region = ir.Operation.create(
            MANUAL_COMPUTATION, types, operands, attributes, regions=1, loc=location, ip=at
        )
        self._place(*map(self._module.value, operands))
        self._component.order.note_inserted(Op(region.operation, self._module), self._before)
        block = region.regions[0].blocks.append(
            *(op.result.type for op in entering),
            *(_with_leading(value.type, 1) if value in stacks else value.type for value in passed),
        )
        ir.Operation.create("sdy.return", loc=location, ip=ir.InsertionPoint(block))
        return block

    def _place(self, *values: Value) -> None:
        """Tell the block's order of any padding or slicing that was made for these."""
        for value in values:
            made = value.produced_by("stablehlo.pad") or value.produced_by("stablehlo.slice")
            if made and made.parent == self._before.parent:
                self._component.order.note_inserted(made, self._before)

    def _whole_type(self, marker: Op, sharding: Sharding) -> ir.Type:
        """The type outside a marker, rounded up to whole tiles: GSPMD pads there, and Shardy does not."""
        whole, local = marker.operands[0].type, marker.result.type
        if marker in self._component.markers.exits:
            whole, local = local, whole
        if not (is_static(whole) and is_static(local) and sharding.dims):
            return whole
        pieces = _manual_tiles(sharding, self._component.level)
        parts = [
            size // count if size % count == 0 else shard * tiles // count
            for size, count, shard, tiles in zip(
                shape_of(whole), pieces, sharding.shard_shape(shape_of(whole)), sharding.tiles
            )
        ]
        if local != with_shape(whole, parts):
            raise marker.error(
                f"{local} is not one device's part of a {whole} sharded as {describe(sharding)}"
            )
        return with_shape(whole, [size * count for size, count in zip(parts, pieces)])

    def _stack_type(self, value: ir.Value) -> ir.Type:
        if not is_static(value.type):
            raise self._before.error(
                f"a per-device {value.type} stays live while this op uses a result of its manual region",
                "that is supported only for tensors of static shape",
            )
        level = self._component.level
        count = self._component.device_count if level.fully_manual else level._count(level.manual)
        return _with_leading(value.type, count)


def _manual_tiles(sharding: Sharding, level: Sharding) -> Sequence[int]:
    """Into how many pieces the manual axes alone cut each dimension."""
    if level.fully_manual or not sharding._names_devices:
        return sharding.tiles
    one_group = level.mesh._coordinates(level.manual) == 0
    held = (set(sharding.mesh._coordinates(dim.axes)[one_group]) for dim in sharding.dims)
    return [tiles // len(each) for tiles, each in zip(sharding.tiles, held)]


def is_token(value: ir.Value) -> bool:
    """A token crosses the edge of a region without a marker."""
    return not is_tensor(value.type) and str(value.type) == "!stablehlo.token"


def _is_within(op: Op | None, ops: set[Op]) -> bool:
    while op is not None and op not in ops:
        op = op.parent
    return op is not None


def _with_leading(type: ir.Type, size: int) -> ir.Type:
    return with_shape(type, [size, *shape_of(type)])


def _reshaped(value: ir.Value, type: ir.Type, before: Op) -> ir.Value:
    return before.insert_before("stablehlo.reshape", [value], [type]).result
