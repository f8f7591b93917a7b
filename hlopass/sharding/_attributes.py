"""Shardings as they stand on a module's ops, arguments and results. Only this file builds a constraint."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from enum import StrEnum

from jaxlib.mlir import ir

from hlopass.errors import HlopassError
from hlopass.ir import MemoryKind, Module, Op, Port, Value, leaf_types, rank_of, to_python
from hlopass.sharding._gspmd import with_open_dims
from hlopass.sharding._gspmd_text import open_dims_text, to_gspmd
from hlopass.sharding._mesh import Mesh
from hlopass.sharding._model import Sharding
from hlopass.sharding._parser import blaming, parse_any
from hlopass.sharding._shardy import mesh_body, parse_mesh, sharding_body, to_shardy

GSPMD = "mhlo.sharding"
SHARDY = "sdy.sharding"
NUM_PARTITIONS = "mhlo.num_partitions"
SHARDING_GROUP = "sdy.sharding_group"
CONSTRAINT_TARGET = "Sharding"
ENTER_MANUAL = "SPMDFullToShardShape"
LEAVE_MANUAL = "SPMDShardToFullShape"
GSPMD_MARKERS = (CONSTRAINT_TARGET, ENTER_MANUAL, LEAVE_MANUAL)

# Where each Shardy op keeps the shardings of its results. Any other op may have `sdy.sharding`.
_RESULT_SHARDINGS = {
    "sdy.sharding_constraint": "sharding",
    "sdy.reshard": "sharding",
    "sdy.data_flow_edge": "sharding",
    "sdy.func_data_flow_edge": "sharding",
    "sdy.manual_computation": "out_shardings",
    "sdy.named_computation": "out_shardings",
}


class Style(StrEnum):
    """The notation of a module's shardings, `SHARDY` or `GSPMD`, which also decides XLA's partitioner."""

    SHARDY = "shardy"
    GSPMD = "gspmd"


def result_sharding_attribute(op: Op) -> str | None:
    """The name of the attribute that shards the results of `op`, if it has one."""
    attributes, name = op.raw.attributes, op.name
    own = _RESULT_SHARDINGS.get(name, "out_sharding") if name.startswith("sdy.") else SHARDY
    return next((key for key in (own, SHARDY, GSPMD) if key in attributes), None)


class ShardingReader:
    """Parses and checks each distinct sharding attribute of a module once."""

    def __init__(self, module: Module) -> None:
        self.meshes: dict[str, Mesh] = {}
        self._context = module.context
        self._parsed: dict[tuple[ir.Attribute, tuple[int, ...], str], tuple[Sharding, ...]] = {}
        self._written: dict[int, tuple[Sharding, ir.Attribute]] = {}
        self._stated_device_count = module.attributes.get(NUM_PARTITIONS)
        for op in module.children("sdy.mesh"):
            try:
                self.meshes[op.attributes["sym_name"]] = parse_mesh(str(op.attributes.raw("mesh")))
            except HlopassError as error:
                raise op.error(f"invalid mesh: {error.message}") from None
        self.symbols = {mesh: symbol for symbol, mesh in reversed(self.meshes.items())}

    @classmethod
    def of(cls, module: Module) -> ShardingReader:
        """Return the module's own reader, which is kept until its meshes change."""
        return module._remember(cls, module._history.meshes, lambda: cls(module))

    def read(
        self, holder: Op | Port, attribute: ir.Attribute, types: Sequence[ir.Type], open_dims: str = ""
    ) -> tuple[Sharding, ...]:
        """One sharding for each of `types`, or each of their leaves. An op without results gets one."""
        key = (attribute, tuple(map(rank_of, leaf_types(types))), open_dims)
        if (shardings := self._parsed.get(key)) is None:
            try:
                shardings = self._parsed[key] = self._parse(*key)
            except HlopassError as error:
                prefix = f"{holder}: " if isinstance(holder, Port) else ""
                raise holder.error(prefix + error.message) from None
        return shardings

    def _parse(self, attribute: ir.Attribute, ranks: tuple[int, ...], open_dims: str) -> tuple[Sharding, ...]:
        text = to_python(attribute) if isinstance(attribute, ir.StringAttr) else str(attribute)
        parsed = parse_any(text, self.meshes)
        with blaming(text):
            shardings = parsed if isinstance(parsed, tuple) else (parsed,) * max(len(ranks), 1)
            if len(shardings) != len(ranks) and (ranks or len(shardings) > 1):
                raise HlopassError(f"it has {len(shardings)} elements for {len(ranks)} values")
            for sharding in shardings:
                sharding.mesh.require_no_device_missing()
            ranked = (sharding.with_rank(rank) for sharding, rank in zip(shardings, ranks or (0,)))
            return tuple(with_open_dims(self._with_devices(sharding), open_dims) for sharding in ranked)

    def _with_devices(self, sharding: Sharding) -> Sharding:
        if sharding.fully_unreduced and isinstance(self._stated_device_count, int):
            return sharding.on(Mesh({"d0": self._stated_device_count}))
        return sharding

    def of_port(self, port: Port) -> tuple[Sharding, ...]:
        """Its sharding, those of its leaves if it is a tuple, or none."""
        attributes = port.attributes
        attribute = attributes.raw(SHARDY)
        if attribute is None and (attribute := attributes.raw(GSPMD)) is None:
            return ()
        return self.read(port, attribute, [port.type])

    def of_results(self, op: Op) -> tuple[Sharding, ...]:
        name = result_sharding_attribute(op)
        if name is None:
            return ()
        is_marker = op.name == "stablehlo.custom_call" and op.target in GSPMD_MARKERS
        open_dims = str(op.attributes.get("backend_config") or "") if is_marker else ""
        return self.read(op, op.raw.attributes[name], op.raw.results.types, open_dims)

    def of_value(self, value: Value) -> Sharding | None:
        """The sharding that is written where `value` is defined."""
        if isinstance(value.type, ir.TupleType):
            return None
        if producer := value.producer:
            shardings = self.of_results(producer)
            return shardings[value.index] if len(shardings) == len(producer.raw.results) else None
        owner = value.owner.owner.operation
        if owner.name != "func.func":
            return None
        return next(iter(self.of_port(value.module._function(owner).input(value.index))), None)

    def attribute_for(self, sharding: Sharding) -> ir.Attribute:
        """Return a `#sdy.sharding` that names the mesh if the module declares it, and else spells it out."""
        if id(sharding) not in self._written:  # It goes by identity, because equal shardings differ in hints.
            text = to_shardy(sharding, self.symbols.get(sharding.mesh))
            self._written[id(sharding)] = sharding, ir.Attribute.parse(text, self._context)
        return self._written[id(sharding)][1]

    def per_value_attribute(self, shardings: Iterable[Sharding]) -> ir.Attribute:
        bodies = (sharding_body(sharding, self.symbols.get(sharding.mesh)) for sharding in shardings)
        return ir.Attribute.parse(f"#sdy.sharding_per_value<[{', '.join(bodies)}]>", self._context)

    def style_of(self, sharding: Sharding) -> Style:
        """Return the style that the sharding was read in."""
        is_on_real_mesh = sharding.mesh in self.symbols or not sharding.mesh.is_stand_in
        return Style.SHARDY if is_on_real_mesh or (self.meshes and not sharding.mesh.axes) else Style.GSPMD


def shardings_of(holder: Op | Port) -> tuple[Sharding, ...]:
    """Return the shardings that are written on a port or on an op's results, with one for each leaf."""
    if isinstance(holder, Port):
        return ShardingReader.of(holder.function.module).of_port(holder)
    return ShardingReader.of(holder.module).of_results(holder)


def sharding_of(item: Port | Value) -> Sharding | None:
    """Return the sharding written on an argument, result or value, in either notation; None if
    unspecified."""
    if isinstance(item, Value):
        return ShardingReader.of(item.module).of_value(item)
    shardings = shardings_of(item)
    if len(shardings) != 1:
        return None
    return replace(shardings[0], memory_kind=item.memory_kind or MemoryKind.DEVICE)


def meshes_of(module: Module) -> dict[str, Mesh]:
    """Return the meshes that the module declares, by their symbols."""
    return dict(ShardingReader.of(module).meshes)


def is_constraint(op: Op) -> bool:
    """Whether `op` is a sharding constraint in either notation. One without users still binds its operand."""
    name = op.name
    return name == "sdy.sharding_constraint" or (
        name == "stablehlo.custom_call" and op.target == CONSTRAINT_TARGET
    )


def has_sharding(holder: Op | Port) -> bool:
    """Whether a port, or an op other than a constraint or a manual region, has a sharding written on it."""
    attributes = holder.attributes
    is_written = SHARDY in attributes or GSPMD in attributes
    return is_written and (isinstance(holder, Port) or not is_constraint(holder))


def constrain(value: ir.Value, sharding: Sharding, before: Op, style: Style | None = None) -> Value:
    """Insert a constraint on the value before an op, and return the constrained value.

    The style is by default the one that the sharding was read in: GSPMD if it is on no real mesh.
    """
    reader = ShardingReader.of(before.module)
    if (style or reader.style_of(sharding)) is Style.GSPMD:
        return insert_marker(CONSTRAINT_TARGET, value, value.type, sharding, before)
    attributes = {"sharding": reader.attribute_for(sharding.with_rank(rank_of(value.type)))}
    return before.insert_before("sdy.sharding_constraint", [value], [value.type], attributes).result


def constrain_readers(value: Value, sharding: Sharding) -> None:
    """Put a Shardy constraint after the value, and have all its readers read that instead."""
    value.wrap(lambda original, place: constrain(original, sharding, place, Style.SHARDY))


def insert_marker(target: str, value: ir.Value, type: ir.Type, sharding: Sharding, before: Op) -> Value:
    """Insert a custom call by which GSPMD constrains a value, or enters or leaves a manual region."""
    attributes = {
        "call_target_name": target,
        "backend_config": open_dims_text(sharding),
        GSPMD: to_gspmd(sharding),
    }
    return before.insert_before("stablehlo.custom_call", [value], [type], attributes).result


def set_shardings(holder: Op | Port, shardings: Sequence[Sharding], style: Style | None = None) -> None:
    """Write a sharding for each leaf of a port, or of an op's results. An empty list removes them.

    GSPMD cannot leave a dimension open here, and Shardy cannot shard a tuple. Those need `constrain`.
    """
    attributes = holder.attributes
    attributes.discard(GSPMD, SHARDY)
    if not shardings:
        return
    reader = ShardingReader.of(holder.function.module if isinstance(holder, Port) else holder.module)
    if (style or reader.style_of(shardings[0])) is Style.GSPMD:
        types = [holder.type] if isinstance(holder, Port) else holder.result_types
        has_tuple = any(isinstance(type, ir.TupleType) and type.num_types for type in types)
        attributes[GSPMD] = to_gspmd(shardings if len(shardings) > 1 or has_tuple else shardings[0])
    elif isinstance(holder, Port):
        attributes[SHARDY] = reader.attribute_for(shardings[0].with_rank(rank_of(holder.type)))
    elif (name := result_sharding_attribute(holder) or SHARDY) in ("sharding", "out_sharding"):
        attributes[name] = reader.attribute_for(shardings[0])
    else:
        attributes[name] = reader.per_value_attribute(shardings)


def declare_mesh(module: Module, mesh: Mesh, symbol: str | None = None, before: Op | None = None) -> None:
    """Give a mesh a symbol, by which the Shardy shardings that are written afterwards refer to it."""
    wanted = symbol or (f"maximal_mesh_{mesh.devices[0]}" if mesh.is_maximal else "mesh")
    attribute = ir.Attribute.parse(f"#sdy.mesh{mesh_body(mesh)}", module.context)
    declaration = {"sym_name": module.free_symbol(wanted), "mesh": attribute}
    (before or module.functions[0]).insert_before("sdy.mesh", attributes=declaration)


def set_device_count(module: Module, count: int) -> None:
    """State for how many devices the module is, as `mhlo.num_partitions`."""
    module.attributes[NUM_PARTITIONS] = ir.Attribute.parse(f"{count} : i32", module.context)
