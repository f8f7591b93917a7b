"""The `sdy.manual_computation` ops, one for each stage, that take in a connected set of per-device ops."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hlopass.analysis import Effects
from hlopass.dialects import ir
from hlopass.ir import Op, Region, Value, is_static, is_token, move_ops, rank_of, types_of, with_shape
from hlopass.rewrite import resized
from hlopass.sharding import MANUAL_COMPUTATION, NUM_PARTITIONS, Sharding

# Until a mesh is chosen, a lifted region holds only the index of its `Boundary`.
BOUNDARY_INDEX = "hlopass.boundary"
Position = tuple[float, ...]


class BlockOrder:
    """The order of a region's ops, kept up through insertions without reading the region again."""

    def __init__(self, region: Region) -> None:
        self.ops = region.ops
        """The ops as they were when this was made."""
        self._region = region
        self._positions: dict[Op, Position] = {op: (index, math.inf) for index, op in enumerate(self.ops)}
        self._insertions = itertools.count()

    def position(self, op: Op) -> Position:
        """Return a key that sorts as the ops stand. An op from outside the block comes before all of them."""
        return self._positions.get(op, ())

    def note_inserted(self, op: Op, before: Op) -> None:
        self._positions.setdefault(op, (*self._positions[before][:-1], next(self._insertions), math.inf))

    def users_of(self, op: Op) -> list[Op]:
        """Return the ops of this region that read the op's results, themselves or in their regions."""
        users = (user for result in op.results for user in result.users)
        return list(filter(None, map(self._region.op_around, users)))


class Boundary(NamedTuple):
    """How values enter and leave a manual region. `None` is a dimension 0 split over every manual axis."""

    inputs: tuple[Sharding | None, ...]
    outputs: tuple[Sharding | None, ...]
    manual: Sharding
    """Its manual axes and those of the regions around it."""
    first_stage: int | None = None
    """It is the same for all stages of one GSPMD region. They need one mesh, to agree on what `None` is."""


@dataclass
class Markers:
    """The sharding outside each entry and exit, and the manual axes inside, where they are stated."""

    entries: dict[Op, Sharding] = field(default_factory=dict)
    exits: dict[Op, Sharding] = field(default_factory=dict)
    levels: dict[Op, Sharding] = field(default_factory=dict)


@dataclass
class RegionBuilder:
    """Builds one region, or several *stages* if a result leaves, is computed with outside, and comes back.

    A per-device value that a later stage needs leaves stacked along a new dimension 0, which is split over
    the manual axes, and so moves no data.
    """

    order: BlockOrder
    level: Sharding
    markers: Markers
    boundaries: list[Boundary]
    """Those of all the module's regions. Each new one is appended."""
    _stacks: dict[Value, Value] = field(default_factory=dict)

    def build(self, members: list[Op]) -> None:
        effects, remaining, first_stage = Effects(members[0].module), members, len(self.boundaries)
        while remaining:
            stage, before = self._next_stage(remaining, effects)
            # The region takes this op's place in the order, and the location of the first of its own ops.
            anchor = next(iter(stage))._insert_marker()
            anchor.move_before(before)
            self.order.note_inserted(anchor, before)
            self.boundaries.append(self._build_stage(stage, anchor)._replace(first_stage=first_stage))
            anchor.erase()
            remaining = [op for op in remaining if op not in stage]
        for op in filter(self.markers.entries.__contains__, members):
            op.erase()

    def _next_stage(self, members: list[Op], effects: Effects) -> tuple[dict[Op, None], Op]:
        """Return the members that can run together, and the op where their region goes."""
        order, inside = self.order, set(members)
        exits = {op for op in members if op in self.markers.exits}
        with_tokens = (op for op in members if any(map(is_token, op.result_types)))
        readers = [user for op in exits for user in order.users_of(op)]
        readers += [user for op in with_tokens for user in order.users_of(op) if user not in inside]
        reader = min(readers, key=order.position, default=None)
        if reader is None or order.position(reader) > order.position(members[-1]):
            return dict.fromkeys(members), members[-1]
        cut = order.position(reader)
        stage = dict.fromkeys(op for op in members if order.position(op) < cut)

        def is_ready(value: Value) -> bool:
            op = value.producer
            return op is None or (op not in exits and (op in stage or order.position(op) < cut))

        for op in members[len(stage) :]:
            if all(map(is_ready, op.reads)) and op not in effects:
                stage[op] = None
        return stage, reader

    def _build_stage(self, ops: Collection[Op], before: Op) -> Boundary:
        entries, exits, stacks = self.markers.entries, self.markers.exits, self._stacks
        entering, leaving = [op for op in ops if op in entries], [op for op in ops if op in exits]
        read = dict.fromkeys(value for op in ops if op not in entries for value in op.reads)
        captured = [value for value in read if value.producer not in ops]
        passed = [value for value in captured if not value.produced_by("stablehlo.constant")]
        local = [result for op in ops if op not in exits for result in op.results]
        tokens = [value for value in local if is_token(value.type)]
        escaping = (value for value in local if not all(_is_within(user, ops) for user in value.users))
        kept = [value for value in escaping if not is_token(value.type)]
        returned = [op.operands[0] for op in leaving]

        operands = [self._resized(op.operands[0], self._whole_type(op), before) for op in entering]
        operands += [stacks.get(value, value) for value in passed]
        types = [*map(self._whole_type, leaving), *(self._stack_type(value, before) for value in kept)]
        types += types_of(tokens)
        attributes = {BOUNDARY_INDEX: len(self.boundaries)}
        region = before.insert_before(MANUAL_COMPUTATION, operands, types, attributes, regions=1)
        self.order.note_inserted(region, before)

        [body], results, entered = region.regions, region.results, [op.result for op in entering]
        inner = (_with_leading(value.type, 1) if value in stacks else value.type for value in passed)
        inside = dict(zip([*entered, *passed], body.create_body([*types_of(entered), *inner])))
        end = body.terminator
        for value in captured:
            if value in stacks:
                inside[value] = _reshaped(inside[value], value.type, end)
            elif value not in inside and value.producer:
                inside[value] = value.producer.clone(end).result
        move_ops([op for op in ops if op not in entries and op not in exits], end, inside)
        slices = [_reshaped(inside.get(value, value), _with_leading(value.type, 1), end) for value in kept]
        for token, result in zip(tokens, results[len(leaving) + len(kept) :]):
            for use in token.readers:
                if not _is_within(use.op, ops):
                    use.set(result)
        body.set_returned([*(inside.get(value, value) for value in returned), *slices, *tokens])

        for op, result in zip(leaving, results):
            op.replace_with(self._resized(result, op.result.type, before))
        stacks.update(zip(kept, results[len(leaving) :]))
        others = (None if value in stacks else Sharding().with_rank(rank_of(value.type)) for value in passed)
        outputs = (*(exits[op] for op in leaving), *[None] * len(kept), *[Sharding()] * len(tokens))
        return Boundary((*(entries[op] for op in entering), *others), outputs, self.level)

    def _resized(self, value: Value, type: ir.Type, before: Op) -> Value:
        if value.type == type:
            return value
        result = resized(value, type.shape, before)
        if result.producer:
            self.order.note_inserted(result.producer, before)
        return result

    def _whole_type(self, marker: Op) -> ir.Type:
        """Return the type outside a marker, rounded up to whole tiles. GSPMD pads there, unlike Shardy."""
        if marker in self.markers.exits:
            sharding, whole, local = self.markers.exits[marker], marker.result.type, marker.operands[0].type
        else:
            sharding, whole, local = self.markers.entries[marker], marker.operands[0].type, marker.result.type
        if not (is_static(whole) and is_static(local) and sharding.dims):
            return whole
        pieces, shards = _manual_tiles(sharding, self.level), sharding.shard_shape(whole.shape)
        parts = [
            size // count if size % count == 0 else shard * tiles // count
            for size, count, shard, tiles in zip(whole.shape, pieces, shards, sharding.tiles)
        ]
        if local != with_shape(whole, parts):
            raise marker.error(
                f"{local} is not one device's part of a {whole} sharded as {sharding.describe()}"
            )
        return with_shape(whole, [size * count for size, count in zip(parts, pieces)])

    def _stack_type(self, value: Value, before: Op) -> ir.Type:
        if not is_static(value.type):
            raise before.error(
                f"a per-device {value.type} stays live while this op uses a result of its manual region",
                "that is supported only for tensors of static shape",
            )
        level, everyone = self.level, before.module.attributes[NUM_PARTITIONS]
        return _with_leading(
            value.type, everyone if level.fully_manual else level.mesh.size_along(level.manual)
        )


def _manual_tiles(sharding: Sharding, level: Sharding) -> Sequence[int]:
    """Return into how many pieces the manual axes alone cut each dimension."""
    if level.fully_manual or not sharding.tells_devices_apart:
        return sharding.tiles
    one_group = level.mesh.coordinates(level.manual) == 0
    held = (set(sharding.mesh.coordinates(dim.axes)[one_group]) for dim in sharding.dims)
    return [tiles // len(positions) for tiles, positions in zip(sharding.tiles, held)]


def _is_within(op: Op | None, ops: Collection[Op]) -> bool:
    while op is not None and op not in ops:
        op = op.parent
    return op is not None


def _with_leading(type: ir.Type, size: int) -> ir.Type:
    return with_shape(type, [size, *type.shape])


def _reshaped(value: ir.Value, type: ir.Type, before: Op) -> Value:
    return before.insert_before("stablehlo.reshape", [value], [type]).result
