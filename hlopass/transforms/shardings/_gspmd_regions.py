"""Turns the ops between GSPMD's `@SPMDFullToShardShape` and `@SPMDShardToFullShape` into regions.

GSPMD has no regions: whatever is computed from an entry marker is per device until an exit marker. The ops
may be interleaved with others, share constants with them, and even leave and re-enter.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from hlopass.analysis import Calls, Survey, reachable
from hlopass.ir import Module, Op, Value, is_static, is_token, rank_of
from hlopass.rewrite import inlining_obstacle
from hlopass.sharding import (
    ENTER_MANUAL,
    LEAVE_MANUAL,
    MANUAL_COMPUTATION,
    Sharding,
    is_constraint,
    sharding_of,
    shardings_of,
)
from hlopass.transforms.shardings._region_stages import (
    BOUNDARY_INDEX,
    BlockOrder,
    Boundary,
    Markers,
    RegionBuilder,
)

# A call without operands may hide a `partition_id`.
_PER_DEVICE_SOURCES = ("stablehlo.partition_id", "func.call")


def lift_manual_regions(survey: Survey) -> list[Boundary]:
    """Build an `sdy.manual_computation` for each region. Its shardings are in the returned list."""
    markers = Markers()
    for op in survey.manual_markers:
        (_read_entry if op.target == ENTER_MANUAL else _read_exit)(op, markers)
    for op in survey.manual_markers:
        _absorb_constraint(op)
    boundaries: list[Boundary] = []
    for region in dict.fromkeys(op.region for op in survey.manual_markers):
        levels = dict.fromkeys(markers.levels[op] for op in region.ops if op in markers.levels)
        for level in sorted(levels, key=_depth, reverse=True):  # Inner regions go first.
            order = BlockOrder(region)
            for members in _PerDeviceSets(order, level, markers).components():
                RegionBuilder(order, level, markers, boundaries).build(members)
    for op in survey.manual_markers:
        if not op.is_erased:
            raise op.error(f"@{op.target} has no matching @{ENTER_MANUAL} in its block")
    _inline_bodies(survey.module)
    return boundaries


def _inline_bodies(module: Module) -> None:
    """Inline each call that is a lifted region's whole body. Left in, it can crash the TPU compiler."""
    calls, inlined = Calls(module), set()
    for function in calls.bottom_up():
        for region in function.find(MANUAL_COMPUTATION):
            call, *rest = region.regions[0].ops
            is_whole_body = len(rest) == 1 and call.name == "func.call"
            if BOUNDARY_INDEX in region.attributes and is_whole_body and not inlining_obstacle(call):
                inlined.add(str(call.target))
                # `inline` would verify the body, whose own regions have no shardings yet.
                call.replace_with(*calls.functions[str(call.target)].body.copy_to(call, call.operands))
    unused = map(module.function, inlined - module.symbol_users().keys() if inlined else ())
    module.erase_functions([function for function in unused if function and not function.is_public])


def _level_of(sharding: Sharding) -> Sharding:
    """Return the sharding's level, which says only which devices compute apart from one another."""
    if sharding.is_all_manual:
        return Sharding(fully_manual=True)
    return Sharding(sharding.mesh, manual=sharding.manual) if sharding.manual else Sharding()


def _depth(level: Sharding) -> float:
    return float("inf") if level.fully_manual else level.mesh.size_along(level.manual)


def _read_entry(op: Op, markers: Markers) -> None:
    [inner] = shardings_of(op)
    if _level_of(inner) == Sharding():
        raise op.error(f"@{ENTER_MANUAL} needs a manual sharding, not {inner.describe()}")
    [operand] = op.operands
    outer = sharding_of(operand)
    if outer is None and operand.type == op.result.type:
        outer = Sharding().with_rank(rank_of(operand.type))
    if outer is None:
        raise op.error(
            f"cannot tell how the operand of @{ENTER_MANUAL} is sharded",
            "mark it with a sharding where it enters the manual region",
        )
    markers.levels[op] = _level_of(inner)
    markers.entries[op] = replace(outer, manual=())


def _read_exit(op: Op, markers: Markers) -> None:
    [outer] = shardings_of(op)
    if outer.fully_manual:
        raise op.error(f"@{LEAVE_MANUAL} cannot give a manual value")
    inner = sharding_of(op.operands[0])
    if inner is not None and _level_of(inner) != Sharding():
        markers.levels[op] = _level_of(inner)
    markers.exits[op] = replace(outer, manual=())


def _absorb_constraint(marker: Op) -> None:
    """Erase the `@Sharding` before a marker, which is only how GSPMD spells the region's own sharding."""
    [operand] = marker.operands
    producer = operand.produced_by("stablehlo.custom_call")
    if producer and is_constraint(producer) and len(operand.users) == 1:
        producer.replace_with(*producer.operands)


@dataclass
class _PerDeviceSets:
    """Finds the connected sets of ops in a block that are per device at one level."""

    order: BlockOrder
    level: Sharding
    markers: Markers
    _leaders: dict[Op, Op] = field(default_factory=dict)

    def components(self) -> list[list[Op]]:
        self._trace_forward()
        self._adopt_sources()
        groups: dict[Op, list[Op]] = {}
        for op in filter(self._leaders.__contains__, self.order.ops):
            groups.setdefault(self._leader(op), []).append(op)
        return list(groups.values())

    def _trace_forward(self) -> None:
        local: dict[Value, Op] = {}
        for op in self.order.ops:
            sources = [local[value] for value in op.reads if value in local]
            if not sources and self.markers.levels.get(op) != self.level:
                continue
            if op == self.order.ops[-1]:
                raise op.error(f"a per-device value is returned without @{LEAVE_MANUAL}")
            if sources and op in self.markers.entries:
                raise op.error(f"the operand of @{ENTER_MANUAL} is already per device")
            self._join(op, sources)
            if op not in self.markers.exits:
                local.update((value, op) for value in op.results if not is_token(value.type))

    def _adopt_sources(self) -> None:
        """Take in what is computed from nothing but constants, scalars and the device's own id."""
        generated: set[Op] = set()
        per_device: set[Op] = set()
        for op in self.order.ops[:-1]:
            if op in self._leaders or op in self.markers.entries or op in self.markers.exits:
                continue
            inputs = [value for value in op.reads if not is_token(value.type)]
            producers = [value.producer for value in inputs]
            if (op.name in _PER_DEVICE_SOURCES and not inputs) or not per_device.isdisjoint(producers):
                per_device.add(op)
            if all(source in generated or _is_scalar(value) for value, source in zip(inputs, producers)) and (
                generated.intersection(producers) or not any(producers)
            ):
                generated.add(op)
        for op in reversed(self.order.ops):
            if op in per_device or (op in generated and op.name != "stablehlo.constant"):
                self._adopt(op, is_per_device=op in per_device)

    def _adopt(self, op: Op, *, is_per_device: bool) -> None:
        data = {value for value in op.results if not is_token(value.type)}
        users = [user for user in self.order.users_of(op) if not data.isdisjoint(user.reads)]
        inside = [user for user in users if user in self._leaders and user not in self.markers.entries]
        if not inside:
            return
        if len(inside) == len(users) and (is_per_device or len(set(map(self._leader, inside))) == 1):
            self._join(op, inside)
        elif is_per_device and _depends_on_partition_id(op):
            raise op.error("a value that depends on partition_id is used both in and outside a manual region")

    def _join(self, op: Op, others: list[Op]) -> None:
        self._leaders.setdefault(op, op)
        for other in others:
            self._leaders[self._leader(op)] = self._leader(other)

    def _leader(self, op: Op) -> Op:
        while (parent := self._leaders[op]) != op:
            self._leaders[op] = self._leaders[parent]
            op = parent
        return op


def _is_scalar(value: Value) -> bool:
    return is_static(value.type) and not value.type.rank


def _depends_on_partition_id(op: Op) -> bool:
    sources = reachable([op], lambda reader: filter(None, (value.producer for value in reader.reads)))
    return any(source.name == "stablehlo.partition_id" for source in sources)
