"""The device ids in collectives, which are physical and so do not follow a mesh by themselves."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from jaxlib.mlir import ir

from hlopass.dialects import stablehlo
from hlopass.errors import HlopassError
from hlopass.ir import Module, Op, reporting_diagnostics
from hlopass.sharding._attributes import ShardingReader
from hlopass.sharding._mesh import Axis, Integers, Mesh
from hlopass.sharding._model import Sharding
from hlopass.sharding._scanner import Scanner
from hlopass.sharding._shardy import mesh_by_symbol, sub_axis

# With a channel, these count in partitions. The others do so only with `use_global_device_ids`.
_ACROSS_PARTITIONS = (
    "stablehlo.all_to_all",
    "stablehlo.collective_broadcast",
    "stablehlo.collective_permute",
)
COLLECTIVES = (
    *_ACROSS_PARTITIONS,
    *(f"stablehlo.{name}" for name in ("all_gather", "all_reduce", "collective_reduce", "reduce_scatter")),
)
CHANNEL = "channel_handle"


def names_mesh_axes(groups: ir.Attribute) -> bool:
    return type(groups) is ir.Attribute and str(groups).startswith("#stablehlo.replica_group_mesh_axes")


def dense_groups(op: Op, groups: ir.Attribute, meshes: Mapping[str, Mesh]) -> Integers:
    """The devices in each group of a `#stablehlo.replica_group_mesh_axes`.

    XLA takes the mesh's positions as the device ids here, whatever its `device_ids`, and so does this.
    """
    try:
        mesh, axes = _parse_mesh_axes(str(groups), meshes)
        Sharding(mesh, manual=axes)  # It checks that the mesh has these axes.
    except HlopassError as error:
        raise op.error(f"invalid replica groups: {error.message}") from None
    within = mesh.coordinates(axes)
    group = np.arange(mesh.size) - sum(mesh.coordinates([axis]) * mesh._stride(axis) for axis in axes)
    return np.lexsort([within, group]).reshape(-1, mesh.size_along(axes))


def _parse_mesh_axes(text: str, meshes: Mapping[str, Mesh]) -> tuple[Mesh, tuple[Axis, ...]]:
    scanner = Scanner(text)

    def named(prefix: str) -> str:
        scanner.accept(prefix)
        scanner.expect("<", "name", "=")
        return scanner.string()

    def mesh_axis() -> tuple[str, int]:
        name = named("#stablehlo.mesh_axis")
        scanner.expect(",", "size", "=")
        size = scanner.integer()
        scanner.expect(">")
        return name, size

    def axis() -> Axis:
        found = Axis(named("#stablehlo.axis_ref"))
        if scanner.accept(","):
            scanner.expect("sub_axis_info", "=")
            found = sub_axis(scanner, found.name)
        scanner.expect(">")
        return found

    scanner.expect("#stablehlo.replica_group_mesh_axes", "<", "mesh", "=")
    if scanner.accept("#stablehlo.mesh"):
        scanner.expect("<", "axes", "=")
        mesh = Mesh(scanner.items("[", mesh_axis, "]"))
        while scanner.take() != "axes":  # Past any device_ids.
            pass
    else:
        mesh = Mesh(mesh_by_symbol(scanner, meshes).axes)
        scanner.expect(",", "axes")
    scanner.expect("=")
    return mesh, tuple(scanner.items("[", axis, "]"))


class Collective(NamedTuple):
    """An `op` by which devices exchange data."""

    op: Op

    @classmethod
    def all_in(cls, module: Module) -> list[Collective]:
        return list(map(cls, module.find(*COLLECTIVES)))

    @property
    def channel(self) -> int:
        """The number of its channel, which is 0 if it has none. It may be a `send` or a `recv` too."""
        handle = self.op.attributes.raw(CHANNEL)
        return 0 if handle is None else int(stablehlo.ChannelHandle(handle).handle)

    def set_channel(self, number: int) -> None:
        kind = stablehlo.ChannelHandle(self.op.attributes.raw(CHANNEL)).channel_type
        self.op.attributes[CHANNEL] = stablehlo.ChannelHandle.get(number, kind, self.op.module.context)

    @property
    def device_count(self) -> int:
        """One more than the highest device id in its groups, or 0 if they do not name devices."""
        return int(self.groups.max(initial=0)) + 1 if self.names_devices else 0

    @property
    def names_devices(self) -> bool:
        """Whether its groups list devices. Otherwise they list replicas, of which an SPMD module has one."""
        is_across_partitions = self.op.name in _ACROSS_PARTITIONS and self.channel > 0
        return is_across_partitions or "use_global_device_ids" in self.op.attributes

    @property
    def groups(self) -> Integers:
        """One row of ids for each group, or for each pair of a source and a target. -1 fills a short row."""
        written = self.op.attributes.raw(self._groups_attribute)
        if names_mesh_axes(written):
            return dense_groups(self.op, written, ShardingReader.of(self.op.module).meshes)
        ids: Integers = self.op.attributes[self._groups_attribute]
        return ids

    def set_groups(self, ids: Integers) -> None:
        self.op.attributes[self._groups_attribute] = ids
        # The verifier cannot see the size of a group that is written as axes, so it may object only now.
        with reporting_diagnostics(self.op.module.context, self.op.module.source):
            self.op.raw.verify()

    def spell_out_groups(self) -> None:
        """List the ids of groups that are written as mesh axes. Lists outlive a change of mesh or style."""
        if names_mesh_axes(self.op.attributes.raw(self._groups_attribute)):
            self.set_groups(self.groups)

    @property
    def _groups_attribute(self) -> str:
        return "source_target_pairs" if "source_target_pairs" in self.op.attributes else "replica_groups"
