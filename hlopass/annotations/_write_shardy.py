"""Writes collected shardings as native Shardy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jaxlib.mlir import ir

from hlopass.annotations._collecting import Annotation, Annotations, Region, is_unconstrained
from hlopass.annotations._region_building import BOUNDARY_INDEX
from hlopass.annotations._writing import batching_ports, constrain_holder, constrained, with_flat_results
from hlopass.ir import Module, Op, Port
from hlopass.ir._effects import is_constraint
from hlopass.sharding._attributes import GSPMD, SHARDY, result_sharding_attribute
from hlopass.sharding._mesh import Mesh
from hlopass.sharding._model import Sharding
from hlopass.sharding._shardy import manual_axes_text, mesh_body, per_value_text, sharding_body


def write_shardy(found: Annotations, meshes: Sequence[Mesh] | None) -> None:
    """Without `meshes` to declare, each sharding spells its mesh out, and so can move to another module."""
    module = found.survey.module
    for op in module.children("sdy.mesh"):
        op.erase()
    if not found.survey.functions:
        return
    writer = _Writer(module, meshes)
    with batching_ports(found.survey):
        for annotation in found.values:
            writer.annotate(annotation)
    for region in found.regions:
        writer.write_region(region)


class _Writer:
    def __init__(self, module: Module, meshes: Sequence[Mesh] | None) -> None:
        self._declares_meshes = meshes is not None
        self._names = module._symbol_names()
        self._first = Op(module.body.operations[0].operation, module)
        self._symbols: dict[Mesh, str] = {}
        self._attributes: dict[int, tuple[Sharding, ir.Attribute]] = {}
        for mesh in meshes or ():
            self._symbol(mesh)

    def annotate(self, annotation: Annotation) -> None:
        holder, shardings = annotation.holder, annotation.shardings
        holder.attributes.discard(GSPMD)
        if isinstance(holder, Port):
            self._annotate_port(holder, shardings)
        elif holder.name.startswith("sdy."):
            self._rewrite_shardy_op(holder, shardings)
        elif is_constraint(holder.raw):
            holder.replace_with(constrained(holder.operands[0], shardings, self._constrain, holder))
        else:
            self._annotate_op(holder, shardings)

    def _annotate_op(self, op: Op, shardings: Sequence[Sharding]) -> None:
        has_tuple = any(isinstance(type, ir.TupleType) for type in op.raw.results.types)
        has_group = any(each.group is not None for each in shardings)
        spans_meshes = len({each.mesh for each in shardings if not each.mesh.is_maximal}) > 1
        if has_group or spans_meshes or (has_tuple and op.name != "stablehlo.custom_call"):
            op.attributes.discard(SHARDY)
            constrain_holder(op, shardings, self._constrain)
        else:
            (with_flat_results(op) if has_tuple else op).attributes[SHARDY] = self._per_value(shardings)

    def _annotate_port(self, port: Port, shardings: Sequence[Sharding]) -> None:
        port.attributes.discard(SHARDY)
        if isinstance(port.type, ir.TupleType):
            if port.is_input and port.function.is_public:
                raise port.error(f"{port} is a sharded tuple, which Shardy cannot express; flatten it")
            constrain_holder(port, shardings, self._constrain)
            return
        [sharding] = shardings
        if not is_unconstrained(sharding):
            port.attributes[SHARDY] = self._attribute(sharding)
        if sharding.group is not None:
            constrain_holder(port, [Sharding(unknown=True, group=sharding.group)], self._constrain)

    def write_region(self, region: Region) -> None:
        attributes = region.op.attributes
        attributes.discard(BOUNDARY_INDEX)
        inputs, outputs = region.inputs(), region.outputs()
        attributes["in_shardings"] = self._per_value(inputs)
        attributes["out_shardings"] = self._per_value(outputs)
        attributes["manual_axes"] = ir.Attribute.parse(
            manual_axes_text(region.own_axes if inputs or outputs else ())
        )

    def _rewrite_shardy_op(self, op: Op, shardings: Sequence[Sharding]) -> None:
        name = str(result_sharding_attribute(op))
        if name == SHARDY:
            op.attributes[name] = self._per_value(shardings)
        else:
            op.attributes[name] = self._attribute(shardings[0])

    def _constrain(self, value: ir.Value, sharding: Sharding, before: Op) -> ir.Value:
        if sharding.group is not None:
            before.insert_before("sdy.sharding_group", [value], (), {"group_id": sharding.group})
        if is_unconstrained(sharding):
            return value
        attributes = {"sharding": self._attribute(sharding)}
        return before.insert_before("sdy.sharding_constraint", [value], [value.type], attributes).result

    def _attribute(self, sharding: Sharding) -> ir.Attribute:
        if id(sharding) not in self._attributes:
            self._attributes[id(sharding)] = (
                sharding,
                ir.Attribute.parse(f"#sdy.sharding{self._text(sharding)}"),
            )
        return self._attributes[id(sharding)][1]

    def _per_value(self, shardings: Sequence[Sharding]) -> ir.Attribute:
        return ir.Attribute.parse(per_value_text(map(self._text, shardings)))

    def _text(self, sharding: Sharding) -> str:
        symbol = self._symbol(sharding.mesh) if self._declares_meshes else None
        return sharding_body(replace(sharding, unknown=False), symbol)

    def _symbol(self, mesh: Mesh) -> str:
        if mesh not in self._symbols:
            symbol = self._names.claim(f"maximal_mesh_{mesh.devices[0]}" if mesh.is_maximal else "mesh")
            declaration = {"sym_name": symbol, "mesh": ir.Attribute.parse(f"#sdy.mesh{mesh_body(mesh)}")}
            self._first.insert_before("sdy.mesh", attributes=declaration)
            self._symbols[mesh] = symbol
        return self._symbols[mesh]
