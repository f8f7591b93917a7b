"""Writes collected shardings as native Shardy."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jaxlib.mlir import ir

from hlopass.annotations._collecting import Annotation, Annotations, Region, is_unconstrained
from hlopass.annotations._region_building import BOUNDARY_INDEX
from hlopass.annotations._writing import batching_ports, constrain_holder, with_flat_results
from hlopass.ir import Module, Op, Port
from hlopass.ir._effects import is_constraint
from hlopass.sharding._attributes import GSPMD, SHARDY, result_sharding_attribute
from hlopass.sharding._mesh import Mesh
from hlopass.sharding._model import Sharding
from hlopass.sharding._shardy import manual_axes_text, mesh_body, sharding_body


def write_shardy(found: Annotations, meshes: Sequence[Mesh] | None) -> None:
    """Without `meshes` to declare, each sharding spells its mesh out, and so can move to another module."""
    module = found.survey.module
    for op in module.children("sdy.mesh"):
        op.erase()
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
        types = [holder.type] if isinstance(holder, Port) else holder.raw.results.types
        has_tuple = any(isinstance(type, ir.TupleType) for type in types)
        holder.attributes.discard(GSPMD)
        if isinstance(holder, Op) and holder.name.startswith("sdy."):
            self._rewrite_shardy_op(holder, shardings)
        elif isinstance(holder, Op) and is_constraint(holder.raw):
            holder.replace_with(self._constrain(holder.operands[0], shardings[0], holder))
        elif isinstance(holder, Op) and has_tuple and holder.name == "stablehlo.custom_call":
            with_flat_results(holder).attributes[SHARDY] = self._per_value(shardings)
        elif has_tuple or any(each.group is not None for each in shardings):
            if isinstance(holder, Port) and holder.is_input and holder.function.is_public and has_tuple:
                raise holder.error(f"{holder} is a sharded tuple, which Shardy cannot express; flatten it")
            holder.attributes.discard(SHARDY)
            constrain_holder(holder, shardings, self._constrain)
        elif isinstance(holder, Port):
            holder.attributes[SHARDY] = self._attribute(shardings[0])
        else:
            holder.attributes[SHARDY] = self._per_value(shardings)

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
        return ir.Attribute.parse(f"#sdy.sharding_per_value<[{', '.join(map(self._text, shardings))}]>")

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
