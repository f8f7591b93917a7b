"""Shardy's manual region, in which each device computes with its own part of the operands."""

from __future__ import annotations

from typing import NamedTuple

from hlopass.dialects import ir
from hlopass.ir import Op, types_of
from hlopass.sharding._attributes import ShardingReader
from hlopass.sharding._mesh import Axis, Mesh
from hlopass.sharding._model import NO_MESH, Sharding
from hlopass.sharding._shardy import manual_axes_text, parse_manual_axes

MANUAL_COMPUTATION = "sdy.manual_computation"


class ManualRegion(NamedTuple):
    """The shardings of the `inputs` and `outputs` at the edge of an `sdy.manual_computation`."""

    inputs: tuple[Sharding, ...]
    outputs: tuple[Sharding, ...]
    axes: tuple[Axis, ...]
    """The axes that this region makes manual, besides those of the regions around it."""

    @classmethod
    def of(cls, op: Op) -> ManualRegion:
        """Read the edge of such an op."""
        reader, attributes = ShardingReader.of(op.module), op.raw.attributes
        inputs = reader.read(op, attributes["in_shardings"], types_of(op.raw.operands))
        region = cls(inputs, reader.of_results(op), ())
        # A region without a mesh has to be empty, so its axes mean nothing.
        axes = parse_manual_axes(str(attributes["manual_axes"])) if region.mesh.axes else ()
        return region._replace(axes=axes)

    @property
    def mesh(self) -> Mesh:
        """The mesh that the region's shardings are on."""
        meshes = (sharding.mesh for sharding in (*self.inputs, *self.outputs))
        return next((mesh for mesh in meshes if mesh.axes), NO_MESH)

    def write_to(self, op: Op) -> None:
        """Make this the edge of such an op."""
        reader = ShardingReader.of(op.module)
        op.attributes["in_shardings"] = reader.per_value_attribute(self.inputs)
        op.attributes["out_shardings"] = reader.per_value_attribute(self.outputs)
        op.attributes["manual_axes"] = ir.Attribute.parse(manual_axes_text(self.axes), op.module.context)
