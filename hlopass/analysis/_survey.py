"""One walk that finds and validates every sharding, since XLA drops or crashes on a bad one."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from functools import cached_property

from jaxlib.mlir import ir

from hlopass.analysis._analysis import IndexedAnalysis, OpIndex
from hlopass.compat.mlir import attributes_of
from hlopass.errors import HlopassError
from hlopass.ir import (
    FRONTEND_ATTRIBUTES,
    MEMORY_KIND,
    PHASE,
    Function,
    Module,
    Op,
    Port,
    is_transfer,
    types_of,
)
from hlopass.sharding import (
    COLLECTIVES,
    ENTER_MANUAL,
    GSPMD,
    GSPMD_MARKERS,
    LEAVE_MANUAL,
    NUM_PARTITIONS,
    SHARDY,
    Collective,
    Mesh,
    Sharding,
    ShardingReader,
    Style,
    check_device_count,
    infer_mesh,
    names_its_mesh,
)

CARRIED_PREFIX = "xla.sdy."
DATA_FLOW_EDGES = ("sdy.data_flow_edge", "sdy.func_data_flow_edge")

_PARTITION_ID, _RAGGED_DOT = "stablehlo.partition_id", "chlo.ragged_dot"
_OF_PORTS = (SHARDY, GSPMD, FRONTEND_ATTRIBUTES, MEMORY_KIND)
_HOST_EXCHANGES = frozenset(f"stablehlo.{name}" for name in ("infeed", "outfeed", "recv", "send"))


class _IsAlwaysOfInterest(dict[str, bool]):
    def __missing__(self, name: str) -> bool:
        always = ("stablehlo.custom_call", _RAGGED_DOT, _PARTITION_ID, *COLLECTIVES, *_HOST_EXCHANGES)
        self[name] = name in always or name.startswith("sdy.")
        return self[name]


_IS_ALWAYS_OF_INTEREST = _IsAlwaysOfInterest()


def _may_be_annotated(op: ir.Operation) -> bool:
    attributes = op.attributes
    if not (count := len(attributes)) or (count == 1 and PHASE in attributes):  # Most ops are such.
        return False
    return GSPMD in attributes or SHARDY in attributes or FRONTEND_ATTRIBUTES in attributes


class Survey(IndexedAnalysis):
    """A module's shardings, with their `styles`, its `collectives` and its `device_count`, all validated."""

    def __init__(self, module: Module, index: OpIndex | None = None) -> None:
        super().__init__(module, index)
        self._reader = ShardingReader.of(module)
        self.styles: set[Style] = {Style.SHARDY} if self._reader.meshes else set()
        self.annotated: list[tuple[Op | Port, tuple[Sharding, ...]]] = []
        """Each op and port that has shardings, with one for each of its leaves."""
        self.shardy_ops: list[Op] = []
        self.manual_markers: list[Op] = []
        """The custom calls by which GSPMD enters and leaves manual regions."""
        self.collectives: list[Collective] = []
        self.per_device: list[Op] = []
        """The ops that GSPMD must be told are manual, since its propagation may never reach them."""
        self.need_shardy: list[Op] = []
        """The ops that GSPMD cannot partition. It aborts on them, except where they are manual."""
        self.carriers: list[Op | Port] = [module.op] if _carries_shardy(module.op) else []
        """The ops and ports on which Shardy was carried through HLO, and is still to be restored."""
        self._first_holders: dict[int, tuple[Sharding, Op | Port]] = {}
        self._recorded: dict[Hashable, tuple[Sharding, ...]] = {}
        for function in module.functions:
            self._visit_function(function)
        self.device_count = self._count_devices()
        self._states_count = NUM_PARTITIONS in module.attributes

    @property
    def shardings(self) -> list[Sharding]:
        """Each distinct sharding that is written."""
        return [sharding for sharding, _ in self._first_holders.values()]

    @property
    def only_replicates(self) -> bool:
        """Whether every device would do all of the work."""
        is_split = any(size > 1 for sharding in self.shardings for size in sharding.tiles)
        return not (is_split or self.collectives or self._has_partial_sums)

    @property
    def is_for_one_rank(self) -> bool:
        """Whether the module has no shardings, and yet talks to other devices or asks which one it is."""
        if self.annotated or self.shardy_ops or self.manual_markers or self.carriers:
            return False
        if self.device_count > 1 and any(op.name == _PARTITION_ID for op in self.per_device):
            return True
        return any(collective.device_count > 1 for collective in self.collectives)

    @property
    def _has_partial_sums(self) -> bool:
        return any(sharding.unreduced or sharding.fully_unreduced for sharding in self.shardings)

    @property
    def is_mixed(self) -> bool:
        """Whether XLA would misread the module as it stands."""
        return len(self.styles) > 1 or bool(self.carriers)

    @property
    def named_meshes(self) -> list[Mesh]:
        """The Shardy meshes that span the devices, in order of use and then of declaration."""
        used = (sharding.mesh for sharding in self.shardings if not sharding.mesh.is_stand_in)
        meshes = dict.fromkeys([*used, *self._reader.meshes.values()])
        return [mesh for mesh in meshes if mesh.axes and mesh.size == self.device_count]

    @property
    def style(self) -> Style:
        """GSPMD if the module has nothing else, and otherwise Shardy."""
        return Style.GSPMD if self.styles == {Style.GSPMD} and not self.carriers else Style.SHARDY

    @cached_property
    def mesh(self) -> Mesh | None:
        """The module's first mesh that spans its devices, or else one that is inferred from its shardings."""
        mesh = next(iter(self.named_meshes), None) or infer_mesh(self.shardings)
        return mesh if mesh is not None and mesh.axes else None

    def require_known_device_count(self) -> None:
        if self.manual_markers and self.device_count == 1 and not self._states_count:
            raise self.manual_markers[0].error(
                "nothing says how many devices this manual region spans; pass --mesh"
            )

    def _visit_function(self, function: Function) -> None:
        if "arg_attrs" in function.attributes or "res_attrs" in function.attributes:
            with function.batch():  # So that each port's attributes are fetched once.
                for port in function.ports:
                    row = port.attributes.raw_items()
                    if not row.keys().isdisjoint(_OF_PORTS):
                        self._record_once(port, (port.type, *map(row.get, _OF_PORTS)))
        named = self.index._named(function)
        for raw in [op for op, name in named if _IS_ALWAYS_OF_INTEREST[name] or _may_be_annotated(op)]:
            op = Op(raw, self.module, self.index._live_at)
            shardings = self._record_once(op, (op.name, attributes_of(raw), *raw.results.types))
            if op.name.startswith("sdy."):
                self.styles.add(Style.SHARDY)
                self.shardy_ops.append(op)
                if "in_shardings" in raw.attributes and len(raw.operands):
                    types = types_of(raw.operands)
                    self._note(op, self._reader.read(op, raw.attributes["in_shardings"], types))
            elif op.name == "stablehlo.custom_call" and op.target in GSPMD_MARKERS:
                self._check_marker(op, shardings)
            elif op.name in COLLECTIVES:
                self.collectives.append(Collective(op))
                self.per_device.append(op)
            elif op.name in (*_HOST_EXCHANGES, _PARTITION_ID) or (
                _is_call_with_effect(op) and not is_transfer(op)
            ):
                self.per_device.append(op)
            elif op.name == _RAGGED_DOT:
                self.per_device.append(op)
                self.need_shardy.append(op)

    def _check_marker(self, op: Op, shardings: Sequence[Sharding]) -> None:
        if len(op.raw.operands) != 1 or len(op.raw.results) != 1:
            raise op.error(f"@{op.target} must have one operand and one result")
        if not shardings and not _carries_shardy(op):
            raise op.error(f"@{op.target} has no {GSPMD}")
        if op.target in (ENTER_MANUAL, LEAVE_MANUAL):
            self.manual_markers.append(op)
        elif op.raw.operands[0].type != op.raw.results[0].type:
            raise op.error("@Sharding must return the type of its operand")

    def _record_once(self, holder: Op | Port, key: Hashable) -> tuple[Sharding, ...]:
        """Return a holder's shardings. Most holders only repeat an earlier one, whose `key` they share."""
        if shardings := self._recorded.get(key):
            self.annotated.append((holder, shardings))
            return shardings
        shardings = (
            self._reader.of_port(holder) if isinstance(holder, Port) else self._reader.of_results(holder)
        )
        self._record(holder, shardings)
        if isinstance(holder, Port):
            holder.memory_kind  # noqa: B018  Reading it validates it.
        if not (self.carriers and self.carriers[-1] is holder):
            self._recorded[key] = shardings
        return shardings

    def _record(self, holder: Op | Port, shardings: tuple[Sharding, ...]) -> None:
        attributes = holder.attributes
        if _carries_shardy(holder) or (shardings and _has_named_hlo_sharding(holder)):
            self.carriers.append(holder)
        if not shardings and GSPMD not in attributes:  # An empty tuple has the attribute, and no leaves.
            return
        self.annotated.append((holder, shardings))
        self._note(holder, shardings)
        if (gspmd := attributes.raw(GSPMD)) is None:
            self.styles.add(Style.SHARDY)
            return
        self.styles.add(Style.GSPMD)
        if SHARDY in attributes:
            self.styles.add(Style.SHARDY)
            types = [holder.type] if isinstance(holder, Port) else holder.raw.results.types
            for old, new in zip(self._reader.read(holder, gspmd, types), shardings):
                if old != new and not (old.is_open or new.is_open):
                    raise holder.error(f"{GSPMD} says {old.describe()}, but {SHARDY} says {new.describe()}")

    def _note(self, holder: Op | Port, shardings: Sequence[Sharding]) -> None:
        for sharding in shardings:  # By identity: equal shardings may differ in their device count.
            self._first_holders.setdefault(id(sharding), (sharding, holder))

    def _count_devices(self) -> int:
        count = self.module.attributes.get(NUM_PARTITIONS)
        witness = f"{NUM_PARTITIONS} is {count}"
        if count is not None and (not isinstance(count, int) or count < 1):
            raise self.module.op.error(f"{NUM_PARTITIONS} must be a positive integer")
        try:
            check_device_count(count or 1)
        except HlopassError as error:
            raise self.module.op.error(f"{NUM_PARTITIONS}: {error.message}") from None
        uses = self._first_holders.values()
        for sharding, holder in uses:
            if (size := sharding.mesh.size) == 1:
                continue
            if count is None:
                count, witness = size, f"the one at {holder.location} is over {size}"
            if size != count:
                raise holder.error(
                    f"the sharding {sharding.describe()} is over {size} devices, but {witness}"
                )
        placed = [(sharding.mesh.devices[0], holder) for sharding, holder in uses if sharding.mesh.is_maximal]
        if count is None:
            sizes = [mesh.size for mesh in self._reader.meshes.values()]
            count = max([1, *sizes, *(device + 1 for device, _ in placed)])
        for device, holder in placed:
            if device >= count:
                raise holder.error(f"device {device} is out of range for {count} devices")
        return int(count)


def _is_call_with_effect(op: Op) -> bool:
    return op.name == "stablehlo.custom_call" and bool(op.attributes.get("has_side_effect"))


def _carries_shardy(holder: Op | Port) -> bool:
    frontend = holder.attributes.raw(FRONTEND_ATTRIBUTES)
    if frontend is not None:
        if not isinstance(frontend, ir.DictAttr):
            raise holder.error(f"{FRONTEND_ATTRIBUTES} must be a dictionary")
        names = (frontend[index].name for index in range(len(frontend)))
        if any(name.startswith(CARRIED_PREFIX) for name in names):
            return True
    is_custom_call = isinstance(holder, Op) and holder.name == "stablehlo.custom_call"
    return is_custom_call and holder.attributes["call_target_name"].startswith(CARRIED_PREFIX)


def _has_named_hlo_sharding(holder: Op | Port) -> bool:
    text = holder.attributes.get(GSPMD)
    return isinstance(text, str) and names_its_mesh(text)
