"""Turns the ops between GSPMD's `@SPMDFullToShardShape` and `@SPMDShardToFullShape` into regions.

GSPMD has no regions: whatever is computed from an entry marker is per device until an exit marker. The ops
may be interleaved with others, share constants with them, and even leave and re-enter.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from jaxlib.mlir import ir

from hlopass.annotations._region_building import BOUNDARY_INDEX, Boundary, Markers, build_regions, is_token
from hlopass.annotations._survey import MANUAL_COMPUTATION, Survey
from hlopass.ir import Module, Op
from hlopass.ir._block_order import BlockOrder
from hlopass.ir._call_graph import CallGraph
from hlopass.ir._editing import attribute_lost_by_inlining, copy_body
from hlopass.ir._effects import is_constraint
from hlopass.ir._types import is_static, rank_of
from hlopass.ir._walk import blocks_of, inputs_of, ops_in
from hlopass.sharding._attributes import ENTER_MANUAL, LEAVE_MANUAL, ShardingReader
from hlopass.sharding._gspmd import describe
from hlopass.sharding._model import Sharding

# A call without operands may hide a `partition_id`.
_PER_DEVICE_SOURCES = ("stablehlo.partition_id", "func.call")


def lift_manual_regions(survey: Survey) -> list[Boundary]:
    """Build an `sdy.manual_computation` for each region. Its shardings are in the returned list."""
    markers = Markers()
    for op in survey.manual_markers:
        read = _read_entry if op.target == ENTER_MANUAL else _read_exit
        read(op, survey.reader, markers)
    for op in survey.manual_markers:
        _absorb_constraint(op)
    boundaries: list[Boundary] = []
    for parent in dict.fromkeys(filter(None, (op.parent for op in survey.manual_markers))):
        for block in list(blocks_of(parent.raw)):
            ops = BlockOrder(block, survey.module).ops
            levels = dict.fromkeys(markers.levels[op] for op in ops if op in markers.levels)
            for level in sorted(levels, key=_depth, reverse=True):  # Inner regions first.
                order = BlockOrder(block, survey.module)
                for members in _Tracer(order, level, markers).components():
                    build_regions(survey, order, members, level, markers, boundaries)
    for op in survey.manual_markers:
        if not op.is_erased:
            raise op.error(f"@{op.target} has no matching @{ENTER_MANUAL} in its block")
    _inline_bodies(survey.module)
    return boundaries


def _inline_bodies(module: Module) -> None:
    """A call around a whole body only spells a region. Left in, it can crash the TPU compiler."""
    graph, inlined = CallGraph(module), set()
    for function in graph.bottom_up():
        for region in function.find(MANUAL_COMPUTATION):
            ops = ops_in(region.raw.regions[0].blocks[0])
            if BOUNDARY_INDEX in region.attributes and len(ops) == 2 and ops[0].name == "func.call":
                call = Op(ops[0], module)
                body = graph.functions[str(call.target)]
                if body.has_body and not attribute_lost_by_inlining(call, body):
                    call.replace_with(*copy_body(body.block, call.operands, call))
                    inlined.add(body.symbol)
    for symbol in inlined - module.symbol_users().keys() if inlined else ():
        if not graph.functions[symbol].is_public:
            graph.functions[symbol]._erase_unreferenced()


def manual_part(sharding: Sharding) -> Sharding:
    """Only which devices compute apart from one another."""
    if sharding._is_all_manual:
        return Sharding(fully_manual=True)
    return Sharding(sharding.mesh, manual=sharding.manual) if sharding.manual else Sharding()


def _depth(level: Sharding) -> float:
    return float("inf") if level.fully_manual else level._count(level.manual)


def _read_entry(op: Op, reader: ShardingReader, markers: Markers) -> None:
    [inner] = reader.of_results(op)
    if manual_part(inner) == Sharding():
        raise op.error(f"@{ENTER_MANUAL} needs a manual sharding, not {describe(inner)}")
    [operand] = op.operands
    outer = reader.of_value(operand)
    if outer is None and operand.type == op.result.type:
        outer = Sharding().with_rank(rank_of(operand.type))
    if outer is None:
        raise op.error(
            f"cannot tell how the operand of @{ENTER_MANUAL} is sharded",
            "mark it with a sharding where it enters the manual region",
        )
    markers.levels[op] = manual_part(inner)
    markers.entries[op] = replace(outer, manual=())


def _read_exit(op: Op, reader: ShardingReader, markers: Markers) -> None:
    [outer] = reader.of_results(op)
    if outer.fully_manual:
        raise op.error(f"@{LEAVE_MANUAL} cannot give a manual value")
    inner = reader.of_value(op.operands[0])
    if inner is not None and manual_part(inner) != Sharding():
        markers.levels[op] = manual_part(inner)
    markers.exits[op] = replace(outer, manual=())


def _absorb_constraint(marker: Op) -> None:
    """The `@Sharding` before a marker is how GSPMD spells the region's own sharding."""
    [operand] = marker.operands
    producer = operand.producer
    if (
        producer
        and producer.name == "stablehlo.custom_call"
        and is_constraint(producer.raw)
        and len(operand.users) == 1
    ):
        producer.replace_with(*producer.operands)


@dataclass
class _Tracer:
    """Finds the connected sets of ops in a block that are per device at one level."""

    order: BlockOrder
    level: Sharding
    markers: Markers

    def __post_init__(self) -> None:
        self._ops = self.order.ops
        self._leaders: dict[Op, Op] = {}

    def components(self) -> list[list[Op]]:
        self._trace_forward()
        self._adopt_sources()
        groups: dict[Op, list[Op]] = {}
        for op in filter(self._leaders.__contains__, self._ops):
            groups.setdefault(self._leader(op), []).append(op)
        return list(groups.values())

    def _trace_forward(self) -> None:
        local: dict[ir.Value, Op] = {}
        for op in self._ops:
            sources = [local[value] for value in inputs_of(op.raw) if value in local]
            if not sources and self.markers.levels.get(op) != self.level:
                continue
            if op == self._ops[-1]:
                raise op.error(f"a per-device value is returned without @{LEAVE_MANUAL}")
            if sources and op in self.markers.entries:
                raise op.error(f"the operand of @{ENTER_MANUAL} is already per device")
            self._join(op, sources)
            if op not in self.markers.exits:
                local.update((value, op) for value in op.raw.results if not is_token(value))

    def _adopt_sources(self) -> None:
        """Take in what is computed from nothing but constants, scalars and the device's own id."""
        generated: set[Op] = set()
        per_device: set[Op] = set()
        for op in self._ops[:-1]:
            if op in self._leaders or op in self.markers.entries or op in self.markers.exits:
                continue
            inputs = [value for value in inputs_of(op.raw) if not is_token(value)]
            producers = [op.module.value(value).producer for value in inputs]
            if (op.name in _PER_DEVICE_SOURCES and not inputs) or not per_device.isdisjoint(producers):
                per_device.add(op)
            if all(source in generated or _is_scalar(value) for value, source in zip(inputs, producers)) and (
                generated.intersection(producers) or not any(producers)
            ):
                generated.add(op)
        for op in reversed(self._ops):
            if op in per_device or (op in generated and op.name != "stablehlo.constant"):
                self._adopt(op, is_per_device=op in per_device)

    def _adopt(self, op: Op, *, is_per_device: bool) -> None:
        data = {value for value in op.raw.results if not is_token(value)}
        users = [user for user in self.order.users_of(op) if not data.isdisjoint(inputs_of(user.raw))]
        inside = [user for user in users if user in self._leaders and user not in self.markers.entries]
        if not inside:
            return
        if len(inside) == len(users) and (is_per_device or len(set(map(self._leader, inside))) == 1):
            self._join(op, inside)
        elif is_per_device and any(source.name == "stablehlo.partition_id" for source in _ancestors(op)):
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


def _is_scalar(value: ir.Value) -> bool:
    return is_static(value.type) and not value.type.rank


def _ancestors(op: Op) -> set[Op]:
    seen, pending = {op}, [op]
    while pending:
        fresh = (
            set(filter(None, (op.module.value(each).producer for each in inputs_of(pending.pop().raw))))
            - seen
        )
        seen |= fresh
        pending += fresh
    return seen
