from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from hlopass.analysis import Survey
from hlopass.errors import HlopassError, suggestion
from hlopass.ir import Module, Op, Port, is_static, leaf_types
from hlopass.pipeline import Context, Pass
from hlopass.sharding import Axis, ManualRegion, Mesh, Sharding, declare_mesh, meshes_of, set_device_count

__all__ = ["ResizeMesh", "obstacles_to_resizing"]

_REMEDY = "resize before the kernel is spliced in, or export again on the new mesh"


@dataclass(frozen=True)
class ResizeMesh(Pass):
    """Give the mesh's axes other sizes, and so move the module to another pod. Axes that are not named stay.

    Each sharding keeps its axes, and the devices take their default order. It refuses a module whose manual
    regions, collectives or kernels depend on the old sizes, and sizes that do not divide a sharded dimension.

    Before:  sdy.mesh @mesh = <["fsdp"=4, "tp"=4]>
    After:   sdy.mesh @mesh = <["fsdp"=2, "tp"=8]>
    """

    sizes: Mesh | None = None

    def apply(self, module: Module, context: Context) -> bool:
        old = context.mesh
        if self.sizes is None or old is None:
            raise module.error("resize-mesh needs a module with a mesh, and sizes such as sizes=fsdp=2,tp=8")
        for name in self.sizes.shape.keys() - old.shape.keys():
            raise module.error(f"the mesh has no axis '{name}'{suggestion(name, old.shape)}")
        new = Mesh(old.shape | self.sizes.shape)
        if new.shape == old.shape:
            return False
        for obstacle in obstacles_to_resizing(module, old, new):
            raise obstacle
        module.run_native_passes("sdy-lift-inlined-meshes,builtin.module(sdy-lift-inlined-meshes)")
        for each in (module, *module.nested_modules):
            _redeclare(each, new)
        return True


def obstacles_to_resizing(module: Module, old: Mesh, new: Mesh) -> Iterator[HlopassError]:
    """Yield a located error for each thing in a Shardy module that holds only at the old sizes."""
    changed = {name for name, size in old.axes if new.shape[name] != size}
    for each in (module, *module.nested_modules) if changed else ():
        survey = Survey.of(each)
        for op in [collective.op for collective in survey.collectives] + each.find("stablehlo.partition_id"):
            yield op.error(f"this '{op.name}' numbers the devices of the mesh {old}", _REMEDY)
        for op in each.find("sdy.manual_computation"):
            region = ManualRegion.of(op)
            if fixed := _names(region.axes) & changed:
                yield op.error(
                    f"this manual region was traced with {min(fixed)}={old.shape[min(fixed)]}", _REMEDY
                )
        for holder, shardings in survey.annotated:
            types = leaf_types([holder.type] if isinstance(holder, Port) else holder.result_types)
            for sharding, type in zip(shardings, types):
                shape = tuple(type.shape) if is_static(type) else ()
                yield from _obstacles_in(holder, sharding, shape, old, new)


def _obstacles_in(
    holder: Op | Port, sharding: Sharding, shape: tuple[int, ...], old: Mesh, new: Mesh
) -> Iterator[HlopassError]:
    axes = [axis for dim in sharding.dims for axis in dim.axes]
    if sharding.mesh.is_maximal or (sharding.mesh.axes and sharding.mesh != old):
        yield holder.error(f"this sharding is not on the mesh {old}")
    elif sharding.unreduced or any(axis != Axis(axis.name) for axis in (*axes, *sharding.replicated)):
        yield holder.error(f"the meaning of the sharding {sharding} depends on the sizes of its axes")
    else:
        for dim, size in zip(sharding.dims, shape):
            before, after = (math.prod(mesh.shape[axis.name] for axis in dim.axes) for mesh in (old, new))
            if size % after and not size % before:
                yield holder.error(f"{after} devices cannot share a dimension of {size} equally")


def _names(axes: tuple[Axis, ...]) -> set[str]:
    return {axis.name for axis in axes}


def _redeclare(module: Module, mesh: Mesh) -> None:
    names = list(mesh.shape)
    symbols = [symbol for symbol, each in meshes_of(module).items() if list(each.shape) == names]
    for declaration in module.children("sdy.mesh"):
        if (symbol := declaration.attributes["sym_name"]) in symbols:
            declaration.erase()
            declare_mesh(module, mesh, symbol)
    if symbols:
        set_device_count(module, mesh.size)


def factorizations(names: Sequence[str], device_count: int) -> Iterator[dict[str, int]]:
    """Yield each way to give the axes sizes whose product is the number of devices."""
    if not names:
        yield from [{}] if device_count == 1 else []
        return
    for size in range(device_count, 0, -1):
        if device_count % size == 0:
            yield from ({names[0]: size, **rest} for rest in factorizations(names[1:], device_count // size))
